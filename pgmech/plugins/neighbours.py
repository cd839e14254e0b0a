"""Lets a plugin's file import the modules beside it, also where another folder has one of the same name."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from pgmech.plugins.blame import is_users

_turn = threading.RLock()  # Threads share `sys.modules`.
current: ContextVar["Neighbours | None"] = ContextVar("neighbours", default=None)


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
    outer, token = current.get(), current.set(neighbours)
    swapped = [one for one in (outer, neighbours) if one and one.hidden and outer is not neighbours]
    try:
        with _swapping(swapped):
            yield
    finally:
        current.reset(token)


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
