"""The options of `ensemble`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pgmech.analyses.options import (
    NEW_NAME,
    SEEDS,
    Where,
    jobs_option,
    new_option,
    out_option,
    scheduler_option,
)
from pgmech.errors import UsageError
from pgmech.options import ASSIGNMENTS, REQUIRED, SWITCH, Options, option
from pgmech.settings import TRAINING_KEYWORDS, parse_option

REPLICA_SETTINGS = TRAINING_KEYWORDS | {"keep": replace(TRAINING_KEYWORDS["keep"], default="events")}


def parse_vary(vary: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The distinct values of each varied option. They may be given as a list, text with commas, or one."""
    axes: dict[str, list[Any]] = {}
    for name, values in vary.items():
        if isinstance(values, str):
            values = values.split(",")
        listed = values if isinstance(values, Iterable) else [values]
        for key, value in (parse_option(name, item) for item in listed):
            axes[key] = list(dict.fromkeys([*axes.get(key, []), value]))
    if len(axes) < len(vary):
        raise UsageError("Each --vary needs an option of its own, and at least one value.")
    return axes


@dataclass(frozen=True, kw_only=True)
class EnsembleOptions(Options):
    seeds: Sequence[int] = option(REQUIRED, SEEDS, "One replica for each.", positional=True)
    name: str | None = option(
        None, NEW_NAME, "The ensemble's name.", shown="L12-N1280, and a digest of what else differs"
    )
    vary: Where = option(None, ASSIGNMENTS, "Sweep an option; repeat for a grid.", metavar="OPTION=A,B")
    own_data: bool = option(
        False, SWITCH, "Give each replica its own training set, from --data-seed plus its seed."
    )
    new: bool = new_option()
    jobs: int | None = jobs_option()
    scheduler: str | None = scheduler_option()
    out: Path | None = out_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "vary", parse_vary(self.vary or {}))
