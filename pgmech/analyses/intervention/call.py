"""The learning-rate intervention of Sec. 5.2.

Each replica trained at a constant rate is branched at t*, where it first reaches 0.8, and the branch goes on
with a decaying rate. The replica and its branch are a matched pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pgmech.analyses.intervention.maths import ARMS, Outcomes, Pair, outcomes
from pgmech.analyses.intervention.report import intervention_report
from pgmech.analyses.selection import select_cells
from pgmech.cells import Member, members_of
from pgmech.errors import PgmechError
from pgmech.observables.retreats import first_reach, trained_accuracy
from pgmech.progress import Progress, silent
from pgmech.results.report import Report
from pgmech.runner.branches import branch_requests
from pgmech.runner.coordinator import train_requests
from pgmech.runner.pool import Pool, open_pool
from pgmech.runner.request import Request
from pgmech.store.client import Store
from pgmech.store.replicas import Replica
from pgmech.text import first_line


@dataclass(frozen=True)
class InterventionResult:
    outcomes: Outcomes
    report: Report


def intervention(
    ensemble: str,
    *,
    store: Store,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> InterventionResult:
    """Branch every replica of a stored ensemble, and compare the two arms."""
    cells = select_cells(store, ensemble)
    if failed := [member.replica.name for cell in cells for member in cell.failed]:
        raise PgmechError(f"{failed[0]} failed, and leaving it out would flatter the constant rate.")
    members = members_of(cells)
    with open_pool(jobs, scheduler, tasks=len(members)) as pool:
        found = outcomes(matched_pairs(store, members, pool, progress))
    return InterventionResult(found, intervention_report(found))


def _onset(member: Member) -> int | None:
    """The update t* at which the replica first reaches 0.8, if it does."""
    row = first_reach(trained_accuracy(member.history))
    return None if row is None else int(member.history["update"][row])


def _decay_request(member: Member) -> Request | None:
    """The branch to train. There is none if the replica never reaches 0.8, or only at its last evaluation."""
    onset = _onset(member)
    if onset is None or onset == member.update:
        return None
    changes = {"schedule": "cosine-after-reach"}
    return branch_requests(member.replica, onset, member.update - onset, changes, None, "last")[0]


def matched_pairs(store: Store, members: Sequence[Member], pool: Pool, progress: Progress) -> list[Pair]:
    """Train each replica's branch. A replica that has none serves as both arms of its pair."""
    requests = {i: request for i, member in enumerate(members) if (request := _decay_request(member))}
    trained = train_requests(store, list(requests.values()), pool, progress=progress)
    decayed = {}
    for (i, request), outcome in zip(requests.items(), trained, strict=True):
        if outcome.error:
            raise PgmechError(f"The intervention run {request.name} failed: {first_line(outcome.error)}.")
        assert outcome.run_id
        decayed[i] = Replica(store, store.get(outcome.run_id)).history(request.budget)
    return [
        Pair(
            member.replica.spec.train_size,
            member.replica.spec.data_seed,
            member.seed,
            _onset(member),
            dict(zip(ARMS, (member.history, decayed.get(i, member.history)), strict=True)),
        )
        for i, member in enumerate(members)
    ]
