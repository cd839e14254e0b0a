"""The commands' options, apart from the analyses so that `--help` need not import those.

This file has the ones that several commands share. Each function gives a field for an `Options` class.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgmech.errors import UsageError
from pgmech.files import check_folder, user_path
from pgmech.options import (
    ASSIGNMENTS,
    SWITCH,
    TEXT,
    WORDS,
    Rule,
    as_name,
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
# What a keyword of a public function may be. Each also takes the command line's text.
Words = str | Iterable[str]
Numbers = int | str | Iterable[int]
Span = str | Iterable[float]
Assignments = Mapping[str, Any] | Words

MAX_REPLICAS = 100_000
MAX_NAME = 120
INPUTS = "heldout|train|eval|all|draws:N:SEED"
_EPOCH_FORMS = r"last|(peak|last-high|retreat|recovery)(:\d+)?|u?\d[\d.:-]*"


def unreadable_epoch(text: str) -> UsageError:
    return UsageError(
        f"Can't read the epoch {text!r}. Give a number, a range such as 100-150:5, or last, peak, last-high, "
        "retreat or recovery (retreat:2 for the second retreat)."
    )


def _epochs(name: str, value: Any) -> str:
    """As text. What it names depends on the run, so `resolve_epochs` does the rest of the check."""
    parts = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    texts = [text.strip().lower() for text in ",".join(str(plain(part)) for part in parts).split(",")]
    for text in texts:
        if not re.fullmatch(_EPOCH_FORMS, text):
            raise unreadable_epoch(text)
    return ",".join(texts)


def _folder(name: str, value: Any) -> Path:
    folder = user_path(value, flag(name))
    check_folder(folder)
    return folder


def _new_name(option: str, value: Any) -> str:
    name = as_name(option, value)
    if not name.strip() or len(name) > MAX_NAME or not name.isprintable():
        raise UsageError(f"--name must be 1 to {MAX_NAME} printable characters, not {name[:MAX_NAME]!r}.")
    return name


NEW_NAME = Rule(_new_name)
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
