"""What `dynamics` says first. The sentences that need no replay come before those that do."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.dynamics.cell import CellDynamics
from pgmech.analyses.dynamics.maths.alignment import FITTED, Aligned
from pgmech.analyses.dynamics.maths.nishimori import GapPool
from pgmech.analyses.dynamics.maths.two_time import RegimeMemory
from pgmech.analyses.dynamics.notes import evaluated_span
from pgmech.results.wording import MOST_FINDINGS, at_most, negligible, share, side, stated
from pgmech.stats.estimate import SMALL_DELTA_N, Estimate
from pgmech.stats.intervals import mean_of
from pgmech.stats.resampling import Mean
from pgmech.text import counted

_LOOK_BACK = 20  # Epochs before the first crossing, as in Sec. 3.2.


def dynamics_findings(results: Sequence[CellDynamics]) -> list[str]:
    if len(results) > 1:
        sentences = [f"In {result.cell.label}, {_counts(result)}" for result in results]
        return at_most(sentences, "The summary has {} more cells, and no difference between cells is tested.")
    [result] = results
    parts = (_delay, _hidden_progress, _overconfidence, _frontier, _fragmentation, _forgetting)
    return [_counts(result), *(sentence for part in parts for sentence in part(result))][:MOST_FINDINGS]


def _accuracy(mean: Mean) -> str:
    return stated(mean.estimate().within(0, 1))


def _counts(result: CellDynamics) -> str:
    total, thresholds = len(result.cell.members), result.settings.thresholds
    reached, fell = (len(aligned.origins) if aligned else 0 for aligned in (result.crossing, result.retreat))
    first = (
        f"{reached:,} of {counted(total, 'replica')} reached a {thresholds.curve_name} of "
        f"{thresholds.reach:g}: {share(reached, total)}"
    )
    return f"{first}. Of these, {fell:,} retreated: {share(fell, reached)}." if reached else f"{first}."


def _nearest(aligned: Aligned, updates: float) -> int:
    return int(np.abs(aligned.tau - updates).argmin())


def _delay(result: CellDynamics) -> Iterator[str]:
    if not (fit := result.fit):
        return

    def epochs(updates: list[int]) -> str:
        return stated(mean_of(np.array(updates) / result.cell.spec.updates_per_epoch))

    unseen = fit.mean("heldout_block_acc")[0]
    name, accuracy = ("on unseen inputs", unseen) if unseen.n else ("otherwise", fit.mean("block_acc")[0])
    text = (
        f"{counted(len(fit.origins), 'replica')} fitted {FITTED:.0%} of the training set, at epoch "
        f"{epochs(list(fit.origins.values()))}, with a block accuracy {name} of "
        f"{_accuracy(accuracy)}."
    )
    crossings = result.crossing.origins if result.crossing else {}
    if delays := [crossings[i] - update for i, update in fit.origins.items() if i in crossings]:
        text += (
            f" From then to reaching {result.settings.thresholds.reach:g} took {epochs(delays)} epochs, over "
            f"{len(delays):,}."
        )
    yield text


def _hidden_progress(result: CellDynamics) -> Iterator[str]:
    spec, aligned = result.cell.spec, result.crossing or result.over_time
    # Where only the slowest replicas have been trained at all, their mean would mislead.
    earliest = aligned.tau[(aligned.rows > 0).all(0)].min(initial=0)
    row = _nearest(aligned, max(-_LOOK_BACK * spec.updates_per_epoch, earliest)) if result.crossing else -1
    epochs = spec.epoch(abs(aligned.tau[row]))
    if result.crossing and not epochs:
        return
    when = (
        f"{epochs:g} epoch{'s' * (epochs != 1)} before they first reach it"
        if result.crossing
        else f"At epoch {epochs:g}"
    )
    thresholds, over = result.settings.thresholds, f"over {counted(aligned.n[row], 'replica')}"
    block, bit = (_accuracy(aligned.mean(name)[row]) for name in (thresholds.curve, "bit_acc"))
    if spec.positions == 1:
        yield f"{when}, the {thresholds.curve_name.replace('block ', '')} is {block}, {over}."
    else:
        yield f"{when}, {thresholds.curve_name} is {block} and bit accuracy {bit}, {over}."


def _overconfidence(result: CellDynamics) -> Iterator[str]:
    if result.retreat:
        name, when = "after_crossing_low", "in retreat"
    elif span := evaluated_span(result):
        name, when = "span", f"at epochs {span[0]:g} to {span[1]:g}"
    else:
        return
    n_inputs = len(result.cell.members[0].replica.evaluation_set()["labels"])
    yield confidence_finding(result.gap[name], n_inputs, when)


def confidence_finding(pool: GapPool, n_inputs: int, when: str) -> str:
    gap = pool.overconfidence(n_inputs)
    if negligible(gap, SMALL_DELTA_N):
        claim = f"Replicas {when} are as confident as they are right, to within {SMALL_DELTA_N:g}"
    else:
        claim = {
            1: f"Replicas {when} are more confident than they are right",
            -1: f"Replicas {when} are less confident than they are right",
            0: f"The data can't tell whether replicas {when} are overconfident",
        }[side(gap)]
    over = f"over {counted(int(pool.delta_n.n), 'replica')} and {counted(n_inputs, 'input')}"
    return f"{claim}: Δ_N = {stated(gap)} {over}."


def _frontier(result: CellDynamics) -> Iterator[str]:
    aligned = result.retreat
    if not aligned or result.cell.spec.positions == 1 or (row := _nearest(aligned, 0)) == 0:
        return
    before, after = (stated(aligned.frontier_at("m_by_position", place)) for place in (row - 1, row))
    yield (
        f"At the first retreat the rule holds up to position {after}, over "
        f"{counted(aligned.n[row], 'replica')}; "
        f"an evaluation earlier, up to {before}, over {aligned.n[row - 1]:,}."
    )


def _fragmentation(result: CellDynamics) -> Iterator[str]:
    if not (outputs := result.outputs) or not outputs.shared or len(outputs.seeds) < 2:
        return
    window = next(iter(outputs.overlaps))
    yield (
        f"At epoch {result.cell.spec.epoch(outputs.times[-1]):g}, the gap between the replicas' overlap with "
        f"themselves and with each other is χ_SG = {stated(outputs.last_gap(window))}, over "
        f"{len(outputs.seeds):,} (positions: {window})."
    )


def _forgetting(result: CellDynamics) -> Iterator[str]:
    if not (outputs := result.outputs):
        return
    window, two_time = list(outputs.two_time.items())[-1]
    memory = two_time.by_regime.get("retreat")
    if memory and memory.cross_pairs and memory.pairs[1:].any():
        yield f"{memory_finding(memory, two_time.lags, result.cell.spec.epoch)} (positions: {window})."


def memory_finding(memory: RegimeMemory, lags: NDArray[np.int64], epoch: Callable[[int], float]) -> str:
    over = f"over {counted(int(memory.cross.n), 'replica')}"
    low, high = memory.decay_lag_ci or (0, None)
    if memory.decay_lag and low and high:
        lag = stated(Estimate(epoch(memory.decay_lag), ci=(epoch(low), epoch(high))))
        claim = "a replica in retreat is no more like its past self than like another"
        return f"After {lag} epochs, {claim}, {over}"
    shown = np.flatnonzero((memory.pairs > 0) & (lags > 0) & (lags < (np.inf if low is None else low)))
    if not len(shown):
        return f"The data can't tell when a replica in retreat forgets its own outputs, {over}"
    last = shown[-1]
    cosines = f"{memory.overlap.value[last]:.2f} and {float(memory.cross.value):.2f}"
    return (
        f"At a lag of {epoch(lags[last]):g} epochs, a replica in retreat is still more like its past self "
        f"than like another, with cosines of {cosines}. The data can't tell when that ends, {over}"
    )
