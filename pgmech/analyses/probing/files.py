"""A probe of a weights file. It needs no store, and logs to one that is there."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgmech.analyses.options.probing import ProbingOptions
from pgmech.analyses.probing.report import ProbeResult, Reading, single_report
from pgmech.analyses.probing.runs import shelved
from pgmech.analyses.probing.sweep import Prober
from pgmech.errors import PgmechError, UsageError
from pgmech.options import flag
from pgmech.probes.kinds import FILE_SETTINGS
from pgmech.probes.worker import measure_state
from pgmech.store.client import Store, StoreLike, existing_store
from pgmech.store.probe_results import Shelf, file_run
from pgmech.store.weights_files import read_weights


def probe_file(
    prober: Prober,
    path: Path,
    about: dict[str, Any],
    options: ProbingOptions,
    store: StoreLike,
    project: str | None,
) -> ProbeResult:
    spec, state = read_weights(path, options.key, **about)
    settings, inputs = prober.settings, prober.inputs_for(spec)
    if settings.needs_optimizer and not state.moments:
        raise UsageError(
            f"{path} holds no optimizer state, which the {settings.kind} probe needs. Probe a run."
        )
    shown = [name for name in FILE_SETTINGS if spec.uses(name)]
    taken = " ".join(f"{flag(name)} {getattr(spec, name)}" for name in shown)
    notes = [
        f"The file was read as {taken}. Pass these if the model was trained otherwise."
    ] * spec.is_released

    shelf, opened = None, _store_to_log_to(store, project)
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
    report = replace(
        single_report(settings, reading, notes),
        store=str(opened.location) if opened else None,
        runs=[{"file": str(path), "weights_digest": state.digest}],
    )
    return ProbeResult(
        settings, (reading,), shelved(report, prober, shelf, state.update, reading, options.out)
    )


def _store_to_log_to(store: StoreLike, project: str | None) -> Store | None:
    try:
        return existing_store(store, project)
    except PgmechError:
        # MLFLOW_TRACKING_URI is often set for other work, so what is wrong there is no reason to stop.
        if store or os.environ.get("PGMECH_STORE") or not os.environ.get("MLFLOW_TRACKING_URI"):
            raise
        return None
