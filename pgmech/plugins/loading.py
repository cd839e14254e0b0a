"""Runs a user's code: loads their files with the modules beside them, and points errors at their lines.

Only the user names a file to be loaded. A store never does.
"""

import hashlib
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from pgmech.errors import PgmechError, PluginError, UsageError
from pgmech.files import user_path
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


_turn = threading.RLock()  # Threads share `sys.modules`.
current_neighbours: ContextVar["Neighbours | None"] = ContextVar("neighbours", default=None)


class Neighbours:
    """A folder's modules that a plain import would miss. They are in `sys.modules` only `beside` it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = {path.name.removesuffix(".py") for path in folder.glob("*")}
        self.hidden = {name for name in names if name.isidentifier() and self._is_hidden(name)}
        self._aside: dict[str, ModuleType] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Neighbours, (self._folder,)

    def _is_hidden(self, name: str) -> bool:
        """Python's own modules, and a library that is in use, keep their names."""
        if name.startswith("__") or not is_users(name, None):
            return False
        own = PathFinder.find_spec(name, [str(self._folder)])
        plain = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
        if own is None or plain is None:
            return own is not None
        if own.origin:
            return not plain.origin or Path(plain.origin).resolve() != Path(own.origin).resolve()
        # A folder without `__init__.py` gives way to any true module, as it does in Python.
        return not plain.origin and list(plain.submodule_search_locations or ()) != [str(self._folder / name)]

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        found = PathFinder.find_spec(name, [str(self._folder)]) if name in self.hidden else None
        if found and not found.origin:  # Python would widen it to such folders on all of `sys.path`.
            found.submodule_search_locations = [str(self._folder / name)]
        return found

    def swap(self) -> None:
        """Put its modules in the place of the others of their names, or take them out again."""
        loaded = list(sys.modules) if any(name in sys.modules for name in self.hidden) else []
        leaving = {name: sys.modules.pop(name) for name in loaded if name.partition(".")[0] in self.hidden}
        sys.modules.update(self._aside)
        self._aside = leaving
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        else:
            sys.meta_path.insert(0, self)


@contextmanager
def beside(neighbours: Neighbours | None) -> Iterator[None]:
    """A block whose imports find these neighbours, and not those of an enclosing block."""
    outer, token = current_neighbours.get(), current_neighbours.set(neighbours)
    swapped = [one for one in (outer, neighbours) if one and one.hidden and outer is not neighbours]
    try:
        with _swapping(swapped):
            yield
    finally:
        current_neighbours.reset(token)


@contextmanager
def _swapping(swapped: Sequence[Neighbours]) -> Iterator[None]:
    if not swapped:
        yield
        return
    with _turn:
        swapped[0].swap()
        try:
            with _swapping(swapped[1:]):
                yield
        finally:
            swapped[0].swap()


# Whether the code that runs now was loaded unasked, being installed or listed in $PGMECH_PLUGINS.
is_usual: ContextVar[bool] = ContextVar("is_usual", default=False)


def load(source: str) -> None:
    """Run a Python file, or import a module by its name."""
    path = user_path(source, "--plugin").resolve()
    if path.is_file():
        _run(path)
    elif all(map(str.isidentifier, source.split("."))) and not source.endswith(".py"):
        with blamed(f"The plugin {source}", source):
            import_module(source)
    else:
        raise UsageError(f"There is no file {source} for --plugin or $PGMECH_PLUGINS.")


def _run(path: Path) -> None:
    """Not an import, whose cached bytecode can miss an edit. The file can import its neighbours."""
    module = ModuleType(f"pgmech_plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with beside(Neighbours(path.parent)), blamed(f"The plugin {path.name}", module.__name__):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


def load_usual() -> None:
    """Load the installed plugins and those of $PGMECH_PLUGINS, once."""
    token = is_usual.set(True)
    try:
        with beside(None):
            _load_installed()
            _load_listed(os.environ.get("PGMECH_PLUGINS", ""))
    finally:
        is_usual.reset(token)


@cache
def _load_installed() -> None:
    from importlib import metadata  # Here, since --help imports this module.

    for point in metadata.entry_points(group="pgmech.plugins"):
        with blamed(f"The installed plugin {point.name}", point.module):
            point.load()


@cache
def _load_listed(sources: str) -> None:
    for source in filter(None, sources.split(os.pathsep)):
        load(source)
