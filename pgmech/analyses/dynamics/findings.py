"""What `dynamics` says first. The sentences that need no replay come before those that do."""

from collections.abc import Iterator, Sequence

import numpy as np

from pgmech.analyses.dynamics.cell import CellDynamics
from pgmech.analyses.dynamics.maths.alignment import FITTED, Aligned
from pgmech.analyses.dynamics.notes import evaluated_span
from pgmech.results.wording import MOST_FINDINGS, at_most, share, side, stated, with_interval
from pgmech.stats.estimate import Estimate, mean_of
from pgmech.stats.replica_means import Mean
from pgmech.text import counted

_LOOK_BACK = 20  # Epochs before the first crossing, as in Sec. 3.2.


def dynamics_findings(results: Sequence[CellDynamics]) -> list[str]:
    if len(results) > 1:
        sentences = [f"In {result.cell.label}, {_counts(result)}" for result in results]
        return at_most(sentences, "The summary has {} more cells, and no difference between cells is tested.")
    [result] = results
    parts = (_delay, _hidden_progress, _overconfidence, _frontier, _fragmentation, _forgetting)
    return [_counts(result), *(sentence for part in parts for sentence in part(result))][:MOST_FINDINGS]


def _mean(mean: Mean, *bounds: float) -> Estimate:
    return with_interval(mean.estimate(), int(mean.n), *bounds)


def _counts(result: CellDynamics) -> str:
    total, reach = len(result.cell.members), result.settings.thresholds.reach
    reached, fell = (len(aligned.origins) if aligned else 0 for aligned in (result.crossing, result.retreat))
    first = (
        f"{reached:,} of {counted(total, 'replica')} reached a block accuracy of {reach:g}: "
        f"{share(reached, total)}"
    )
    return f"{first}. Of these, {fell:,} retreated: {share(fell, reached)}." if reached else f"{first}."


def _nearest(aligned: Aligned, updates: float) -> int:
    return int(np.abs(aligned.tau - updates).argmin())


def _delay(result: CellDynamics) -> Iterator[str]:
    if not (fit := result.fit):
        return

    def epochs(updates: list[int]) -> str:
        mean = mean_of(np.array(updates) / result.cell.spec.updates_per_epoch)
        return stated(with_interval(mean, len(updates)))

    unseen = fit.mean("heldout_block_acc")[0]
    name, accuracy = ("on unseen inputs", unseen) if unseen.n else ("otherwise", fit.mean("block_acc")[0])
    text = (
        f"{counted(len(fit.origins), 'replica')} fitted {FITTED:.0%} of the training set, at epoch "
        f"{epochs(list(fit.origins.values()))}, with a block accuracy {name} of "
        f"{stated(_mean(accuracy, 0, 1))}."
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
    block, bit = (stated(_mean(aligned.mean(name)[row], 0, 1)) for name in ("block_acc", "bit_acc"))
    if spec.positions == 1:
        yield f"{when}, the accuracy is {block}, over {counted(aligned.n[row], 'replica')}."
        return
    yield (
        f"{when}, block accuracy is {block} and bit accuracy {bit}, over "
        f"{counted(aligned.n[row], 'replica')}."
    )


def _overconfidence(result: CellDynamics) -> Iterator[str]:
    if result.retreat:
        name, when = "after_crossing_low", "in retreat"
    elif span := evaluated_span(result):
        name, when = "span", f"at epochs {span[0]:g} to {span[1]:g}"
    else:
        return
    mean = result.gap[name].delta_n
    gap = _mean(mean)
    claim = {
        1: f"Replicas {when} are more confident than they are right",
        -1: f"Replicas {when} are less confident than they are right",
        0: f"The data can't tell whether replicas {when} are overconfident",
    }[side(gap)]
    yield f"{claim}: Δ_N = {stated(gap)} over {counted(int(mean.n), 'replica')}."


def _frontier(result: CellDynamics) -> Iterator[str]:
    aligned = result.retreat
    if not aligned or result.cell.spec.positions == 1 or (row := _nearest(aligned, 0)) == 0:
        return
    frontier = aligned.group_frontier("m_by_position")
    before, after = (
        stated(_mean(frontier[place], 0, result.cell.spec.positions)) for place in (row - 1, row)
    )
    yield (
        f"At the first retreat the rule holds up to position {after}, over "
        f"{counted(aligned.n[row], 'replica')}; "
        f"an evaluation earlier, up to {before}, over {aligned.n[row - 1]:,}."
    )


def _fragmentation(result: CellDynamics) -> Iterator[str]:
    if not (outputs := result.outputs) or not outputs.shared or len(outputs.seeds) < 2:
        return
    window, curves = next(iter(outputs.overlaps.items()))
    yield (
        f"At epoch {result.cell.spec.epoch(outputs.times[-1]):g}, the gap between the replicas' overlap with "
        f"themselves and with each other is χ_SG = {stated(_mean(curves['chi_sg'][-1], 0))}, over "
        f"{len(outputs.seeds):,} (positions: {window})."
    )


def _forgetting(result: CellDynamics) -> Iterator[str]:
    if not (outputs := result.outputs):
        return
    window, two_time = list(outputs.two_time.items())[-1]
    memory, epoch = two_time.by_regime.get("retreat"), result.cell.spec.epoch
    if not memory or not memory.cross_pairs or not memory.pairs[1:].any():
        return
    over = f"over {counted(int(memory.cross.n), 'replica')} (positions: {window})"
    if memory.decay_lag is None:
        longest = epoch(two_time.lags[memory.pairs > 0][-1])
        yield (
            f"The data can't tell when a replica in retreat forgets its own outputs: not within {longest:g} "
            f"epochs, {over}."
        )
        return
    low, high = (None if end is None else epoch(end) for end in memory.decay_lag_ci or (None, None))
    lag = stated(Estimate(epoch(memory.decay_lag), ci=(low, high)))
    yield f"After {lag} epochs, a replica in retreat is no more like its past self than like another, {over}."
