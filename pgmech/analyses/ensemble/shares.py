"""Puts an ensemble's class shares and their figure on its page in the MLflow UI."""

import logging
from contextlib import suppress

from pgmech.analyses.ensemble.figures import classes_figure
from pgmech.analyses.ensemble.report import class_table
from pgmech.analyses.selection import select_cells
from pgmech.errors import DamagedError, UsageError
from pgmech.observables.classes import CLASSES
from pgmech.results import style
from pgmech.results.wording import share
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Run, Store, fingerprint, now_ms
from pgmech.store.ensembles import as_finished, entry_runs, roster_of
from pgmech.store.following import link_ensembles, upkeep
from pgmech.store.pages import COUNTED_TAG, SHARES_FIGURE, SHARES_TAG
from pgmech.text import counted, first_line
from pgmech.thresholds import CURVES

log = logging.getLogger("pgmech")


def post_shares(store: Store, runs: list[Run]) -> None:
    """Bring these ensembles' pages up to date. Their classes are counted again only if their runs changed."""
    with upkeep(store):
        for run in runs:
            with suppress(DamagedError, UsageError):  # Its list is lost, or another ensemble has its name.
                _post(store, run)
    link_ensembles(store, runs)


def _post(store: Store, run: Run) -> None:
    listed = roster_of(store, run).entries
    entries = as_finished(listed) or listed
    ended = [
        (replica.run_id, entry.update, *([] if entry.update in replica.endpoints else ["failed"]))
        + (() if replica.spec.is_parity else (replica.spec.thresholds,))
        for entry, replica in zip(entries, entry_runs(store, entries), strict=True)
        if not isinstance(replica, str) and (entry.update in replica.endpoints or replica.status == "FAILED")
    ]
    tags = {COUNTED_TAG: fingerprint(repr(ended))}
    if tags.items() <= run.data.tags.items():
        return
    cells = select_cells(store, run.info.run_name, columns=CURVES)
    table = class_table(cells)
    counts = {name: int(table.loc[table["class"] == name, "count"].sum()) for name in CLASSES}
    total, over = sum(counts.values()), f" in {len(cells):,} cells" * (len(cells) > 1)
    shares = {name: count for name, count in counts.items() if total}
    words = ", ".join(f"{name} {share(count, total)}" for name, count in shares.items())
    tags[SHARES_TAG] = f"{counted(total, 'replica')}{over}: {words}." if total else ""
    try:
        png = style.render(classes_figure(cells, table, ""), dpi=110)
    except Exception as error:  # No fault in a figure may cost the user the numbers.
        log.warning("The figure of the classes can't be drawn: %s.", first_line(error))
    else:
        Artifacts(store, run).write({SHARES_FIGURE: png})
    metrics = [(f"share/{name}", count / total, 0, now_ms()) for name, count in shares.items()]
    store.log(run.info.run_id, metrics=metrics, tags=tags)
    run.data.tags.update(tags)
