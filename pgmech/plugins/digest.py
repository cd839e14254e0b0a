"""A digest of a plugin's source, with all of the user's code and constants that it reaches.

Comments, layout and docstrings don't count.
"""

import ast
import dis
import hashlib
import inspect
import linecache
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from importlib import import_module
from importlib.util import resolve_name
from itertools import pairwise
from operator import attrgetter
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pgmech.options import plain
from pgmech.plugins.loading import is_users

_Function = ast.FunctionDef | ast.Lambda
_MUTATORS = {"append", "extend", "add", "update", "setdefault", "pop"}


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _definitions(code: CodeType) -> list[_Function]:
    """Those that begin on the code's line. None if there is no source, or the file was edited since."""
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return []
    on_disk = Path(code.co_filename).is_file()  # A notebook's cell can't change once it has run.
    if on_disk and code not in nested(compile(tree, code.co_filename, "exec", dont_inherit=True)):
        return []
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, _Function)
        and min(one.lineno for one in [node, *getattr(node, "decorator_list", [])]) == code.co_firstlineno
    ]


def _assigned(function: _Function) -> Iterator[str]:
    """The names that it writes to, as to a cache or a counter. An attribute's begins with a dot."""
    for node in ast.walk(function):
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                yield from names
            case ast.Subscript(target, _, ast.Store()) | ast.AugAssign(target):
                yield _name(target)
            case ast.Call(ast.Attribute(target, method)) if method in _MUTATORS:
                yield _name(target)
            case ast.Attribute(owner, _, ast.Store()) if _name(owner) != "self":
                yield _name(node)


def _name(target: ast.expr) -> str:
    return f".{target.attr}" if isinstance(target, ast.Attribute) else getattr(target, "id", "")


class _Undocumented(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        is_text = isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
        return None if is_text else node


@lru_cache(maxsize=4096)
def _source(code: CodeType, _file: str, inner_docstrings: bool) -> tuple[str, frozenset[str]]:
    if not (functions := _definitions(code)):
        parts = [
            (one.co_code, one.co_names, [_constant(value) for value in one.co_consts]) for one in nested(code)
        ]
        return repr(parts), frozenset()
    for function in functions:
        if isinstance(function, ast.FunctionDef) and ast.get_docstring(function) is not None:
            del function.body[0]
        if not inner_docstrings:
            _Undocumented().visit(function)
    return "\n".join(map(ast.unparse, functions)), frozenset(n for one in functions for n in _assigned(one))


def _constant(value: object) -> str:
    if isinstance(value, frozenset):  # Its order differs from one process to the next.
        return repr(sorted(map(repr, value)))
    return "code" if isinstance(value, CodeType) else repr(value)


def source_of(code: CodeType, *, inner_docstrings: bool = False) -> tuple[str, frozenset[str]]:
    """The text or else the bytecode, which depends on Python's version; and the names it writes to."""
    return _source(code, code.co_filename, inner_docstrings)


_PLAIN = int | float | complex | str | bytes | range | Enum | None
_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "EXTENDED_ARG")


