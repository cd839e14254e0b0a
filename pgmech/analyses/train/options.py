"""The options of `train`."""

from dataclasses import dataclass

from pgmech.analyses.options import NEW_NAME, new_option
from pgmech.options import Options, option, whole
from pgmech.spec import MAX_SEED


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    seed: int = option(0, whole(0, MAX_SEED - 1), "Which replica.", positional=True)
    name: str | None = option(None, NEW_NAME, "The run's name.", shown="seed-N, and what else differs")
    new: bool = new_option()
    threads: int | None = option(
        None, whole(1, 256), "Cores for the simd engine; the bits are the same.", shown="up to 4"
    )
