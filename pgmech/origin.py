"""What a result records so that it can be made again: the command or call being answered, and versions."""

import os
import platform
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import pgmech
from pgmech.text import without_passwords

_command: ContextVar[str | None] = ContextVar("command", default=None)


@cache
def versions() -> dict[str, str]:
    """Those of pgmech, Python and the libraries that its numbers depend on."""
    from importlib import metadata  # Here, since --help imports this module.

    names = ("torch", "numba", "llvmlite", "numpy", "scipy", "mlflow")
    own = {"pgmech": pgmech.__version__, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in names}


def current_command() -> str | None:
    return _command.get()


@contextmanager
def answering(command: str) -> Iterator[None]:
    """Note the user's command for the length of a `with` block. Calls that it makes in turn don't count."""
    token = _command.set(_command.get() or command)
    try:
        yield
    finally:
        _command.reset(token)


class _Source(reprlib.Repr):
    """Writes an argument as Python source. An array or a module can only be described."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = self.maxset = self.maxdict = self.maxstring = 10_000

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, str | os.PathLike):
            return repr(without_passwords(os.fsdecode(x)))
        if getattr(x, "ndim", 0):
            small = x.ndim == 1 and len(x) <= 100
            return repr(x.tolist()) if small else f"<array of shape {tuple(x.shape)}>"
        if hasattr(x, "tolist"):
            return repr(x.tolist())
        if isinstance(x, list | tuple | set | dict):
            return super().repr1(x, level)
        return repr(x) if isinstance(x, int | float | range | None) else f"<{type(x).__name__}>"


def call_text(function: str, names: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    """A call as the user could type it.

    >>> call_text("geometry", ["main"], {"window": "tail", "store": "https://me:secret@lab"})
    "pgmech.geometry('main', window='tail', store='https://lab')"
    """
    source = _Source().repr
    arguments = [*map(source, names), *(f"{key}={source(value)}" for key, value in keywords.items())]
    return f"pgmech.{function}({', '.join(arguments)})"
