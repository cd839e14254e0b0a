"""Can a retreat be foreseen? Fixed before the runs:

Hypothesis, after Bai et al. (arXiv 2506.04805): before a retreat, the preconditioned curvature along the
gradient passes its stability limit while Adam's second moment lags. It warns better than the gradient's norm.

Measure: a fall's onset is the last update at which block accuracy is still high, for each retreat that comes
within 3 epochs of its last-high. Its control is the nearest epoch of the same replica, earlier if possible,
from which accuracy stays high for 3 epochs. Each signal is taken at every update before both, on that
update's minibatch. Its score is the mean of its logarithm over a window that ends `lead` updates before. The
first half of the seeds picks the window, of 1, 3 or 10 updates. The second half gives the area under the ROC
curve, and its difference from that of the gradient's norm. The main lead is 5 updates.

Accuracy swings before many onsets, so a signal may only detect a fall that has begun. Three guards were added
for that, before any score was computed: the control has the onset's place within its epoch; the evaluation
set's error is a further baseline; and the scores are repeated on the pairs that are high throughout the ten
updates up to the main lead.

Seeds: 0 to 99 at (L, N) = (12, 1280), for 150 epochs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pgmech.analyses.retreats import control_time
from pgmech.observables.retreats import trained_accuracy
from pgmech.probes.stepping import Stepping
from pgmech.results import style
from pgmech.results.wording import percent, side, stated
from pgmech.runner.pool import open_pool
from pgmech.spec import Spec
from pgmech.stats.estimate import Array, Estimate, Indices, Mask
from pgmech.stats.resampling import jackknifed
from pgmech.studies.lab import Lab
from pgmech.studies.protocols import BEYOND, PLAIN
from pgmech.studies.study import Findings, Study, Work
from pgmech.training.history import History, retreats
from pgmech.training.replay import Replay
from pgmech.training.replica import advance, evaluate, minibatch_gradient
from pgmech.training.state import State

ABRUPT = 3  # The most epochs from last-high to the retreat, and how long a control stays high.
OFFSETS = range(-18, 4)  # Updates from the onset.
SIGNALS = ("curvature", "lag", "grad_norm", "loss", "error")
_DISTANCE = 1e-4  # Of a central difference. Shorter, float32's rounding shows; longer, the loss's bends do.
WINDOWS, LEADS, MAIN_LEAD = (1, 3, 10), (1, 2, 5, 10), 5
BASELINE = "grad_norm"
_LABELS = {
    "curvature": "curvature / its limit",
    "lag": r"$|g|^2$ / second moment",
    "grad_norm": "gradient norm",
    "loss": "minibatch loss",
    "error": "evaluation error",
}


@dataclass(frozen=True)
class Fall:
    """Times are updates."""

    last_high: int
    retreat: int
    control: int

    @property
    def starts(self) -> tuple[int, int]:
        return self.last_high + OFFSETS[0], self.control + OFFSETS[0]


def falls_of(spec: Spec, history: History) -> list[Fall]:
    """The abrupt retreats that have a control."""
    updates, span, found = history["update"], ABRUPT * spec.updates_per_epoch, []
    for event in retreats(history, spec.thresholds):
        start, end = int(updates[event.last_high]), int(updates[event.retreat])
        accuracy = trained_accuracy(history, spec.thresholds.curve)
        control = control_time(accuracy, updates, start, span, spec.thresholds)
        if end - start <= span and control is not None and min(start, control) + OFFSETS[0] > 0:
            found.append(Fall(start, end, control))
    return found


def signals_at(spec: Spec, state: State) -> list[float]:
    """The first four `SIGNALS`, on the next minibatch, whose gradient is g and whose Hessian is H.

    With Adam's P = √v̂ + ε and d = P⁻¹g, the curvature is dᵀHd / gᵀd, given as a share of its limit. That is
    the Rayleigh quotient along the gradient of the matrix whose top eigenvalue the sharpness probe finds. The
    lag is |g|² / Σv̂.

    Hd is a central difference of the engine's gradients, which is ten times faster than an exact product.
    """

    def at(shift: Array | float) -> tuple[float, Array]:
        shifted = replace(state, weights=(state.weights + shift).astype(spec.dtype))
        loss, gradient = minibatch_gradient(spec, shifted)
        return loss, gradient.astype(np.float64)

    loss, gradient = at(0)
    second_moment = state.moments["exp_avg_sq"].astype(np.float64) / (1 - spec.beta2**state.update)
    direction = gradient / (np.sqrt(second_moment) + spec.eps)
    step = _DISTANCE / np.linalg.norm(direction)
    product = (at(step * direction)[1] - at(-step * direction)[1]) / (2 * step)
    curvature, square = float(direction @ product / (gradient @ direction)), float(gradient @ gradient)
    limit = Stepping(spec.lr, True, spec.beta1, state.update, None, 0).threshold
    assert limit
    return [curvature / limit, square / float(second_moment.sum()), square**0.5, loss]


def run_ups(order: Replay, falls: list[Fall]) -> Array:
    """`[fall, the fall or its control, offset, signal]`. `order` gives the states at the falls' `starts`."""
    spec, states = order.spec, {state.update: state for state in order.states()}

    def state_at(update: int) -> State:
        if update not in states:
            states[update] = advance(spec, state_at(update - 1), update)[0]
            order.witness.check(spec, update, states[update].digest)
        return states[update]

    @cache
    def accuracy_at(update: int) -> float:
        return float(evaluate(spec, state_at(update))[spec.thresholds.curve][0])

    def around(anchor: int) -> list[list[float]]:
        updates = [anchor + offset for offset in OFFSETS]
        return [[*signals_at(spec, state_at(update)), 1 - accuracy_at(update)] for update in updates]

    def pair(fall: Fall) -> list[list[list[float]]]:
        backwards = range(fall.retreat - 1, fall.last_high - 1, -1)
        onset = next(update for update in backwards if accuracy_at(update) >= spec.thresholds.reach)
        return [around(onset), around(fall.control + onset % spec.updates_per_epoch)]

    return np.array(list(map(pair, falls)))


