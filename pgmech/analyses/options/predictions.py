"""The options of `geometry`, `similarity`, `export` and `load_model`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pgmech.analyses.options import (
    EPOCHS,
    INPUTS,
    PATH,
    Where,
    by_option,
    epoch_option,
    jobs_option,
    out_option,
    where_option,
)
from pgmech.epochs import Epochs
from pgmech.errors import UsageError
from pgmech.files import check_folder
from pgmech.observables.classes import CLASSES, ENDPOINT_ONLY_CLASSES
from pgmech.observables.windows import WINDOW
from pgmech.options import (
    ASSIGNMENTS,
    REQUIRED,
    TEXT,
    WORDS,
    Option,
    Options,
    group,
    option,
    real,
    several,
    whole,
    word,
)
from pgmech.spec import SEED
from pgmech.thresholds import LEVEL, USUAL_THRESHOLDS, Thresholds

SELECTIONS = ("all", "memorization", *CLASSES, *(f"endpoint-{name}" for name in ENDPOINT_ONLY_CLASSES))
PAPER_MATCHED = 47

MAX_REPLICAS = 5000
MAX_OUTPUTS = 500_000_000  # Replicas × inputs × positions, × classes if there are scores for over two.
MAX_CLASSES = 100_000
MAX_GROUPS = 1000

_FORMS = word("logits", "probabilities", "log-probabilities", "predictions")
_OUTPUTS = replace(
    _FORMS, check=lambda name, value: _FORMS.check(name, str(value).replace("_", "-")).replace("-", "_")
)
# In Python these two take an array as well, so they are arguments of the function and not its options.
FILE_FLAGS = (
    Option(
        "labels", None, TEXT, "The labels. With it, the files named are the seeds of one set.", metavar="FILE"
    ),
    Option("groups", None, TEXT, "A name or number for each input, to measure each group.", metavar="FILE"),
)


def class_option() -> Any:
    return option(
        ("all",),
        several(word(*SELECTIONS), commas=True),
        "Table C1's never, stable, retreat, recovery, neither; memorization; App. A.2's endpoint-retreat, "
        "endpoint-stable, endpoint-other; or all.",
        spelling="class",
        metavar="CLASS,...",
    )


@dataclass(frozen=True)
class SetOptions(Options):
    """For one set of replicas. The three plain fields are filled in for each set, from `GeometryOptions`."""

    endpoint_class: str = "all"
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
    window: str = option("all", WINDOW, "Positions, both ends included.")
    unseen_only: bool = False
    clusters: int = option(4, whole(2, 20), "K of the tree's cut.")
    norm_filter: float = option(
        0.05, real(least=0, below=1), "Share of smallest residuals left out of Fig. 7."
    )
    matched: int = PAPER_MATCHED
    subsets: int = option(1000, whole(100, 100_000), "Subsets at the matched count.")
    bootstrap: int = option(4000, whole(0, 20_000), "Bootstrap draws; 0 for none.")
    permutations: int = option(200, whole(0, 10_000), "Draws of each permutation reference.")
    other_reach: float | None = option(
        None, LEVEL, "--reach of the thresholds control.", shown="a little above --reach; 0.9 for parity"
    )
    other_fall: float | None = option(
        None, LEVEL, "--fall of the thresholds control.", shown="a little above --fall; 0.6 for parity"
    )
    earlier_epoch: float | None = option(
        None, real(least=0), "Of the persistence control.", shown="2/3 of the epoch"
    )
    seed: int = option(0, SEED, "Of all resampling.")

    def __post_init__(self) -> None:
        super().__post_init__()
        Thresholds.given(self.other_reach, self.other_fall)  # Raises if they don't fit together.
        if 0 < self.bootstrap < 100:
            raise UsageError(
                f"--bootstrap {self.bootstrap} is too few for a 95% interval. Use 100 or more, or 0."
            )

    @property
    def other_thresholds(self) -> Thresholds:
        """Of the thresholds control, once `thresholds` are the set's own."""
        return Thresholds.given(self.other_reach, self.other_fall).over(self.thresholds.raised())


@dataclass(frozen=True, kw_only=True)
class GeometryOptions(Options):
    endpoint_class: Sequence[str] = class_option()
    inputs: str = option(
        "eval",
        WORDS,
        "eval or unseen (a part of eval); for ensembles also heldout, all, train, draws:N:SEED.",
        metavar="NAME",
    )
    epoch: Epochs | None = epoch_option("Observe an ensemble at this earlier epoch.")
    outputs: str | None = option(
        None,
        _OUTPUTS,
        "logits, probabilities, log-probabilities or predictions, if no name in a file says which.",
        metavar="KIND",
    )
    classes: int | None = option(
        None, whole(2, MAX_CLASSES), "The number of classes of hard predictions.", shown="as many as occur"
    )
    group_by: str | None = option(
        None,
        TEXT,
        "Measure each of the task's groups, such as ones; or an array or column of the file, or of --groups.",
        metavar="NAME",
    )
    where: Where = option(None, ASSIGNMENTS, "Only these cells of a sweep, or rows of a long table.")
    by: Sequence[str] = by_option()
    matched: int | None = option(
        None, whole(3, 200), "The matched replica count.", shown="47, or the smallest set's"
    )
    each_set: SetOptions = group(SetOptions())
    jobs: int | None = jobs_option()
    out: Path | None = out_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.endpoint_class:
            raise UsageError("--class needs at least one class.")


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


_EPOCH_HELP = "A number, or last, peak, last-high, retreat or recovery."


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    out: Path = option(REQUIRED, PATH, "Its ending says what to write.", metavar="FILE")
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
    epoch: Epochs = option("last", EPOCHS, _EPOCH_HELP)
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
