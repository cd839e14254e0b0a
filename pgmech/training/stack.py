"""A stack: replicas that train in step, held as arrays whose first axis is the replica."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import DivergedError
from pgmech.spec import Spec
from pgmech.training.state import AVERAGE, Buffers, State

DIVERGED_LOSS = 1e4  # For comparison, guessing at random gives a loss of 0.69.

# An engine gets these settings as numbers for each replica, so they may differ within a stack.
_OWN_SETTINGS = (
    *("lr", "schedule", "warmup", "step_every", "step_factor", "lr_floor", "horizon", "decay_from"),
    *("weight_decay", "beta1", "beta2", "eps", "momentum", "clip", "label_smoothing", "branch_at"),
)


def stack_key(spec: Spec) -> Spec:
    """The spec without what may differ within a stack. Replicas with equal keys can train together."""
    data_seed = spec.data_seed if spec.eval_inputs in ("heldout", "test") else 0
    unseeded = spec.reseeded(init_seed=0, order_seed=0, data_seed=data_seed).without_data_digests()
    usual = {name: getattr(Spec, name) for name in _OWN_SETTINGS}
    # The average's decay may differ too, but not whether there is an average.
    return replace(unseeded, **usual, average=0.5 if spec.average else 0.0, parent=None)


@dataclass
class Stack:
    """The states of several replicas at one update. An engine changes it in place.

    A replica that diverges is frozen: it is in `failures`, its rows mean nothing, and the rest go on.
    """

    update: int
    weights: NDArray[Any]  # `[replica, parameter]`
    moments: dict[str, NDArray[Any]]  # Likewise.
    reached_at: list[int | None]
    grad_norms: list[float | None]
    buffers: list[Buffers]
    failures: dict[int, DivergedError] = field(default_factory=dict)  # By replica.

    @classmethod
    def of(cls, states: Sequence[State]) -> Self:
        """A copy of states that are at the same update, and have the same kinds of moments."""
        assert len({(state.update, frozenset(state.moments)) for state in states}) == 1
        return cls(
            states[0].update,
            np.array([state.weights for state in states]),
            {name: np.array([state.moments[name] for state in states]) for name in states[0].moments},
            [state.reached_at for state in states],
            [state.grad_norm for state in states],
            [state.buffers for state in states],
        )

    @property
    def live(self) -> list[int]:
        """The replicas that have not diverged."""
        return [replica for replica in range(len(self.weights)) if replica not in self.failures]

    @property
    def evaluated(self) -> NDArray[Any]:
        """The weights that are scored: their average, if the stack keeps one."""
        return self.moments.get(AVERAGE, self.weights)

    def state(self, replica: int) -> State:
        """A copy of one replica's state. Raises `DivergedError` if it has diverged."""
        if replica in self.failures:
            raise self.failures[replica]
        return State(
            self.update,
            self.weights[replica].copy(),
            {name: rows[replica].copy() for name, rows in self.moments.items()},
            self.reached_at[replica],
            self.grad_norms[replica],
            self.buffers[replica],
        )

    def carry(self, names: Sequence[str]) -> None:
        """Keep just these moments. A new one starts at zero, and a new average at the weights."""
        for name in set(names) - self.moments.keys():
            self.moments[name] = self.weights.copy() if name == AVERAGE else np.zeros_like(self.weights)
        self.moments = {name: self.moments[name] for name in names}


class Leg(NamedTuple):
    """The updates of a stack's live replicas up to the next evaluation, as plain arrays.

    An engine fills in the last two. It may stop a replica at the first loss that shows it has diverged.
    """

    replicas: NDArray[np.int64]  # `[live]`: their places in the stack.
    rows: NDArray[np.int64]  # `[live, draw]`: of the training table.
    bounds: NDArray[np.int64]  # Update t takes the draws from `bounds[t]` up to `bounds[t + 1]`.
    factors: NDArray[Any]  # `[live, update, factor]`: see `Factors`.
    clips: NDArray[np.float64]  # `[live]`: the longest gradient. Infinity turns clipping off.
    smoothings: NDArray[np.float64]  # `[live]`: of the labels.
    losses: NDArray[np.float64]  # `[live, update]`
    grad_norms: NDArray[np.float64]  # `[live]`: of the last update, before clipping.
