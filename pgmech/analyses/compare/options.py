"""The options of `compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pgmech.analyses.options import Epochs, Where, by_option, epoch_option, out_option, where_option
from pgmech.options import TEXT, Options, group, option
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    against: str | None = option(
        None, TEXT, "The baseline: an arm, a cell or an ensemble.", shown="the first", metavar="NAME"
    )
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
    epoch: Epochs | None = epoch_option()
    where: Where = where_option()
    by: Sequence[str] = by_option()
    out: Path | None = out_option()
