"""Runs the files that register plugins. Only the user names them: a store never does."""

import hashlib
import os
import sys
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from pgmech.errors import UsageError
from pgmech.files import user_path
from pgmech.plugins.blame import blamed
from pgmech.plugins.neighbours import Neighbours, beside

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
