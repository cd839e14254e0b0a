"""A user's settings as a recorded run keeps them: plain values, the same for every seed and process."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from pgmech.errors import UsageError
from pgmech.options import plain
from pgmech.recording import NESTED_SEED

_LONGEST, BRIEF = 500, 80  # Characters of one value: as a rule, and where all would not fit otherwise.
_ROOM = 7400  # For all of them. They are part of the spec, whose tag MLflow cuts off at 8,000 characters.
_DEEPEST = 20
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}")


def checked_params(name: str, given: Any) -> dict[str, Any]:
    """The settings by name, in order. `seed` is no setting."""
    if not isinstance(given, Mapping):
        raise UsageError(f"`{name}` must be a dict, such as `vars(args)`, not {type(given).__name__}.")
    for key in given:
        if not isinstance(key, str) or not re.fullmatch(r"(?=.{,200}$)\w[\w.-]*(/\w[\w.-]*)*", key, re.ASCII):
            raise UsageError(f"In `{name}`, {key!r} must be up to 200 letters, digits, _, ., / or -.")
    for longest in (_LONGEST, BRIEF):
        found = {key: setting_value(given[key], longest) for key in sorted(given) if key != "seed"}
        if len(json.dumps(list(found.items()))) <= _ROOM:
            return found
    raise UsageError(f"The {len(found):,} `{name}` take more than {_ROOM:,} characters. Give fewer.")


def setting_value(value: Any, longest: int = _LONGEST) -> Any:
    """Numbers and None stay as they are, and anything else becomes text."""
    value = value if isinstance(value, type) else plain(value)
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = value if isinstance(value, str) else _text(value, 0)
    if len(json.dumps(text)) > longest:  # Its digest would make each seed a cell.
        text = re.sub(rf"({NESTED_SEED})\d+", r"\1...", text)
    return shortened(text, longest)


def shortened(text: str, longest: int) -> str:
    """Text that is too long keeps its two ends, and a digest that tells it from any other."""
    if len(json.dumps(text)) <= longest:
        return text
    candidates = (f"{text[:end]}...{text[-end:]} #{_digest(text)}" for end in range(longest // 2, 0, -1))
    return next(short for short in candidates if len(json.dumps(short)) <= longest)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _text(value: Any, depth: int) -> str:
    """As Python writes it, less what differs between processes: addresses, and the order of a set of text."""
    if depth > _DEEPEST:
        return "..."
    if type(value) is dict:
        pairs = (f"{key!r}: {_text(item, depth + 1)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if type(value) in (list, tuple, set) and value:
        items = [_text(item, depth + 1) for item in value]
        if isinstance(value, set):
            is_numeric = all(isinstance(item, int | float) for item in value)
            return f"{{{', '.join(items if is_numeric else sorted(items))}}}"
        if isinstance(value, list):
            return f"[{', '.join(items)}]"
        return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
    text = repr(value) if depth else str(value)
    if not _ADDRESS.search(text):
        return text
    # Without its address, only what it holds tells one such function or object from another.
    held = [f"{name}={one!r}" for name, one in _held(value).items() if name != "seed" and _is_plain(one)]
    return _ADDRESS.sub("", text) + (f"({', '.join(held)})" if held else "")


def _held(value: Any) -> dict[str, Any]:
    if not isinstance(value, FunctionType):
        return {name: one for name, one in getattr(value, "__dict__", {}).items() if name[:1] != "_"}
    code = value.__code__
    arguments = reversed(code.co_varnames[: code.co_argcount])
    held = dict(zip(arguments, reversed(value.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not set yet.
            held[name] = cell.cell_contents
    if value.__name__ == "<lambda>":
        held["code"] = _digest(repr([code.co_code, code.co_names, *filter(_is_plain, code.co_consts)]))
    return held


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, int | float | str) for item in items)
