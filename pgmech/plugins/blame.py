"""Tells a user's code from a library's, and points an error in it at their line."""

import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pgmech.errors import PgmechError, PluginError
from pgmech.text import first_line


def is_users(module: str | None, home: str | None) -> bool:
    """Whether a module is the user's: in the package of `home`, the plugin's module, or not installed."""
    package = (module or "__main__").partition(".")[0]
    if package == "pgmech":
        return False
    if package in ("__main__", (home or "").partition(".")[0]):
        return True
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    return package not in sys.stdlib_module_names and not {"site-packages", "dist-packages"} & set(folders)


def _place(error: BaseException, code: Any) -> str:
    """The last line of the user's that ran or, if torch failed in a module of theirs, where that is made."""
    if isinstance(error, SyntaxError):
        return f" at {error.filename}, line {error.lineno}"
    home = getattr(code, "__module__", code)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users(frame.f_globals.get("__name__"), home):
            return f" at {frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name}"
    own = getattr(code.__init__ if inspect.isclass(code) else code, "__code__", None)
    if own and not own.co_filename.startswith("<") and is_users(home, home):
        return f", as made at {own.co_filename}, line {own.co_firstlineno}"
    return ""


@contextmanager
def blamed(who: str, code: Any) -> Iterator[None]:
    """Turn any error into one that names `who` and the line. `code` is the plugin, or its module's name."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, PgmechError) and not isinstance(code, str):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}".removeprefix("UsageError: ")
        raise PluginError(f"{who} failed{_place(error, code)}: {cause}.") from error
