"""Training many replicas under one name."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from pgmech.analyses.ensemble.grid import Grid
from pgmech.analyses.ensemble.options import REPLICA_SETTINGS, EnsembleOptions
from pgmech.analyses.ensemble.report import class_table, ensemble_report, replica_table
from pgmech.analyses.ensemble.roster import enrolled, pin
from pgmech.analyses.ensemble.shares import post_shares
from pgmech.analyses.optimum import with_optima
from pgmech.analyses.publish import publish
from pgmech.analyses.selection import members_of, select_cells
from pgmech.progress import Progress
from pgmech.public import public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.runner.coordinator import train_requests
from pgmech.runner.local import open_pool
from pgmech.runner.request import check_device
from pgmech.settings import completed, dotted
from pgmech.store.client import StoreLike, fingerprint, open_store
from pgmech.store.following import follow_replicas
from pgmech.text import counted, first_line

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
    options: EnsembleOptions,
    *,
    store: StoreLike = None,
    project: str | None = None,
    progress: Progress,
    **settings: Any,
) -> EnsembleResult:
    """Train a replica for each seed and, with `vary`, for each combination of the varied options.

    Asking again under the same name resumes the ensemble, or extends it by seeds, values or epochs. A replica
    that fails does not stop the others, and is listed in the result's `failures`.

    Example:
        >>> quick = {"length": 5, "depth": 2, "train_size": 24, "epochs": 1, "jobs": 1}
        >>> sweep = pgmech.ensemble("0-1", name="sweep", vary={"lr": [1e-3, 2e-3]}, **quick)
        >>> sweep.replicas["lr"].tolist(), sweep.replicas["seed"].tolist()
        ([0.001, 0.001, 0.002, 0.002], [0, 1, 0, 1])
    """
    grid = Grid(
        options.seeds, dict(options.vary or {}), {"keep": "events", **dotted(settings)}, options.own_data
    )
    planned, name = grid.requests, options.name or _default_name(grid)
    on_gpu = any(request.spec.device == "cuda" for _, request in planned)
    if on_gpu and not options.scheduler:
        check_device("cuda")

    with open_pool(
        1 if on_gpu and options.jobs is None else options.jobs, options.scheduler, tasks=len(planned)
    ) as pool:
        opened = open_store(store, project, create=True)
        with enrolled(opened, name, grid, options.new) as enrolment:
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
    with opened.one_listing():
        cells = select_cells(opened, name, columns=("block_acc", "heldout_block_acc"))
        follow_replicas(opened, [member.replica for member in members_of(cells)])
        post_shares(opened, [opened.get(enrolment.run.info.run_id)])
    classes, replicas = class_table(cells), replica_table(cells)
    report = with_optima(ensemble_report(name, cells, classes, replicas, failures), cells)
    report = publish(
        report, opened, "classes", name, {}, options.out, members=members_of(cells), ensembles=[name]
    )
    return EnsembleResult(name, classes, replicas, failures, report)


def _default_name(grid: Grid) -> str:
    """`L12-N1280`, and a digest if anything else departs from the defaults. Seeds and budget don't count."""
    spec = grid.cell_requests({name: values[0] for name, values in grid.axes.items()}, [0])[0].spec
    if spec.seal:
        identity = [sorted(grid.axes), grid.own_data, replace(spec, eval_every="epoch").key]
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
