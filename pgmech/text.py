"""Small helpers for messages."""

from collections.abc import Iterable
from itertools import groupby


def spans(numbers: Iterable[float], most: int = 12) -> str:
    """`0-3, 7` for 0, 1, 2, 3, 7; cut short after `most` parts."""
    parts = []
    for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        values = [f"{value:.10g}" for _, value in run]
        parts.append(values[0] if len(values) == 1 else f"{values[0]}-{values[-1]}")
    return ", ".join(parts if len(parts) <= most else [*parts[: most - 1], "…", parts[-1]]) or "none"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """What a library's error says, without its stack of details."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
