"""Probes work on a copy, so the caller's model keeps its mode, weights, gradients and hooks."""

import copy
from typing import Any

from torch import Tensor, nn

from pgmech.errors import UsageError
from pgmech.text import first_line


def private_copy(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode: dropout is off, and BatchNorm uses its running statistics."""
    model = getattr(model, "_orig_mod", model)  # What torch.compile makes has no second derivative.
    # deepcopy refuses a tensor that is part of a graph, as `weight_norm` or a kept activation leaves one.
    detached: dict[int, Any] = {
        id(value): value.detach().clone()
        for part in model.modules()
        for value in (*vars(part).values(), *part.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        copied = copy.deepcopy(model, detached)
    except Exception as error:  # Any attribute of the user's may object.
        raise UsageError(f"A probe works on a copy, and deepcopy fails: {first_line(error)}.") from error
    for part in copied.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.sparse = False
    copied.eval()
    return copied
