"""What `compare` says first."""

from collections import defaultdict
from collections.abc import Sequence

from pgmech.analyses.compare.maths import RATE_LEVEL, SHARE_LEVEL, Difference
from pgmech.analyses.events.maths import ArmRecord
from pgmech.results.wording import negligible, side, stated
from pgmech.stats.estimate import SMALL_RATIO, SMALL_SHARE
from pgmech.text import counted

_MOST_NAMED = 5


def _listed(parts: Sequence[str]) -> str:
    rest = len(parts) - _MOST_NAMED
    return "; ".join([*parts[:_MOST_NAMED], f"and {rest} more"] if rest > 0 else parts)


def _rate_verdict(one: Difference, p_name: str) -> tuple[int, str, str]:
    """The sentence's place among the findings, its opening, and this arm's part in it."""
    name, ratio = one.baseline.name, one.rate_ratio
    if one.p_adjusted is None:
        return 4, "There is no rate ratio, and so no sign of safety", f"for {one.arm.name}, {ratio.reason}"
    assert ratio.ci
    size = f"at least {ratio.ci[0]:.2g}" if ratio.value is None else stated(ratio)
    part = f"{one.arm.name} has {size} times that rate ({p_name} = {one.p_adjusted:.2g})"
    if negligible(ratio, SMALL_RATIO, 1):
        return 2, f"The rate of retreat is within {SMALL_RATIO:.0%} of that in {name}", part
    if one.p_adjusted >= RATE_LEVEL:
        if side(ratio, 1):
            part += ", which may be chance among so many arms"
        return 3, f"The data can't tell whether the rate of retreat differs from that in {name}", part
    if side(ratio, 1) < 0:
        return 0, f"Retreats are rarer than in {name}", part
    return 1, f"Retreats are more frequent than in {name}", part


def _share_verdict(one: Difference) -> tuple[int, str, str] | None:
    """There is none where the interval holds 0."""
    arm, name, difference = one.arm, one.baseline.name, one.share_learned
    is_shown = one.share_p_adjusted is not None and one.share_p_adjusted < SHARE_LEVEL
    if not (is_shown or side(difference)):
        return None
    counts = f"in {arm.name}, {arm.learned.sum():,} of {arm.n_replicas:,} learn"
    part = f"{counts}, a difference of {stated(difference, scale=100)} percentage points"
    if negligible(difference, SMALL_SHARE):
        return 6, f"The share that learns is within {100 * SMALL_SHARE:g} points of that in {name}", part
    if is_shown:
        return 5, f"The share that learns differs from that in {name}", part
    return 7, f"There are too few seeds to tell the share that learns from that in {name}", counts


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
    p_name = "adjusted p" if tested > 1 else "p"
    verdicts = [*(_rate_verdict(one, p_name) for one in found), *filter(None, map(_share_verdict, found))]
    parts = defaultdict(list)
    for _, lead, part in sorted(verdicts, key=lambda verdict: verdict[0]):
        parts[lead].append(part)
    return sentences + [f"{lead}: {_listed(some)}." for lead, some in parts.items()]
