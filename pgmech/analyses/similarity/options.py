"""The options of `similarity`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pgmech.analyses.geometry.options import class_option
from pgmech.analyses.options import (
    Epochs,
    Where,
    by_option,
    epoch_option,
    jobs_option,
    out_option,
    where_option,
)
from pgmech.analyses.probing.options import INPUTS
from pgmech.options import WORDS, Options, group, option, whole
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds


@dataclass(frozen=True, kw_only=True)
class SimilarityOptions(Options):
    endpoint_class: Sequence[str] = class_option()
    epoch: Epochs | None = epoch_option()
    inputs: str = option("eval", WORDS, "Whose hidden states are compared.", metavar=INPUTS)
    pairs: int = option(
        300, whole(1, 10**7), "Use about this many pairs at most, with every replica in equally many."
    )
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
    where: Where = where_option()
    by: Sequence[str] = by_option()
    jobs: int | None = jobs_option()
    out: Path | None = out_option()
