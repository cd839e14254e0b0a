"""Each analysis as an MLflow run, with its settings, numbers, tables and figures."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import pgmech
from pgmech.results.report import Report, jsonable
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store, fingerprint, now_ms


def record_analysis(
    store: Store,
    kind: str,
    subject: str,
    settings: Mapping[str, Any],
    report: Report,
    files: Callable[[], Mapping[str, bytes]],
) -> str:
    """Log an analysis and return its run's id. A repeat with the same settings and values reuses the run."""
    values = jsonable(report.values)
    key = fingerprint(json.dumps([kind, subject, settings, values], sort_keys=True, default=str))
    with store.failures(), store.lock(f"analysis-{key}"):
        found = store.search("analyses", f"tags.`pgmech.key` = '{key}'")
        tags = {"pgmech.key": key, "analysis": kind, "subject": subject, "pgmech_version": pgmech.__version__}
        run = found[0] if found else store.create_run("analyses", f"{kind} {subject}"[:200], tags)
        if run.info.status != "FINISHED":
            Artifacts(store, run).write(
                {name: file for name, file in files().items() if not name.endswith(".pdf")}
            )
            metrics = [
                (name, value, 0, run.info.start_time or now_ms())
                for name, value in values.items()
                if isinstance(value, int | float) and re.fullmatch(r"[\w.-]+", name)
            ]
            store.log(run.info.run_id, metrics=metrics, params=settings)
            store.set_status(run.info.run_id, "FINISHED")
    return str(run.info.run_id)
