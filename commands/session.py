"""What every command shares: `--store` and its like, progress on stderr, results on stdout."""

from __future__ import annotations

import json
import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pgmech.plugins.loading import load
from pgmech.progress import Progress, is_watched, progress_bar, say, silent
from pgmech.text import command_line, without_passwords

if TYPE_CHECKING:
    from pgmech.results.report import Report

F = TypeVar("F", bound=Callable[..., Any])

_LINE_SECONDS = 5, 60  # Between progress lines that go to a file: at first, and at most.


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != ()}


class _Notes(logging.Handler):
    """The library's notes, each once."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        if message not in self._said:
            self._said.add(message)
            say(message)


class Session:
    def __init__(self) -> None:
        self.store: str | None = None
        self.project: str | None = None
        self.json = self.debug = self.full = self.quiet = False
        self.plugins: list[str] = []
        self.when_stopped = ""
        self.notes = _Notes()
        self._printed: list[str] = []

    @property
    def location(self) -> dict[str, Any]:
        """The keywords that choose the store."""
        return {"store": self.store, "project": self.project}

    def load(self, plugins: Iterable[str]) -> None:
        """The last one wins a name, also if it was given before. `probe` asks twice for the same ones."""
        sources = list(plugins)
        if sources and sources != self.plugins[-len(sources) :]:
            for source in sources:
                load(source)
            self.plugins += sources

    def resumable(self, new: bool = False) -> None:
        """Say how to go on, should the command be stopped."""
        self.when_stopped = f"The same command{', without --new,' if new else ''} resumes from the last save."
        if new:
            self.when_stopped += " A finished run keeps its place until its repeat has finished."

    def emit(self, report: Report) -> None:
        """Print a report, less what `preview` has printed of it."""
        if self.json:
            from pgmech.results.report import jsonable

            logged = {"analysis_run_id": report.run_id} if report.run_id else {}
            click.echo(json.dumps(jsonable({**report.values, **logged}), allow_nan=False))
        else:
            self._print(report, final=True)
        sys.stdout.flush()

    def preview(self, report: Report) -> None:
        """Print the findings and tables that are known while the rest is still being worked out."""
        if not self.json:
            self._print(report, final=False)

    def _print(self, report: Report, *, final: bool) -> None:
        from pgmech.results.tables import report_parts

        width = max(40, shutil.get_terminal_size().columns)
        (title, *findings), tables, notes = report_parts(report, width, full=self.full)
        if final and report.main is not None and not self.full:
            notes = f"{notes}\n--full prints every table and note.".strip()
        findings = [finding for finding in findings if finding not in self._printed]
        for part in [title, "\n".join(findings), *tables, notes if final else ""]:
            if part and part not in self._printed:
                click.echo(f"\n{part}" if self._printed else part)
                self._printed.append(part)
        self._printed += findings

    def run(self, label: str, function: Callable[..., Any], /, *names: Any, **options: Any) -> Any:
        """Call a function of the API under a progress bar, print its report, and give its result."""
        with self.progress(label) as progress:
            result = function(*names, **self.location, progress=progress, **given(options))
        self.emit(result.report)
        return result

    def command_line(self, command: str, *names: str, options: Iterable[str] = ()) -> str:
        """A command with this one's store, project and plugins."""
        shared = ["--store", without_passwords(self.store)] if self.store else []
        shared += [] if self.project is None else ["--project", self.project]
        shared += [word for source in self.plugins for word in ("--plugin", source)]
        return command_line(command, *names, options=[*options, *shared])

    def suggest(self, *lines: str) -> None:
        """Print the next commands to try, each from `command_line`."""
        if not self.json:
            click.echo("\n  ".join(["\nNext:", *lines]), err=True)

    def progress(self, label: str) -> AbstractContextManager[Progress]:
        """A bar on a terminal, and otherwise a plain line now and then."""
        if self.quiet:
            return nullcontext(silent)
        return progress_bar(label) if is_watched() else nullcontext(_progress_lines(label))


def _progress_lines(label: str) -> Progress:
    start: tuple[float, float] | None = None
    due = 0.0

    def report(done: float, total: float, detail: str) -> None:
        nonlocal start, due
        now = time.monotonic()
        if start is None:
            start, due = (now, done), now + _LINE_SECONDS[0]
        elif now >= due and done < total:
            elapsed, advanced = now - start[0], done - start[1]
            due = now + min(elapsed, _LINE_SECONDS[1])
            parts = [f"{label}: {done / total:.0%}", detail]
            if advanced >= total / 100:  # Before that, starting up would swamp the estimate.
                parts.append(f"{timedelta(seconds=round((total - done) * elapsed / advanced))} left")
            say(", ".join(filter(None, parts)))

    return report


def _remember(context: click.Context, option: click.Parameter, value: Any) -> None:
    if option.name == "plugin":
        context.ensure_object(Session).load(value)
    elif value not in (None, False):
        setattr(context.ensure_object(Session), str(option.name), value)


def shared_options(function: F) -> F:
    """They work before and after the subcommand."""
    options: dict[str, dict[str, Any]] = {
        "--debug": {"is_flag": True, "help": "Show the traceback of an error."},
        "--json": {"is_flag": True, "help": "Print one JSON document."},
        "--full": {"is_flag": True, "help": "Print every table and note, not only the main ones."},
        "--quiet": {"is_flag": True, "help": "Show no progress."},
        "--plugin": {
            "metavar": "FILE",
            "multiple": True,
            "help": "A Python file with your own tasks, models or probes. Default: $PGMECH_PLUGINS.",
        },
        "--project": {
            "metavar": "NAME",
            "help": "Keeps your runs apart from others' in a shared store. Default: $PGMECH_PROJECT.",
        },
        "--store": {
            "metavar": "FOLDER|URI",
            "help": "Default: $PGMECH_STORE, else $MLFLOW_TRACKING_URI, else ./pgmech-store.",
        },
    }
    for name, details in options.items():
        function = click.option(
            name, expose_value=False, callback=_remember, is_eager=name == "--debug", **details
        )(function)
    return function


def with_session(function: Callable[..., Any]) -> Callable[..., Any]:
    """The innermost decorator of a command: adds the shared options, and passes the `Session` first."""
    return shared_options(click.make_pass_decorator(Session, ensure=True)(function))
