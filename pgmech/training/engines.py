"""An engine computes losses, gradients and logits for the training loop. This module picks one for a spec."""

from collections.abc import Callable
from importlib import metadata
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pgmech.spec import Spec
from pgmech.training import simd
from pgmech.training.optimizers import OPTIMIZERS, Array


class Engine(Protocol):
    """Computes on a stack: several replicas at once, whose `weights` are `[replica, parameter]`.

    Each engine has its own array type. `place` and `fetch` convert to it and back.
    """

    def place(self, array: NDArray[Any]) -> Array:
        """Convert a NumPy array to the engine's type. The result may share its memory."""

    def fetch(self, array: Array) -> NDArray[Any]: ...

    def gradients(self, weights: Array, encoded: NDArray[Any], targets: NDArray[Any]) -> tuple[Array, Array]:
        """Each replica's loss (Eq. 15) and gradient on a minibatch of its own, `[replica, input, ...]`."""

    def logits(self, weights: Array, encoded: NDArray[Any]) -> NDArray[Any]:
        """`[replica, input, position]` on inputs that the replicas share."""


class SimdEngine:
    def __init__(self, spec: Spec, threads: int) -> None:
        self._kernel = simd.Kernel(spec, threads)

    def place(self, array: NDArray[Any]) -> Array:
        return array

    def fetch(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def gradients(self, weights: Array, encoded: NDArray[Any], targets: NDArray[Any]) -> tuple[Array, Array]:
        losses, gradients = zip(*map(self._kernel.gradient, weights, encoded, targets), strict=True)
        return np.array(losses), np.array(gradients)

    def logits(self, weights: Array, encoded: NDArray[Any]) -> NDArray[Any]:
        return np.stack([self._kernel.logits(row, encoded) for row in weights])


def make_engine(spec: Spec, threads: int = 1) -> Engine:
    if spec.engine == "simd":
        return SimdEngine(spec, threads)
    from pgmech.training.torch_engine import TorchEngine

    return TorchEngine(spec)


def make_optimizer(spec: Spec) -> Callable[..., None]:
    """The function that applies one update to the engine's arrays. Call `make_engine` first."""
    if (spec.engine, spec.optimizer, spec.amsgrad) == ("simd", "adamw", False):
        return simd.adamw
    return OPTIMIZERS[spec.optimizer]


def engine_version(spec: Spec) -> str:
    """The version of the spec's engine. A run is never continued with another one."""
    if spec.engine == "recorded":
        return "none"
    return str(simd.VERSION) if spec.engine == "simd" else metadata.version("torch").partition("+")[0]
