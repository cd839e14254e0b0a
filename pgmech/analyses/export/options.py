"""The options of `export` and `load_model`."""

from dataclasses import dataclass
from pathlib import Path

from pgmech.analyses.options import EPOCHS, PATH, Epochs, Where, jobs_option, where_option
from pgmech.errors import UsageError
from pgmech.files import check_folder
from pgmech.options import REQUIRED, Options, group, option
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds

_EPOCH_HELP = "A number, or last, peak, last-high, retreat or recovery."


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    out: Path = option(REQUIRED, PATH, "Its ending says what to write.", metavar="FILE", positional=True)
    epoch: Epochs = option("last", EPOCHS, _EPOCH_HELP)
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
    where: Where = where_option()
    jobs: int | None = jobs_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out.suffix.lower() not in (".pt", ".pth", ".safetensors", ".csv", ".npz"):
            raise UsageError(f"--out must end in .pt, .safetensors, .csv or .npz; not {self.out.name!r}.")
        check_folder(self.out.parent)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    epoch: Epochs = option("last", EPOCHS, _EPOCH_HELP, positional=True)
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
