"""The options of `probe`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pgmech.analyses.options import (
    EPOCHS,
    Epochs,
    Where,
    by_option,
    device_option,
    jobs_option,
    out_option,
    scheduler_option,
    where_option,
)
from pgmech.options import TEXT, WORDS, Option, Options, group, option
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds

INPUTS = "heldout|train|eval|all|draws:N:SEED"
# Not among the options below, since with a module the same keyword takes an array.
NAMED_INPUTS = Option("inputs", None, WORDS, "What to probe on.", metavar=INPUTS, shown="the probe's")


@dataclass(frozen=True, kw_only=True)
class ProbingOptions(Options):
    """Those that every kind of probe has."""

    epoch: Epochs | None = option(
        None, EPOCHS, "Such as 150, 100-150:5 or peak,retreat.", shown="last", positional=True
    )
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
    where: Where = where_option()
    by: Sequence[str] = by_option()
    device: str = device_option()
    jobs: int | None = jobs_option()
    scheduler: str | None = scheduler_option()
    out: Path | None = out_option()
    key: str | None = option(None, TEXT, "Which weights, in a file that holds several sets.", logged=False)
