"""Plain state dicts, `.pt` or `.safetensors`, with the key names of the authors' files."""

import io
import json
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from pgmech.errors import PgmechError, UsageError
from pgmech.files import write_output
from pgmech.models.build import build_model, weight_shapes
from pgmech.models.flat import buffers_of, flat_weights
from pgmech.options import flag
from pgmech.spec import Spec
from pgmech.store import formats
from pgmech.store.checkpoints import Tensors, chosen_weights, unpickled
from pgmech.store.module_states import is_dense
from pgmech.text import first_line
from pgmech.training.state import State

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
    facts = {"pgmech": json.dumps({"spec": spec.to_dict()})} if spec else {}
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
    """The spec and state of a weights file. `key` picks one of several sets of weights.

    The architecture comes from the shapes. What they can't tell (the training set, the number of heads, a
    CNN's length) comes from `settings`, else from a file that pgmech wrote, else the defaults. The heads
    have none, since with another number the same weights are another network.
    """
    content = _content(path)
    facts: dict[str, Any] = {}
    state = None
    if content[8:9] != b"{":
        loaded = unpickled(path, content)
        facts = json.loads(getattr(loaded, "_metadata", {}).get(_FACTS, {}).get("pgmech", "{}"))
    else:
        try:
            facts = formats.recorded_facts(content)
            if "checksum" in facts:
                state = formats.decode_state(content)
            loaded = safetensors.torch.load(content)
        except (*formats.DAMAGE, TypeError, AttributeError) as error:
            raise PgmechError(
                f"Can't read weights from {path}: it is damaged or of another kind. Save a plain "
                "`model.state_dict()`."
            ) from error

    if facts.get("spec", {}).get("seal"):
        return _of_plugins(path, Spec.from_dict(facts["spec"]), loaded, state, settings)
    tensors = _with_our_keys(chosen_weights(path, loaded, key))
    shown = _architecture(path, tensors)
    if shown["model"] == "transformer" and "spec" in facts:
        shown["heads"] = Spec.from_dict(facts["spec"]).heads
    for name, value in settings.items():
        if shown.get(name, value) != value:
            raise UsageError(f"{path} has {name} {shown[name]}, but {flag(name)} is {value}.")
    # Any width has room for one head, so the weights are checked before the heads are asked for.
    unknown = {"heads": 1} if shown["model"] == "transformer" else {}
    spec = Spec.from_dict({**unknown, **facts.get("spec", {}), **settings, **shown})
    expected, found = weight_shapes(spec), {name: tuple(value.shape) for name, value in tensors.items()}
    for name in [*expected, *found]:
        if expected.get(name) != found.get(name):
            raise PgmechError(
                f"{path} does not fit the model: {name} should be {expected.get(name, 'absent')}, "
                f"and is {found.get(name, 'absent')}."
            )
    if state is None:
        parts = [tensors[name].detach().to(getattr(torch, spec.dtype)).flatten() for name in expected]
        state = State(0, torch.cat(parts).numpy())
    if not np.isfinite(state.weights).all():
        raise PgmechError(f"{path} holds weights that are NaN or infinite.")
    if unknown and "heads" not in shown | settings:
        raise UsageError(
            f"{path} does not tell its number of attention heads, and the weights' shapes can't. Give "
            f"--heads; the paper's networks have {Spec().heads}."
        )
    return spec, state


def _of_plugins(
    path: Path, spec: Spec, tensors: Tensors, state: State | None, settings: Mapping[str, Any]
) -> tuple[Spec, State]:
    """A file that pgmech wrote for another task or model than the paper's. Its header says all."""
    if settings:
        raise UsageError(f"{path} records its own settings, so {flag(next(iter(settings)))} does not apply.")
    if state is None:
        model = build_model(spec)
        try:
            model.load_state_dict(tensors)
        except RuntimeError as error:
            raise PgmechError(f"{path} does not fit the model {spec.model}: {first_line(error)}.") from error
        state = State(0, flat_weights(model), buffers=buffers_of(model))
    return spec, state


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
