"""The options of `branch`."""

from dataclasses import dataclass, replace
from pathlib import Path

from pgmech.analyses.options import (
    EPOCHS,
    Epochs,
    Where,
    jobs_option,
    new_option,
    out_option,
    scheduler_option,
    where_option,
)
from pgmech.options import SWITCH, Options, group, option, whole
from pgmech.settings import TRAINING_OPTIONS
from pgmech.spec import BRANCH_SETTINGS, KEEP, MAX_UPDATES
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds

# These have no default, since they stay as they are unless given.
CHANGES = {name: replace(TRAINING_OPTIONS[name], default=None, shown=None) for name in BRANCH_SETTINGS}


@dataclass(frozen=True, kw_only=True)
class BranchOptions(Options):
    epoch: Epochs = option(
        "last-high", EPOCHS, "Where to branch: such as 110, u1105, last or last-high:2.", positional=True
    )
    horizon: int = option(10, whole(1, MAX_UPDATES), "Epochs that each branch trains for.")
    reshuffles: int | None = option(
        None, whole(1, 10_000), "N branches, each with a minibatch order of its own.", metavar="N"
    )
    control: bool = option(True, SWITCH, "Also branch from a matched stable epoch.")
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
    where: Where = where_option()
    keep: str = option("last", KEEP, "Checkpoints to store.", logged=False)
    new: bool = new_option("Train afresh, even if the store has these branches.")
    jobs: int | None = jobs_option()
    scheduler: str | None = scheduler_option()
    out: Path | None = out_option()
