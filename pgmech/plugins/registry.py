"""The door through which tasks, models and probes come in, and the finding of one by its name."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from pgmech.errors import MissingPluginError, UsageError
from pgmech.options import Option
from pgmech.plugins import neighbours
from pgmech.plugins.blame import blamed
from pgmech.plugins.declared import declared_options
from pgmech.plugins.digest import Reach, ReleasedReach
from pgmech.plugins.loading import is_usual, load_usual
from pgmech.plugins.once import once_a_command
from pgmech.plugins.seal import BUILT_IN
from pgmech.text import did_you_mean

log = logging.getLogger("pgmech")

NAME = r"[a-z][a-z0-9_-]{0,39}"

# Each is registered by the module of its name, which is imported when it is first asked for.
_BUILT_IN = {
    "task": ("prefix-parity", "sparse-parity", "modular-addition", "surface-code"),
    "model": ("transformer", "cnn", "mlp"),
}


@dataclass(frozen=True, eq=False)
class Plugin:
    kind: str
    name: str
    code: Any  # A class or a function.
    known_digests: tuple[str, str] | None = None  # A worker has the code without its source.
    beside: neighbours.Neighbours | None = field(default_factory=neighbours.current.get)
    is_usual: bool = field(default_factory=is_usual.get)
    origin: str = ""  # Its name and file, for a message.
    first_seen: dict[type[Reach], dict[str, str]] = field(default_factory=dict)  # See `Reach`.

    @property
    def is_built_in(self) -> bool:
        return str(self.code.__module__).startswith("pgmech.")

    @cached_property
    def options(self) -> dict[str, Option]:
        return declared_options(self.kind, self.name, self.code)

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The value of every option, from the given ones, which may still be text."""
        for name in sorted(given.keys() - self.options.keys(), key=str):
            offer = f"It has {', '.join(self.options)}." if self.options else "It has none."
            raise UsageError(
                f"The {self.kind} {self.name} has no option {name!r}.{did_you_mean(name, self.options)} "
                f"{offer}"
            )
        return {
            name: one.rule.check(one.name, given.get(name, one.default)) for name, one in self.options.items()
        }

    def reach(self, kind: type[Reach] = Reach) -> Reach:
        with neighbours.beside(self.beside):
            return kind(self.code, self.first_seen.setdefault(kind, {}))

    def digests(self) -> tuple[str, str]:
        """Of the source, and of the same as the first release read it, by which its runs are still found.

        Ours is left out, so that an upgrade keeps the runs; replay checks their weights. What the code does
        to its own variables during a command is no edit.
        """
        if self.is_built_in:
            return BUILT_IN, BUILT_IN
        return self.known_digests or once_a_command(
            ("digests", self), lambda: (self.reach().digest, self.reach(ReleasedReach).digest)
        )

    def digest(self) -> str:
        return self.digests()[0]

    def require_digest(self, digest: str | None) -> None:
        if digest is not None and digest not in self.digests():
            raise MissingPluginError(
                f"The {self.kind} {self.name} was edited since this run was trained. Give --plugin the file "
                "as it was, or train anew."
            )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """A block that runs the plugin's code."""
        with neighbours.beside(self.beside), blamed(f"The {self.kind} {self.name}", self.code):
            yield


_registered: dict[tuple[str, str], Plugin] = {}
# In a worker: the user's plugins, as the command sent them. No others count there.
received: ContextVar[Mapping[tuple[str, str], Callable[[], Plugin]] | None] = ContextVar(
    "received", default=None
)


def check_name(kind: str, name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise UsageError(
            f"A {kind} needs a name of up to 40 small letters, digits, - and _, as in "
            f'@pgmech.register_{kind}("mine"); not {name!r}.'
        )


def add(kind: str, name: str, code: Any) -> None:
    """Of a user's two plugins of one name the later counts, unless only the earlier was asked for."""
    plugin, earlier = Plugin(kind, name, code, origin=_origin(code)), _registered.get((kind, name))
    if not plugin.is_built_in:
        if name in (*_BUILT_IN.get(kind, ()), "recorded") or (earlier and earlier.is_built_in):
            raise UsageError(f"The name {name} is pgmech's own. Give your {kind} another.")
        plugin.settings({})  # A fault in its options shows now, at the line that registers it.
        for reading in (Reach, ReleasedReach):  # Before it has run, and written to any variable.
            plugin.reach(reading)
    if earlier and plugin.is_usual and not earlier.is_usual:
        plugin, earlier = earlier, plugin
    if earlier and earlier.origin != plugin.origin:  # A cell or a file that is run again is no clash.
        log.warning("Two %ss are called %s. Using %s, not %s.", kind, name, plugin.origin, earlier.origin)
    _registered[kind, name] = plugin


def _origin(code: Any) -> str:
    file = getattr(sys.modules.get(getattr(code, "__module__", "")), "__file__", None)
    return f"`{getattr(code, '__name__', code)}` of {Path(file).resolve() if file else 'this session'}"


def register_model(name: str) -> Callable[[Any], Any]:
    """Make a function `(shape, **options) -> nn.Module`, or such a class, the model called `name`.

    Example:
        >>> import math, torch
        >>> @pgmech.register_model("linear")
        ... def linear(shape, bias: bool = True):
        ...     layer = torch.nn.Linear(math.prod(shape.inputs), shape.outputs, bias)
        ...     return torch.nn.Sequential(torch.nn.Flatten(), layer)
        >>> pgmech.train(model="linear", model_options={"bias": False}, length=5, epochs=1).engine
        'torch'
    """
    check_name("model", name)

    def register(code: Any) -> Any:
        add("model", name, code)
        return code

    return register


def _import_built_in(kind: str, name: str) -> None:
    import_module(f"pgmech.{kind}s.{name.replace('-', '_')}")


def find(kind: str, name: str) -> Plugin:
    sent = received.get()
    if name in _BUILT_IN.get(kind, ()):
        _import_built_in(kind, name)
    elif sent and (kind, name) in sent:
        return sent[kind, name]()
    elif sent is None:
        load_usual()
    found = _registered.get((kind, name))
    if found is None or not (found.is_built_in or sent is None):
        known = names(kind)
        raise MissingPluginError(
            f"Unknown {kind} {name!r}.{did_you_mean(name, known)} Use {', '.join(known)}, or one of your "
            "own: "
            "give its file with --plugin FILE or, in Python, import it."
        )
    return found


def names(kind: str) -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN.get(kind, ()), *(name for of, name in _registered if of == kind)]))


def every(kind: str) -> list[Plugin]:
    load_usual()
    return [find(kind, name) for name in names(kind)]


def users_plugins() -> list[Plugin]:
    """Those that are loaded already."""
    return [plugin for plugin in _registered.values() if not plugin.is_built_in]
