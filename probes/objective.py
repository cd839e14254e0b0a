"""A subject's mean loss (Eq. 33), with its gradient and Hessian–vector products."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pgmech.context import own_context
from pgmech.errors import UsageError
from pgmech.models.flat import free_weights
from pgmech.probes import transformer_chunk
from pgmech.probes.subject import Rows, Subject, array
from pgmech.probes.transformer_chunk import TransformerChunk
from pgmech.text import first_line

T = TypeVar("T")
Vector = NDArray[np.float64]

# Gradient graphs are kept between products up to this size. The chunks beyond it are rebuilt each time.
KEPT_BYTES = 2**30
# A gradient's graph holds this many times the forward pass's activations (2.4 for the paper's Transformer).
GRAPH_FACTOR = 3
# The passes hold Python's lock between operations, and each thread holds a chunk's activations.
MOST_THREADS = 4


class AutogradChunk:
    """The loss of some rows, each with its share of the mean. Vectors are flat, in the model's precision."""

    def __init__(self, subject: Subject, rows: Rows, shares: Tensor, *, keep_graph: bool) -> None:
        self._parameters = list(free_weights(subject.model).values())
        # The fused kernels of attention have no second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            loss = subject.losses(rows) @ shares
            if not loss.requires_grad:
                raise UsageError(
                    "The loss has no gradient in any weight. Is the module's output detached, or computed "
                    "under `torch.no_grad()`?"
                )
            self.loss, self.gradient = loss.detach(), self._derivative(loss, create_graph=keep_graph)

    def _derivative(self, value: Tensor, **options: Any) -> Tensor:
        parts = torch.autograd.grad(value, self._parameters, materialize_grads=True, **options)
        return torch.cat([part.flatten() for part in parts])

    def product(self, vector: Tensor) -> Tensor:
        if not self.gradient.requires_grad:  # The loss is linear in the weights.
            return torch.zeros_like(vector)
        try:
            with torch.enable_grad():  # Of a scalar, since torch imports SymPy to check a vector's shape.
                return self._derivative(self.gradient @ vector, retain_graph=True)
        except RuntimeError as error:
            if "not implemented" not in str(error) and "differentiate twice" not in str(error):
                raise
            raise UsageError(f"The module has no second derivative: {first_line(error)}.") from error


class Objective:
    """The `loss` and `gradient` of a subject's model, and products with its Hessian.

    Inputs go through in chunks, in the model's precision. The sums over chunks, and all vectors, are flat
    float64 arrays. `keep_graphs` spends memory to make `product` faster.
    """

    @own_context()
    def __init__(self, subject: Subject, *, keep_graphs: bool = False) -> None:
        self._subject = subject
        self.size = sum(parameter.numel() for parameter in free_weights(subject.model).values())
        self._batches = subject.loss_batches()
        # A single chunk is quick either way, and autograd keeps the digits of the results that are stored.
        self._by_hand = keep_graphs and len(self._batches) > 1 and transformer_chunk.suits(subject)
        graph_bytes = GRAPH_FACTOR * (subject.chunk_size * subject.bytes_per_input + 8 * self.size)
        room = KEPT_BYTES // graph_bytes if keep_graphs else 0
        self._kept: dict[int, AutogradChunk | TransformerChunk] = {}

        def first_pass(index: int) -> tuple[Tensor, Tensor]:
            chunk = self._chunk(index, keep_graph=index < room)
            if index < room:
                self._kept[index] = chunk
            return chunk.loss, chunk.gradient

        self.loss, self.gradient = 0.0, np.zeros(self.size)
        for loss, gradient in self._each(first_pass):
            self.loss += float(array(loss))
            self.gradient += array(gradient)

    def _chunk(self, index: int, *, keep_graph: bool = True) -> AutogradChunk | TransformerChunk:
        rows, shares = self._batches[index]
        if self._by_hand:
            return TransformerChunk(self._subject, rows, self._subject.tensor(shares))
        return AutogradChunk(self._subject, rows, self._subject.tensor(shares), keep_graph=keep_graph)

    def _each(self, work: Callable[[int], T]) -> Iterator[T]:
        """`work` of each chunk, in order.

        The Transformer's operations are too small to share among torch's threads, so each thread takes whole
        chunks. Its digits then don't depend on their number. A user's module may not be safe in threads.
        """
        indices, threads = range(len(self._batches)), torch.get_num_threads()
        if not self._by_hand or threads == 1:
            yield from map(work, indices)
            return
        pool = ThreadPoolExecutor(
            min(threads, MOST_THREADS), initializer=torch.set_num_threads, initargs=(1,)
        )
        try:
            yield from pool.map(work, indices)
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)  # The pool's setting would be that of all later threads.

    @own_context()
    def product(self, vector: Vector) -> Vector:
        """The Hessian of Eq. 34 times a vector."""
        direction, total = self._subject.tensor(vector), np.zeros(self.size)
        for part in self._each(lambda i: (self._kept.get(i) or self._chunk(i)).product(direction)):
            total += array(part)
        return total
