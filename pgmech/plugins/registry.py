"""The door through which tasks, models and probes come in, pgmech's and the user's alike.

A built-in one is registered by its package, or by the module of its name in that package.
"""

import inspect
import logging
import math
import re
import reprlib
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, TypeVar

from pgmech.errors import MissingPluginError, UsageError
from pgmech.options import Option, Rule, flag, frozen, literal
from pgmech.plugins.digest import Reach, ReleasedReach
from pgmech.plugins.loading import Neighbours, beside, blamed, current_neighbours, is_usual, load_usual
from pgmech.plugins.seal import BUILT_IN
from pgmech.text import did_you_mean

log = logging.getLogger("pgmech")

T = TypeVar("T")

NAME = r"[a-z][a-z0-9_-]{0,39}"
# The options that have a flag and a keyword of their own, for any task or model that declares them.
SHORTHAND = {"length": "task", "depth": "model", "width": "model", "heads": "model", "ffn": "model"}

_WORDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_LONGEST = 200

_known: ContextVar[dict[Hashable, Any] | None] = ContextVar("known", default=None)


@contextmanager
def one_command() -> Iterator[None]:
    """A block for which `once_a_command` keeps its answers. The calls that it makes in turn belong to it."""
    known = _known.get()
    token = _known.set({} if known is None else known)
    try:
        yield
    finally:
        _known.reset(token)


def once_a_command(key: Hashable, compute: Callable[[], T]) -> T:
    """Keep a fact about a plugin until the command ends. By the next, the user may have changed it."""
    known = _known.get()
    if known is None:
        return compute()
    if key not in known:
        known[key] = compute()
    result: T = known[key]
    return result


def setting_name(kind: str, option: str) -> str:
    """The name of a plugin's option among the other settings.

    >>> setting_name("task", "bits"), setting_name("model", "depth"), setting_name("probe", "top")
    ('task.bits', 'depth', 'top')
    """
    return option if kind == "probe" or SHORTHAND.get(option) == kind else f"{kind}.{option}"


@dataclass(frozen=True, eq=False)
class Plugin:
    kind: str
    name: str
    code: Any  # A class or a function.
    known_digests: tuple[str, str] | None = None  # A worker has the code without its source.
    neighbours: Neighbours | None = field(default_factory=current_neighbours.get)
    is_usual: bool = field(default_factory=is_usual.get)
    origin: str = ""  # Its name and file, for a message.
    check: Callable[..., None] | None = None  # Takes all its options, and raises unless they fit together.
    first_seen: dict[type[Reach], dict[str, str]] = field(default_factory=dict)  # See `Reach`.

    @property
    def is_built_in(self) -> bool:
        return str(self.code.__module__).startswith("pgmech.")

    @cached_property
    def options(self) -> dict[str, Option]:
        """A task's fields, or the parameters of a model or probe after the first.

        A default that is an `option(...)` brings its own rule and help.
        """
        found = {}
        for name, default, annotation in self._fields() if self.kind == "task" else self._parameters():
            if default is MISSING or default is inspect.Parameter.empty:
                raise UsageError(f"The option `{name}` of the {self.kind} {self.name} needs a default.")
            if isinstance(default, Field) and "option" in default.metadata:
                declared = default.metadata["option"]
            else:
                declared = Option("", frozen(default), _rule(default, annotation), "")
            found[name] = replace(declared, name=setting_name(self.kind, name))
        return found

    def _fields(self) -> Iterator[tuple[str, Any, Any]]:
        for one in fields(self.code):
            if not one.init:
                continue
            if "option" in one.metadata:
                yield one.name, one, one.type
            elif one.default_factory is MISSING:
                yield one.name, one.default, one.type
            else:
                yield one.name, one.default_factory(), one.type

    def _parameters(self) -> Iterator[tuple[str, Any, Any]]:
        is_code = inspect.isfunction(self.code) or inspect.isclass(self.code)
        parameters = list(inspect.signature(self.code).parameters.values()) if is_code else []
        if not parameters:
            first = "shape" if self.kind == "model" else "subject"
            raise UsageError(
                f"The {self.kind} {self.name} must be a function of `{first}`, not {reprlib.repr(self.code)}."
            )
        for one in parameters[1:]:
            if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
                yield one.name, one.default, one.annotation

    @property
    def offer(self) -> str:
        """A sentence that lists its options."""
        return f"It has {', '.join(self.options)}." if self.options else "It has none."

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The value of every option, from the given ones, which may still be text."""
        for name in sorted(given.keys() - self.options.keys(), key=str):
            hint = did_you_mean(name, self.options)
            raise UsageError(f"The {self.kind} {self.name} has no option {name!r}.{hint} {self.offer}")
        values = {name: _checked(one, given.get(name, one.default)) for name, one in self.options.items()}
        if self.check:
            with self.blamed():
                self.check(**values)
        return values

    def reach(self, kind: type[Reach] = Reach) -> Reach:
        with beside(self.neighbours):
            return kind(self.code, self.first_seen.setdefault(kind, {}))

    def digests(self) -> tuple[str, str]:
        """Of the source: by `Reach`, and by `ReleasedReach`, which the keys of some stored runs hold.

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
        with beside(self.neighbours), blamed(f"The {self.kind} {self.name}", self.code):
            yield


