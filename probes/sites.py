"""Places in a network. Each is a submodule's name, as `named_modules` and the state dict spell it.

A `Network` has two places that are no submodule: `embed` is all that comes before its blocks, and `readout`
all that comes after them.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pgmech.errors import UsageError
from pgmech.models.flat import flat_slices, shapes_of
from pgmech.models.foreign import tensors_in, unwrapped
from pgmech.models.networks import Block, Network
from pgmech.probes.subject import Subject

_MOST_NAMES = 12  # In an error.


def layer_slices(model: nn.Module) -> dict[str, slice]:
    """Each layer's part of the flat vector of free weights, in order.

    A layer is a submodule that has weights. In a `Network` it is `embed`, a block's `attn` or `ffn` with the
    norm that feeds it (or else the whole block), or `readout`.
    """
    slices: dict[str, slice] = {}
    for name, own in flat_slices(shapes_of(model)).items():
        if not isinstance(model, Network):
            layer = name.rpartition(".")[0] or name
        elif name.startswith("blocks."):
            _, index, part, *_ = name.split(".")
            part = part.removeprefix("norm_")
            layer = f"blocks.{index}.{part}" if part in ("attn", "ffn") else f"blocks.{index}"
        else:
            layer = "readout" if any(seen.startswith("blocks.") for seen in slices) else "embed"
        slices[layer] = slice(slices.get(layer, own).start, own.stop)
    return slices


def layer_sums(model: nn.Module, vector: NDArray[Any]) -> list[float]:
    return [float(vector[part].sum(dtype=np.float64)) for part in layer_slices(model).values()]


def layer_norms(model: nn.Module, vector: NDArray[Any]) -> list[float]:
    return [total**0.5 for total in layer_sums(model, np.square(vector, dtype=np.float64))]


def linear_layer(subject: Subject, layer: int | str) -> tuple[str, int | None]:
    """The name of the linear layer that `--layer` means, and its block if it was given by that.

    A name may be in any letter case. A number is a block of a `Network`, and means its FFN's
    down-projection; in any other model, a negative one counts linear layers from the last.
    """
    if subject.network and isinstance(layer, int):
        block = _ffn_block(subject.network, layer)
        return f"blocks.{block}.ffn.3", block
    parts = dict(subject.model.named_modules())
    if isinstance(layer, int) and any(isinstance(part, torch.jit.ScriptModule) for part in parts.values()):
        raise UsageError("The layers of a scripted part can't be read. Give the module as it was before.")
    linear = [name for name, part in parts.items() if isinstance(part, nn.Linear)]
    if isinstance(layer, int) and -len(linear) <= layer < 0:
        return linear[layer], None
    names = [name for name in linear if name.lower() == str(layer).lower()]
    if len(names) != 1:
        listed = ", ".join(linear[:_MOST_NAMES]) + (", …" if len(linear) > _MOST_NAMES else "")
        raise UsageError(
            f"--layer must name one linear layer, not {layer!r}. The model has {listed or 'none'}."
        )
    return names[0], None


def _ffn_block(network: Network, layer: int) -> int:
    depth = len(network.blocks)
    if not -depth <= layer < depth:
        raise UsageError(f"--layer must be from {-depth} to {depth - 1} for this model, not {layer}.")
    if not isinstance(network.blocks[layer], Block):
        raise UsageError(
            f"This probe does not apply to a {type(network).__name__.lower()} model, which has no FFN. "
            "`probe walsh --signal logits` and `probe lens` do."
        )
    return layer % depth


def stream(network: Network, encoded: Tensor) -> dict[str, Tensor]:
    """The residual stream `[input, token, width]` after the embedding and after each block."""
    hidden = network.embed(encoded)
    states = {"embed": hidden}
    for index, block in enumerate(network.blocks):
        hidden = states[f"blocks.{index}"] = block(hidden)
    return states


def hidden_states(subject: Subject, inputs: NDArray[Any]) -> dict[str, Tensor]:
    """Each stage's state `[input, position, width]`, in the order of computing.

    The stages are a `Network`'s `stream`, or else the model's children that run once. A state with no axis
    for the labels' positions is flattened, and has one position that serves them all.
    """
    encoded = subject.encode(inputs)
    if subject.network:
        return stream(subject.network, encoded)

    outputs: dict[str, list[Tensor]] = defaultdict(list)

    def record(name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        # Hugging Face's backbones name their state, and attention and RNNs return it first.
        tensors = tensors_in(output)
        state = tensors.get("last_hidden_state", next(iter(tensors.values()), None))
        if state is not None and len(state) == len(inputs):
            outputs[name].append(state.to_dense().clone())  # The next layer may work in place.

    with ExitStack() as hooks:
        # On its fast path, nn.TransformerEncoder hands nested tensors from layer to layer.
        hooks.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for name, child in _children(subject.model):
            hooks.enter_context(child.register_forward_hook(partial(record, name)))
        subject.outputs(encoded)

    states = {}
    for name, (state, *later) in outputs.items():
        if not later:
            has_positions = state.ndim == 3 and state.shape[1] == subject.n_positions
            states[name] = state if has_positions else state.reshape(len(state), 1, -1)
    return states


def _children(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The model's children, with the members of a container in its place."""
    for name, child in model.named_children():
        child = unwrapped(child)
        if isinstance(child, torch.jit.ScriptModule):
            raise UsageError(
                f"{prefix}{name} is scripted, so its state can't be read. Give the module as it was before."
            )
        container = nn.Sequential | nn.ModuleList | nn.ModuleDict | nn.TransformerEncoder
        if isinstance(child, container) and not isinstance(model, nn.Sequential | nn.ModuleList):
            yield from _children(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child
