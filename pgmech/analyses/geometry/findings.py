"""A geometry result in plain sentences, each with its interval and its count of replicas."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from pgmech.analyses.geometry.maths.analysis import Geometry
from pgmech.analyses.geometry.maths.answers import SPREADS, InputGroup
from pgmech.analyses.geometry.maths.comparison import Average
from pgmech.results.wording import MOST_FINDINGS, percent, side, stated, with_interval
from pgmech.stats.estimate import TOLERANCE, Estimate
from pgmech.text import counted

# χ_SG is a variance, so its sign is no finding. Its size is: below this share of q_self we call it small.
SMALL_GAP = 0.1
LEVEL = 0.05
# A Student interval knows nothing of a quantity's range, so it is cut to these.
_RANGES = {
    **dict.fromkeys(("chi_sg", "gap_residual", *SPREADS), (0.0, math.inf)),
    **dict.fromkeys(("bit_acc", "residual_share", "r2_tree", "q_self", "disagreement"), (0.0, 1.0)),
    **dict.fromkeys(("m", "q_cross", "error_consistency"), (-1.0, 1.0)),
}


def _bounded(name: str, estimate: Estimate, count: int) -> Estimate:
    found = with_interval(estimate, count)
    low, high = found.ci or (None, None)
    if low is None or high is None or name not in _RANGES:
        return found
    least, most = _RANGES[name]
    return replace(found, ci=(max(low, least), min(high, most)))


def interval_of(one: Geometry, name: str) -> Estimate:
    """An estimate with the bootstrap's interval or, where there is none, Student's."""
    return _bounded(name, one.estimates[name], one.n_replicas)


def _over(one: Geometry) -> str:
    return f"over {counted(one.n_replicas, 'replica')}"


def _agreement(one: Geometry) -> Iterator[str]:
    if one.chi_sg is None:
        yield "One replica has none to be compared with, so the data can't tell how replicas differ."
    elif one.chi_sg == 0:
        yield f"The {one.n_replicas:,} replicas give the same outputs: χ_SG = 0."
    else:
        gap = interval_of(one, "chi_sg")
        small = side(gap, SMALL_GAP * one.q_self) < 0
        how = "with each other nearly as well as" if small else "less with each other than"
        yield (
            f"Replicas agree {how} with themselves: χ_SG = {stated(gap)} {_over(one)}, "
            f"where q_self = {stated(interval_of(one, 'q_self'))}."
        )


def _confidence(one: Geometry) -> Iterator[str]:
    gap = interval_of(one, "delta_n")
    right = f"{percent(interval_of(one, 'bit_acc'))} of outputs are right, {_over(one)}"
    if abs(one.q_self - 1) < TOLERANCE:  # Hard answers have no confidence to judge.
        yield f"{right}."
        return
    verdicts = {
        1: "On these inputs they are more confident than right",
        -1: "On these inputs they are less confident than right",
        0: "The data can't tell their confidence from their accuracy",
    }
    verdict = verdicts[side(gap)] if gap.ci else "Confidence exceeds accuracy by"
    yield f"{verdict}{':' if gap.ci else ''} Δ_N = {stated(gap)}; {right}."


def _errors(one: Geometry) -> Iterator[str]:
    if not one.chi_sg:
        return
    differ = f"differently on {percent(interval_of(one, 'disagreement'))} of outputs"
    if one.error_consistency is None:
        yield f"Two replicas answer {differ}, {_over(one)}."
        return
    kappa = interval_of(one, "error_consistency")
    verdicts = {
        1: "They are wrong in the same places more often than chance",
        -1: "They are wrong in the same places less often than chance",
        0: "The data can't tell whether they share their errors",
    }
    yield f"{verdicts[side(kappa)]}: κ = {stated(kappa)} {_over(one)}. Two of them answer {differ}."


def _groups(one: Geometry) -> Iterator[str]:
    """The extremes are picked after the fact, so this describes and tests nothing."""

    def told(row: InputGroup, name: str, write: Callable[[Estimate], str]) -> str:
        estimate = _bounded(name, row.estimates[name], one.n_replicas)
        return f"{write(estimate)} in group {row.group} ({counted(row.n_inputs, 'input')})"

    rows = one.by_group or []
    worst = min(rows, key=lambda row: row.bit_acc)
    text = f"Of {len(rows):,} groups, the lowest accuracy is {told(worst, 'bit_acc', percent)}"
    if one.chi_sg:
        text += f", and the largest χ_SG is {told(max(rows, key=lambda row: row.chi_sg), 'chi_sg', stated)}"
    yield f"{text}, {_over(one)}."


def _spread(one: Geometry) -> Iterator[str]:
    if one.accuracy_sd and one.accuracy_sd_real is not None:
        whole, _, real = (percent(interval_of(one, name)) for name in SPREADS)
        yield (
            f"Accuracy has a standard deviation of {whole} {_over(one)}. Without the luck of these inputs, "
            f"{real} would remain."
        )


def _residual(one: Geometry) -> Iterator[str]:
    if one.chi_sg:
        apart = "overall or at a position" if one.window[0] < one.window[1] else "overall"
        yield (
            f"Of χ_SG, {stated(interval_of(one, 'gap_residual'))} {_over(one)} depends on the input, and "
            f"not on how good each replica is {apart} (the residual gap)."
        )


def _tree(one: Geometry) -> Iterator[str]:
    references = (one.controls.entry_permutation, one.controls.row_centred)
    nulls = [found.r2_tree for found in references if found and found.r2_tree]
    if one.r2_tree is None or not one.chi_sg:
        return
    count = one.n_with_residual
    fit = f"R²_tree = {stated(_bounded('r2_tree', one.estimates['r2_tree'], count))} over {count:,} replicas"
    if len(nulls) < len(references):
        yield f"A tree fits their similarities with {fit}; that was not tested against shuffles."
        return
    harder = max(nulls, key=lambda null: (null.p_value, null.mean))
    against = f"against {harder.mean:.2f} shuffled (p = {harder.p_value:.2g})"
    if harder.p_value <= LEVEL:
        yield f"Their similarities fit a tree better than shuffled ones do: {fit}, {against}."
    else:
        yield f"The data can't tell their tree from that of shuffled similarities: {fit}, {against}."


def set_findings(one: Geometry) -> list[str]:
    by_input = _groups if len(one.by_group or ()) > 1 else _spread
    parts = (_agreement, _confidence, _errors, by_input, _residual, _tree)
    return [sentence for part in parts for sentence in part(one)]


def _span(sets: Sequence[Geometry], label: str, estimate_of: Callable[[Geometry], Estimate]) -> Iterator[str]:
    """The lowest and the highest set. That is a description: sets may share replicas, and none is tested."""
    found = [
        (estimate.value, f"{stated(estimate)} in set {number} ({counted(one.n_replicas, 'replica')})")
        for number, one in enumerate(sets, 1)
        if (estimate := estimate_of(one)).value is not None
    ]
    found.sort(key=lambda pair: pair[0] or 0.0)
    if len(found) == 1:
        yield f"{label} is {found[0][1]}."
    elif found:
        yield f"{label} runs from {found[0][1]} to {found[-1][1]}."


def comparison_findings(sets: Sequence[Geometry], averages: Sequence[Average]) -> list[str]:
    def matched_fit(one: Geometry) -> Estimate:
        found = one.matched.estimates["r2_tree"] if one.matched else Estimate(None)
        return _bounded("r2_tree", found, one.n_with_residual)

    count = sets[0].settings.matched
    sentences = [
        *_span(sets, "The disagreement χ_SG", lambda one: interval_of(one, "chi_sg")),
        *_span(sets, "The overconfidence Δ_N", lambda one: interval_of(one, "delta_n")),
        *_span(sets, "The residual gap", lambda one: interval_of(one, "gap_residual")),
        *_span(sets, f"On subsets of {count} replicas, the tree's fit R²_tree", matched_fit),
    ]
    if len(averages) == 1 and averages[0].chi_sg is not None:
        [mean] = averages
        gap = _bounded("chi_sg", mean.estimates["chi_sg"], mean.n_training_sets)
        sentences.append(f"Averaged over {mean.n_training_sets} training sets, χ_SG = {stated(gap)}.")
    untested = ["Each interval is one set's own: no difference between sets was tested."] * (len(sets) > 1)
    return sentences[: MOST_FINDINGS - 1] + untested
