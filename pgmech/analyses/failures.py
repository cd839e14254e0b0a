"""Counting the replicas whose training failed. Without them, the arm that fails most would look safe.

Each counts as far as it got. One that diverged has lost whatever it had learned: from its next evaluation on,
its accuracy is 0.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pgmech.cells import Cell, Member
from pgmech.text import spans


def diverged(member: Member) -> bool:
    return "diverged" in member.replica.tags.get("failure", "")


def with_failed(cell: Cell, beside: Sequence[Cell] = ()) -> Cell:
    """The cell with its `failed` replicas among its members.

    Those that diverged go on at the evaluations of the longest run of the cell, or of the cells `beside` it.
    """
    if not cell.failed:
        return cell
    curves = [one.history["update"] for other in (cell, *beside) for one in (*other.members, *other.failed)]
    longest = max(curves, key=lambda updates: updates.max(initial=0))

    def completed(member: Member) -> Member:
        end = int(member.history["update"].max(initial=0))
        if diverged(member):
            later = longest[longest > end].tolist() or [end + 1]
        else:
            later = [] if len(member.history) else [0]
        zeros = np.zeros(len(later), member.history.dtype)
        zeros["update"] = later
        return replace(member, history=np.concatenate([member.history, zeros]))

    members = sorted([*cell.members, *map(completed, cell.failed)], key=lambda member: member.seed)
    counted = {member.seed for member in cell.failed}
    left_out = {seed: why for seed, why in cell.left_out.items() if seed not in counted}
    return replace(cell, members=tuple(members), left_out=left_out)


def failure_notes(cell: Cell) -> list[str]:
    seeds = {
        "with an accuracy of 0 from then on (diverged)": [one.seed for one in cell.failed if diverged(one)],
        "as far as they got (failed)": [one.seed for one in cell.failed if not diverged(one)],
    }
    return [f"Counted in {cell.label} {how}: seeds {spans(some, 40)}." for how, some in seeds.items() if some]
