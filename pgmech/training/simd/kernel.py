"""The kernel as Python sees it: it checks arguments, cuts a batch into tiles and shares them out."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import UsageError
from pgmech.options import checked_integer
from pgmech.spec import Spec
from pgmech.training.simd.layout import LANES, flattened, layout_of, packed_places
from pgmech.training.simd.support import unsupported

Floats = NDArray[np.float32]

MAX_THREADS = 1024
# Tiles whose gradients are held at once. They are added in order, so this has no effect on the bits.
_ROUND = 8


def prepare(spec: Spec) -> None:
    """Compile the kernel or load it from the cache. One compiled kernel serves every supported spec."""
    if reason := unsupported(spec):
        raise UsageError(f"The simd engine can't run this: {reason}. Use --engine torch.")
    from pgmech.training.simd import compiler  # Numba is a slow import.

    compiler.load()


def _aligned(vectors: int) -> Floats:
    """Zeroed vectors, each in a cache line of its own."""
    raw = np.zeros((vectors + 1) * LANES, np.float32)
    return raw[-raw.ctypes.data // 4 % LANES :][: vectors * LANES]


def _contiguous(array: NDArray[Any]) -> Floats:
    array = np.ascontiguousarray(array, np.float32)
    return array if array.flags.aligned else array.copy()


def _check(name: str, array: Any, shape: tuple[int, ...], dtype: Any = None) -> None:
    if not isinstance(array, np.ndarray) or array.shape != shape or dtype not in (None, array.dtype.type):
        wanted = "an array" if dtype is None else f"a {dtype.__name__} array"
        given = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise UsageError(f"The {name} must be {wanted} of shape {shape}, not {given}.")


def adamw(
    spec: Spec, count: int, rate: Floats, weights: Floats, moments: dict[str, Floats], grad: Floats
) -> None:
    """A faster `optimizers.adamw`, without AMSGrad. Needs `prepare`, and contiguous float32 stacks."""
    from pgmech.training.simd.fused_adamw import update

    stacks = weights, moments["exp_avg"], moments["exp_avg_sq"], grad
    assert rate.shape == (len(weights), 1) and all(stack.shape == weights.shape for stack in stacks)
    corrections = 1 - spec.beta1**count, math.sqrt(1 - spec.beta2**count)
    factors = spec.weight_decay, 1 - spec.beta1, spec.beta2, 1 - spec.beta2, spec.eps, *corrections
    update(np.array(factors, np.float32), rate, *stacks)


class Kernel:
    """The spec's Transformer as a function of its flat weights. `threads` has no effect on the bits."""

    def __init__(self, spec: Spec, threads: int = 1) -> None:
        threads = checked_integer("threads", threads, 1, MAX_THREADS)
        prepare(spec)
        from pgmech.training.simd import network

        sizes, weights, tape, scratch = layout = layout_of(spec)
        self._network, self._shape = network, spec.shape
        self._layout, self._places = flattened(layout), packed_places(spec)
        self._packed, self._folded, self._sum = (_aligned(weights.size) for _ in range(3))
        self._round = max(_ROUND, threads)
        self._parts = _aligned(self._round * weights.size)
        self._memories = [_aligned(scratch.size + sizes.depth * tape.size) for _ in range(threads)]
        self._helpers = ThreadPoolExecutor(threads, "pgmech-simd")
        self._lock = threading.Lock()

    def logits(self, weights: Floats, encoded: Floats) -> Floats:
        """`[input, position]`, from the encoded inputs."""
        weights, encoded = self._checked(weights, encoded)
        logits = np.full((len(encoded), self._shape.positions), np.nan, np.float32)
        no_targets, step = np.empty((0, self._shape.positions), np.float32), 16 * self._round * LANES
        with self._lock:
            if self._network.pack(self._layout, weights, self._places, self._packed, self._folded):
                for first in range(0, len(encoded), step):  # Python hears Ctrl-C only between calls.
                    self._run(encoded[first : first + step], no_targets, logits[first : first + step])
        return logits

    def gradient(self, weights: Floats, encoded: Floats, targets: NDArray[Any]) -> tuple[float, Floats]:
        """The mean binary cross-entropy over inputs and positions, and its gradient."""
        weights, encoded = self._checked(weights, encoded)
        _check("targets", targets, (len(encoded), self._shape.positions))
        if not len(encoded):
            raise UsageError("A gradient needs at least one input.")
        loss, gradient, step = 0.0, np.empty_like(weights), self._round * LANES
        with self._lock:
            if not self._network.pack(self._layout, weights, self._places, self._packed, self._folded):
                return math.nan, np.full_like(weights, np.nan)
            self._sum[:] = 0
            for first in range(0, len(encoded), step):
                rows = slice(first, first + step)
                losses = np.empty((-(-len(encoded[rows]) // LANES), 1), np.float32)
                self._run(encoded[rows], _contiguous(targets[rows]), losses)
                self._network.add_parts(self._parts, len(losses), self._sum)
                for (tile_loss,) in losses.tolist():  # Not `sum`, whose rounding depends on Python's version.
                    loss += tile_loss
            self._network.pack_back(
                self._layout, gradient, self._places, self._packed, self._sum, targets.size
            )
        return loss / targets.size, gradient

    def _checked(self, weights: Floats, encoded: Floats) -> tuple[Floats, Floats]:
        _check("weights", weights, self._places.shape, np.float32)
        _check("encoded inputs", encoded, (*np.shape(encoded)[:1], *self._shape.inputs), np.float32)
        shape = self._shape
        tokens = encoded.reshape(len(encoded), shape.tokens, shape.channels)
        if shape.sequence > shape.tokens:
            tokens = np.concatenate(
                [tokens, np.zeros((len(tokens), shape.positions, shape.channels), np.float32)], 1
            )
        return _contiguous(weights), _contiguous(tokens)

    def _run(self, encoded: Floats, targets: Floats, results: Floats) -> None:
        """Each thread takes the next tile when it is free, so none waits for a helper that found no core."""
        shared = self._layout, self._folded, encoded, targets, results, self._parts, np.zeros(1, np.int64)
        work, tiles = partial(self._network.run_tiles, *shared), -(-len(encoded) // LANES)
        helpers = [self._helpers.submit(work, memory) for memory in self._memories[1:tiles]]
        try:
            work(self._memories[0])
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
