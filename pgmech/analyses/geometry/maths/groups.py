"""The accuracies and overlaps on each group of inputs."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.maths.answers import accuracies
from pgmech.analyses.geometry.maths.decomposition import ZERO_RESIDUAL, decompose
from pgmech.analyses.geometry.maths.outputs import Outputs
from pgmech.stats.estimate import TOLERANCE, Estimate, Measured
from pgmech.stats.intervals import skewed_interval
from pgmech.stats.variances import half_distances, variance


@dataclass(frozen=True)
class InputGroup(Measured):
    group: int | float | str
    n_inputs: int


def by_group(outputs: Outputs, groups: NDArray[np.generic]) -> list[InputGroup]:
    """A row for each value of `groups` `[input]`, in sorted order."""
    names, indices = np.unique(groups, return_inverse=True)
    rows = []
    for index, name in enumerate(names.tolist()):
        part = outputs.take(inputs=np.flatnonzero(indices == index))
        found = part.overlaps()
        overlaps = {key: found.estimate(key) for key in ("m", "q_self", "q_cross", "chi_sg")}
        rows.append(InputGroup(accuracies(part.right) | overlaps, name, len(part.labels)))
    return rows


def extremes(outputs: Outputs, groups: NDArray[np.generic], rows: list[InputGroup]) -> dict[str, InputGroup]:
    """Under `bit_acc` the group in which that is lowest, and under `chi_sg` the one in which that is largest.

    They are picked after the fact, so their intervals are widened for the number of groups (Bonferroni).
    """
    tail = 0.025 / len(rows)

    def accuracy(row: InputGroup) -> Estimate:
        found, each = row.estimates["bit_acc"], outputs.right[:, groups == row.group].mean((1, 2))
        return replace(found, ci=found.ci and skewed_interval(row.bit_acc, row.bit_acc_se, each, tail))

    def gap(row: InputGroup) -> Estimate:
        halves = half_distances(decompose(outputs.take(inputs=groups == row.group)).raw)
        found = variance(halves, rounding=TOLERANCE * row.q_self + ZERO_RESIDUAL, tail=tail)
        return replace(row.estimates["chi_sg"], ci=found.ci)

    worst = min(rows, key=lambda row: row.bit_acc)
    picked = {"bit_acc": replace(worst, estimates={"bit_acc": accuracy(worst).within(0, 1)})}
    if worst.chi_sg is not None:
        widest = max(rows, key=lambda row: row.chi_sg)
        picked["chi_sg"] = replace(widest, estimates={"chi_sg": gap(widest).within(0, 1)})
    return picked
