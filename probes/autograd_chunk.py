"""Any module's loss, gradient and Hessian products on a chunk of inputs, by autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pgmech.errors import UsageError
from pgmech.models.flat import free_weights
from pgmech.probes.fidelity import differentiable
from pgmech.text import first_line


class AutogradChunk:
    """`loss` runs the model. Vectors are flat, in the model's precision."""

    def __init__(self, model: nn.Module, loss: Callable[[], Tensor], *, keep_graph: bool = False) -> None:
        self._model, self._parameters = model, list(free_weights(model).values())
        with differentiable(model):
            value = loss()
            if not value.requires_grad:
                raise UsageError(
                    "The loss has no gradient in any weight. Is the module's output detached, or computed "
                    "under `torch.no_grad()`?"
                )
            self.loss, self.gradient = value.detach(), self._derivative(value, create_graph=keep_graph)

    def _derivative(self, value: Tensor, **options: Any) -> Tensor:
        parts = torch.autograd.grad(value, self._parameters, materialize_grads=True, **options)
        return torch.cat([part.to_dense().flatten() for part in parts])

    def product(self, vector: Tensor) -> Tensor:
        if not self.gradient.requires_grad:  # The loss is linear in the weights.
            return torch.zeros_like(vector)
        try:
            # Of a scalar, since torch imports SymPy to check a vector's shape.
            with differentiable(self._model):
                return self._derivative(self.gradient @ vector, retain_graph=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UsageError(f"The module has no second derivative: {first_line(error)}.") from error
