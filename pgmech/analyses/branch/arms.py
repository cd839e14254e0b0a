"""Finished branches, grouped into arms by the epoch they start from: which retreat, and at what rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pgmech.cells import Member
from pgmech.observables.retreats import first_reach, trained_accuracy
from pgmech.spec import Spec
from pgmech.stats.intervals import wilson
from pgmech.thresholds import Thresholds
from pgmech.training.history import History, retreats


@dataclass(frozen=True)
class Branch:
    spec: Spec
    name: str
    run_id: str | None
    history: History | None  # To the end of the horizon; None if it failed.
    error: str | None


@dataclass(frozen=True)
class Arm:
    """The branches from one epoch."""

    name: str
    origin: Any  # The row of the parent's history at that epoch.
    end: int  # The update at which the horizon ends.
    branches: Sequence[Branch]

    @property
    def start(self) -> int:
        return int(self.origin["update"])


def can_retreat(history: History, update: int, thresholds: Thresholds) -> bool:
    """Whether a retreat could begin at `update`: the run has been high, and is not in retreat already."""
    past = history[history["update"] <= update]
    reached = first_reach(trained_accuracy(past, thresholds.curve), thresholds) is not None
    return reached and all(event.recovery is not None for event in retreats(past, thresholds))


def evaluated_alike(arm: Arm, other: Arm) -> bool:
    """Whether their branches have equally many evaluations. More of them would show more short retreats."""
    curves = [(one, branch.history) for one in (arm, other) for branch in one.branches]
    return len({(curve["update"] > one.start).sum() for one, curve in curves if curve is not None}) <= 1


def _first_retreat(history: History, arm: Arm, thresholds: Thresholds) -> int | None:
    onsets = (int(history["update"][event.retreat]) for event in retreats(history, thresholds))
    return next((update for update in onsets if arm.start < update <= arm.end), None)


def _equals_parent(history: History, parent: History, start: int) -> bool | None:
    """Whether the branch has the parent's weights at all shared evaluations after `start`; None if none."""
    theirs = dict(zip(parent["update"].tolist(), parent["digest"].tolist(), strict=True))
    shared = [row for row in history if row["update"] > start and row["update"] in theirs]
    same = [row["digest"] == theirs[row["update"]] for row in shared]
    return all(same) if same else None


def branch_row(branch: Branch, arm: Arm, parent: Member, thresholds: Thresholds) -> dict[str, Any]:
    """What became of one branch. The outcomes are None if it failed."""
    row: dict[str, Any] = {"arm": arm.name, "name": branch.name, "run_id": branch.run_id}
    row |= dict.fromkeys(("retreats", "retreat_epoch", "lowest_block_acc", "last_block_acc", "equals_parent"))
    row |= {"weights_digest": None, "order_seed": branch.spec.order_seed, "error": branch.error}
    if (history := branch.history) is None:
        return row
    onset = _first_retreat(history, arm, thresholds)
    return row | {
        "retreats": onset is not None,
        "retreat_epoch": onset and branch.spec.epoch(onset),
        "lowest_block_acc": float(history[thresholds.curve][history["update"] > arm.start].min()),
        "last_block_acc": float(history[thresholds.curve][-1]),
        "equals_parent": _equals_parent(history, parent.history, arm.start),
        "weights_digest": history["digest"][-1].decode(),
    }


def rate_row(
    arm: Arm, rows: Sequence[dict[str, Any]], parent: Member, thresholds: Thresholds, reshuffled: bool
) -> dict[str, Any]:
    """The share of an arm's branches that retreat. `rows` holds the `branch_row` of each."""
    count, failed = sum(bool(row["retreats"]) for row in rows), sum(bool(row["error"]) for row in rows)
    fell = _first_retreat(parent.history, arm, thresholds) is not None
    return {
        "arm": arm.name,
        "epoch": parent.replica.spec.epoch(arm.start),
        "block_acc": float(arm.origin[thresholds.curve]),
        "parent_retreats": fell if fell or parent.update >= arm.end else None,
        "branches": len(rows),
        "failed": failed,
        "retreats": count,
        # No rate if any failed: leaving those out would favour a setting that makes training diverge.
        "rate": None if failed else count / len(rows),
        "rate_ci": wilson(count, len(rows)) if reshuffled and not failed else None,
    }
