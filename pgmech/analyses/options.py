"""Options that several commands share. Each function gives a field for an `Options` class."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgmech.files import check_folder, user_path
from pgmech.options import (
    ASSIGNMENTS,
    SWITCH,
    TEXT,
    WORDS,
    Rule,
    flag,
    option,
    plain,
    several,
    whole,
    whole_numbers,
    word,
)
from pgmech.spec import MAX_SEED

Epochs = str | float | Iterable[str | float]
Where = Mapping[str, Any] | None

MAX_REPLICAS = 100_000


def _epochs(name: str, value: Any) -> str:
    """As text. What it names depends on the run, so `resolve_epochs` does the rest of the check."""
    parts = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    return ",".join(str(plain(part)).strip().lower() for part in parts)


def _folder(name: str, value: Any) -> Path:
    folder = user_path(value, flag(name))
    check_folder(folder)
    return folder


EPOCHS = Rule(_epochs)
PATH = Rule(lambda name, value: user_path(value, flag(name)))
SEEDS = replace(whole_numbers(0, MAX_SEED - 1, most=MAX_REPLICAS), metavar="0-99,200")


def epoch_option(help: str = "Observe at this earlier epoch.") -> Any:
    return option(None, EPOCHS, help)


def where_option() -> Any:
    return option(None, ASSIGNMENTS, "Only these cells of a sweep.")


def by_option() -> Any:
    return option((), several(WORDS), "Order a sweep's cells by this option.", metavar="OPTION")


def new_option(help: str = "Train afresh, even if the store has the spec.") -> Any:
    return option(False, SWITCH, help, logged=False)


def device_option(help: str = "Where the probe runs.") -> Any:
    return option("cpu", word("cpu", "cuda"), help, logged=False)


def jobs_option() -> Any:
    return option(None, whole(1, 4096), "Worker processes.", shown="every allowed core", logged=False)


def scheduler_option() -> Any:
    return option(None, TEXT, "Run on this Dask cluster.", metavar="ADDRESS", logged=False)


def out_option() -> Any:
    help = "Also write the tables as CSV, and figures as PNG and PDF."
    return option(None, Rule(_folder), help, metavar="DIR", logged=False)
