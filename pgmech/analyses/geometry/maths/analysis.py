"""All of Sec. 4 and App. C for one set of replicas, and the average over training sets (Sec. 5.4)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pgmech.analyses.geometry.maths.amplitudes import InputGroup, by_group, extremes
from pgmech.analyses.geometry.maths.controls import (
    IndependentNoise,
    Persistence,
    Reference,
    Shuffle,
    SplitHalf,
    independent_noise,
    permute_centred_rows,
    permute_entries,
    persistence,
    reference,
    split_half,
)
from pgmech.analyses.geometry.maths.interpretation import answer_notes, mismatch_warnings, notes, regime
from pgmech.analyses.geometry.maths.summary import SetNumbers, SetSummary, summarize, within_ranges
from pgmech.analyses.options.predictions import PAPER_MATCHED, SetOptions
from pgmech.observables.choices import class_label, window_of
from pgmech.observables.memorization import Memorization, memorization
from pgmech.observables.overlaps import TREE_STATISTICS, Observables, frontier
from pgmech.predictions.decomposition import Decomposition, canonical_order, decompose, position_gaps
from pgmech.predictions.options import MAX_OUTPUTS, MAX_REPLICAS
from pgmech.predictions.predictions import AccuracyHistory, Predictions
from pgmech.stats.estimate import Array, Estimate, Indices, Measured, Undefined, attempt, parts
from pgmech.stats.intervals import mean_of
from pgmech.text import counted
from pgmech.thresholds import Thresholds

# A set smaller than this does not lower the matched count of the others: a few points always fit a tree.
MIN_COMMON_COUNT = 8

# A tree's fit depends on the replica count, so it is averaged only at the matched one.
COUNT_DEPENDENT = ("r_coph", "r2_tree")


@dataclass(frozen=True)
class Controls:
    """The checks of Secs. 4.2 and 4.3. One that can't be made is None, and `undefined` says why."""

    entry_permutation: Reference | None
    row_centred: Reference | None
    independent_noise: IndependentNoise | None  # Ours, on which the tree's finding rests.
    split_half: SplitHalf | None  # The first half of the inputs against the second.
    random_split_half: SplitHalf | None
    other_thresholds: SetSummary | None
    persistence: Persistence | None
    unseen_inputs: SetSummary | None
    undefined: dict[str, str]


@dataclass(frozen=True)
class Geometry(SetSummary):
    """The selected set's summary, and what else the paper reports about it."""

    name: str
    reading: str  # How the input was read, before any replicas or inputs were selected.
    n_classes: int
    settings: SetOptions
    epoch: float | None
    inputs: str
    n_unseen_inputs: int | None
    n_positions: int
    seeds: Indices  # In the order of the replica axis of every array here.
    classes: dict[str, int] | None  # Table C1's counts, of all replicas before any are selected.
    regime: str | None
    regime_rule: str | None
    # These four span every position, whatever the window.
    by_position: Observables[Array]
    position_gaps: Array | None
    frontier_depths: Array | None
    mean_profiles: Array = field(repr=False)  # μ [replica, position]
    by_group: list[InputGroup] | None
    extreme_groups: dict[str, InputGroup] | None
    filtered: SetSummary | None  # After the norm filter, as in Fig. 7.
    tail: SetSummary | None  # As in Table C3: on the tail, or on the window if one was chosen.
    memorization: Memorization | None
    controls: Controls
    notes: list[str]
    warnings: list[str]

    @property
    def endpoint_class(self) -> str:
        return self.settings.endpoint_class

    @property
    def label(self) -> str:
        name = self.endpoint_class
        chosen = counted(self.n_replicas, "replica") + ("" if name == "all" else f" in {class_label(name)}")
        when = "" if self.epoch is None else f" at epoch {self.epoch:g}"
        where = ", positions {} to {}".format(*self.window) if self.n_positions > 1 else ""
        return f"{self.name}: {chosen}{when}{where}"


def select(predictions: Predictions, name: str, thresholds: Thresholds) -> Indices:
    """The places of the replicas in the class `name`. Raises `Undefined` for none, or for too many."""
    chosen = predictions.members(name, thresholds)
    if len(chosen) > MAX_REPLICAS:
        raise Undefined(f"{len(chosen):,} replicas are past the limit of {MAX_REPLICAS:,}; give fewer")
    size = len(chosen) * predictions.labels.size
    if predictions.n_classes > 2 and predictions.form != "predictions":
        size *= predictions.n_classes
    if size > MAX_OUTPUTS:
        raise Undefined(
            f"{size:,} outputs are past the limit of {MAX_OUTPUTS:,}; use fewer inputs or replicas"
        )
    return chosen


