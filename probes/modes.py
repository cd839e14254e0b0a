"""The singular modes of a linear layer, such as an FFN's down-projection (Eq. 38)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgmech.errors import UsageError
from pgmech.models.foreign import has_own_modes, output_tensor
from pgmech.models.networks import Block, Network
from pgmech.probes.fidelity import outputs_of
from pgmech.probes.subject import Subject, array

_MOST_NAMES = 12  # In an error.


class Modes:
    """The SVD of one linear layer's weight: W = `left` · diag(`values`) · `right`, in float64.

    A mode is one singular value with its two vectors. Modes count from 1, as in the paper.
    """

    def __init__(self, subject: Subject, layer: int | str, chosen: Sequence[int]) -> None:
        if any(map(has_own_modes, subject.model.modules())):
            subject = subject.copied()
            subject.model.eval()  # The modes are those of the weight with any adapter folded in.
        self._model, self.block = subject.model, None  # The block, if the layer is that block's FFN.
        if isinstance(self._model, Network) and isinstance(layer, int):
            self.block = _ffn_block(self._model, layer)
            layer = f"blocks.{self.block}.ffn.3"
        self.layer, self._linear = _linear_layer(self._model, layer)
        self.left, self.values, self.right = np.linalg.svd(array(self._linear.weight), full_matrices=False)
        if max(chosen) > len(self.values):
            raise UsageError(f"{self.layer} has {len(self.values)} modes, so there is no mode {max(chosen)}.")
        # The SVD leaves each mode's sign open; fixing it makes Walsh coefficients repeatable.
        signs = np.sign(self.right[np.arange(len(self.right)), np.abs(self.right).argmax(1)])
        self.left, self.right = self.left * signs, self.right * signs[:, None]

        inside = np.isin(np.arange(1, len(self.values) + 1), chosen)
        tied = (inside[1:] != inside[:-1]) & (-np.diff(self.values) <= 1e-3 * self.values[:-1])
        self.notes = [
            f"Modes {mode} and {mode + 1} have singular values within 0.1%, so they are not well separated."
            for mode in np.flatnonzero(tied) + 1
        ]

    def forward(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's input, and the model's output. For a block's FFN: φ and h′ of Eq. 37."""
        activations: list[Tensor] = []

        def record(module: Any, arguments: tuple[Tensor, ...]) -> None:
            activations.append(arguments[0].clone())

        with self._linear.register_forward_pre_hook(record):
            if self.block is None:
                output = outputs_of(self._model, encoded)
            else:
                assert isinstance(self._model, Network)
                output = self._model.embed(encoded)
                for block in self._model.blocks[: self.block + 1]:
                    output = block(output)
        if len(activations) != 1:
            raise UsageError(
                f"A mode's activation needs a layer that is called once, and {self.layer} is called "
                f"{len(activations)} times. Choose another, or use --signal logits."
            )
        return activations[0], output

    def outputs_without(self, encoded: Tensor, edits: Sequence[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
        """The model's outputs as it is, and then with `left @ right` taken from the weight for each edit."""
        if self.block is not None:
            # The FFN is linear in W_down, so everything up to it is computed once for all the edits.
            activation, hidden = self.forward(encoded)
            yield self._finish(hidden, self.block)
            for left, right in edits:
                yield self._finish(hidden - activation @ right.T @ left.T, self.block)
            return
        yield outputs_of(self._model, encoded.clone())
        for left, right in edits:
            edited = {f"{self.layer}.weight".lstrip("."): self._linear.weight - left @ right}
            # Another layer that shares the weight keeps it whole.
            yield output_tensor(
                torch.func.functional_call(self._model, edited, (encoded.clone(),), tie_weights=False)
            )

    def _finish(self, hidden: Tensor, after: int) -> Tensor:
        assert isinstance(self._model, Network)
        for block in self._model.blocks[after + 1 :]:
            hidden = block(hidden)
        return self._model.readout(hidden)


def _ffn_block(model: Network, layer: int) -> int:
    depth = len(model.blocks)
    if not -depth <= layer < depth:
        raise UsageError(f"--layer must be from {-depth} to {depth - 1} for this model, not {layer}.")
    if not isinstance(model.blocks[layer], Block):
        raise UsageError(
            f"This probe does not apply to a {type(model).__name__.lower()} model, which has no FFN. "
            "`probe walsh --signal logits` and `probe lens` do."
        )
    return layer % depth


def _linear_layer(model: nn.Module, layer: int | str) -> tuple[str, nn.Linear]:
    """The layer of that name, in any letter case. A negative number counts linear layers from the last."""
    if isinstance(layer, int) and any(isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        raise UsageError("The layers of a scripted part can't be read. Give the module as it was before.")
    linear = {name: part for name, part in model.named_modules() if isinstance(part, nn.Linear)}
    names = [name for name in linear if name.lower() == str(layer).lower()]
    if isinstance(layer, int) and -len(linear) <= layer < 0:
        names = [list(linear)[layer]]
    if len(names) != 1:
        listed = ", ".join([*linear][:_MOST_NAMES]) + (", …" if len(linear) > _MOST_NAMES else "")
        raise UsageError(
            f"--layer must name one linear layer, not {layer!r}. The model has {listed or 'none'}."
        )
    if "weight" not in dict(linear[names[0]].named_parameters(recurse=False)):
        raise UsageError(
            f"{names[0]} computes its weight from others, as under `weight_norm`. Remove that first."
        )
    return names[0], linear[names[0]]
