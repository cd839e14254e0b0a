"""What `compare` says first."""

from collections.abc import Callable, Sequence

from pgmech.analyses.compare.maths import ArmRecord, Difference
from pgmech.results.wording import side, stated
from pgmech.stats.estimate import Estimate
from pgmech.text import counted

LEVEL = 0.05
_MOST_NAMED = 5


def ratio_text(ratio: Estimate) -> str:
    if ratio.value is None:
        assert ratio.ci
        return f"at least {ratio.ci[0]:.2g}"
    return stated(ratio)


def _listed(chosen: Sequence[Difference], text: Callable[[Difference], str]) -> str:
    parts = [text(one) for one in chosen[:_MOST_NAMED]]
    return "; ".join(parts + [f"and {len(chosen) - _MOST_NAMED} more"] * (len(chosen) > _MOST_NAMED))


def _with_p(one: Difference) -> str:
    return f"{one.arm.name} {ratio_text(one.rate_ratio)}, p = {one.p_adjusted:.2g}"


def _ruled_out(one: Difference) -> str:
    if side(one.rate_ratio, 1):
        return f"{_with_p(one)}, whose interval leaves out 1 only if it is taken alone"
    low, high = one.rate_ratio.ci or (None, None)
    bounds = [f"{word} {end:.3g}" for word, end in (("below", low), ("above", high)) if end]
    value = "" if one.rate_ratio.value is None else f" {one.rate_ratio.value:.3g},"
    return f"{one.arm.name}{value} ruling out {' and '.join(bounds)}"


def _learning(one: Difference) -> str:
    return f"{one.arm.name} {stated(one.share_learned, scale=100)}"


def compare_findings(baseline: ArmRecord, found: Sequence[Difference], unit: str) -> list[str]:
    """`unit` is what the time at risk is counted in."""
    name, events = baseline.name, baseline.retreats
    opening = (
        f"In {name}, {baseline.learned.sum():,} of {counted(int(baseline.present.sum()), 'replica')} learn"
    )
    if events.exposure.any():
        opening += (
            f", and then retreat {stated(events.rate, scale=1000)} times in 1,000 {unit}s at risk "
            f"({counted(int(events.counts.sum()), 'retreat')})"
        )
    tested = [one for one in found if one.p_adjusted is not None]
    shown = [one for one in tested if (one.p_adjusted or 0) < LEVEL]
    adjusted = f" (Holm's p over {len(tested)} arms)" if len(tested) > 1 else ""
    groups: list[tuple[str, Sequence[Difference], Callable[[Difference], str]]] = [
        (
            f"Retreats are rarer than in {name}, by these rate ratios{adjusted}",
            [one for one in shown if side(one.rate_ratio, 1) < 0],
            _with_p,
        ),
        (
            f"Retreats are more frequent than in {name}, by these rate ratios{adjusted}",
            [one for one in shown if side(one.rate_ratio, 1) > 0],
            _with_p,
        ),
        (
            f"The data can't tell these rate ratios to {name} from 1{adjusted}",
            [one for one in tested if (one.p_adjusted or 0) >= LEVEL],
            _ruled_out,
        ),
        (
            "There is no rate ratio, and so no sign of safety",
            [one for one in found if one.p_adjusted is None],
            lambda one: f"for {one.arm.name}, {one.rate_ratio.reason}",
        ),
        (
            f"The share that learns differs from that of {name}, in percentage points",
            [one for one in found if side(one.share_learned)],
            _learning,
        ),
    ]
    return [f"{opening}.", *(f"{lead}: {_listed(chosen, text)}." for lead, chosen, text in groups if chosen)]