@dataclass(frozen=True)
class RunUps:
    seeds: Indices  # `[fall]`
    signals: Array  # `[fall, the fall or its control, offset, signal]`

    def of(self, chosen: Mask) -> "RunUps":
        return RunUps(self.seeds[chosen], self.signals[chosen])

    def before(self, signal: str, window: int, lead: int) -> Array:
        """`[fall, the fall or its control, update]`. At lead 1 the window ends at the onset itself."""
        end = OFFSETS.index(1 - lead) + 1
        return self.signals[:, :, end - window : end, SIGNALS.index(signal)]

    def wins(self, signal: str, window: int, lead: int) -> Array:
        """`[fall, control]`: whether the fall scores higher, a tie counting half. Its mean is the AUC."""
        falls, controls = np.log(self.before(signal, window, lead).clip(min=1e-12)).mean(2).T
        return np.asarray((1 + np.sign(falls[:, None] - controls)) / 2)

    def over_seeds(self, values: Array) -> Estimate:
        """The mean of `[fall]` or `[fall, control]`, with an interval from leaving out each seed."""

        def mean(kept: Mask) -> float:
            return float((values[kept] if values.ndim == 1 else values[np.ix_(kept, kept)]).mean())

        return jackknifed(mean, self.seeds)


def scores(tuning: RunUps, test: RunUps) -> pd.DataFrame:
    rows = []
    for lead in LEADS:
        chosen = {
            name: max(WINDOWS, key=lambda size: tuning.wins(name, size, lead).mean()) for name in SIGNALS
        }
        wins = {name: test.wins(name, size, lead) for name, size in chosen.items()}
        rows += [
            {"lead": lead, "signal": name, "window": size}
            | test.over_seeds(wins[name]).within(0, 1).columns("auc", se=False)
            | test.over_seeds(wins[name] - wins[BASELINE]).columns("over_grad_norm", se=False)
            for name, size in chosen.items()
        ]
    return pd.DataFrame(rows)


def _of_quiet(test: RunUps, windows: Mapping[str, int], reach: float) -> str:
    """The scores at the main lead, on the pairs whose accuracy has shown nothing by then."""
    quiet = test.of(np.asarray((1 - test.before("error", max(WINDOWS), MAIN_LEAD) >= reach).all((1, 2))))
    opening = f"In {len(quiet.seeds)} of the scored pairs, accuracy is still high throughout by then"
    if not len(quiet.seeds):
        return f"{opening}."
    curvature, norm = (
        stated(quiet.over_seeds(quiet.wins(name, windows[name], MAIN_LEAD)).within(0, 1))
        for name in ("curvature", BASELINE)
    )
    return f"{opening}. There the curvature has an AUC of {curvature}, and the norm {norm}."


