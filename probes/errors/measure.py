"""Which inputs a network gets wrong, by group, and whether one cut on ordered groups tells them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pgmech.context import own_context
from pgmech.errors import UsageError
from pgmech.probes.errors.options import ErrorsOptions
from pgmech.probes.errors.result import CUT_FIELDS, Errors
from pgmech.probes.subject import Subject

MAX_GROUPS = 1000
_LABEL = "label"


@own_context()
@torch.no_grad()
def errors(subject: Subject, settings: ErrorsOptions | None = None) -> Errors:
    """An input is right if all its positions are."""
    subject.require_classes("errors")
    name, groups = _grouping(subject, (settings or ErrorsOptions()).group_by)
    values, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(values) > MAX_GROUPS:
        raise UsageError(f"{len(values):,} groups are past the limit of {MAX_GROUPS:,}. Put them into bins.")

    def is_right(rows: slice) -> NDArray[Any]:
        answers = subject.answers(subject.outputs(subject.encode(subject.inputs[rows])))
        return np.asarray((answers == subject.labels_at(rows)).all(1))

    right = np.bincount(group_of, np.concatenate(list(map(is_right, subject.slices()))))
    ordered = values.dtype.kind in "iuf" and groups is subject.groups.get(name)
    cut = best_cut(values, sizes, right) if ordered else dict.fromkeys(CUT_FIELDS)
    reason = "no input lies on that side of the cut" if ordered else "the groups have no order"
    return Errors(
        n_inputs=len(groups),
        group_by=name,
        block_acc=float(right.sum() / len(groups)),
        group=values.tolist(),
        group_size=sizes.tolist(),
        group_block_acc=(right / sizes).tolist(),
        **cut,
        undefined={field: reason for field, value in cut.items() if value is None},
    )


def best_cut(values: NDArray[Any], sizes: NDArray[Any], right: NDArray[Any]) -> dict[str, Any]:
    """The c for which "right exactly where group ≤ c" fits the most inputs; the lowest on ties.

    The groups' `values` ascend, and `right` counts their right inputs. For "none is right", c is one less
    than the lowest value.

    >>> found = best_cut(np.array([1, 2, 3]), np.array([10, 10, 10]), np.array([10, 8, 1]))
    >>> found["cut"], found["cut_agreement"], found["block_acc_beyond"]
    (2, 0.9, 0.1)
    """
    total, all_right = int(sizes.sum()), float(right.sum())
    within, right_within = (np.concatenate([[0], counts.cumsum()]) for counts in (sizes, right))
    beyond, right_beyond = total - within, all_right - right_within
    fitted = right_within + beyond - right_beyond
    best = int(fitted.argmax())
    return {
        "cut": values[best - 1].item() if best else values[0].item() - 1,
        "cut_agreement": float(fitted[best] / total),
        "baseline_agreement": max(all_right, total - all_right) / total,
        "block_acc_within": float(right_within[best] / within[best]) if within[best] else None,
        "block_acc_beyond": float(right_beyond[best] / beyond[best]) if beyond[best] else None,
    }


def _grouping(subject: Subject, name: str | None) -> tuple[str, NDArray[Any]]:
    known = dict(subject.groups)
    if subject.n_positions == 1:
        known.setdefault(_LABEL, subject.labels_at(slice(None))[:, 0])
    known = known or {"inputs": np.full(len(subject.inputs), "all")}
    name = name or next(iter(known))
    if name not in known:
        raise UsageError(f"There are no groups called {name!r}. There are: {', '.join(known)}.")
    return name, known[name]
