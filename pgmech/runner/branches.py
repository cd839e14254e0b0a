"""Training requests for branches. A branch is its parent's spec, changed from one update on."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pgmech.errors import UsageError
from pgmech.options import flag
from pgmech.runner.request import Request
from pgmech.spec import BRANCH_SETTINGS, MAX_SEED, MAX_UPDATES, ONLY_WITH, TO_THE_BUDGET, Spec
from pgmech.store.format1 import branch_suffix
from pgmech.store.replicas import Replica

_STEPS = ("step_every", "step_factor")


def branch_spec(parent: Spec, start: int, budget: int, changes: Mapping[str, Any]) -> Spec:
    """The spec of a branch that leaves `parent` at update `start` and trains to update `budget`.

    A schedule that the branch turns on ends at its budget. One that it inherits keeps its own end.
    """
    for name in sorted(changes.keys() - BRANCH_SETTINGS):
        raise UsageError(
            f"A branch can't change {flag(name)}. It can change {', '.join(map(flag, BRANCH_SETTINGS))}."
        )
    implied: dict[str, Any] = {}
    if changes.get("schedule", parent.schedule) != parent.schedule:
        implied = {name: getattr(Spec, name) for name, (other, _) in ONLY_WITH.items() if other == "schedule"}
        implied["horizon"] = budget if changes["schedule"] in TO_THE_BUDGET else 0
    elif parent.schedule == "step" and any(changes[n] != getattr(parent, n) for n in changes.keys() & _STEPS):
        raise UsageError(
            "A branch can't change the steps of a schedule that it inherits: the rate would jump."
        )
    spec = replace(parent, **{**implied, **changes}, parent=parent, branch_at=start)
    for name in changes:  # `Spec` lets a setting that has no effect pass at its default value.
        if reason := spec.why_unused(name):
            raise UsageError(f"{flag(name)} has no effect with this run's {reason}.")
    return spec.decaying_from_its_reach() if implied else spec


def _reshuffle_seed(parent: Spec, start: int, number: int) -> int:
    """The order seed of one reshuffle. It is a hash, so it is unrelated to any other run's or reshuffle's."""
    return int.from_bytes(hashlib.sha256(f"{parent.key}:{start}:{number}".encode()).digest()[:8]) & MAX_SEED


def branch_requests(
    parent: Replica, start: int, span: int, changes: Mapping[str, Any], reshuffles: int | None, keep: str
) -> list[Request]:
    """Requests for branches of `span` updates: one, or `reshuffles` with different minibatch orders."""
    if start + span > MAX_UPDATES:
        raise UsageError(f"A branch can't go past update {MAX_UPDATES:,}. Lower --horizon.")
    spec = branch_spec(parent.trained, start, start + span, changes)
    name = parent.name + branch_suffix(spec)
    first = Request(spec, start + span, parent.seed, name, keep, parent_run_id=parent.run_id)
    if reshuffles is None:
        return [first]
    if "order_seed" in changes:
        raise UsageError("--reshuffles chooses the order seeds itself. Give it or --order-seed, not both.")
    return [
        replace(
            first,
            spec=replace(spec, order_seed=_reshuffle_seed(parent.trained, start, k)),
            name=f"{name}-r{k}",
        )
        for k in range(1, reshuffles + 1)
    ]
