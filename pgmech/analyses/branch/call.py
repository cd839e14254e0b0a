"""What if: continuing a run from a checkpoint under other settings, beside a stable control."""

import logging
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pgmech.analyses.branch.arms import Arm, Branch, can_retreat
from pgmech.analyses.branch.maths import matched_stable_time
from pgmech.analyses.branch.options import CHANGES, BranchOptions
from pgmech.analyses.branch.report import branch_report
from pgmech.analyses.epochs import resolve_epoch
from pgmech.analyses.publish import publish
from pgmech.analyses.selection import Member, observed_at, run_member
from pgmech.errors import ReplayError
from pgmech.observables.retreats import trained_accuracy
from pgmech.progress import Progress
from pgmech.public import public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.runner.branches import branch_requests
from pgmech.runner.claim import branch_point, renewed, stored_run
from pgmech.runner.coordinator import Outcome, train_requests
from pgmech.runner.local import open_pool
from pgmech.runner.request import Request, check_device
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.following import follow_replicas
from pgmech.store.replicas import Replica
from pgmech.text import first_line
from pgmech.thresholds import Thresholds

log = logging.getLogger("pgmech")


@dataclass(frozen=True)
class BranchResult(Displayed):
    rates: pd.DataFrame  # A row for the arm `chosen` and, if there is one, for the arm `control`.
    branches: pd.DataFrame  # A row for each branch; one that failed has an `error`.
    report: Report


class _NoControlError(Exception):
    pass


@public(BranchOptions, CHANGES)
def branch(
    run: str,
    options: BranchOptions,
    *,
    store: StoreLike = None,
    project: str | None = None,
    progress: Progress,
    **settings: Any,
) -> BranchResult:
    """Continue a run from a checkpoint under other settings, and count how often it then retreats.

    There is one branch in the run's own minibatch order, or `reshuffles` branches in fresh orders. As a
    control, the same is done from a matched stable epoch. A setting such as `lr` stays as the run has it,
    unless it is given.

    Arguments:
        run: A run's name, its id, a unique prefix of its id, or the result of `train` or `show`.

    Example:
        With nothing changed, a branch equals its parent bit for bit:

        >>> run = pgmech.runs()["run_id"][0]
        >>> pgmech.branch(run, 10, horizon=2, control=False).branches["equals_parent"].tolist()
        [True]
    """
    opened = open_store(store, project)
    named = run_member(opened, run)
    named.replica.require_replayable()
    thresholds, reshuffles = options.thresholds.of(named.replica.spec), options.reshuffles
    start = resolve_epoch(options.epoch, named.replica.spec, named.history, thresholds)
    parent = _owner(named, start)
    replica, spec = parent.replica, parent.replica.spec
    span = options.horizon * spec.updates_per_epoch
    if not options.scheduler:
        check_device(spec.device)

    def plan(update: int) -> list[Request]:
        requests = [
            renewed(opened, r) if options.new else r
            for r in branch_requests(replica, update, span, settings, reshuffles, options.keep)
        ]
        if not stored_run(opened, requests[-1]):
            branch_point(opened, replica.run_id, update)  # If it can't be had, no run is made.
        return requests

    plans, no_control = {"chosen": plan(start)}, None if options.control else "none was asked for"
    try:
        plans |= {"control": plan(_stable_update(parent, start, span, thresholds))} if options.control else {}
    except (_NoControlError, ReplayError) as reason:
        no_control = first_line(reason)

    requests = [request for arm in plans.values() for request in arm]
    jobs = 1 if spec.device == "cuda" and options.jobs is None else options.jobs
    with open_pool(jobs, options.scheduler, tasks=len(requests)) as pool:
        outcomes = dict(zip(requests, train_requests(opened, requests, pool, progress=progress), strict=True))
    if reused := sum(outcome.started_at is None and not outcome.error for outcome in outcomes.values()):
        log.info("Reused %d of %d branches from the store.", reused, len(outcomes))

    trained = [Replica(opened, opened.get(one.run_id)) for one in outcomes.values() if one.run_id]
    follow_replicas(opened, trained)
    arms = [
        Arm(
            name,
            observed_at(parent, f"u{arm[0].spec.branch_at}").history[-1],
            arm[0].budget,
            [_read(opened, request, outcomes[request]) for request in arm],
        )
        for name, arm in plans.items()
    ]
    report = branch_report(parent, arms, thresholds, reshuffles is not None, no_control)
    question = options.question() | {"epoch": spec.epoch(start)} | settings
    report = publish(report, opened, "branch", replica.name, question, options.out, members=[parent])
    return BranchResult(report.tables["rates"], report.data["branches"], report)


def _owner(member: Member, update: int) -> Member:
    """The run itself or, before its own branch point, the ancestor whose state and settings those were."""
    replica = member.replica
    if update >= replica.spec.branch_at or not (parent := replica.parent()):
        return member
    log.info("That epoch is before %s left %s, so the branches are of that run.", replica.name, parent.name)
    return _owner(Member(parent.seed, parent, parent.history()), update)


def _stable_update(parent: Member, start: int, span: int, thresholds: Thresholds) -> int:
    spec, history = parent.replica.spec, parent.history
    if not can_retreat(history, start, thresholds):
        raise _NoControlError("no matched stable epoch fits one at which there is no rule to lose")
    stable = matched_stable_time(
        trained_accuracy(history), history["update"], start, span, thresholds, earliest=spec.branch_at
    )
    if stable is None:
        raise _NoControlError(
            f"nowhere else is the run seen to stay at or above {thresholds.reach:g} for the whole horizon. "
            "Try a shorter --horizon, or train the run further"
        )
    return stable


def _read(store: Store, request: Request, outcome: Outcome) -> Branch:
    if outcome.error:
        return Branch(request.spec, request.name, outcome.run_id, None, first_line(outcome.error))
    assert outcome.run_id
    replica = Replica(store, store.get(outcome.run_id))
    return Branch(request.spec, replica.name, replica.run_id, replica.history(request.budget), None)