def _sentences(every: RunUps, test: RunUps, table: pd.DataFrame, total: int, reach: float) -> list[str]:
    rows = {(row["lead"], row["signal"]): row for row in table.to_dict("records")}

    def auc(lead: int, signal: str, key: str = "auc") -> Estimate:
        return Estimate(rows[lead, signal][key], ci=rows[lead, signal][f"{key}_ci"])

    gain = auc(MAIN_LEAD, "curvature", "over_grad_norm")
    verdict = {1: "It warns better", -1: "It warns worse", 0: "The data can't tell whether it warns better"}
    passed = np.asarray((every.before("curvature", max(WINDOWS), 1) > 1).any(2), np.float64)
    falls, controls = (percent(every.over_seeds(one).within(0, 1)) for one in passed.T)
    return [
        f"Of {total} retreats, {len(every.seeds)} are abrupt and have a control. The scores are of "
        f"{len(test.seeds)} of these, in {len(set(test.seeds))} seeds that were not tuned on.",
        f"{MAIN_LEAD} updates ahead, the curvature along the gradient tells a fall from a control with an "
        f"AUC of {stated(auc(MAIN_LEAD, 'curvature'))}, and the gradient's norm with "
        f"{stated(auc(MAIN_LEAD, BASELINE))}. Chance gives 0.5. "
        f"{verdict[side(gain)]} than the norm: the difference is {stated(gain)}.",
        f"At that lead the second moment's lag has an AUC of {stated(auc(MAIN_LEAD, 'lag'))}, the "
        f"minibatch's loss {stated(auc(MAIN_LEAD, 'loss'))}, and the evaluation error "
        f"{stated(auc(MAIN_LEAD, 'error'))}.",
        _of_quiet(test, {name: rows[MAIN_LEAD, name]["window"] for name in SIGNALS}, reach),
        f"The curvature's AUC is {stated(auc(LEADS[0], 'curvature'))} at a lead of {LEADS[0]}, and "
        f"{stated(auc(LEADS[-1], 'curvature'))} at {LEADS[-1]}.",
        f"In the last {max(WINDOWS)} updates it passes its stability limit before {falls} of the falls, and "
        f"{controls} of the controls.",
    ]


def _figure(every: RunUps, table: pd.DataFrame) -> Figure:
    figure, (*courses, areas) = style.panels(1, 3, height=2.8, title="Before a fall: medians and quartiles")
    for axis, name in zip(courses, ("curvature", BASELINE), strict=True):
        for k, (label, regime) in enumerate([("fall", "retreat"), ("control", "stable")]):
            low, middle, high = np.quantile(every.signals[:, k, :, SIGNALS.index(name)], [0.25, 0.5, 0.75], 0)
            colour = style.REGIME_COLOURS[regime]
            axis.plot(OFFSETS, middle, color=colour, label=label if axis is courses[0] else None)
            axis.fill_between(OFFSETS, low, high, color=colour, alpha=0.15, lw=0)
        axis.axvline(0, color=style.LIGHT_GREY, lw=0.8, zorder=0)
        axis.set(xlabel="updates from the onset", ylabel=_LABELS[name])
    courses[1].set_yscale("log")
    colours = style.BLACK, style.PURPLE, style.BLUE, style.ORANGE, style.GREY
    for k, (name, colour) in enumerate(zip(SIGNALS, colours, strict=True)):
        own, places = table[table["signal"] == name], np.arange(len(LEADS)) + 0.13 * (k - 2)
        areas.plot(places, own["auc"], "o", color=colour, ms=3, label=_LABELS[name])
        areas.vlines(
            places, *np.array([one or (np.nan, np.nan) for one in own["auc_ci"]]).T, color=colour, lw=0.8
        )
    areas.axhline(0.5, color=style.LIGHT_GREY, lw=0.8, zorder=0)
    areas.set_xticks(range(len(LEADS)), map(str, LEADS))
    areas.set(xlabel="lead in updates", ylabel="AUC on the other seeds")
    style.legend_below(figure, ncols=4)
    return figure


def measure(lab: Lab) -> RunUps:
    every = ((one, falls_of(one.replica.trained, one.history)) for one in lab.cell(PLAIN).members)
    members = [(one, falls) for one, falls in every if falls]
    calls = (
        (one.replica.replay(update for fall in falls for update in fall.starts), falls)
        for one, falls in members
    )
    found, progress = {}, lab.progress(PLAIN)
    with open_pool(lab.jobs, lab.scheduler, tasks=len(members) or 1) as pool:
        for place, signals in pool.map(run_ups, calls):
            found[place] = signals
            progress(len(found), len(members), "replaying")
    seeds = np.array([one.seed for one, falls in members for _ in falls], np.intp)
    return RunUps(seeds, np.array([pair for place in sorted(found) for pair in found[place]]))


def _read(lab: Lab) -> Findings:
    members, every = lab.cell(PLAIN).members, measure(lab)
    is_tuning = every.seeds < len(members) // 2
    if is_tuning.all() or not is_tuning.any():
        return Findings({}, sentences=["One half of the seeds has no abrupt retreat with a control."])
    test = every.of(~is_tuning)
    table = scores(every.of(is_tuning), test)
    index = pd.MultiIndex.from_product(
        [range(len(every.seeds)), ["fall", "control"], OFFSETS], names=["number", "kind", "offset"]
    )
    signals = pd.DataFrame(every.signals.reshape(-1, len(SIGNALS)), index, list(SIGNALS)).reset_index()
    signals.insert(0, "seed", every.seeds[signals["number"]])
    total = sum(len(retreats(one.history)) for one in members)
    sentences = _sentences(every, test, table, total, lab.cell(PLAIN).spec.thresholds.reach)
    return Findings(
        {},
        {"Foresight": partial(_figure, every, table)},
        {"scores": table},
        {"signals": signals},
        sentences=sentences,
    )


STUDY = Study("foresight", BEYOND, "Can a retreat be foreseen?", [PLAIN], _read, [Work(PLAIN, replays=0.8)])
