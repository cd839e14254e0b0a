"""The source of a function as it runs, without its comments, layout and docstrings."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType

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
