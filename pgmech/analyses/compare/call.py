"""Arms, cells or ensembles against a baseline: do they learn, and do they retreat?"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pgmech.analyses.compare.maths import common_grid, differences, on_grid
from pgmech.analyses.compare.report import compare_report
from pgmech.analyses.events.findings import levels_note
from pgmech.analyses.events.maths import ArmRecord
from pgmech.analyses.failures import diverged, failure_notes, with_failed
from pgmech.analyses.options import Assignments, Words
from pgmech.analyses.options.retreats import CompareOptions
from pgmech.analyses.publish import publish
from pgmech.analyses.selection import select_cells
from pgmech.cells import Cell, Member, members_of
from pgmech.epochs import Epochs
from pgmech.errors import UsageError
from pgmech.files import PathLike
from pgmech.options import as_name, literal, option_name
from pgmech.public import Name, public
from pgmech.recording import Recording
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.ensembles import ARM, require_roster
from pgmech.text import counted, did_you_mean
from pgmech.thresholds import CURVES, SAME_LEVEL, Thresholds


@dataclass(frozen=True)
class CompareResult(Displayed):
    arms: pd.DataFrame
    differences: pd.DataFrame  # Each other arm against the baseline.
    survival: pd.DataFrame  # The Kaplan–Meier curves.
    report: Report


@public(CompareOptions)
def compare(
    *ensembles: Name,
    against: Name | None = None,
    reach: float | None = None,
    fall: float | None = None,
    epoch: Epochs | None = None,
    where: Assignments | None = None,
    by: Words = (),
    out: PathLike | None = None,
    store: StoreLike = None,
    project: str | None = None,
) -> CompareResult:
    """Compare arms, a sweep's cells or whole ensembles with a baseline, by their retreats per update at risk.

    The seed is the unit, and replicas of one seed are compared as a pair. Beside the rate come the share that
    learns, the times to learn and to retreat, and the retreats' depth and duration.

    Arguments:
        *ensembles: Their names, or results of `ensemble`. Each cell of each is an arm.

    Example:
        >>> arms = {"plain": {}, "clipped": {"clip": 0.1}}
        >>> quick = {"length": 5, "depth": 2, "train_size": 24, "epochs": 1, "jobs": 1}
        >>> found = pgmech.compare(pgmech.ensemble("0-1", name="clipping", arms=arms, **quick))
        >>> found.differences[["arm", "against", "n_pairs"]].values.tolist()
        [['clipped', 'plain', 2]]
    """
    options = CompareOptions.among(locals())
    names = list(dict.fromkeys(as_name("ensembles", one) for one in ensembles))
    if not names:
        raise UsageError("Name the ensemble whose arms or cells to compare, or several ensembles.")
    opened = open_store(store, project)
    with opened.one_listing():
        stored = [cell for name in names for cell in _cells(opened, name, names, options)]
    every = [with_failed(cell, stored) for cell in stored]
    named = {_name(cell, every): cell for cell in every}
    against = _baseline(named, options.against)
    named[against].require_members()
    cells = {name: cell for name, cell in named.items() if cell.members}
    if len(cells) < 2:
        raise UsageError(
            " ".join(
                [f"Only {against} has replicas. Name another ensemble, or one with arms.", *_notes(every)]
            )
        )
    recorded = {isinstance(cell.spec, Recording) for cell in cells.values()}
    if len(recorded) > 1:
        raise UsageError(
            "Recorded runs count time in epochs and others in updates, so they can't be compared."
        )

    unit = "epoch" if any(recorded) else "update"
    levels, grid = _levels(cells, options.thresholds), _grid(cells, unit)

    def judged(member: Member) -> tuple[NDArray[Any], Thresholds]:
        return on_grid(member.history, grid), options.thresholds.of(member.replica.spec)

    seeds = sorted({member.seed for member in members_of(every)})
    arms = {
        name: ArmRecord.of(
            name,
            {one.seed: judged(one) for one in cell.members},
            seeds,
            n_failed=len(cell.failed),
            updates_per_epoch=cell.spec.updates_per_epoch,
        )
        for name, cell in cells.items()
    }
    found = differences(list(arms.values()), arms[against])
    cautions = [levels_note(levels), *_notes(every)]
    report = compare_report(list(arms.values()), found, unit, _thinning(cells, grid, unit), cautions)
    question = options.question() | {"against": against}
    subject, members = " ".join(names), members_of(stored)
    report = publish(
        report, opened, "compare", subject, question, options.out, members=members, ensembles=names
    )
    return CompareResult(report.tables["arms"], report.tables["differences"], report.data["survival"], report)


def _cells(store: Store, ensemble: str, among: Sequence[str], options: CompareOptions) -> list[Cell]:
    """`--where` and `--by` apply to the ensembles that vary the option. If none does, that is an error."""

    def varies(name: str, option: str) -> bool:
        return option_name(option) in map(option_name, require_roster(store, name).entries[0].cell)

    def applies(option: str) -> bool:
        return varies(ensemble, option) or not any(varies(other, option) for other in among)

    return select_cells(
        store,
        ensemble,
        where={option: value for option, value in (options.where or {}).items() if applies(option)},
        by=list(filter(applies, options.by)),
        epoch=options.epoch,
        thresholds=options.thresholds,
        columns=CURVES,
    )


def _name(cell: Cell, every: Sequence[Cell]) -> str:
    """What tells it from the others: its ensemble if there are several, its arm, and its varied values."""
    siblings = [other for other in every if other.ensemble == cell.ensemble]
    varied = {
        name: value for name, value in cell.values.items() if any(o.values[name] != value for o in siblings)
    }
    words = [str(value) if name == ARM else f"{name}={value}" for name, value in varied.items()]
    return " ".join([cell.ensemble] * (len(siblings) < len(every) or not words) + words)


def _baseline(cells: Mapping[str, Cell], asked: str | None) -> str:
    """The name that `asked` spells, whole or in part: `sgd`, `arm=sgd`, `lr=1e-3` or `main lr=0.001`."""
    if asked is None or asked in cells:
        return asked or next(iter(cells))

    def fits(word: str, cell: Cell) -> bool:
        name, _, value = word.partition("=")
        own = {option_name(key): one for key, one in cell.values.items()}.get(option_name(name), ...)
        return word in (cell.ensemble, cell.values.get(ARM)) or own in (value, literal(value))

    matching = [name for name, cell in cells.items() if all(fits(word, cell) for word in asked.split())]
    if len(matching) != 1:
        hint = "" if matching else did_you_mean(asked, cells, shlex.quote)
        names = ", ".join(map(shlex.quote, matching or cells))
        raise UsageError(f"--against {asked} must name one of: {names}.{hint}")
    return matching[0]


def _notes(cells: Sequence[Cell]) -> list[str]:
    return [note for cell in cells for note in [*cell.notes(), *failure_notes(cell)]]


def _levels(cells: Mapping[str, Cell], asked: Thresholds) -> dict[str, Thresholds]:
    levels = {name: asked.of(cell.spec) for name, cell in cells.items()}
    if np.ptp([(level.reach, level.fall) for level in levels.values()], axis=0).max() > SAME_LEVEL:
        examples = {str(level): name for name, level in levels.items()}
        own = "; ".join(f"{name} has {level}" for level, name in examples.items())
        raise UsageError(
            f"The arms count retreats by different levels, so even equal curves would differ: {own}. Give "
            "--reach and --fall for all of them."
        )
    return levels


def _grid(cells: Mapping[str, Cell], unit: str) -> NDArray[Any]:
    curves = [one.history["update"] for one in members_of(cells.values())]
    budgets = []
    for cell in cells.values():
        failed = {one.seed for one in cell.failed}
        budgets.append([one.update for one in cell.members if one.seed not in failed])
    grid = common_grid(curves, budgets)
    own = [max(np.count_nonzero(one.history["update"]) for one in cell.members) for cell in cells.values()]
    if len(grid) < np.min([2, *own]):
        remedy = "Log the same epochs in each" if unit == "epoch" else "Train them with one --updates N"
        raise UsageError(
            "The shortest arm ends before the others have been evaluated twice, so there is no stretch of "
            f"{unit}s in which all could show a retreat. {remedy}."
        )
    return grid


def _thinning(cells: Mapping[str, Cell], grid: NDArray[Any], unit: str) -> list[str]:
    """A sentence, if some replicas have evaluations that are not counted."""
    thinned = [
        name
        for name, cell in cells.items()
        if any(
            len(on_grid(one.history, grid)) < len(one.history) for one in cell.members if not diverged(one)
        )
    ]
    if not (thinned and len(grid)):
        return []
    return [
        f"To be fair to all, each arm is judged only up to {unit} {grid[-1]:,}, at "
        f"{counted(len(grid), 'evaluation')}. That leaves out some evaluations of {', '.join(thinned)}."
    ]
