"""Finds the weights in a checkpoint as people save one. No pickled code is ever run."""

import argparse
import io
import pathlib
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pgmech.errors import PgmechError, UsageError

Tensors = dict[str, torch.Tensor]

# Weights that every model has once, by which a set of weights is known under any prefix.
_MARKERS = ("pos_embed", "stem.weight", "norms.0.weight")
_PLAIN = "Save a plain `model.state_dict()`."
_DEEPEST = 4  # Levels of dicts and lists that are searched.


def _harmless() -> list[Any]:
    """Types that hold only data, and that people save beside their weights."""
    rebuilders: list[Any] = [np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]
    return [
        *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}),
        *rebuilders,
        *((one, f"numpy.core.multiarray.{one.__name__}") for one in rebuilders),  # As NumPy 1 named them.
        argparse.Namespace,
        *(type(pathlib.Path()), pathlib.PurePosixPath, pathlib.PureWindowsPath),
    ]


def unpickled(path: pathlib.Path, content: bytes) -> Any:
    """What `torch.save` wrote, if it is only tensors and plain data."""
    # On leaving, `safe_globals` removes what it was given, even if the caller had allowed that too.
    allowed = torch.serialization.get_safe_globals()
    ours = [one for one in _harmless() if one not in allowed]
    with warnings.catch_warnings(record=True) as said, torch.serialization.safe_globals(ours):
        warnings.simplefilter("always")
        try:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler fails in many ways.
            if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
                raise PgmechError(
                    f"Can't read {path}: it is too large for the memory that is free."
                ) from error
            cause = _cause(str(error), " ".join(str(warning.message) for warning in said))
            raise PgmechError(f"Can't read weights from {path}: {cause}. {_PLAIN}") from error


def _cause(error: str, warned: str) -> str:
    protocol, named = re.search(r"pickle protocol (\d)", warned), re.search(r"GLOBAL (\S+)", error)
    if protocol and "Unsupported operand" in error:
        return (
            f"it has pickle protocol {protocol[1]}, and torch reads only its default, 2, without running code"
        )
    if named or "Can only" in error:
        return f"it holds pickled objects{f' ({named[1]})' if named else ''}, which are never loaded"
    return "it is damaged or of another kind"


def chosen_weights(path: pathlib.Path, loaded: Any, key: str | None) -> Tensors:
    """The one set of weights in what was loaded, or the one that `key` names, without any prefix."""
    groups = dict(_tensor_groups(loaded, "", _DEEPEST))
    if not groups:
        raise PgmechError(f"{path} is not a state dict. {_PLAIN}")
    sets: dict[str, Tensors] = {}
    for place, tensors in groups.items():
        prefixes = [n.removesuffix(m) for n in tensors for m in _MARKERS if f".{n}".endswith(f".{m}")]
        for prefix in prefixes:
            others = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
            own = (name for name in tensors if name.startswith(prefix) and not name.startswith(others))
            sets[(place + prefix).rstrip(".")] = {name.removeprefix(prefix): tensors[name] for name in own}
    if not sets:
        raise PgmechError(
            f"{path} is not a model that pgmech knows: it needs keys such as pos_embed [1, L, width] and "
            "blocks.0.ffn.0.weight, as `pgmech export` writes them. `pgmech.probe` takes any module."
        )
    keys = {name or ".": tensors for name, tensors in sets.items()}
    matching = [name for name in keys if key is None or f".{key}." in f".{name}."]
    matching = [key] if key in keys else matching
    if len(matching) != 1:
        asked = "Choose one with --key" if key is None else f"--key {key} must name one"
        raise UsageError(f"{path} holds the sets of weights {', '.join(map(repr, keys))}. {asked}.")
    return keys[matching[0]]


def _tensor_groups(value: Any, place: str, depth: int) -> Iterator[tuple[str, Tensors]]:
    """The tensors of each dict within `value`, with the keys that lead to it."""
    if not depth or not isinstance(value, Mapping | list | tuple):
        return
    items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    if tensors := {str(name): item for name, item in items if isinstance(item, torch.Tensor)}:
        yield place, tensors
    for name, item in items:
        yield from _tensor_groups(item, f"{place}{name}.", depth - 1)
