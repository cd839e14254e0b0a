"""What `events` says first. Each function reads rows of its summary."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pgmech.results.wording import at_most, share, stated
from pgmech.stats.estimate import Estimate
from pgmech.text import counted
from pgmech.thresholds import PAPER_THRESHOLDS, Thresholds

Row = Mapping[str, Any]


def levels_note(levels: Mapping[str, Thresholds]) -> str:
    """What counts as a retreat in the first of these sets, and in each that differs from it."""

    def fall(one: Thresholds) -> str:
        return f"{one.curve_name} falls from at least {one.reach:g} to below {one.fall:g}."

    first = next(iter(levels.values()), PAPER_THRESHOLDS)
    others = [f"In {name}, the {fall(one)}" for name, one in levels.items() if one != first]
    return " ".join([f"In a retreat, the {fall(first)}", *others])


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
    count, total, failed = row["replicas_retreated"], row["replicas"], row["n_failed"]
    if total == 1:
        text = f"the one run has {counted(row['retreats'], 'retreat')}"
    else:
        text = f"{count:,} of {total:,} replicas retreated: {share(count, total)}"
    return f"{text}. Training failed in {failed:,} of {total:,}" if failed else text


def _stated(row: Row, name: str, scale: float = 1) -> str:
    return stated(Estimate(row[name], ci=row[f"{name}_ci"]), scale=scale)


def _of_one(row: Row, unit: str) -> Iterator[str]:
    count, exposure = row["retreats"], row["updates_at_risk"]
    opening = _retreated(row)
    yield f"{opening[0].upper()}{opening[1:]}."
    if not exposure:
        yield "No replica trained on after learning the rule, so the rate of retreat is unknown."
        return
    yield (
        f"A replica that has the rule retreats {_stated(row, 'rate_per_update', scale=1000)} times in 1,000 "
        f"{unit}s, from {counted(count, 'retreat')} in {counted(exposure, unit)}."
    )
    over = f"over {counted(count, 'retreat')}, {row['open']:,} of them still open"
    if row["median_duration"] is not None:
        yield f"The median retreat lasts {_stated(row, 'median_duration')} epochs, {over}."
    elif count:
        yield f"The data can't tell how long the median retreat lasts, {over}: the runs end too soon."
