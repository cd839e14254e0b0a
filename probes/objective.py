"""A subject's mean loss (Eq. 33), with its gradient and Hessian–vector products."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgmech.errors import UsageError
from pgmech.models.flat import free_weights
from pgmech.probes.autograd import AutogradChunk, Differences
from pgmech.probes.subject import Subject, array
from pgmech.probes.transformer_chunk import TransformerChunk, suits

T = TypeVar("T")
Vector = NDArray[np.float64]

# Gradient graphs are kept between products up to this size. The chunks beyond it are rebuilt each time.
KEPT_BYTES = 2**30
# A gradient's graph holds this many times the forward pass's activations (2.4 for the paper's Transformer).
GRAPH_FACTOR = 3
# The passes hold Python's lock between operations, and each thread holds a chunk's activations.
MOST_THREADS = 4


class Objective:
    """The `loss` and `gradient` of a subject's model, and products with its Hessian.

    Inputs go through in chunks, in the model's precision. The sums over chunks, and all vectors, are flat
    float64 arrays. `keep_graphs` spends memory to make `product` faster.
    """

    def __init__(self, subject: Subject, *, keep_graphs: bool = False) -> None:
        subject.require("loss", "gradient", "weights")
        for name, value in free_weights(subject.model).items():
            if value.is_complex() or value.layout != torch.strided:
                raise UsageError(
                    f"Derivatives are taken in dense, real weights, and {name} is "
                    f"{'complex' if value.is_complex() else 'sparse'}. Freeze it, or hold its real values."
                )
        self._subject, self.notes = subject, list[str]()
        self.size = sum(parameter.numel() for parameter in free_weights(subject.model).values())
        self._batches = subject.loss_batches()
        # A single chunk is quick either way, and not worth the check that the model is untouched.
        self._by_hand = keep_graphs and len(self._batches) > 1 and suits(subject)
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
        loss = partial(self._subject.mean_loss, rows, self._subject.tensor(shares))
        return AutogradChunk(self._subject.model, loss, keep_graph=keep_graph)

    @cached_property
    def _differences(self) -> Differences | None:
        """What takes the place of autograd's products, if one of those is wrong."""
        if self._subject.is_built_in:
            return None
        differences = Differences(self._subject)
        if differences.confirm_autograd():
            return None
        self._kept.clear()
        self.notes.append(
            "Autograd's second derivative of this module is missing or wrong, so the Hessian is from finite "
            "differences of the gradient, in float64."
        )
        return differences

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

    def product(self, vector: Vector) -> Vector:
        """The Hessian of Eq. 34 times a vector."""
        if self._differences:
            return self._differences.product(self._batches, vector)
        direction, total = self._subject.tensor(vector), np.zeros(self.size)
        for part in self._each(lambda i: (self._kept.get(i) or self._chunk(i)).product(direction)):
            total += array(part)
        return total
