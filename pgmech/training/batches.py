"""The minibatch of each update."""

import numpy as np
from numpy.typing import NDArray

from pgmech.data import named_examples
from pgmech.spec import Spec
from pgmech.streams import Stream
from pgmech.tasks.examples import Examples


class Batches:
    """`batches[t]` is the minibatch used after `t` updates. Any `t` works; rising order is fastest."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._examples = named_examples(spec, "train")
        self._stream = Stream(spec.order_seed)
        self._epoch = -1
        self._order: NDArray[np.int64] = np.empty(0, np.int64)

    def __getitem__(self, update: int) -> Examples:
        size, count = self._spec.batch_size, self._spec.train_size
        if self._spec.sampling == "replacement":
            return self._examples[self._seek(update * size).integers(count, size)]
        epoch, batch = divmod(update, self._spec.updates_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._seek(epoch * (count - 1)).permutation(count)
        return self._examples[self._order[batch * size : (batch + 1) * size]]

    def _seek(self, position: int) -> Stream:
        if position < self._stream.position:
            self._stream = Stream(self._spec.order_seed)
        self._stream.skip(position - self._stream.position)
        return self._stream
