"""The options of the errors probe."""

from dataclasses import dataclass

from pgmech.options import TEXT, option
from pgmech.probes.options import ProbeOptions


@dataclass(frozen=True)
class ErrorsOptions(ProbeOptions, kind="errors"):
    """Which inputs fail: block accuracy by group, and the best cut."""

    inputs = ("all", "heldout")

    group_by: str | None = option(
        None, TEXT, "One of the task's groups, or `label`.", shown="the task's first", metavar="NAME"
    )
