"""Replay: training again from a checkpoint to recover a state that was not stored.

The result is checked against the digests, the hashes of the weights that the run logged at each evaluation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pgmech.errors import ReplayError
from pgmech.spec import Spec
from pgmech.training.replica import advance
from pgmech.training.state import State


@dataclass(frozen=True)
class Witness:
    """The digests that a run logged, against which a replay is checked. The other fields word the error."""

    digests: dict[int, str]  # By update.
    run: str
    stored: str  # The stored epochs, in words.

    def check(self, spec: Spec, update: int, digest: str) -> None:
        """Raise `ReplayError` if the run logged another digest at this update."""
        if self.digests.get(update, digest) != digest:
            raise ReplayError(
                f"Replaying {self.run} here does not reproduce its weights at epoch {spec.epoch(update):g}: "
                f"it was trained with another engine version or, under torch, on another processor. "
                f"Its stored epochs are {self.stored}."
            )

    def vouch(self, spec: Spec, state: State) -> None:
        """Check a replayed state. If it has no logged digest, train on to the next one and check that."""
        later = min((update for update in self.digests if update >= state.update), default=None)
        if later is not None:
            self.check(spec, later, advance(spec, state, later)[0].digest)


@dataclass(frozen=True)
class Replay:
    """All that is needed to recompute some of a run's states, so that a worker needs no store."""

    spec: Spec
    updates: tuple[int, ...]  # Ascending.
    starts: dict[int, State]  # The nearest stored state at or before each of them.
    witness: Witness

    def states(self) -> Iterator[State]:
        state = None
        for update in self.updates:
            start = self.starts[max(stored for stored in self.starts if stored <= update)]
            if state is None or state.update <= start.update:
                state = start
            if state.update < update:
                state, _ = advance(self.spec, state, update)
                self.witness.vouch(self.spec, state)
            yield state
