"""What `events` says first. Each function reads rows of its summary."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pgmech.results.wording import at_most, share, stated
from pgmech.stats.estimate import Estimate
from pgmech.text import counted

Row = Mapping[str, Any]


def event_findings(rows: Sequence[Row], unit: str) -> list[str]:
    """`unit` is what the time at risk is counted in."""
    filled = [row for row in rows if row["replicas"]]
    if len(filled) == 1:
        return list(_of_one(filled[0], unit))
    if not filled:
        return ["No replica has completed its training, so there is no retreat to count."]
    sentences = [f"In {row['set']}, {_retreated(row)}." for row in filled]
    return at_most(sentences, "The summary has {} more sets. `pgmech compare` tests their differences.")


def _retreated(row: Row) -> str:
    count, total = row["replicas_retreated"], row["replicas"]
    if total == 1:
        return f"the one run has {counted(row['retreats'], 'retreat')}"
    return f"{count:,} of {total:,} replicas retreated: {share(count, total)}"


def _by_seed(row: Row, name: str, scale: float = 1) -> tuple[str, str]:
    """A value with its interval over seeds. If there is none, with the plain one, and words that say so."""
    interval = row[f"{name}_seed_ci"]
    text = stated(Estimate(row[name], ci=interval or row[f"{name}_ci"]), scale=scale)
    return text, "" if interval else " (taking retreats as independent)"


def _of_one(row: Row, unit: str) -> Iterator[str]:
    count, exposure = row["retreats"], row["updates_at_risk"]
    opening = _retreated(row)
    yield f"{opening[0].upper()}{opening[1:]}."
    if not exposure:
        yield "No replica trained on after learning the rule, so the rate of retreat is unknown."
        return
    rate, caveat = _by_seed(row, "rate_per_update", scale=1000)
    yield (
        f"A replica that has the rule retreats {rate} times in 1,000 {unit}s, from "
        f"{counted(count, 'retreat')} in {counted(exposure, unit)}{caveat}."
    )
    over = f"over {counted(count, 'retreat')}, {row['open']:,} of them still open"
    if row["median_duration"] is not None:
        median, caveat = _by_seed(row, "median_duration")
        yield f"The median retreat lasts {median} epochs, {over}{caveat}."
    elif count:
        yield f"The data can't tell how long the median retreat lasts, {over}: the runs end too soon."
