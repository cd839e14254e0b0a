"""Training many replicas under one name."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import pandas as pd

from pgmech.analyses.ensemble.grid import Grid
from pgmech.analyses.ensemble.report import class_table, ensemble_report, replica_table
from pgmech.analyses.ensemble.roster import enrolled, pin
from pgmech.analyses.ensemble.shares import post_shares
from pgmech.analyses.optimum import with_optima
from pgmech.analyses.options import Assignments, Numbers
from pgmech.analyses.options.ensembles import REPLICA_SETTINGS, EnsembleOptions
from pgmech.analyses.publish import publish
from pgmech.analyses.rejudging import rejudge
from pgmech.analyses.selection import select_cells
from pgmech.cells import members_of
from pgmech.files import PathLike
from pgmech.progress import Progress, as_progress
from pgmech.public import public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.runner.claim import lineage, name_for_this_code, stored_run
from pgmech.runner.coordinator import train_requests
from pgmech.runner.cost import duration, measured_cost
from pgmech.runner.local import allowed_cores, open_pool
from pgmech.runner.request import Request, check_device
from pgmech.settings import TrainingSettings, completed
from pgmech.store.client import Store, StoreLike, fingerprint, open_store
from pgmech.store.following import follow_replicas
from pgmech.store.replicas import Replica, all_replicas
from pgmech.text import counted, disk_size, first_line
from pgmech.thresholds import CURVES

log = logging.getLogger("pgmech")


@dataclass(frozen=True)
class EnsembleResult(Displayed):
    name: str
    classes: pd.DataFrame  # Table C1, cell by cell.
    replicas: pd.DataFrame  # The complete ones.
    failures: pd.DataFrame
    report: Report


@public(EnsembleOptions, REPLICA_SETTINGS)
def ensemble(
    seeds: Numbers | None = None,
    *,
    file: PathLike | None = None,
    arms: Mapping[str, Mapping[str, Any]] | None = None,
    name: str | None = None,
    vary: Assignments | None = None,
    own_data: bool = False,
    new: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    out: PathLike | None = None,
    store: StoreLike = None,
    project: str | None = None,
    progress: bool | Progress = True,
    **settings: Unpack[TrainingSettings],
) -> EnsembleResult:
    """Train a replica for each seed: in each of the `arms`, and for each combination of the values in `vary`.

    Asking again under the same name resumes the ensemble, or extends it by seeds, arms, values or epochs. A
    replica that fails does not stop the others, and is listed in the result's `failures`.

    Example:
        >>> quick = {"length": 5, "depth": 2, "train_size": 24, "epochs": 1, "jobs": 1}
        >>> sweep = pgmech.ensemble("0-1", name="sweep", vary={"lr": [1e-3, 2e-3]}, **quick)
        >>> sweep.replicas["lr"].tolist(), sweep.replicas["seed"].tolist()
        ([0.001, 0.001, 0.002, 0.002], [0, 1, 0, 1])
    """
    options = EnsembleOptions.among(locals())
    progress = as_progress(progress)
    options, shared = options.with_file(settings)
    assert options.seeds
    arms = {arm: dict(own) for arm, own in (options.arms or {}).items()}
    grid = Grid(options.seeds, dict(options.vary or {}), {"keep": "events", **shared}, options.own_data, arms)
    planned, name = grid.requests, options.name or _default_name(grid)
    on_gpu = any(request.spec.device == "cuda" for _, request in planned)
    if on_gpu and not options.scheduler:
        check_device("cuda")

    with open_pool(
        1 if on_gpu and options.jobs is None else options.jobs, options.scheduler, tasks=len(planned)
    ) as pool:
        opened = open_store(store, project, create=True)
        name = options.name or name_for_this_code(opened, name, [request for _, request in planned])
        with enrolled(opened, name, grid, options.new) as enrolment:
            if arms:
                _say_cost(opened, enrolment.requests, options)
            outcomes = train_requests(opened, enrolment.requests, pool, progress=progress)
            pin(opened, enrolment, outcomes)

    if reused := sum(outcome.started_at is None and not outcome.error for outcome in outcomes):
        log.info("Reused %s from the store.", counted(reused, "finished replica"))
    failures = pd.DataFrame(
        [
            {**entry.cell, "seed": entry.seed, "run_id": outcome.run_id, "error": first_line(outcome.error)}
            for entry, outcome in zip(enrolment.roster.entries, outcomes, strict=True)
            if outcome.error
        ]
    )
    pairs = zip(outcomes, enrolment.requests, strict=True)
    if asked := {outcome.run_id: one.spec.thresholds for outcome, one in pairs if not one.spec.is_parity}:
        rejudge((member.replica for member in members_of(select_cells(opened, name, columns=CURVES))), asked)
    with opened.one_listing():
        cells = select_cells(opened, name, columns=CURVES)
        follow_replicas(opened, [member.replica for member in members_of(cells)])
        post_shares(opened, [opened.get(enrolment.run.info.run_id)])
    classes, replicas = class_table(cells), replica_table(cells)
    report = with_optima(ensemble_report(name, cells, classes, replicas, failures), cells)
    report = publish(
        report, opened, "classes", name, {}, options.out, members=members_of(cells), ensembles=[name]
    )
    return EnsembleResult(name, classes, replicas, failures, report)


def _say_cost(store: Store, requests: Sequence[Request], options: EnsembleOptions) -> None:
    stored: dict[str, list[Replica]] = defaultdict(list)
    for replica in all_replicas(store):
        stored[lineage(replica.spec)].append(replica)
    runs = [stored_run(store, request, stored[lineage(request.spec)]) for request in requests]
    shares = [
        1 - max(run.done, 0) / one.budget if run else 1 for one, run in zip(requests, runs, strict=True)
    ]
    missing = [(request, share) for request, share in zip(requests, shares, strict=True) if share > 0]
    if not missing:
        return
    seconds, size = measured_cost(missing)
    cores = min(options.jobs or allowed_cores(), len(missing))
    wait = "" if options.scheduler else f", or {duration(seconds / cores, '')} on {counted(cores, 'core')}"
    log.info(
        "%d of %s to train: about %s of this processor%s, and %s.",
        *(len(missing), counted(len(requests), "replica"), duration(seconds), wait, disk_size(size)),
    )


def _default_name(grid: Grid) -> str:
    """`L12-N1280`, and a digest if anything else departs from the defaults. Seeds and budget don't count."""
    spec = grid.cell_requests(grid.cells[0], [0])[0].spec
    if grid.arms:
        return f"arms-{fingerprint(repr([sorted(grid.choices), grid.own_data, spec.key]))[:6]}"
    if spec.seal:
        identity = [sorted(grid.axes), grid.own_data, replace(spec, eval_every="epoch", decay_from="").key]
        return f"{spec.task}-{spec.model}-{fingerprint(repr(identity))[:6]}"
    given = completed(grid.options)
    fixed = {key: value for key, value in given.items() if key not in ("keep", *grid.budget)}
    others = {
        key: value
        for key, value in spec.changes().items()
        if key in fixed and key not in ("length", "train_size")
    }
    rest = [sorted(others.items()), sorted(grid.axes), grid.own_data, fixed.get("seeding") == "formula"]
    sizes = [
        f"{k}{getattr(spec, n)}" for k, n in [("L", "length"), ("N", "train_size")] if n not in grid.axes
    ]
    return "-".join(sizes + ([fingerprint(repr(rest))[:6]] if any(rest) else []))
