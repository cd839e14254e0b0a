"""Weights files: plain state dicts, `.pt` or `.safetensors`, also as other people save them.

No pickled code is ever run.
"""

import argparse
import io
import json
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.torch
import torch

from pgmech.errors import PgmechError, UsageError
from pgmech.files import write_output
from pgmech.models.build import build_model, weight_shapes
from pgmech.models.flat import buffers_of, flat_weights
from pgmech.options import flag
from pgmech.spec import Spec
from pgmech.store import format1, formats
from pgmech.store.module_states import is_dense
from pgmech.text import first_line
from pgmech.training.state import State

Tensors = dict[str, torch.Tensor]

# Weights that the paper's models have once, by which a set of theirs is known under any prefix.
_MARKERS = ("pos_embed", "stem.weight", "norms.0.weight")
_PLAIN = "Save a plain `model.state_dict()`."
_DEEPEST = 4  # Levels of dicts and lists that are searched.
MAX_BYTES = 2 * 10**9
_FACTS = "pgmech/export"
# From the keys of the authors' CNN to those of ours.
_CNN_KEYS = {
    r"in_proj\.": "stem.",
    r"out_proj\.": "head.",
    r"blocks\.(\d+)\.": r"blocks.\1.conv.",
    r"norms\.(\d+)\.": r"blocks.\1.norm.",
}


def write_weights(path: Path, weights: Mapping[str, Any], spec: Spec | None = None) -> None:
    """Write a state dict, which also records the spec, and still loads with a strict `load_state_dict`."""
    facts = {"pgmech": json.dumps({"spec": format1.spec_to_dict(spec)})} if spec else {}
    state = OrderedDict(
        (name, value.clone() if isinstance(value, torch.Tensor) else value) for name, value in weights.items()
    )
    if path.suffix.lower() == ".safetensors":
        if others := [name for name, value in state.items() if not is_dense(value)]:
            raise UsageError(f"A .safetensors file can't hold {others[0]}. Export to a .pt file.")
        content = safetensors.torch.save(state, facts or None)
    else:
        # Torch keeps a dict for each submodule there, by its name, and passes over any other.
        vars(state)["_metadata"] = {_FACTS: facts}
        buffer = io.BytesIO()
        torch.save(state, buffer)
        content = buffer.getvalue()
    write_output(path, content)


def read_weights(path: Path, key: str | None = None, **settings: Any) -> tuple[Spec, State]:
    """The spec and state of a file that pgmech wrote, or that holds one of the paper's models on its task.

    `key` picks one of several sets of weights. The architecture comes from the shapes. What they can't tell
    (the training set, the number of heads, a CNN's length) comes from `settings`, else from a file that
    pgmech wrote, else the defaults. The heads have none, since with another number the same weights are
    another network.
    """
    loaded, header, state = _opened(path)
    if header.get("seal"):  # Of another task or model, so the header says all.
        if settings:
            raise UsageError(
                f"{path} records its own settings, so {flag(next(iter(settings)))} does not apply."
            )
        spec = format1.spec_from_dict(header)
        return spec, state or _state_of(path, spec, loaded)

    tensors = _with_our_keys(_chosen_weights(path, loaded, key, _MARKERS))
    shown = _architecture(path, tensors)
    has_heads = shown["model"] == "transformer"
    if has_heads and "heads" in header:
        shown["heads"] = header["heads"]
    for name, value in settings.items():
        if shown.get(name, value) != value:
            raise UsageError(f"{path} has {name} {shown[name]}, but {flag(name)} is {value}.")
    values = {**header, **settings, **shown}
    # Any width has room for one head, so the weights are checked before the heads are asked for.
    spec = format1.spec_from_dict({"heads": 1, **values} if has_heads else values)
    _require_shapes(path, weight_shapes(spec), tensors)
    state = state or _state_of(path, spec, tensors)
    _require_finite(path, state)
    if has_heads and "heads" not in values:
        raise missing_heads(path)
    return spec, state


def read_weights_as(path: Path, spec: Spec, key: str | None = None) -> State:
    """The state in a file that holds this spec's model, whichever that is, and does not say so itself."""
    loaded, header, _ = _opened(path)
    if header:
        raise UsageError(f"{path} records its own task and model, so --task, --model and --set do not apply.")
    shapes = {name: tuple(value.shape) for name, value in build_model(spec).state_dict().items()}
    tensors = _chosen_weights(path, loaded, key, [max(shapes, key=len)])  # That name ends no other.
    _require_shapes(path, shapes, tensors)
    state = _state_of(path, spec, tensors)
    _require_finite(path, state)
    return state


def missing_heads(path: Path) -> UsageError:
    return UsageError(
        f"{path} does not tell its number of attention heads, and the weights' shapes can't. Give --heads; "
        f"the paper's networks have {Spec().model_options['heads']}."
    )