class _Set:
    """The selected replicas' outputs on the selected inputs, and the variations on them."""

    def __init__(self, predictions: Predictions, settings: SetOptions) -> None:
        self.predictions, self.settings = predictions, settings
        self.window = window_of(settings.window, predictions.n_positions)
        self.chosen = select(predictions, settings.endpoint_class, settings.thresholds)
        self.inputs = predictions.unseen_inputs() if settings.unseen_only else slice(None)
        self.outputs = predictions.outputs(self.chosen).take(inputs=self.inputs)
        self.seeds = predictions.seeds[self.chosen]
        self.summary = summarize(self.outputs, self.seeds, self.window, settings)

    def filtered(self) -> SetSummary:
        """The norm filter of Fig. 7: keep the ⌊(1 − norm_filter) R⌋ replicas with the largest W_rr."""
        count = math.floor(round((1 - self.settings.norm_filter) * len(self.seeds), 9))
        if count == len(self.seeds):
            return self.summary
        if count < 3:
            raise Undefined("the norm filter leaves fewer than 3 replicas")
        order = canonical_order(self.outputs)
        norms = self.summary.decomposition.residual.diagonal()[order]
        kept = np.sort(order[np.argsort(-norms.astype(np.float32), kind="stable")[:count]])
        return summarize(self.outputs.take(kept), self.seeds[kept], self.window, self.settings)

    def tail(self) -> SetSummary:
        if self.settings.window != "all":
            return self.summary
        if self.predictions.n_positions < 3:
            raise Undefined("fewer than 3 positions have no tail")
        tail = window_of("tail", self.predictions.n_positions)
        return summarize(self.outputs, self.seeds, tail, self.settings, control=True)

    def memorization(self) -> Memorization:
        parity = self.predictions.parity
        if parity is None:
            raise Undefined("GF(2) needs a task of known parities, and its training inputs")
        return memorization(parity.task, parity.train_inputs, parity.inputs[self.inputs], self.outputs.right)

    def by_group(self) -> tuple[list[InputGroup], dict[str, InputGroup]] | tuple[None, None]:
        if self.predictions.groups is None:
            return None, None
        outputs, groups = self.outputs.within(self.window), self.predictions.groups[self.inputs]
        rows = by_group(outputs, groups)
        return rows, extremes(outputs, groups, rows)

    @cached_property
    def similarity(self) -> Array:
        members = self.summary.tree.members if self.summary.tree else np.arange(0)
        return self.summary.decomposition.similarity(members)

    def reference(self, shuffle: Shuffle) -> Reference:
        return reference(self.similarity, shuffle, draws=self.settings.permutations, seed=self.settings.seed)

    def halves(self, inputs: Indices) -> list[Decomposition]:
        """Each half of `inputs`, decomposed by itself."""
        if len(inputs) < 4:
            raise Undefined("needs at least 4 inputs")
        outputs = self.outputs.within(self.window)
        return [decompose(outputs.take(inputs=half)) for half in np.array_split(inputs, 2)]

    @cached_property
    def random_halves(self) -> list[Decomposition]:
        return self.halves(np.random.default_rng(self.settings.seed).permutation(self.summary.n_inputs))

    def independent_noise(self) -> IndependentNoise:
        if self.settings.permutations < 2:
            raise Undefined("needs --permutations of at least 2")
        if self.summary.tree is None:
            raise Undefined("needs at least 4 replicas with a residual")
        halves = [half.take(self.summary.tree.members) for half in self.random_halves]
        return independent_noise(
            self.similarity, halves, draws=self.settings.permutations, seed=self.settings.seed
        )

    def class_history(self) -> AccuracyHistory:
        if self.settings.endpoint_class == "all" or self.predictions.history is None:
            raise Undefined("no class is selected")
        return self.predictions.history

    def other_thresholds(self) -> SetSummary:
        name, thresholds = self.settings.endpoint_class, self.settings.other_thresholds
        self.class_history()  # Raises `Undefined` if no class is selected.
        chosen = select(self.predictions, name, thresholds)
        outputs = self.predictions.outputs(chosen).take(inputs=self.inputs)
        return summarize(outputs, self.predictions.seeds[chosen], self.window, self.settings, control=True)

    def unseen_inputs(self) -> SetSummary:
        unseen = self.predictions.unseen_inputs()[self.inputs]
        if unseen.all():
            raise Undefined("every input is unseen already")
        outputs = self.outputs.take(inputs=unseen)
        return summarize(outputs, self.seeds, self.window, self.settings, control=True)

    def controls(self) -> Controls:
        why, whole, in_order = dict[str, str](), self.summary.decomposition, np.arange(self.summary.n_inputs)
        return Controls(
            attempt(why, "entry_permutation", lambda: self.reference(permute_entries)),
            attempt(why, "row_centred", lambda: self.reference(permute_centred_rows)),
            attempt(why, "independent_noise", self.independent_noise),
            attempt(why, "split_half", lambda: split_half(whole, lambda: self.halves(in_order))),
            attempt(why, "random_split_half", lambda: split_half(whole, lambda: self.random_halves)),
            attempt(why, "other_thresholds", self.other_thresholds),
            attempt(why, "persistence", lambda: persistence(self.class_history(), self.settings)),
            attempt(why, "unseen_inputs", self.unseen_inputs),
            undefined=why,
        )


