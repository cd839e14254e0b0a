"""The best that any network could do, for a task that knows its labels' true probabilities."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmech.cells import Cell
from pgmech.results.report import Report
from pgmech.store.replicas import Replica
from pgmech.training.evaluation import scores

_SHOWN = ("block_acc", "bit_acc", "loss", "m", "q_self", "delta_n")


@dataclass(frozen=True)
class Optimum:
    sampled: dict[str, float]  # The scores of the true probabilities on the run's own evaluation set.
    exact: dict[str, float]  # Those over all inputs, as far as the task gives them.

    def values(self) -> dict[str, Any]:
        return {**self.sampled, "exact": self.exact}

    def __str__(self) -> str:
        shown = ", ".join(f"{name} = {self.sampled[name]:.4f}" for name in ("block_acc", "m", "q_self"))
        exact = ", ".join(f"{name} = {value:.5f}" for name, value in self.exact.items())
        sampled = f"The best possible answers have {shown} on the evaluation set"
        return f"{sampled}; over all inputs, exactly {exact}." if exact else f"{sampled}."


def _evaluation_digest(replica: Replica) -> str | None:
    return None if replica.is_recorded else replica.trained.evaluation_digest


def optimum_of(replica: Replica) -> Optimum | None:
    """None unless the task's true probabilities are stored with the run's evaluation set."""
    if replica.done < 0 or _evaluation_digest(replica) is None:
        return None
    stored = replica.evaluation_set()
    if "posterior" not in stored:
        return None
    found = scores(np.log(np.maximum(stored["posterior"], np.finfo(float).tiny)), stored["labels"])
    return Optimum({name: float(found[name]) for name in _SHOWN}, json.loads(stored["optimum"].item()))


def with_optima(report: Report, cells: Sequence[Cell]) -> Report:
    """The report with the optimum of each cell whose replicas share an evaluation set that has one.

    It is given as a note, and under `optimum` in the JSON.
    """
    notes, listed = [], []
    for cell in cells:
        sets = {_evaluation_digest(member.replica) for member in cell.members}
        optimum = optimum_of(cell.members[0].replica) if len(sets) == 1 else None
        if optimum:
            notes.append(f"{cell.label}: {optimum}")
            listed.append({"cell": cell.label, **optimum.values()})
    if not listed:
        return report
    return replace(report, values={**report.values, "optimum": listed}, cautions=[*notes, *report.cautions])
