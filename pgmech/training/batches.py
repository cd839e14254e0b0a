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
from pgmech.tasks.examples import ENCODED_AT_ONCE, Examples

Rows = NDArray[np.int64]
# Draws so many permutations of so many rows from a stream, and gives them as `[epoch, row]`.
Shuffler = Callable[[Stream, int, int], Rows]

_DRAWS_A_LEG = 1 << 20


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

    Replicas with the same training set share its rows. pgmech's own tasks are encoded once. A user's `encode`
    gets each minibatch by itself, since it may depend on the rest of the batch, if only in its rounding.
    """

    def __init__(self, specs: Sequence[Spec], shuffler: Shuffler) -> None:
        self._spec, owners = specs[0], {own.data_seed: own for own in specs}
        first_row = {seed: place * self._spec.train_size for place, seed in enumerate(owners)}
        self._first_rows = [first_row[own.data_seed] for own in specs]
        self._batches = [Batches(own, shuffler) for own in specs]
        sets = [named_examples(own, "train") for own in owners.values()]
        self._inputs = np.concatenate([one.inputs for one in sets])
        self._labels = np.ascontiguousarray(np.concatenate([one.labels for one in sets]))

        encoder = getattr(self._spec.problem.encode, "__module__", None)
        self._is_encoded_once = str(encoder).startswith("pgmech.")
        # Over all replicas. It bounds the memory of a leg, and has no effect on the bits.
        self.most_draws = _DRAWS_A_LEG if self._is_encoded_once else ENCODED_AT_ONCE

    def draws(self, replicas: Sequence[int], bounds: Rows) -> tuple[Examples, Rows]:
        """Encoded examples, and the rows `[replica, draw]` in them of the minibatches between `bounds`."""
        start, stop = int(bounds[0]), int(bounds[-1])
        rows = np.array([self._first_rows[one] + self._batches[one].rows(start, stop) for one in replicas])
        if self._is_encoded_once:
            return self._whole, rows
        minibatches = [batch for own in rows for batch in np.split(own, bounds[1:-1] - start)]
        encoded = np.concatenate([encode(self._spec, self._inputs[batch]) for batch in minibatches])
        drawn = Examples(np.ascontiguousarray(encoded), self._labels[rows.ravel()])
        return drawn, np.arange(rows.size).reshape(rows.shape)

    @cached_property
    def _whole(self) -> Examples:
        encoded = np.empty((len(self._inputs), *self._spec.shape.inputs), self._spec.dtype)
        for start in range(0, len(encoded), ENCODED_AT_ONCE):
            some = slice(start, start + ENCODED_AT_ONCE)
            encoded[some] = encode(self._spec, self._inputs[some])
        return Examples(encoded, self._labels)
