"""What the training set determines (Sec. 4.2) and what it covers (Table C2)."""

from dataclasses import dataclass

import numpy as np

from pgmech.stats.estimate import Estimate, Mask, Measured, parts
from pgmech.stats.intervals import mean_of
from pgmech.tasks.parities import Bits, Parities


def eliminate(matrix: Bits, n_columns: int) -> tuple[Bits, list[int]]:
    """Gauss–Jordan elimination over GF(2) on the first `n_columns`. Returns the pivots' rows and columns."""
    rows = matrix.copy()
    pivots: list[int] = []
    for column in range(n_columns):
        rank = len(pivots)
        if rows[rank:, column].any():
            found = rank + int(rows[rank:, column].argmax())
            rows[[rank, found]] = rows[[found, rank]]
            others = rows[:, column] == 1
            others[rank] = False
            rows[others] ^= rows[rank]
            pivots.append(column)
    return rows[: len(pivots)], pivots


@dataclass(frozen=True)
class Coverage(Measured):
    """A row of Table C2. The estimates `covered_acc` and `uncovered_acc` are accuracies on unseen inputs.

    An input is covered if some training input agrees with it on all the bits that this position depends on.
    """

    position: int
    covered: int  # How many patterns of those bits occur in the training set.
    possible: int  # How many there are in all.
    n_covered_inputs: int
    n_uncovered_inputs: int

    covered_acc, covered_acc_se, covered_acc_ci = parts("covered_acc")
    uncovered_acc, uncovered_acc_se, uncovered_acc_ci = parts("uncovered_acc")


@dataclass(frozen=True)
class Memorization:
    """Whether the training set fixes the rule: it does if its rank over GF(2) equals the number of bits."""

    n_distinct: int  # Training inputs.
    n_bits: int
    gf2_rank: int
    rule_block_acc: float  # Over all inputs, of the rule that elimination finds with its free bits at 0.
    coverage: list[Coverage]


def memorization(task: Parities, train_inputs: Bits, inputs: Bits, right: Mask) -> Memorization:
    """`right` is `[replica, input, position]`, and says which outputs on `inputs` are right."""
    train = train_inputs[np.unique(task.index(train_inputs), return_index=True)[1]]
    reduced, pivots = eliminate(np.hstack([train, task.targets(train)]), task.n_bits)
    rule = np.zeros(task.dependence.shape, np.uint8)
    rule[:, pivots] = reduced[:, task.n_bits :].T
    # Both the rule and the target are linear, so they agree on the null space of their difference, which
    # holds a share 2^−rank of all inputs.
    wrong_rank = len(eliminate(rule ^ task.dependence, task.n_bits)[1])

    unseen = ~np.isin(task.index(inputs), task.index(train))

    def coverage(position: int) -> Coverage:
        bits = task.dependence[position].astype(np.uint8)
        known = np.unique(task.index(train & bits))
        covered = np.isin(task.index(inputs & bits), known)
        right_here = right[:, :, position]
        groups = {"covered_acc": unseen & covered, "uncovered_acc": unseen & ~covered}
        estimates = {
            name: mean_of(right_here[:, group].mean(1)).within(0, 1)
            if group.any()
            else Estimate(None, reason="no such input")
            for name, group in groups.items()
        }
        counts = (int(group.sum()) for group in groups.values())
        return Coverage(estimates, position, len(known), 2 ** int(bits.sum()), *counts)

    rows = [coverage(position) for position in range(len(rule)) if task.dependence[position].any()]
    return Memorization(len(train), task.n_bits, len(pivots), 0.5**wrong_rank, rows)
