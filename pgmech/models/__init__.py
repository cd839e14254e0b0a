"""The architectures, and building one from a spec."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from pgmech.context import own_context
from pgmech.errors import PluginError, UsageError
from pgmech.generators import seeded_streams
from pgmech.models.flat import Shapes, free_weights, load_buffers, load_weights, shapes_of
from pgmech.models.network import Network
from pgmech.spec import Spec

__all__ = ["Network", "build_model", "torch_device", "weight_shapes"]


def _new_model(spec: Spec) -> nn.Module:
    plugin = spec.plugin("model")
    plugin.require_digest(spec.seal.model_code if spec.seal else None)
    with seeded_streams(spec.init_seed), plugin.blamed():
        model = plugin.code(spec.shape, **spec.options_of("model"))
        if not isinstance(model, nn.Module):
            raise PluginError(
                f"The model {spec.model} must be a torch.nn.Module, not a {type(model).__name__}."
            )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with torch.no_grad():
                model.eval()(torch.zeros(2, *spec.shape.inputs))
            model.train()
    if not free_weights(model):
        raise PluginError(f"The model {spec.model} must have weights to train, and has none.")
    return model


@own_context()
def build_model(
    spec: Spec, weights: NDArray[Any] | None = None, buffers: Mapping[str, NDArray[Any]] | None = None
) -> nn.Module:
    """The spec's model on the CPU, with a copy of the flat `weights`, or else with its initial weights."""
    model = _new_model(spec)
    if weights is None and isinstance(model, Network):
        model.initialize(torch.Generator().manual_seed(spec.init_seed))
    # Weights are drawn in float32 at any precision, so that a float64 replica starts from the same point.
    model.to(getattr(torch, spec.dtype))
    if weights is not None:
        load_weights(model, torch.tensor(weights))
    load_buffers(model, buffers or {})
    return model


@own_context()
def weight_shapes(spec: Spec) -> Shapes:
    """The name and shape of each weight, in the order of the flat vector. Our models allocate none for it."""
    with torch.device("meta" if spec.plugin("model").is_built_in else "cpu"):
        return shapes_of(_new_model(spec))


def torch_device(name: str) -> torch.device:
    if name not in ("cpu", "cuda"):
        raise UsageError(f"--device must be cpu or cuda, not {name!r}.")
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda was asked for, but torch finds no CUDA device. Use --device cpu.")
    return torch.device(name)
