"""The simd engine, and the choice of an engine for a spec."""

import threading
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.spec import Spec
from pgmech.tasks.examples import Examples
from pgmech.training import simd
from pgmech.training.loop import Engine
from pgmech.training.stack import Leg, Stack
from pgmech.training.state import State, Vector


class SimdEngine(Engine):
    """Runs each leg in one call of the compiled kernel. `threads` has no effect on the bits."""

    def __init__(self, specs: Sequence[Spec], threads: int = 1) -> None:
        self._kernel = simd.Kernel(specs[0], threads)
        super().__init__(specs, self._kernel.shuffles)

    def logits(self, stack: Stack, encoded: NDArray[Any]) -> NDArray[Any]:
        return np.array([self._kernel.logits(weights, encoded) for weights in stack.evaluated])

    def gradient(self, state: State, encoded: NDArray[Any], labels: NDArray[Any]) -> tuple[float, Vector]:
        return self._kernel.gradient(state.weights, encoded, labels, self.specs[0].label_smoothing)

    def _train(self, stack: Stack, leg: Leg, table: Examples) -> None:
        self._kernel.train(stack, leg, table.inputs, table.labels)


def make_engine(specs: Sequence[Spec], threads: int = 1) -> Engine:
    if specs[0].engine == "simd":
        return SimdEngine(specs, threads)
    from pgmech.training.torch_engine import TorchEngine  # A simd worker never needs torch.

    return TorchEngine(specs)


_recent = threading.local()


def engine_for(specs: Sequence[Spec], threads: int = 1) -> Engine:
    """As `make_engine`. The thread's last engine is reused, since callers train in short stretches."""
    asked = tuple(specs), threads
    if getattr(_recent, "asked", None) != asked:
        _recent.engine, _recent.asked = make_engine(specs, threads), asked
    engine: Engine = _recent.engine
    return engine


def replayable(spec: Spec) -> bool:
    """Whether the spec's engine gives the same bits again. Torch on a GPU adds in no fixed order."""
    return spec.engine == "simd" or spec.device == "cpu"


def engine_note(spec: Spec) -> str:
    """Which engine a spec has, and why."""
    if spec.engine == "simd":
        return "It runs on the simd engine, which serves the Transformer on tasks of two classes."
    reason = simd.unsupported(spec) or "you asked for it, or the simd engine is slow on the processor"
    return f"It runs on the torch engine, because {reason}."


def engine_version(spec: Spec) -> str:
    """The version of the spec's engine. A run is never continued with another one."""
    return str(simd.VERSION) if spec.engine == "simd" else metadata.version("torch").partition("+")[0]
