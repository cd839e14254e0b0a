"""The options of `zoom`."""

from dataclasses import dataclass
from pathlib import Path

from pgmech.analyses.options import jobs_option, out_option
from pgmech.errors import UsageError
from pgmech.options import SWITCH, Options, group, option, whole
from pgmech.spec import MAX_UPDATES
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds

MAX_WINDOW = 20_000  # Updates.


@dataclass(frozen=True, kw_only=True)
class ZoomOptions(Options):
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
    before: int = option(20, whole(0, MAX_UPDATES), "Updates to show before the last high evaluation.")
    after: int = option(10, whole(0, MAX_UPDATES), "Updates to show after the first low evaluation.")
    sharpness: bool = option(
        False, SWITCH, "Also measure preconditioned sharpness, which takes seconds a point."
    )
    every: int | None = option(
        None,
        whole(1, MAX_WINDOW),
        "With --sharpness: at every K-th update.",
        metavar="K",
        shown="5",
        logged=False,
    )
    jobs: int | None = jobs_option()
    out: Path | None = out_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every is not None and not self.sharpness:
            raise UsageError("--every applies only with --sharpness.")
