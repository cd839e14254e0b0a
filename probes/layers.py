"""The flat vector of a model's free weights, grouped by layer.

The layers of pgmech's own models are `embed`, `blocks.0.attn`, `blocks.0.ffn`, ..., `readout`. Those of any
other are its modules that have weights.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from pgmech.models.flat import flat_slices, shapes_of
from pgmech.models.networks import Network


def layer_slices(model: nn.Module) -> dict[str, slice]:
    """Each layer's part of the flat vector, in order. Our norms belong to the sublayer that they feed."""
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


def stage_names(model: Network) -> list[str]:
    """The points at which the hidden state can be read: after the embedding and after each block."""
    return ["embed", *(f"blocks.{index}" for index in range(len(model.blocks)))]
