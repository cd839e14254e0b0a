"""The options of `crossover`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pgmech.analyses.options import (
    SEEDS,
    Epochs,
    Where,
    epoch_option,
    jobs_option,
    out_option,
    scheduler_option,
    where_option,
)
from pgmech.errors import UsageError
from pgmech.options import SWITCH, WORDS, Options, option, several
from pgmech.settings import TRAINING_KEYWORDS
from pgmech.thresholds import LEVEL

# The paper's settings of `train`, for Sec. 3.1's scans and for the small training sets of Sec. 3.5.
SCAN = {"epochs": 120, "eval_inputs": "draws:1000:777", "track_train": True, "keep": "last"}
SMALL_DATA = {"updates": 4000, "eval_inputs": "heldout", "eval_every": "coarse", "keep": "last"}
_SET_BY_THE_SCAN = ("keep", "seeding", "train_size", "init_seed", "order_seed", "track_train")
_SHOWN = {
    "epochs": "120",
    "updates": "4000 with --tail",
    "eval_inputs": "draws:1000:777; heldout with --tail",
    "eval_every": "epoch; coarse with --tail",
}
SCAN_SETTINGS = {
    name: replace(one, shown=_SHOWN.get(name, one.shown))
    for name, one in TRAINING_KEYWORDS.items()
    if name not in _SET_BY_THE_SCAN
}


@dataclass(frozen=True, kw_only=True)
class CrossoverOptions(Options):
    sizes: Sequence[str] | None = option(
        None,
        several(WORDS, commas=True),
        "Train a scan at these training-set sizes first.",
        metavar="N,N,...",
        logged=False,
    )
    seeds: Sequence[int] | None = option(
        None, SEEDS, "Its runs at each size.", shown="0-19; 0-5 with --tail", logged=False
    )
    tail: bool = option(False, SWITCH, "Measure Fig. 5 instead, on one shared training set for each size.")
    reach: float | None = option(None, LEVEL, "Block accuracy that counts as success.", shown="the runs' own")
    epoch: Epochs | None = epoch_option("Observe the runs at this earlier epoch.")
    where: Where = where_option()
    jobs: int | None = jobs_option()
    scheduler: str | None = scheduler_option()
    out: Path | None = out_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tail and self.reach is not None:
            raise UsageError("--reach has no effect with --tail. Drop one of them.")
        if str(self.epoch).startswith(("peak", "last-high", "re")):
            raise UsageError(f"--epoch {self.epoch} would select the runs by their success. Give a number.")
