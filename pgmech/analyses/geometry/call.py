"""Replica geometry (Sec. 4 and App. C) of ensembles, prediction files and plain arrays."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pgmech.analyses.geometry.maths.analysis import Geometry, analyse
from pgmech.analyses.geometry.maths.comparison import Average, average, common_count
from pgmech.analyses.geometry.reading.arrays import KEYS
from pgmech.analyses.geometry.reading.classes import FORMS
from pgmech.analyses.geometry.reading.containers import LESS
from pgmech.analyses.geometry.report import comparison_report, set_report
from pgmech.analyses.geometry.source import Source
from pgmech.analyses.geometry.sources import Subject, gather
from pgmech.analyses.optimum import with_optima
from pgmech.analyses.options import Assignments, Words
from pgmech.analyses.options.predictions import PAPER_MATCHED, GeometryOptions
from pgmech.analyses.publish import publish
from pgmech.epochs import Epochs
from pgmech.errors import PgmechError, UsageError
from pgmech.files import PathLike
from pgmech.observables.windows import window_of
from pgmech.progress import Progress, as_progress
from pgmech.public import public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.stats.estimate import Undefined
from pgmech.text import first_line

if TYPE_CHECKING:
    from pgmech.store.client import StoreLike

log = logging.getLogger("pgmech")


@dataclass(frozen=True)
class GeometryResult(Displayed):
    """With a single set, its fields and numbers read directly: `result.gap_residual`, `result.matched`."""

    sets: list[Geometry]
    averages: list[Average]  # Over the training sets of a sweep over the data seed.
    skipped: list[str]  # Each set of a comparison that was empty, and why.
    report: Report

    def __getattr__(self, name: str) -> Any:
        sets = vars(self).get("sets", [])
        if len(sets) != 1 or name.startswith("_"):
            raise AttributeError(f"{name!r} belongs to one set. Choose one, as in result.sets[0].{name}.")
        return getattr(sets[0], name)


@public(GeometryOptions)
def geometry(
    *subjects: Subject,
    endpoint_class: Words = ("all",),
    inputs: str = "eval",
    epoch: Epochs | None = None,
    outputs: str | None = None,
    classes: int | None = None,
    group_by: str | None = None,
    where: Assignments | None = None,
    by: Words = (),
    matched: int | None = None,
    reach: float | None = None,
    fall: float | None = None,
    window: str = "all",
    clusters: int = 4,
    norm_filter: float = 0.05,
    subsets: int = 1000,
    bootstrap: int = 4000,
    permutations: int = 200,
    other_reach: float | None = None,
    other_fall: float | None = None,
    earlier_epoch: float | None = None,
    seed: int = 0,
    jobs: int | None = None,
    out: PathLike | None = None,
    labels: Any = None,
    groups: Any = None,
    store: StoreLike = None,
    project: str | None = None,
    progress: bool | Progress = True,
    **arrays: Any,
) -> GeometryResult:
    """Measure how a set of replicas fragments: overlaps, gaps and their tree (Sec. 4 and App. C).

    Several subjects, classes or cells of a sweep are compared side by side.

    Arguments:
        *subjects: Each an ensemble, the path of a file of predictions, or a dict of arrays.
        labels: Each input's class, [input] or [input, position]. Without `arrays`, it may be a path, and it
            makes the subjects the files of one set, a file for each seed.
        groups: A name or number for each input, or the path of a file of them, for `by_group`.
        **arrays: One set of arrays instead of subjects. With `labels`: one of `logits`, `probabilities` and
            `log_probabilities` [replica, input, class], or `predictions` [replica, input]. For binary targets
            also `truth`, with `spins` or one score [replica, input, position]. docs/geometry.md has the rest.

    Example:
        Two replicas that are sure of opposite answers have q_self = 1 and q_cross = −1:

        >>> result = pgmech.geometry(truth=[1, -1, 1], spins=[[1, -1, 1], [-1, 1, -1]])
        >>> round(result.q_self, 6), round(result.q_cross, 6), round(result.chi_sg, 6)
        (1.0, -1.0, 2.0)

        Of three classes, these two answer differently on one input in four:

        >>> result = pgmech.geometry(labels=[0, 1, 2, 2], predictions=[[0, 1, 2, 2], [0, 1, 2, 1]])
        >>> result.reading, result.disagreement
        ('2 replicas, 4 inputs, 3 classes, predictions', 0.25)
    """
    options = GeometryOptions.among(locals())
    progress = as_progress(progress)
    if unknown := sorted(arrays.keys() - KEYS):
        raise UsageError(f"Unknown arguments {unknown}. The arrays are {', '.join(KEYS)}.")
    if arrays:
        subjects, labels = (*subjects, _keyword_arrays(arrays, labels)), None
    common = replace(options.each_set, matched=options.matched or PAPER_MATCHED)
    selections = [replace(common, endpoint_class=name) for name in options.endpoint_class]
    with _in_memory():
        opened, sources, skipped = gather(
            subjects, store, project, options, progress, labels=labels, groups=groups
        )

    wanted = [
        (
            source,
            replace(
                one,
                unseen_only=source.unseen_only,
                thresholds=one.thresholds.of(source.replicas),
            ),
        )
        for source in sources
        for one in selections
    ]
    for source in sources:
        window_of(common.window, source.replicas.labels.shape[1])
    single = len(wanted) + len(skipped) == 1
    if options.matched is None and not single:
        common = replace(common, matched=common_count((source.replicas, one) for source, one in wanted))
    found = []
    for done, (source, one) in enumerate(wanted):
        progress(done, len(wanted), source.replicas.name)
        try:
            with _in_memory():
                found.append((source, analyse(source.replicas, replace(one, matched=common.matched))))
        except Undefined as reason:
            skipped.append(f"{source.replicas.name}: {reason}.")
    if not found:
        others = " Nor can any other set be analysed." if len(skipped) > 1 else ""
        raise UsageError(skipped[0] + others)

    sets, averages = [one for _, one in found], _averages(found)
    for mean in averages:
        total = sum(source.family == mean.name for source in sources)
        if mean.n_training_sets < total:
            skipped.append(
                f"The average for {mean.name} in {mean.endpoint_class} is conditional: it is over the "
                f"{mean.n_training_sets} of {total} training sets that have such replicas."
            )
    for result in sets:
        for warning in result.warnings:
            log.warning("%s: %s", result.name, warning)
    report = set_report(sets[0]) if single else comparison_report(sets, averages, skipped)
    question = options.question() | {
        "endpoint_class": ",".join(options.endpoint_class),
        "matched": common.matched,
    }
    question |= {
        "thresholds": vars(sets[0].settings.thresholds),
        "other_thresholds": vars(sets[0].settings.other_thresholds),
    }
    subject = ", ".join(dict.fromkeys(one.name for one in sets))
    cells = [source.cell for source in sources if source.cell]
    members = [member for cell in cells for member in cell.members]
    ensembles = [cell.ensemble for cell in cells]
    if options.inputs == "eval" and common.window == "all":
        report = with_optima(report, cells)
    report = publish(
        report, opened, "geometry", subject, question, options.out, members=members, ensembles=ensembles
    )
    return GeometryResult(sets, averages, skipped, report)


@contextmanager
def _in_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise PgmechError(f"The outputs do not fit in memory ({first_line(error)}). {LESS}") from error


def _keyword_arrays(arrays: dict[str, Any], labels: Any) -> dict[str, Any]:
    """A file may hold arrays that are not used, but a caller means each one that they pass."""
    arrays = arrays if labels is None else arrays | {"labels": labels}
    for rivals in (("truth", "labels"), FORMS):
        if len(given := [f"`{key}`" for key in rivals if key in arrays]) > 1:
            raise UsageError(f"Give exactly one of {' and '.join(given)}.")
    return arrays


def _averages(found: Sequence[tuple[Source, Geometry]]) -> list[Average]:
    families = defaultdict(list)
    for source, one in found:
        if source.family:
            families[source.family, one.settings.endpoint_class].append(one)
    return [average(family, sets) for (family, _), sets in families.items() if len(sets) > 1]