class Reach:
    """Walks from a plugin through the names that its code uses. A library's code counts by its name.

    The digest does not depend on the file's name or folder, nor on what else the file holds. A variable that
    the code writes to, such as a cache, counts as it was when it was entered in `first_seen`.
    """

    def __init__(self, code: Any, first_seen: dict[str, str] | None = None, home: str | None = None) -> None:
        self._home = home or code.__module__
        self.modules: set[str] = set()  # Those of the user's that it reaches.
        self._seen: dict[int, Any] = {}
        self._variables: list[tuple[str, Any]] = []
        self._written: set[str] = set()
        self._parts: list[Any] = []
        self._words: set[str] = set()  # Every name and text that the code holds.
        self._passed_on: dict[str, ModuleType] = {}  # The user's modules that it uses as values.
        self._imported: set[str] = set()  # The global names that it binds by an import.
        self._parts.append(self._describe(code))
        first_seen = {} if first_seen is None else first_seen
        for name, value in self._every_variable():  # Last, when it is known which of them are written to.
            if re.sub(r".*\.", ".", name) not in self._written:
                self._parts.append((name, self._describe(value)))
                continue
            if name not in first_seen:
                first_seen[name] = ""  # It may hold a function that refers to it.
                first_seen[name] = type(self)(value, first_seen, self._home).digest
            self._parts.append((name, first_seen[name]))

    def _every_variable(self) -> Iterator[tuple[str, Any]]:
        """Describing one may add others. Of a module that is passed on, all counts that the code may name."""
        taken: set[tuple[str, str]] = set()
        while True:
            while self._variables:
                yield self._variables.pop(0)
            for module in list(self._passed_on.values()):
                for name in sorted(self._words & vars(module).keys()):
                    if not name.startswith("__") and (module.__name__, name) not in taken:
                        taken.add((module.__name__, name))
                        self._variables.append((name, vars(module)[name]))
            if not self._variables:
                return

    @property
    def digest(self) -> str:
        parts = [one for one in self._parts if not (isinstance(one, tuple) and str(one[0]) in self._imported)]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def _is_users(self, module: str | None) -> bool:
        if found := is_users(module, self._home):
            self.modules.add(module or "__main__")
        return found

    def _describe(self, value: Any) -> Any:
        """As `_content`, without what tells where the plugin lies."""
        if isinstance(value, logging.Logger | logging.LoggerAdapter):
            return "logger"
        if isinstance(value, str | PurePath) and PurePath(value).is_absolute() and PurePath(value).name:
            return self._place(PurePath(os.path.normpath(value)))
        if isinstance(value, str):
            self._words.add(value)
        elif isinstance(value, ModuleType) and self._is_users(value.__name__):
            self._passed_on[value.__name__] = value
        return self._content(value)

    def _place(self, path: PurePath) -> str:
        file = getattr(sys.modules.get(self._home), "__file__", None)
        own = (Path(file).absolute(), Path(file).resolve()) if file else ()
        return "own place" if any(one.is_relative_to(path) for one in own) else path.name

    def _content(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return plain(value)
        if isinstance(value, set | frozenset):
            return sorted(repr(self._describe(item)) for item in value)
        if isinstance(value, tuple):
            return list(map(self._describe, value))
        if id(value) in self._seen:
            return getattr(value, "__qualname__", "again") if callable(value) else "again"
        self._seen[id(value)] = value
        if isinstance(value, list | Mapping):
            return self._describe(tuple(value.items() if isinstance(value, Mapping) else value))
        if isinstance(value, ModuleType):
            return "own module" if self._is_users(value.__name__) else value.__name__
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType) and self._is_users(value.__globals__.get("__name__")):
            return self._function(value)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        match value:
            case property():
                return self._describe(value.fget)
            case cached_property():
                return self._describe(value.func)
            case partial():
                return self._describe((value.func, value.args, value.keywords))
            case MethodType():
                return self._describe((value.__func__, value.__self__))
        if hasattr(value, "__wrapped__"):
            return self._describe(value.__wrapped__)
        if hasattr(value, "__array__"):
            array = (value.detach().cpu().double() if hasattr(value, "detach") else value).__array__()
            content = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes()
            return array.shape, hashlib.sha256(content).hexdigest()
        if hasattr(value, "named_parameters"):
            return repr(value), self._describe((type(value), value.state_dict()))
        return self._opaque(value)

    def _opaque(self, value: Any) -> Any:
        """Any other object, by what pickle would keep of it."""
        if isinstance(value, PurePath):  # Its folder may differ from one machine to the next.
            return value.name
        for inner in ("pyfunc", "code", "bit_generator.seed_seq.entropy"):  # Vectorized, scripted, random.
            if not self._is_users(type(value).__module__):
                with suppress(AttributeError):
                    return self._describe(attrgetter(inner)(value))
        if callable(value) and hasattr(value, "__name__"):
            return value.__name__
        try:
            reduced = value.__reduce_ex__(2)
            parts = [reduced] if isinstance(reduced, str) else reduced
            return self._describe(tuple(list(one) if isinstance(one, Iterator) else one for one in parts))
        except Exception:  # A lock, an open file, or a structure that is too deep.
            return getattr(value, "__name__", type(value).__name__)

    def _class(self, kind: type) -> Any:
        if not self._is_users(kind.__module__):
            return kind.__name__
        members = []
        for name, member in vars(kind).items():
            if name.startswith(("__", "_abc_")) and not self._is_own_method(member):
                continue
            if hasattr(member, "__get__"):
                members.append((name, self._describe(member)))
            else:
                self._variables.append((f"{kind.__name__}.{name}", member))
        for one in fields(kind) if is_dataclass(kind) else ():
            default = one.default if one.default_factory is MISSING else one.default_factory
            members.append((one.name, None if default is MISSING else self._describe(default)))
        return self._describe(kind.__bases__), members

    def _is_own_method(self, member: Any) -> bool:
        """False also for one that `dataclass` wrote."""
        function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
        if not isinstance(function, FunctionType) or "__create_fn__" in function.__code__.co_qualname:
            return False
        return self._is_users(function.__globals__.get("__name__"))

    def _source(self, code: CodeType) -> tuple[str, frozenset[str]]:
        return source_of(code)

    def _own_imports(self, function: FunctionType, steps: Sequence[dis.Instruction]) -> dict[str, ModuleType]:
        """Run its imports of the user's submodules ahead of its first call. Gives the relative ones."""
        found: dict[str, ModuleType] = {}
        steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
        for level, listed, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            written = "." * level.argval + step.argval
            with suppress(Exception):  # It shows when the code runs, if it ever gets there.
                name = resolve_name(written, function.__globals__.get("__package__"))
                if is_users(name, self._home):
                    module = import_module(name)
                    if level.argval:
                        found[written] = module
                    __import__(name, fromlist=listed.argval or ())
        return found

    def _note(
        self, function: FunctionType, steps: Sequence[dis.Instruction], used: Mapping[str, Any]
    ) -> None:
        """Note its words, the modules that it passes on, and the global names that it imports."""
        for code in nested(function.__code__):
            self._words |= {*code.co_names, *(one for one in code.co_consts if isinstance(one, str))}
        for step, following in pairwise(steps):
            if step.opname.startswith("IMPORT_") and following.opname == "STORE_GLOBAL":
                self._imported.add(following.argval)
            is_variable = step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
            value = (
                used.get(step.argval) if is_variable and following.opname not in _READS_ATTRIBUTE else None
            )
            if isinstance(value, ModuleType) and self._is_users(value.__name__):
                self._passed_on[value.__name__] = value

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        text, written = self._source(code)
        steps = [step for one in nested(code) for step in dis.get_instructions(one)]
        names = sorted({name for one in nested(code) for name in one.co_names if not name.startswith("__")})
        loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        used = {
            name: function.__globals__[name] for name in names if name in loaded & function.__globals__.keys()
        }
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                used[name] = cell.cell_contents
        for name in sorted({step.argval for step in steps if step.opname == "IMPORT_NAME"}):
            with suppress(ImportError, ValueError):
                used[name] = sys.modules.get(name) or import_module(name)
        used |= self._own_imports(function, steps)
        self._note(function, steps, used)
        self._written |= {name for name in written if name in used or name.startswith(".")}
        pending = list(used.items())
        for name, value in pending:
            if isinstance(value, ModuleType) and self._is_users(value.__name__):
                inner = [(one, vars(value)[one]) for one in names if one in vars(value)]
                pending += [pair for pair in inner if not any(pair[1] is known for _, known in pending)]
            elif callable(value):
                self._parts.append((name, self._describe(value)))
            else:
                self._variables.append((name, value))
        return text, self._describe((function.__defaults__, function.__kwdefaults__))


class ReleasedReach(Reach):
    """A shallower reading of a source, whose digest the keys of some runs of format 1 hold."""

    def _describe(self, value: Any) -> Any:
        return self._content(value)

    def _source(self, code: CodeType) -> tuple[str, frozenset[str]]:
        return source_of(code, inner_docstrings=True)

    def _own_imports(self, function: FunctionType, steps: Sequence[dis.Instruction]) -> dict[str, ModuleType]:
        return {}

    def _note(
        self, function: FunctionType, steps: Sequence[dis.Instruction], used: Mapping[str, Any]
    ) -> None:
        pass
