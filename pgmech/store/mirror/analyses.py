"""Each analysis as an MLflow run, with its settings, numbers, tables and figures."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlflow.entities import Run

import pgmech
from pgmech.results.report import Report, jsonable
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store, fingerprint, now_ms
from pgmech.store.mirror.pages import ABOUT_TAG, description_tags, link, listing, page_of, plain
from pgmech.store.replica_tags import NOTE_TAG, UNSHOWN_TAG


def record_analysis(
    store: Store,
    kind: str,
    subject: str,
    settings: Mapping[str, Any],
    report: Report,
    files: Callable[[], Mapping[str, bytes]],
    about: Mapping[str, Run],
) -> str:
    """Log an analysis and return its run's id. A repeat with the same settings and values reuses the run.

    `about` holds the runs that its page links to, each by its entry in `ABOUT_TAG`. If its figures were left
    out, a repeat in a store that draws adds them.
    """
    values = jsonable(report.values)
    key = fingerprint(json.dumps([kind, subject, settings, values, *about], sort_keys=True, default=str))
    with store.failures(), store.lock(f"analysis-{key}"):
        found = store.search("analyses", f"tags.`pgmech.key` = '{key}'")
        tags = {"pgmech.key": key, "analysis": kind, "subject": subject, "pgmech_version": pgmech.__version__}
        tags[ABOUT_TAG] = " ".join(about) or "none"
        run = found[0] if found else store.create_run("analyses", f"{kind} {subject}"[:200], tags)
        if run.info.status != "FINISHED" or (store.draws and UNSHOWN_TAG in run.data.tags):
            _write(store, run, settings, report, files(), list(about.values()))
    return str(run.info.run_id)


def _write(
    store: Store,
    run: Run,
    settings: Mapping[str, Any],
    report: Report,
    files: Mapping[str, bytes],
    about: Sequence[Run],
) -> None:
    logged = {name: file for name, file in files.items() if not name.endswith(".pdf")}
    Artifacts(store, run).write(logged)
    metrics = [
        (name, value, 0, run.info.start_time or now_ms())
        for name, value in jsonable(report.values).items()
        if isinstance(value, int | float) and re.fullmatch(r"[\w.-]+", name)
    ]
    figures = [name for name in logged if name.endswith(".png")]
    paragraphs = [
        "\n".join(f"- {plain(finding)}" for finding in report.findings) or plain(report.title),
        listing("Of", (link(one.info.run_name, page_of(one)) for one in about)),
        listing("Figures", (link(name.removesuffix(".png"), page_of(run, name)) for name in figures)),
    ]
    tags = description_tags(run.data.tags.get(NOTE_TAG, ""), paragraphs)
    if report.figures and not figures and not store.draws:
        tags[UNSHOWN_TAG] = "figures"
    store.log(run.info.run_id, metrics=metrics, params=settings, tags=tags)
    if store.draws and UNSHOWN_TAG in run.data.tags:
        store.remove_tag(run, UNSHOWN_TAG)
    store.set_status(run.info.run_id, "FINISHED")