def _opened(path: Path) -> tuple[Any, dict[str, Any], State | None]:
    """What a file holds, the spec that it records if pgmech wrote it, and its state if it is a checkpoint."""
    content = _content(path)
    if content[8:9] != b"{":
        loaded = _unpickled(path, content)
        facts = json.loads(getattr(loaded, "_metadata", {}).get(_FACTS, {}).get("pgmech", "{}"))
        return loaded, facts.get("spec", {}), None
    try:
        facts = formats.recorded_facts(content)
        state = formats.decode_state(content) if "checksum" in facts else None
        return safetensors.torch.load(content), facts.get("spec", {}), state
    except (*formats.DAMAGE, TypeError, AttributeError) as error:
        raise PgmechError(
            f"Can't read weights from {path}: it is damaged or of another kind. {_PLAIN}"
        ) from error


def _require_shapes(path: Path, expected: Mapping[str, tuple[int, ...]], tensors: Tensors) -> None:
    found = {name: tuple(value.shape) for name, value in tensors.items()}
    for name in [*expected, *found]:
        if expected.get(name) != found.get(name):
            raise PgmechError(
                f"{path} does not fit the model: {name} should be {expected.get(name, 'absent')}, "
                f"and is {found.get(name, 'absent')}."
            )


def _state_of(path: Path, spec: Spec, tensors: Tensors) -> State:
    model = build_model(spec)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise PgmechError(f"{path} does not fit the model {spec.model}: {first_line(error)}.") from error
    return State(0, flat_weights(model), buffers=buffers_of(model))


def _require_finite(path: Path, state: State) -> None:
    if not np.isfinite(state.weights).all():
        raise PgmechError(f"{path} holds weights that are NaN or infinite.")


def _content(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_BYTES / 1e9:g} GB.")
        return path.read_bytes()
    except MemoryError as error:
        raise PgmechError(f"Can't read {path}: it is too large for the memory that is free.") from error
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror or first_line(error)}.") from error


def _with_our_keys(tensors: Tensors) -> Tensors:
    tensors = {
        name: value for name, value in tensors.items() if not name.startswith(formats.OPTIMIZER_PREFIX)
    }
    if "norms.0.weight" not in tensors:
        return tensors

    def renamed(name: str) -> str:
        for theirs, ours in _CNN_KEYS.items():
            if re.match(theirs, name):
                return re.sub(theirs, ours, name, count=1)
        return name

    return {renamed(name): value for name, value in tensors.items()}


def _architecture(path: Path, tensors: Tensors) -> dict[str, Any]:
    depth = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
    double = any(value.dtype == torch.float64 for value in tensors.values())
    common = {"depth": depth, "dtype": "float64" if double else "float32"}
    try:
        if "stem.weight" in tensors:
            return {"model": "cnn", "width": tensors["stem.weight"].shape[0], **common}
        _, length, width = tensors["pos_embed"].shape
        ffn = tensors["blocks.0.ffn.0.weight"].shape[0]
    except (KeyError, ValueError, IndexError) as error:
        raise PgmechError(
            f"{path} does not fit the model: it needs keys such as pos_embed [1, L, width] and "
            "blocks.0.ffn.0.weight, as `pgmech export` writes them."
        ) from error
    return {"model": "transformer", "length": length, "width": width, "ffn": ffn, **common}


def _harmless() -> list[Any]:
    """Types that hold only data, and that people save beside their weights."""
    rebuilders: list[Any] = [np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]
    return [
        *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}),
        *rebuilders,
        *((one, f"numpy.core.multiarray.{one.__name__}") for one in rebuilders),  # As NumPy 1 named them.
        argparse.Namespace,
        *(type(Path()), PurePosixPath, PureWindowsPath),
    ]


def _unpickled(path: Path, content: bytes) -> Any:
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


def _chosen_weights(path: Path, loaded: Any, key: str | None, markers: Sequence[str]) -> Tensors:
    """The one set of weights in what was loaded, or the one that `key` names, without any prefix.

    A set is known by one of the `markers`, which are names of weights.
    """
    groups = dict(_tensor_groups(loaded, "", _DEEPEST))
    if not groups:
        raise PgmechError(f"{path} is not a state dict. {_PLAIN}")
    sets: dict[str, Tensors] = {}
    for place, tensors in groups.items():
        prefixes = [n.removesuffix(m) for n in tensors for m in markers if f".{n}".endswith(f".{m}")]
        for prefix in prefixes:
            others = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
            own = (name for name in tensors if name.startswith(prefix) and not name.startswith(others))
            sets[(place + prefix).rstrip(".")] = {name.removeprefix(prefix): tensors[name] for name in own}
    if not sets:
        raise PgmechError(
            f"{path} is not a model that pgmech knows: it has no weight called {' or '.join(markers)}. Name "
            "the model that it holds with --model, --task and --set, or give `pgmech.probe` the module."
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
