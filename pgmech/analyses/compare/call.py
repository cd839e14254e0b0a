"""Arms, cells or ensembles against a baseline: do they learn, and do they retreat?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pgmech.analyses.compare.maths import ArmRecord, differences
from pgmech.analyses.compare.options import CompareOptions
from pgmech.analyses.compare.report import compare_report
from pgmech.analyses.publish import publish
from pgmech.analyses.selection import Cell, members_of, select_cells
from pgmech.errors import UsageError
from pgmech.options import literal, option_name
from pgmech.public import public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.spec import RecordedSpec
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.ensembles import ARM, require_roster
from pgmech.text import did_you_mean
from pgmech.thresholds import Thresholds


@dataclass(frozen=True)
class CompareResult(Displayed):
    arms: pd.DataFrame
    differences: pd.DataFrame  # Each other arm against the baseline.
    survival: pd.DataFrame  # The Kaplan–Meier curves.
    report: Report


@public(CompareOptions)
def compare(
    *ensembles: str, options: CompareOptions, store: StoreLike = None, project: str | None = None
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
    if not ensembles:
        raise UsageError("Name the ensemble whose arms or cells to compare, or several ensembles.")
    opened, ensembles = open_store(store, project), tuple(dict.fromkeys(ensembles))
    with opened.one_listing():
        every = [cell for name in ensembles for cell in _cells(opened, name, ensembles, options)]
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
    recorded = {isinstance(cell.spec, RecordedSpec) for cell in cells.values()}
    if len(recorded) > 1:
        raise UsageError(
            "Recorded runs count time in epochs and others in updates, so they can't be compared."
        )

    seeds = sorted({member.seed for member in members_of(every)})
    arms = {
        name: ArmRecord.of(
            name, {one.seed: one.history for one in cell.members}, seeds, options.thresholds.of(cell.spec)
        )
        for name, cell in cells.items()
    }
    found = differences(list(arms.values()), arms[against])
    cautions = [*_cautions(cells, options.thresholds), *_notes(every)]
    report = compare_report(list(arms.values()), found, "epoch" if any(recorded) else "update", cautions)
    question = options.question() | {"against": against}
    subject, members = " ".join(ensembles), members_of(every)
    report = publish(
        report, opened, "compare", subject, question, options.out, members=members, ensembles=ensembles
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
        columns=("block_acc",),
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
        hint = "" if matching else did_you_mean(asked, cells)
        raise UsageError(f"--against {asked} must name one of: {', '.join(matching or cells)}.{hint}")
    return matching[0]


def _notes(cells: Sequence[Cell]) -> list[str]:
    return [note for cell in cells for note in cell.notes()]


def _cautions(cells: Mapping[str, Cell], thresholds: Thresholds) -> Iterator[str]:
    levels = {thresholds.of(cell.spec) for cell in cells.values()}
    if len(levels) > 1:
        yield "The arms have different thresholds. --reach and --fall give them the same."
    else:
        [level] = levels
        yield f"A retreat falls from at least {level.reach:g} to below {level.fall:g}."
    curves = [cell.members[0].history["update"] for cell in cells.values()]
    if len({int(curve[-1]) for curve in curves}) > 1:
        yield "The arms train for different lengths, so a rate that changes with time makes them differ too."
    if len({float(np.median(np.diff(curve))) for curve in curves if len(curve) > 1}) > 1:
        yield (
            "The arms are not evaluated equally often, so one misses short retreats more easily. "
            "--eval-every K in training puts that right."
        )
    if any(why == "failed" for cell in cells.values() for why in cell.left_out.values()):
        yield "Replicas that failed are left out, which flatters an arm whose training diverges."
