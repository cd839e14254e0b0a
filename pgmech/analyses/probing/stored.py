"""A probe of a run, an ensemble or a weights file, and the logging of its report."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgmech.analyses.measuring import Prober
from pgmech.analyses.options.probing import ProbingOptions
from pgmech.analyses.probing.report import ProbeResult, single_report, sweep_report
from pgmech.analyses.publish import publish, traced
from pgmech.analyses.selection import is_ensemble, run_member, select_cells
from pgmech.cells import Cell, Member, MissingEpochError
from pgmech.epochs import Epochs
from pgmech.errors import PgmechError, UsageError
from pgmech.files import PathLike
from pgmech.options import flag
from pgmech.probes.kinds import FILE_SETTINGS
from pgmech.probes.result import Reading
from pgmech.probes.worker import measure_state
from pgmech.results.report import Report
from pgmech.spec import Spec
from pgmech.store import format1
from pgmech.store.client import Store, StoreLike, existing_store
from pgmech.store.mirror.show import link_results
from pgmech.store.probe_results import Shelf, file_run
from pgmech.thresholds import Levels
from pgmech.training.history import own_retreats
from pgmech.training.state import State

_Chosen = tuple[dict[str, Any], Member, dict[int, str]]  # With its cell's values, and its updates' words.


def probe_stored(prober: Prober, store: Store, name: str, options: ProbingOptions) -> ProbeResult:
    probe, of_ensemble = prober.probe, is_ensemble(store, name)
    epoch = "last" if options.epoch is None else options.epoch
    if of_ensemble:
        cells = select_cells(store, name, where=options.where, by=options.by)
        chosen, notes = _ensemble_points(cells, epoch, options.thresholds)
    elif options.where or options.by:
        raise UsageError("--where and --by choose cells of an ensemble, and this is one run.")
    else:
        member = run_member(store, name)
        chosen, notes = [({}, member, member.updates_at(epoch, options.thresholds))], []

    found = prober.measure((member.replica, updates) for _, member, updates in chosen)
    readings = tuple(
        _placed(found[member.replica.run_id, update], cell, member, update, word)
        for cell, member, updates in chosen
        for update, word in updates.items()
    )
    members = [member for _, member, _ in chosen]
    notes += prober.notes(member.replica.spec for member in members)
    if not of_ensemble and len(readings) == 1:
        replica, ((_, update),) = members[0].replica, found
        report = traced(single_report(probe, readings[0], notes), store, members)
        shelf = prober.shelf(store, replica.run, replica.spec)
        report = _shelved(report, prober, shelf, update, readings[0], options.out)
        _link(prober, members)
        return ProbeResult(probe, readings, report)
    _link(prober, members)
    report = sweep_report(probe, name, readings, notes)
    question = options.question() | {"epoch": epoch, "inputs": prober.inputs} | probe.settings
    # Whether a result was reused is no part of the answer, or asking twice would log two analyses.
    answer = [{k: v for k, v in values.items() if k != "reused"} for values in report.values["results"]]
    logged = publish(
        replace(report, values={**report.values, "results": answer}),
        store,
        f"probe {probe.kind}",
        name,
        question,
        options.out,
        members=members,
        ensembles=[name] if of_ensemble else [],
    )
    return ProbeResult(probe, readings, replace(logged, values=report.values))


def _link(prober: Prober, members: Sequence[Member]) -> None:
    """Show the results on the retreats at whose epochs they were measured."""
    fallen = [one.replica for one in members if own_retreats(one.replica.spec, one.history)]
    if prober.logs and fallen:
        link_results(fallen[0].store, fallen)


def _ensemble_points(
    cells: Sequence[Cell], epoch: Epochs, thresholds: Levels
) -> tuple[list[_Chosen], list[str]]:
    """Replicas that lack an epoch, such as a retreat, are left out and named."""
    chosen, notes, lack = [], [], None
    for cell in cells:
        left_out = dict(cell.left_out)
        for member in cell.members:
            try:
                chosen.append((cell.values, member, member.updates_at(epoch, thresholds)))
            except MissingEpochError as error:
                left_out[member.seed], lack = f"lacking an epoch of {epoch}", error
        notes += replace(cell, left_out=left_out).notes()
    if not chosen:
        raise UsageError(f"{cells[0].ensemble} has no replica to probe. {lack or ' '.join(notes)}".rstrip())
    return chosen, notes


def _placed(reading: Reading, cell: dict[str, Any], member: Member, update: int, word: str) -> Reading:
    accuracies = member.history["block_acc"][member.history["update"] == update]
    accuracy = float(accuracies[0]) if len(accuracies) else None
    return replace(reading, seed=member.seed, moment=word, cell=cell, eval_block_acc=accuracy)


def probe_file(
    prober: Prober,
    path: Path,
    about: dict[str, Any],
    options: ProbingOptions,
    store: StoreLike,
    project: str | None,
) -> ProbeResult:
    """A file needs no store, and logs to one that is there."""
    spec, state, read_as = _read_file(path, options.key, about)
    probe, inputs, notes = prober.probe, prober.inputs_for(spec), prober.notes([spec])
    if probe.traits.needs_optimizer and not state.moments:
        raise UsageError(f"{path} holds no optimizer state, which the {probe.kind} probe needs. Probe a run.")
    if read_as:
        taken = " ".join(_as_typed(name, value) for name, value in read_as.items())
        notes.append(f"The file was read as {taken}. Pass these if the model was trained otherwise.")

    shelf, opened = None, _store_to_log_to(store, project)
    if opened is None:
        notes.append("Not logged, since there is no store. --out DIR writes the tables and the figure.")
    else:
        with prober.logging():
            shelf = prober.shelf(opened, file_run(opened, path.name, spec, state), spec)
    stored = shelf and shelf.read(state.update, state.digest)
    numbers = stored[1] if stored else measure_state(probe, spec, state, inputs, prober.device, str(path))
    result = probe.traits.result.from_dict(numbers)
    epoch = spec.epoch(state.update) if state.moments else None
    reading = Reading(
        path.name, inputs, state.digest, result, bool(stored), shelf.run_id if shelf else None, epoch=epoch
    )
    if stored:
        notes.append("Reused a stored result.")
    elif shelf:
        prober.write(shelf, state.update, state.digest, reading)
    report = replace(
        single_report(probe, reading, notes),
        store=str(opened.location) if opened else None,
        runs=[{"file": str(path), "weights_digest": state.digest}],
    )
    return ProbeResult(probe, (reading,), _shelved(report, prober, shelf, state.update, reading, options.out))


def _read_file(path: Path, key: str | None, about: dict[str, Any]) -> tuple[Spec, State, dict[str, Any]]:
    """The spec and state, and the settings that it is read with, as far as the caller may choose them."""
    # These import torch, which a run's stored result does without.
    from pgmech.runner.request import make_request
    from pgmech.store.weights_files import missing_heads, read_weights, read_weights_as

    if not about.keys() & {"task", "model", "task_options", "model_options"}:
        spec, state = read_weights(path, key, **about)
        used = spec.used() if format1.is_plain(spec) else {}
        return spec, state, {name: used[name] for name in FILE_SETTINGS if name in used and name != "task"}
    spec = make_request(**about).spec
    state = read_weights_as(path, spec, key)
    if spec.model == "transformer" and "heads" not in about | dict(about.get("model_options", {})):
        raise missing_heads(path)
    read_as = {name: getattr(spec, name) for name in ("task", "model", "train_size", "data_seed", "split")}
    read_as |= {f"task.{name}": value for name, value in spec.task_options.items()}
    return spec, state, read_as | {f"model.{name}": value for name, value in spec.model_options.items()}


def _as_typed(name: str, value: Any) -> str:
    return f"{flag(name)}={value}" if "." in name else f"{flag(name)} {value}"


def _store_to_log_to(store: StoreLike, project: str | None) -> Store | None:
    try:
        return existing_store(store, project)
    except PgmechError:
        # MLFLOW_TRACKING_URI is often set for other work, so what is wrong there is no reason to stop.
        if store or os.environ.get("PGMECH_STORE") or not os.environ.get("MLFLOW_TRACKING_URI"):
            raise
        return None


def _shelved(
    report: Report, prober: Prober, shelf: Shelf | None, update: int, reading: Reading, out: PathLike | None
) -> Report:
    """Log one checkpoint's figure beside its result, unless it is there, and write `out`."""
    if shelf and prober.logs:
        with prober.logging():
            is_due = shelf.store.draws and not (reading.reused and shelf.has_figure(update))
            png = report.files().get(f"{prober.probe.kind}.png") if is_due else None
            if png:
                shelf.write_figure(update, png)
            figure = f", with a figure: {shelf.path(update, 'png')}" if shelf.has_figure(update) else ""
            note = f"Logged to the run {shelf.run_id}{figure}."
            report = replace(report, notes=[*report.notes, note], cautions=[*report.cautions, note])
    if out is not None:
        report.write(out)
    return report
