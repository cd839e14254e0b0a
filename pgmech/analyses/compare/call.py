"""Arms, cells or ensembles against a baseline: do they learn, and do they retreat?"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high

import numpy as np
import pandas as pd

from pgmech.analyses.compare.report import Comparison, compare_report
from pgmech.analyses.failures import diverged, failure_notes, with_failed
from pgmech.analyses.options import Assignments, Words
from pgmech.analyses.options.retreats import CompareOptions
from pgmech.analyses.publish import publish
from pgmech.analyses.retreats import Unit, retreat_arm, shared_unit, thresholds_note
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
from pgmech.stats.estimate import Array, Indices
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.ensembles import ARM, require_roster
from pgmech.text import counted, did_you_mean
from pgmech.thresholds import CURVES, SAME_LEVEL, Levels, Thresholds
from pgmech.training.history import History


@dataclass(frozen=True)
class CompareResult(Displayed):
    report: Report

    @property
    def arms(self) -> pd.DataFrame:
        return self.report.tables["arms"]

    @property
    def differences(self) -> pd.DataFrame:
        """Each other arm against the baseline."""
        return self.report.tables["differences"]

    @property
    def survival(self) -> pd.DataFrame:
        """The Kaplan–Meier curves."""
        return self.report.data["survival"]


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
    learns, the times to learn and to retreat, and the retreats' depth and duration. If any arm is recorded,
    all are compared by their retreats per epoch.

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
    every = [with_failed(cell, _of_its_kind(cell, stored)) for cell in stored]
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

    unit = shared_unit(cells.values())
    thresholds, grid = _thresholds(cells, options.thresholds), _grid(cells, unit)

    def judged(member: Member) -> tuple[History, Thresholds]:
        return _judged(member, grid, unit), options.thresholds.of(member.replica.spec)

    arms = {
        name: retreat_arm(
            name,
            {member.seed: judged(member) for member in cell.members},
            n_failed=len(cell.failed),
            updates_per_epoch=cell.spec.updates_per_epoch,
            recorded=isinstance(cell.spec, Recording),
        )
        for name, cell in cells.items()
    }
    report = compare_report(
        Comparison(list(arms.values()), arms[against], unit),
        _thinning(cells, grid, unit),
        [thresholds_note(thresholds), *_notes(every)],
    )
    question = options.question() | {"against": against}
    subject, members = " ".join(names), members_of(stored)
    report = publish(
        report, opened, "compare", subject, question, options.out, members=members, ensembles=names
    )
    return CompareResult(report)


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
    if len(siblings) < len(every) or not words:
        words.insert(0, cell.ensemble)
    return " ".join(words)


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


def _of_its_kind(cell: Cell, cells: Sequence[Cell]) -> list[Cell]:
    """The trained cells, or the recorded ones. Only they count updates alike."""
    return [other for other in cells if type(other.spec) is type(cell.spec)]


def _thresholds(cells: Mapping[str, Cell], asked: Levels) -> dict[str, Thresholds]:
    """Each arm's, which must be nearly the same."""
    by_arm = {name: asked.of(cell.spec) for name, cell in cells.items()}
    if np.ptp([(one.reach, one.fall) for one in by_arm.values()], axis=0).max() > SAME_LEVEL:
        examples = {str(one): name for name, one in by_arm.items()}
        own = "; ".join(f"{name} has {one}" for one, name in examples.items())
        raise UsageError(
            f"The arms count retreats by different thresholds, so even equal curves would differ: {own}. "
            "Give --reach and --fall for all of them."
        )
    return by_arm


def common_grid(curves: Sequence[Array], budgets: Sequence[Sequence[float]]) -> Array:
    """The times at which all arms are judged. One that is evaluated more often would show more retreats.

    Each is the first by which every replica that still trains has been evaluated once more. So they are
    those of the sparsest arm, if one is the sparsest throughout. They end with the shortest arm: `budgets`
    has the lengths of each arm's replicas, and an arm is as long as half of them are.

    >>> common_grid([np.arange(0, 13, 2), np.arange(0, 10, 3), np.arange(2)], [[12], [9, 1]]).tolist()
    [3.0, 6.0, 9.0]
    """
    times = np.union1d(0.0, np.concatenate(curves))
    end = min((median_high(lengths) for lengths in budgets if lengths), default=times[-1])
    following = np.zeros_like(times)  # After each of them, the latest next evaluation, or 0 if none comes.
    for curve in curves:
        following = np.maximum(following, np.r_[curve, 0][np.searchsorted(curve, times, "right")])
    step, grid = dict(zip(times.tolist(), following.tolist(), strict=True)), [0.0]
    while 0 < step[grid[-1]] <= end:
        grid.append(step[grid[-1]])
    return np.array(grid[1:])


def on_grid(times: Array, grid: Array) -> Indices:
    """The rows of the untrained state, and of the latest evaluation at each time that the run lasts to."""
    latest = np.searchsorted(times, grid[grid <= times[-1]], "right") - 1
    return np.union1d(np.flatnonzero(times == 0), latest)


def _times(member: Member, unit: Unit) -> Array:
    """Of its evaluations."""
    return np.asarray(
        member.history["update"] / (member.replica.spec.updates_per_epoch if unit == "epoch" else 1)
    )


def _judged(member: Member, grid: Array, unit: Unit) -> History:
    times = _times(member, unit)
    rows = on_grid(times, grid)
    if diverged(member) and times[-1] <= grid.max(initial=0):
        rows = np.union1d(rows, len(times) - 1)  # It has lost the rule, though the grid may not see it.
    return member.history[rows]


def _grid(cells: Mapping[str, Cell], unit: Unit) -> Array:
    curves = [_times(one, unit) for one in members_of(cells.values())]
    budgets = []
    for cell in cells.values():
        failed = {one.seed for one in cell.failed}
        budgets.append([_times(one, unit)[-1] for one in cell.members if one.seed not in failed])
    grid = common_grid(curves, budgets)
    own = [max(np.count_nonzero(one.history["update"]) for one in cell.members) for cell in cells.values()]
    if len(grid) < np.min([2, *own]):
        remedy = "Evaluate each at the same epochs" if unit == "epoch" else "Train them with one --updates N"
        raise UsageError(
            "The shortest arm ends before the others have been evaluated twice, so there is no stretch of "
            f"{unit}s in which all could show a retreat. {remedy}."
        )
    return grid


def _thinning(cells: Mapping[str, Cell], grid: Array, unit: Unit) -> list[str]:
    """A sentence, if some replicas have evaluations that are not counted."""

    def is_thinned(member: Member) -> bool:
        return not diverged(member) and len(_judged(member, grid, unit)) < len(member.history)

    thinned = [name for name, cell in cells.items() if any(map(is_thinned, cell.members))]
    if not (thinned and len(grid)):
        return []
    return [
        f"An arm that is evaluated more often or for longer would show more retreats. So each is judged only "
        f"up to {unit} {grid[-1]:,.10g}, at {counted(len(grid), 'evaluation')}. That leaves out some "
        f"evaluations of {', '.join(thinned)}."
    ]