def analyse(predictions: Predictions, settings: SetOptions) -> Geometry:
    """Select the replicas and inputs that `settings` ask for, and measure everything about them.

    Raises `Undefined` if the selection leaves no replicas or no inputs.
    """
    chosen = _Set(predictions, settings)
    summary, outputs, history = chosen.summary, chosen.outputs, predictions.history
    undefined, with_pairs = dict(summary.undefined), summary.n_replicas > 1
    if not with_pairs:
        undefined |= dict.fromkeys(("regime", "regime_rule", "position_gaps"), "needs at least 2 replicas")
    if history is None:
        undefined |= dict.fromkeys(("epoch", "classes"), "there is no block_acc history up to one epoch")
    if predictions.n_positions == 1:
        undefined["frontier_depths"] = "there is one position"
    if predictions.unseen is None:
        undefined["n_unseen_inputs"] = "the training inputs are not known"
    if predictions.groups is None:
        undefined |= dict.fromkeys(("by_group", "extreme_groups"), "no groups are given")
    groups, extreme_groups = chosen.by_group()
    label = rule = None
    if summary.m is not None and summary.q_self is not None and summary.chi_sg is not None:
        label, rule = regime(summary.m, summary.q_self, summary.chi_sg)
    profiles = outputs.alignment.mean(1)
    return Geometry(
        **{**vars(summary), "undefined": undefined},
        name=predictions.name,
        reading=predictions.reading,
        n_classes=predictions.n_classes,
        settings=settings,
        epoch=float(history.epochs[-1]) if history else None,
        inputs=predictions.inputs + (", unseen only" if settings.unseen_only else ""),
        n_unseen_inputs=None if predictions.unseen is None else int(predictions.unseen.sum()),
        n_positions=predictions.n_positions,
        seeds=chosen.seeds,
        classes=history.counts(settings.thresholds) if history else None,
        regime=label,
        regime_rule=rule,
        by_position=outputs.overlaps().by_position,
        position_gaps=position_gaps(outputs) if with_pairs else None,
        frontier_depths=frontier(profiles) if predictions.n_positions > 1 else None,
        mean_profiles=profiles,
        by_group=groups,
        extreme_groups=extreme_groups,
        filtered=attempt(undefined, "filtered", chosen.filtered),
        tail=attempt(undefined, "tail", chosen.tail),
        memorization=attempt(undefined, "memorization", chosen.memorization),
        controls=chosen.controls(),
        notes=[*predictions.notes, *notes(summary, settings), *answer_notes(outputs.within(chosen.window))],
        warnings=[*predictions.warnings, *mismatch_warnings(outputs)],
    )


@dataclass(frozen=True)
class Average(Measured, SetNumbers):
    """Means over n training sets, each counted once.

    The error is their standard deviation over √n, which already includes the noise from finite replicas.
    """

    name: str
    endpoint_class: str
    n_training_sets: int
    sets: list[str]

    matched_r_coph, matched_r_coph_se, matched_r_coph_ci = parts("matched_r_coph")
    matched_r2_tree, matched_r2_tree_se, matched_r2_tree_ci = parts("matched_r2_tree")
    matched_near_ultrametric, matched_near_ultrametric_se, matched_near_ultrametric_ci = parts(
        "matched_near_ultrametric"
    )


def common_count(sizes: Iterable[int]) -> int:
    """The matched count for comparing sets of these sizes: the paper's, or the smallest size if less."""
    return min(size for size in (PAPER_MATCHED, *sizes) if size >= MIN_COMMON_COUNT)


def average(name: str, sets: Sequence[Geometry]) -> Average:
    """The average of sets that differ only in their training set."""

    def over_sets(values: list[float | None]) -> Estimate:
        # Leaving out the training sets that lack a value would bias the average.
        if None in values:
            return Estimate(None, reason=f"undefined for {values.count(None)} of the training sets")
        return mean_of(np.array(values), "training sets")

    estimates = {
        key: over_sets([one.estimates[key].value for one in sets])
        for key in sets[0].estimates
        if key not in COUNT_DEPENDENT
    }
    for key in TREE_STATISTICS:
        values = [one.matched.estimates[key].value if one.matched else None for one in sets]
        estimates[f"matched_{key}"] = over_sets(values)
    return Average(
        within_ranges(estimates), name, sets[0].settings.endpoint_class, len(sets), [one.name for one in sets]
    )
