"""What `compare` says first."""

from collections import defaultdict
from collections.abc import Sequence

from pgmech.analyses.compare.maths import RATE_LEVEL, SHARE_LEVEL, Difference
from pgmech.analyses.events.maths import ArmRecord
from pgmech.results.wording import negligible, side, stated
from pgmech.text import counted

_MOST_NAMED = 5
_SMALL_RATIO, _SMALL_SHARE = 0.1, 0.02  # A rate within 10% of another, or a share within 2 points.


def _listed(parts: Sequence[str]) -> str:
    rest = len(parts) - _MOST_NAMED
    return "; ".join([*parts[:_MOST_NAMED], f"and {rest} more"] if rest > 0 else parts)


def _rate_verdict(one: Difference, adjusted: str) -> tuple[int, str, str]:
    """The sentence's place among the findings, its opening, and this arm's part in it."""
    name, ratio = one.baseline.name, one.rate_ratio
    if one.p_adjusted is None:
        return 4, "There is no rate ratio, and so no sign of safety", f"for {one.arm.name}, {ratio.reason}"
    assert ratio.ci
    size = f"at least {ratio.ci[0]:.2g}" if ratio.value is None else stated(ratio)
    part, by = f"{one.arm.name} {size}, p = {one.p_adjusted:.2g}", f"by these rate ratios{adjusted}"
    if negligible(ratio, _SMALL_RATIO, 1):
        return 2, f"The rate of retreat is within {_SMALL_RATIO:.0%} of that in {name}, {by}", part
    if one.p_adjusted >= RATE_LEVEL:
        return 3, f"The data can't tell the rate of retreat from that in {name}, {by}", part
    if side(ratio, 1) < 0:
        return 0, f"Retreats are rarer than in {name}, {by}", part
    return 1, f"Retreats are more frequent than in {name}, {by}", part


def _share_verdict(one: Difference) -> tuple[int, str, str] | None:
    arm, name, difference = one.arm, one.baseline.name, one.share_learned
    counts = f"{arm.learned.sum():,} of {arm.n_replicas:,} learn"
    if one.share_p_adjusted is None or one.share_p_adjusted >= SHARE_LEVEL:
        if not side(difference):
            return None
        opening = f"There are too few seeds to tell the share that learns from that of {name}"
        return 7, opening, f"in {arm.name}, {counts}"
    part = f"{arm.name} {stated(difference, scale=100)}, where {counts}"
    if negligible(difference, _SMALL_SHARE):
        opening = (
            f"The share that learns is within {100 * _SMALL_SHARE:g} percentage points of that of {name}"
        )
        return 6, opening, part
    return 5, f"The share that learns differs from that of {name}, in percentage points", part


def compare_findings(baseline: ArmRecord, found: Sequence[Difference], unit: str) -> list[str]:
    """`unit` is what the time at risk is counted in."""
    events = baseline.retreats
    opening = (
        f"In {baseline.name}, {baseline.learned.sum():,} of {counted(baseline.n_replicas, 'replica')} learn"
    )
    if events.exposure.any():
        opening += (
            f", and then retreat {stated(events.rate, scale=1000)} times in 1,000 {unit}s at risk "
            f"({counted(int(events.counts.sum()), 'retreat')})"
        )
    sentences = [f"{opening}."]
    arms = [baseline, *(one.arm for one in found)]
    failures = [f"{arm.n_failed:,} of {arm.n_replicas:,} in {arm.name}" for arm in arms if arm.n_failed]
    if failures:
        sentences.append(f"Some replicas diverged or failed: {_listed(failures)}.")

    tested = sum(one.p_adjusted is not None for one in found)
    adjusted = f" (Holm's p over {tested} arms)" if tested > 1 else ""
    verdicts = [*(_rate_verdict(one, adjusted) for one in found), *filter(None, map(_share_verdict, found))]
    parts = defaultdict(list)
    for _, lead, part in sorted(verdicts, key=lambda verdict: verdict[0]):
        parts[lead].append(part)
    return sentences + [f"{lead}: {_listed(some)}." for lead, some in parts.items()]
