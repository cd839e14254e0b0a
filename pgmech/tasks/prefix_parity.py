"""The task (Sec. 2.1). No other module knows that the target is prefix parity.

An input is a row of `length - 1` bits, the domain walls; arrays of them are `[input, bit]`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import UsageError
from pgmech.streams import Stream

Bits = NDArray[np.uint8]

MIN_LENGTH, MAX_LENGTH = 2, 64
MAX_ENUMERATED_LENGTH = 21
CHANNELS = 2


@dataclass(frozen=True)
class PrefixParity:
    """Output j is the parity of the first j input bits."""

    length: int

    @property
    def n_bits(self) -> int:
        return self.length - 1

    @property
    def enumerable(self) -> bool:
        return self.length <= MAX_ENUMERATED_LENGTH

    @property
    def dependence(self) -> NDArray[np.bool_]:
        """`[position, bit]`: the bits whose parity each output is (Eq. 4)."""
        return np.tri(self.length, self.n_bits, -1, dtype=np.bool_)

    def targets(self, inputs: Bits) -> Bits:
        """Target bits `[input, position]` (Eq. 3)."""
        targets = np.zeros((len(inputs), self.length), np.uint8)
        targets[:, 1:] = np.bitwise_xor.accumulate(inputs, axis=1)
        return targets

    def truth(self, inputs: Bits) -> NDArray[np.int8]:
        """Target spins `[input, position]`: bit 1 is spin −1 (Eq. 4)."""
        return (1 - 2 * self.targets(inputs).astype(np.int8)).astype(np.int8)

    def groups(self, inputs: Bits, labels: Bits) -> dict[str, NDArray[np.int64]]:
        """Ways to sort the inputs into groups, by name. Each is `[input]`."""
        return {"ones": inputs.sum(1, dtype=np.int64)}

    def inputs_of(self, truth: NDArray[np.int8]) -> Bits:
        """Invert `truth`: an input bit is 1 where two neighbouring target spins differ."""
        return np.asarray(truth[:, 1:] != truth[:, :-1], np.uint8)

    def encode(self, inputs: Bits) -> NDArray[np.float32]:
        """The network's input `[input, position, channel]`: the bits on the two sides of each position.

        The encoding is linear in the bits.
        """
        encoded = np.zeros((len(inputs), self.length, CHANNELS), np.float32)
        encoded[:, 1:, 0] = inputs
        encoded[:, :-1, 1] = inputs
        return encoded

    def draws(self, count: int, seed: int) -> Bits:
        """Independent uniform inputs. With one seed, a smaller set is a prefix of a larger one."""
        return Stream(seed).bits(count * self.n_bits).reshape(count, self.n_bits)

    def cube(self) -> Bits:
        """Every input (the Boolean cube). Row k holds the binary digits of k, lowest first."""
        if not self.enumerable:
            raise UsageError(
                f"Length {self.length} has too many inputs to list (the limit is length "
                f"{MAX_ENUMERATED_LENGTH}). Use draws:N:SEED or heldout, which sample them."
            )
        digits = np.arange(2**self.n_bits, dtype="<u4").view(np.uint8).reshape(-1, 4)
        return np.unpackbits(digits, axis=1, count=self.n_bits, bitorder="little")

    def index(self, inputs: Bits) -> NDArray[np.uint64]:
        """Each input as one integer, which is its row in `cube()`."""
        packed = np.zeros((len(inputs), 8), np.uint8)
        packed[:, : (self.n_bits + 7) // 8] = np.packbits(inputs, axis=1, bitorder="little")
        return packed.view("<u8")[:, 0]


TASKS = {"prefix-parity": PrefixParity}
