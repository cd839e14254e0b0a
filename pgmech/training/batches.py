"""The minibatch of each update.

A replica draws an endless sequence of rows of its training set, and each update takes the next slice of it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pgmech.data import encode, named_examples
from pgmech.spec import Spec
from pgmech.streams import Stream
from pgmech.tasks.examples import Examples

Rows = NDArray[np.int64]
# Draws so many permutations of so many rows from a stream, and gives them as `[epoch, row]`.
Shuffler = Callable[[Stream, int, int], Rows]

_ENCODED_AT_ONCE = 4096


def shuffles(stream: Stream, epochs: int, count: int) -> Rows:
    return np.array([stream.permutation(count) for _ in range(epochs)])


def batch_bounds(spec: Spec, updates: range) -> Rows:
    """Where in the sequence of draws each update's minibatch starts, and where the last one ends."""
    done = np.arange(updates.start, updates.stop + 1)
    if spec.sampling == "replacement":
        return done * spec.batch_size
    epoch, batch = np.divmod(done, spec.updates_per_epoch)
    return np.asarray(epoch * spec.train_size + batch * spec.batch_size)


class Batches:
    """`batches[t]` is the minibatch used after `t` updates. Any `t` works; rising order is fastest."""

    def __init__(self, spec: Spec, shuffler: Shuffler = shuffles) -> None:
        self._spec, self._shuffler = spec, shuffler
        self._stream = Stream(spec.order_seed)
        self._epoch = -1  # The last one that was shuffled.
        self._order: Rows = np.empty(0, np.int64)  # Its rows.

    @cached_property
    def _examples(self) -> Examples:
        return named_examples(self._spec, "train")

    def __getitem__(self, update: int) -> Examples:
        start, stop = batch_bounds(self._spec, range(update, update + 1)).tolist()
        return self._examples[self.rows(start, stop)]

    def rows(self, start: int, stop: int) -> Rows:
        """The draws from number `start` up to number `stop`."""
        count = self._spec.train_size
        if self._spec.sampling == "replacement":
            return self._seek(start).integers(count, stop - start)
        first, last = start // count, (stop - 1) // count
        parts = []
        if first == self._epoch:
            parts.append(self._order[start % count :][: stop - start])
            first, start = first + 1, (first + 1) * count
        if first <= last:
            orders = self._shuffler(self._seek(first * (count - 1)), last + 1 - first, count)
            parts.append(orders.ravel()[start % count :][: stop - start])
            self._epoch, self._order = last, orders[-1].copy()
        return np.concatenate(parts)

    def _seek(self, position: int) -> Stream:
        if position < self._stream.position:
            self._stream = Stream(self._spec.order_seed)
        self._stream.skip(position - self._stream.position)
        return self._stream


class TrainingTable:
    """A stack's training data: one table of examples, and each replica's rows in it.

    Replicas with the same training set share its rows.
    """

    def __init__(self, specs: Sequence[Spec], shuffler: Shuffler) -> None:
        spec, owners = specs[0], {own.data_seed: own for own in specs}
        first_row = {seed: place * spec.train_size for place, seed in enumerate(owners)}
        self._first_rows = [first_row[own.data_seed] for own in specs]
        self._batches = [Batches(own, shuffler) for own in specs]

        encoded, labels = [], []
        for own in owners.values():
            examples = named_examples(own, "train")
            labels.append(examples.labels)
            for start in range(0, len(examples), _ENCODED_AT_ONCE):
                encoded.append(encode(own, examples.inputs[start : start + _ENCODED_AT_ONCE]))
        self.encoded = np.ascontiguousarray(np.concatenate(encoded))  # `[row, ...]`
        self.labels = np.ascontiguousarray(np.concatenate(labels))  # `[row, position]`

    def rows(self, replica: int, start: int, stop: int) -> Rows:
        """The rows of one replica's draws from number `start` up to number `stop`."""
        return self._first_rows[replica] + self._batches[replica].rows(start, stop)
