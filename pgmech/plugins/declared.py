"""A plugin's options: a task's fields, or the parameters of a model or probe after the first."""

import inspect
import math
import re
import reprlib
from dataclasses import MISSING, fields
from typing import Any

from pgmech.errors import UsageError
from pgmech.options import Option, Rule, flag, frozen, literal

_WORDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_LONGEST = 200


def declared_options(kind: str, name: str, code: Any) -> dict[str, Option]:
    if kind == "task":
        found = [
            (one.name, one.default if one.default_factory is MISSING else one.default_factory(), one.type)
            for one in fields(code)
            if one.init
        ]
    else:
        first = "shape" if kind == "model" else "subject"
        parameters = list(inspect.signature(code).parameters.values()) if callable(code) else []
        if not parameters or not (inspect.isfunction(code) or inspect.isclass(code)):
            raise UsageError(f"The {kind} {name} must be a function of `{first}`, not {reprlib.repr(code)}.")
        named = (one for one in parameters[1:] if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL))
        found = [(one.name, one.default, one.annotation) for one in named]
    for option, default, _ in found:
        if default is MISSING or default is inspect.Parameter.empty:
            raise UsageError(f"The option `{option}` of the {kind} {name} needs a default.")
    prefix = "" if kind == "probe" else f"{kind}."
    return {
        option: Option(prefix + option, frozen(default), _rule(default, annotation), "")
        for option, default, annotation in found
    }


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