def _checked(option: Option, value: Any) -> Any:
    if value is None and option.default is not None:  # To a plugin, None is a value like any other.
        return option.rule.check(option.name, value)
    return option.parse(value)


def _rule(default: Any, annotation: Any) -> Rule:
    """Values of the annotated type, or else of the default's. Any other option takes what JSON can hold."""
    written = annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")
    optional = default is None or bool(re.search(r"\bNone\b|Optional", written))
    written = re.sub(r" \| None$|^Optional\[(.*)\]$", r"\1", written)
    by_name = {one.__name__: one for one in _WORDS}
    kind = by_name.get(written, type(default) if written in ("_empty", "Any") else None)

    def check(name: str, value: Any) -> Any:
        value = frozen(value)
        if kind is not str or (optional and value == "None"):
            value = literal(value)
        elif isinstance(value, int | float):  # --vary reads a value that looks like a number as one.
            value = str(value)
        if kind is float and type(value) is int:
            value = float(value)
        right = type(value) is kind if kind in _WORDS else True
        if not ((optional and value is None) or (right and _is_plain(value))):
            wanted = _WORDS.get(kind or tuple, "a number, text, true, false, None or a list of those")
            raise UsageError(f"{flag(name)} must be {wanted}, not {reprlib.repr(value)}.")
        if len(repr(value)) > _LONGEST:
            raise UsageError(f"{flag(name)} is over {_LONGEST} characters.")
        return value

    return Rule(check, metavar=kind.__name__.upper() if kind in _WORDS and kind else "VALUE")


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value))


def summary(code: Any) -> str:
    """The first paragraph of its own docstring. `dataclass` writes one for a class that has none."""
    text = inspect.cleandoc(code.__doc__ or "").partition("\n\n")[0]
    return "" if re.match(r"\w+\(", text) else " ".join(text.split())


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


def add(kind: str, name: str, code: Any, check: Callable[..., None] | None = None) -> None:
    """Of a user's two plugins of one name the later counts, unless only the earlier was asked for."""
    plugin = Plugin(kind, name, code, origin=_origin(code), check=check)
    earlier = _registered.get((kind, name))
    if not plugin.is_built_in:
        if name == "recorded" or _built_in(kind, name):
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


def register_model(name: str, *, check: Callable[..., None] | None = None) -> Callable[[Any], Any]:
    """Make a function `(shape, **options) -> nn.Module`, or such a class, the model called `name`.

    Arguments:
        check: Gets all the options as keywords when a spec is made, and raises if they don't fit together.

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
    if check is not None and not callable(check):
        raise UsageError(f"`check` must be a function of the model's options, not {reprlib.repr(check)}.")

    def register(code: Any) -> Any:
        add("model", name, code, check)
        return code

    return register


def _built_in(kind: str, name: str) -> Plugin | None:
    if (kind, name) not in _registered and re.fullmatch(NAME, name):
        module = f"pgmech.{kind}s.{name.replace('-', '_')}"
        if find_spec(module):  # That imports the package.
            import_module(module)
    found = _registered.get((kind, name))
    return found if found and found.is_built_in else None


def find(kind: str, name: str) -> Plugin:
    found, sent = _built_in(kind, name), received.get()
    if found:
        return found
    if sent is None:
        load_usual()
        found = _registered.get((kind, name))
    elif (kind, name) in sent:
        found = sent[kind, name]()
    if found is None:
        known = names(kind)
        raise MissingPluginError(
            f"Unknown {kind} {name!r}.{did_you_mean(name, known)} Use {', '.join(known)}, or one of your "
            "own: give its file with --plugin FILE or, in Python, import it."
        )
    return found


def names(kind: str) -> list[str]:
    """pgmech's own in alphabetical order, and then the user's that are loaded."""
    package = import_module(f"pgmech.{kind}s")
    for module in iter_modules(package.__path__):
        if module.name not in getattr(package, "SHARED", ()):  # Those register nothing, and may be slow.
            import_module(f"{package.__name__}.{module.name}")
    plugins = [plugin for plugin in _registered.values() if plugin.kind == kind]
    ours = sorted(plugin.name for plugin in plugins if plugin.is_built_in)
    return ours + [plugin.name for plugin in plugins if not plugin.is_built_in]


def every(kind: str) -> list[Plugin]:
    load_usual()
    return [find(kind, name) for name in names(kind)]


def users_plugins() -> list[Plugin]:
    """Those that are loaded already."""
    return [plugin for plugin in _registered.values() if not plugin.is_built_in]
