"""A probe of a run, an ensemble or a weights file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgmech.analyses.epochs import MissingEpochError, resolve_epochs
from pgmech.analyses.options import Epochs
from pgmech.analyses.probing.options import ProbingOptions
from pgmech.analyses.probing.report import ProbeResult, Reading, single_report, sweep_report
from pgmech.analyses.probing.sweep import Probed, Prober
from pgmech.analyses.publish import publish
from pgmech.analyses.selection import Cell, Member, is_ensemble, run_member, select_cells
from pgmech.errors import UsageError
from pgmech.files import user_path
from pgmech.options import flag
from pgmech.probes.kinds import FILE_SETTINGS, probe_options
from pgmech.probes.worker import measure_state
from pgmech.progress import Progress
from pgmech.public import public
from pgmech.results.report import PathLike
from pgmech.store.client import Store, StoreLike, existing_store, open_store
from pgmech.store.probe_results import Shelf, file_run
from pgmech.store.weights_files import SUFFIXES, read_weights
from pgmech.thresholds import Thresholds


@public(ProbingOptions)
def probe(
    kind: str,
    source: str,
    options: ProbingOptions,
    *,
    store: StoreLike = None,
    project: str | None = None,
    progress: Progress,
    **settings: Any,
) -> ProbeResult:
    """Look inside a network: one checkpoint, several epochs of a run, or every replica of an ensemble.

    Arguments:
        kind: `gradient`, `hessian`, `sharpness`, `ablation`, `walsh`, `attribution` or `lens`.
        source: A run, an ensemble, or the path of a weights file.
        **settings: The options of that kind, as in `pgmech probe KIND --help`. For a file, also what it does
            not record, such as `train_size`.

    Example:
        >>> run = pgmech.runs()["run_id"][0]
        >>> hessian = pgmech.probe("hessian", run, 20, inputs="all", top=2).result
        >>> len(hessian.top_eigenvalues), hessian.lambda_min < hessian.lambda_max
        (2, True)
    """
    about_file = {name: settings.pop(name) for name in FILE_SETTINGS if name in settings}
    own = probe_options(kind.lower(), settings)
    prober = Prober(own, options.inputs, options.device, options.jobs, options.scheduler, progress)
    epoch, where, by, thresholds = options.epoch, options.where, options.by, options.thresholds
    name, path = source, user_path(source)
    if path.suffix.lower() in SUFFIXES or (os.path.isfile(path) and (path.suffix or os.sep in name)):  # noqa: PTH113
        if epoch is not None or where or by:
            raise UsageError("A weights file is one checkpoint, so --epoch, --where and --by do not apply.")
        return _probe_file(prober, path, about_file, existing_store(store, project), options.out)
    if about_file:
        raise UsageError(f"{flag(next(iter(about_file)))} describes a weights file. A run records its own.")

    opened, epoch = open_store(store, project), "last" if epoch is None else epoch
    if is_ensemble(opened, name):
        chosen, notes = _ensemble_points(select_cells(opened, name, where=where, by=by), epoch, thresholds)
    elif where or by:
        raise UsageError("--where and --by choose cells of an ensemble, and this is one run.")
    else:
        member = run_member(opened, name)
        updates = resolve_epochs(epoch, member.replica.spec, member.history, thresholds)
        chosen, notes = [({}, member, updates)], None

    found = prober.measure((member.replica, updates) for _, member, updates in chosen)
    readings = tuple(
        _reading(prober, cell, member, update, word, found[member.replica.run_id, update])
        for cell, member, updates in chosen
        for update, word in updates.items()
    )
    if notes is None and len(readings) == 1:
        ((_, update),) = found
        return _single(prober, readings[0], prober.shelf(chosen[0][1].replica), update, [], options.out)
    report = sweep_report(prober.settings, name, readings, notes or [])
    question = options.question() | {"epoch": epoch} | own.keywords()
    # Whether a result was reused is no part of the answer, or asking twice would log two analyses.
    answer = [{k: v for k, v in values.items() if k != "reused"} for values in report.values["results"]]
    logged = replace(report, values={**report.values, "results": answer})
    run_id = publish(logged, opened, f"probe {own.kind}", name, question, options.out).run_id
    return ProbeResult(prober.settings, readings, replace(report, run_id=run_id))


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


def _single(
    prober: Prober, reading: Reading, shelf: Shelf | None, update: int, notes: list[str], out: PathLike | None
) -> ProbeResult:
    report = single_report(prober.settings, reading, notes)
    if shelf and prober.logged:
        with prober.logging():
            drawn = {} if reading.reused and shelf.has_figure(update) else report.files()
            if png := drawn.get(f"{prober.settings.kind}.png"):
                shelf.write_figure(update, png)
            figure = f", with a figure: {shelf.path(update, 'png')}" if shelf.has_figure(update) else ""
            place = f"Logged to the run {shelf.run_id}{figure}."
            report = replace(report, notes=[*report.notes, place])
    if out is not None:
        report.write(out)
    return ProbeResult(prober.settings, (reading,), report)


def _probe_file(
    prober: Prober, path: Path, about: dict[str, Any], opened: Store | None, out: PathLike | None
) -> ProbeResult:
    spec, state = read_weights(path, **about)
    settings, inputs = prober.settings, prober.inputs_for(spec)
    if settings.needs_optimizer and not state.moments:
        raise UsageError(
            f"{path} holds no optimizer state, which the {settings.kind} probe needs. Probe a run."
        )
    shown = [name for name in FILE_SETTINGS if spec.uses(name)]
    taken = " ".join(f"{flag(name)} {getattr(spec, name)}" for name in shown)
    notes = [f"The file was read as {taken}. Pass these if the model was trained otherwise."]

    shelf = None
    if opened is None:
        notes.append("Not logged, since there is no store. --out DIR writes the tables and the figure.")
    else:
        with prober.logging():
            shelf = Shelf(opened, file_run(opened, path.name, spec, state), spec, settings, inputs)
    stored = shelf and shelf.read(state.update, state.digest)
    if stored:
        result = stored[1]
        notes.append("Reused a stored result.")
    else:
        result = measure_state(settings, spec, state, inputs, prober.device, str(path))
        if shelf:
            with prober.logging():
                shelf.write(state.update, state.digest, state.digest, result, prober.device)
    epoch = spec.epoch(state.update) if state.moments else None
    reading = Reading(
        path.name, inputs, state.digest, result, bool(stored), shelf.run_id if shelf else None, epoch=epoch
    )
    return _single(prober, reading, shelf, state.update, notes, out)
