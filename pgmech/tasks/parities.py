"""Tasks whose inputs are strings of bits, and each of whose outputs is the parity of some of them.

GF(2) coverage and the comparison of a probe with an exact parity need such a task.
"""

import numpy as np
from numpy.typing import NDArray

from pgmech.streams import Stream
from pgmech.tasks.task import Pair, Task

Bits = NDArray[np.uint8]

MOST_LISTED_BITS = 20


class Parities(Task):
    """Inputs are `[input, bit]`, of up to 64 bits. Their encoding must be linear in the bits."""

    @property
    def dependence(self) -> NDArray[np.bool_]:
        """`[position, bit]`: the bits whose parity each output is (Eq. 4)."""
        raise NotImplementedError

    def targets(self, inputs: Bits) -> Bits:
        """Target bits `[input, position]` (Eq. 3)."""
        raise NotImplementedError

    def inputs_of(self, truth: NDArray[np.int8]) -> Bits:
        """The inverse of `truth`."""
        raise NotImplementedError

    @property
    def n_bits(self) -> int:
        return int(self.dependence.shape[1])

    @property
    def enumerable(self) -> bool:
        return self.n_bits <= MOST_LISTED_BITS

    def truth(self, inputs: Bits) -> NDArray[np.int8]:
        """Target spins `[input, position]`: bit 1 is spin −1 (Eq. 4)."""
        return (1 - 2 * self.targets(inputs).astype(np.int8)).astype(np.int8)

    def draws(self, count: int, seed: int) -> Bits:
        """Uniform inputs, as torch would draw them. With one seed, a smaller set is a prefix of a larger."""
        return Stream(seed).bits(count * self.n_bits).reshape(count, self.n_bits)

    def seeded(self, count: int, seed: int) -> Pair:
        return self._labelled(self.draws(count, seed)) if self.is_exact else super().seeded(count, seed)

    def sample(self, count: int, rng: np.random.Generator) -> Pair:
        return self._labelled(rng.integers(0, 2, (count, self.n_bits), np.uint8))

    def labels_of(self, inputs: Bits) -> Bits | None:
        return self.targets(inputs) if self.is_exact else None

    def _labelled(self, inputs: Bits) -> Pair:
        return inputs, self.targets(inputs)

    @property
    def is_exact(self) -> bool:
        """False for a subclass with a `sample` of its own, which may add noise or bias."""
        return type(self).sample is Parities.sample

    def cube(self) -> Bits:
        """Every input (the Boolean cube). Row k holds the binary digits of k, lowest first."""
        assert self.enumerable
        digits = np.arange(2**self.n_bits, dtype="<u4").view(np.uint8).reshape(-1, 4)
        return np.unpackbits(digits, axis=1, count=self.n_bits, bitorder="little")

    def all(self) -> Pair | None:
        return self._labelled(self.cube()) if self.enumerable and self.is_exact else None

    def index(self, inputs: Bits) -> NDArray[np.uint64]:
        """Each input as one integer, which is its row in `cube()`."""
        if not self.is_exact:
            return super().index(inputs)
        packed = np.zeros((len(inputs), 8), np.uint8)
        packed[:, : (self.n_bits + 7) // 8] = np.packbits(inputs, axis=1, bitorder="little")
        return packed.view("<u8")[:, 0]
