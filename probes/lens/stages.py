"""The hidden states that the lens reads: after each block of our models, or each child of any other."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pgmech.errors import UsageError
from pgmech.models.foreign import tensors_in, unwrapped
from pgmech.models.networks import Network
from pgmech.probes.layers import stage_names
from pgmech.probes.subject import Subject


def hidden_states(subject: Subject, inputs: NDArray[Any]) -> dict[str, Tensor]:
    """Each stage's state `[input, position, width]`, in the order of computing.

    A state with no axis for the labels' positions is flattened, and has one position that serves them all.
    """
    model, encoded = subject.model, subject.encode(inputs)
    if isinstance(model, Network):
        states = [model.embed(encoded)]
        for block in model.blocks:
            states.append(block(states[-1]))
        return dict(zip(stage_names(model), states, strict=True))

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
        for name, child in _children(model):
            hooks.enter_context(child.register_forward_hook(partial(record, name)))
        subject.outputs(encoded)
    positions = subject.n_positions
    return {
        name: state if state.ndim == 3 and state.shape[1] == positions else state.reshape(len(state), 1, -1)
        for name, (state, *later) in outputs.items()
        if not later  # A module that is used twice is no one stage.
    }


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
