"""The options of `runs`, `copy`, `delete` and `ui`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pgmech.analyses.options import SEEDS, Where, where_option
from pgmech.errors import UsageError
from pgmech.options import REQUIRED, SWITCH, TEXT, Options, Rule, as_name, option, whole


@dataclass(frozen=True, kw_only=True)
class RunsOptions(Options):
    ensemble: str | None = option(None, Rule(as_name), "Only this ensemble's replicas.", metavar="NAME")


def _store(name: str, value: Any) -> Any:
    if not value:
        raise UsageError("--to needs a folder or a URI.")
    return value


@dataclass(frozen=True, kw_only=True)
class CopyOptions(Options):
    to: Any = option(
        REQUIRED,
        Rule(_store),
        "The other store. It is made if need be.",
        metavar="FOLDER|URI",
    )
    to_project: str | None = option(
        None, TEXT, "The project there.", metavar="NAME", shown="the same as here"
    )


@dataclass(frozen=True, kw_only=True)
class DeleteOptions(Options):
    seeds: Sequence[int] | None = option(None, SEEDS, "Only these seeds of an ensemble.")
    where: Where = where_option()
    dry_run: bool = option(False, SWITCH, "Say what would go, and remove nothing.")
    yes: bool = option(False, SWITCH, "Don't ask first.")


@dataclass(frozen=True, kw_only=True)
class UiOptions(Options):
    port: int = option(5000, whole(0, 65535), "If it is busy, a free one is taken.")
