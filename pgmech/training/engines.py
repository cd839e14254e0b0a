"""An engine computes losses, gradients and logits for the training loop. This module picks one for a spec."""

from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pgmech.spec import RELEASED, Spec
from pgmech.training import simd
from pgmech.training.optimizers import OPTIMIZERS, Array
from pgmech.training.state import Buffers, Carried


class Engine(Protocol):
    """Computes on a stack: several replicas at once, whose `weights` are `[replica, parameter]`.

    Each engine has its own array type. `place` and `fetch` convert to it and back.
    """

    def place(self, array: NDArray[Any]) -> Array:
        """Convert a NumPy array to the engine's type. The result may share its memory."""

    def fetch(self, array: Array) -> NDArray[Any]: ...

    def gradients(
        self, weights: Array, encoded: NDArray[Any], targets: NDArray[Any], carried: Sequence[Carried] = ()
    ) -> tuple[Array, Array]:
        """Each replica's loss (Eq. 15) and gradient on a minibatch of its own, `[replica, input, ...]`.

        The spec's label smoothing applies.
        """

    def logits(self, weights: Array, encoded: NDArray[Any], buffers: Sequence[Buffers] = ()) -> NDArray[Any]:
        """`[replica, input, position]`, with any class after that, on inputs that the replicas share."""


class SimdEngine:
    def __init__(self, spec: Spec, threads: int) -> None:
        self._kernel, self._smoothing = simd.Kernel(spec, threads), spec.label_smoothing

    def place(self, array: NDArray[Any]) -> Array:
        return array

    def fetch(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def gradients(
        self, weights: Array, encoded: NDArray[Any], targets: NDArray[Any], carried: Sequence[Carried] = ()
    ) -> tuple[Array, Array]:
        if self._smoothing:
            targets = targets * (1 - self._smoothing) + self._smoothing / 2
        losses, gradients = zip(*map(self._kernel.gradient, weights, encoded, targets), strict=True)
        return np.array(losses), np.array(gradients)

    def logits(self, weights: Array, encoded: NDArray[Any], buffers: Sequence[Buffers] = ()) -> NDArray[Any]:
        return np.stack([self._kernel.logits(row, encoded) for row in weights])


def make_engine(spec: Spec, threads: int = 1) -> Engine:
    if spec.engine == "simd":
        return SimdEngine(spec, threads)
    from pgmech.training.module_engine import ModuleEngine
    from pgmech.training.torch_engine import TorchEngine

    return TorchEngine(spec) if spec.model in RELEASED["model"] else ModuleEngine(spec)


def make_optimizer(spec: Spec) -> Callable[..., None]:
    """The function that applies one update to the engine's arrays. Call `make_engine` first."""
    if (spec.engine, spec.optimizer, spec.amsgrad) == ("simd", "adamw", False):
        return simd.adamw
    return OPTIMIZERS[spec.optimizer]


def engine_note(spec: Spec) -> str:
    """Which engine a spec has, and why."""
    if spec.engine == "simd":
        return "It runs on the simd engine, as the Transformer does with two classes."
    reason = simd.unsupported(spec) or "that was asked for, or the processor does not suit simd"
    return f"It runs on the torch engine: {reason}."


def engine_version(spec: Spec) -> str:
    """The version of the spec's engine. A run is never continued with another one."""
    if spec.engine == "recorded":
        return "none"
    return str(simd.VERSION) if spec.engine == "simd" else metadata.version("torch").partition("+")[0]
