"""A probe of a stored run or ensemble."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pgmech.analyses.epochs import resolve_epochs
from pgmech.analyses.options.probing import ProbingOptions
from pgmech.analyses.probing.report import ProbeResult, Reading, single_report, sweep_report, with_note
from pgmech.analyses.probing.sweep import Probed, Prober
from pgmech.analyses.publish import publish, traced
from pgmech.analyses.selection import is_ensemble, run_member, select_cells
from pgmech.cells import Cell, Member, MissingEpochError
from pgmech.epochs import Epochs
from pgmech.errors import UsageError
from pgmech.files import PathLike
from pgmech.results.report import Report
from pgmech.store.client import Store
from pgmech.store.mirror.show import link_results
from pgmech.store.probe_results import Shelf
from pgmech.thresholds import Thresholds
from pgmech.training.history import own_retreats


def probe_stored(prober: Prober, store: Store, name: str, options: ProbingOptions) -> ProbeResult:
    settings, where, by, thresholds = prober.settings, options.where, options.by, options.thresholds
    epoch = "last" if options.epoch is None else options.epoch
    if is_ensemble(store, name):
        chosen, notes = _ensemble_points(select_cells(store, name, where=where, by=by), epoch, thresholds)
    elif where or by:
        raise UsageError("--where and --by choose cells of an ensemble, and this is one run.")
    else:
        member = run_member(store, name)
        updates = resolve_epochs(epoch, member.replica.spec, member.history, thresholds)
        chosen, notes = [({}, member, updates)], None

    found = prober.measure((member.replica, updates) for _, member, updates in chosen)
    readings = tuple(
        _reading(prober, cell, member, update, word, found[member.replica.run_id, update])
        for cell, member, updates in chosen
        for update, word in updates.items()
    )
    members = [member for _, member, _ in chosen]
    if notes is None and len(readings) == 1:
        ((_, update),) = found
        report = traced(single_report(settings, readings[0], []), store, members)
        report = shelved(report, prober, prober.shelf(members[0].replica), update, readings[0], options.out)
        _link(prober, members)
        return ProbeResult(settings, readings, report)
    _link(prober, members)
    report = sweep_report(settings, name, readings, notes or [])
    question = options.question() | {"epoch": epoch, "inputs": prober.inputs} | settings.keywords()
    # Whether a result was reused is no part of the answer, or asking twice would log two analyses.
    answer = [{k: v for k, v in values.items() if k != "reused"} for values in report.values["results"]]
    logged = publish(
        replace(report, values={**report.values, "results": answer}),
        store,
        f"probe {settings.kind}",
        name,
        question,
        options.out,
        members=members,
        ensembles=[] if notes is None else [name],
    )
    return ProbeResult(settings, readings, replace(logged, values=report.values))


def _link(prober: Prober, members: Sequence[Member]) -> None:
    """Show the results on the retreats at whose epochs they were measured."""
    if prober.logged and (
        fallen := [one.replica for one in members if own_retreats(one.replica.spec, one.history)]
    ):
        link_results(fallen[0].store, fallen)


def shelved(
    report: Report, prober: Prober, shelf: Shelf | None, update: int, reading: Reading, out: PathLike | None
) -> Report:
    """Log one checkpoint's figure beside its result, unless it is there, and write `out`."""
    if shelf and prober.logged:
        with prober.logging():
            drawn = {} if reading.reused and shelf.has_figure(update) else report.files()
            if png := drawn.get(f"{prober.settings.kind}.png"):
                shelf.write_figure(update, png)
            figure = f", with a figure: {shelf.path(update, 'png')}" if shelf.has_figure(update) else ""
            report = with_note(report, f"Logged to the run {shelf.run_id}{figure}.")
    if out is not None:
        report.write(out)
    return report


def _ensemble_points(
    cells: Sequence[Cell], epoch: Epochs, thresholds: Thresholds
) -> tuple[list[tuple[dict[str, Any], Member, dict[int, str]]], list[str] | None]:
    """Replicas that lack an epoch, such as a retreat, are left out and named."""
    chosen, notes, lack = [], [], None
    for cell in cells:
        left_out = dict(cell.left_out)
        for member in cell.members:
            try:
                updates = resolve_epochs(epoch, member.replica.spec, member.history, thresholds)
                chosen.append((cell.values, member, updates))
            except MissingEpochError as error:
                left_out[member.seed], lack = f"lacking an epoch of {epoch}", error
        notes += replace(cell, left_out=left_out).notes()
    if not chosen:
        raise UsageError(
            " ".join([f"{cells[0].ensemble} has no replica to probe.", *([str(lack)] if lack else notes)])
        )
    return chosen, notes


def _reading(
    prober: Prober, cell: dict[str, Any], member: Member, update: int, word: str, measured: Probed
) -> Reading:
    replica, accuracy = member.replica, member.history["block_acc"][member.history["update"] == update]
    return Reading(
        name=replica.name,
        inputs=prober.inputs_for(replica.spec),
        **vars(measured),
        run_id=replica.run_id,
        seed=member.seed,
        epoch=replica.spec.epoch(update),
        moment=word,
        cell=cell,
        eval_block_acc=float(accuracy[0]) if len(accuracy) else None,
    )
