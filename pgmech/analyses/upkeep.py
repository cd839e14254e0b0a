"""The part of the mirror that needs the analyses: an ensemble's class shares, and a whole store's upkeep."""

import logging
from contextlib import suppress

from pgmech.analyses.classes import class_table, class_totals, classes_figure
from pgmech.analyses.rejudging import rejudge
from pgmech.analyses.selection import select_cells
from pgmech.errors import DamagedError, UsageError
from pgmech.results import style
from pgmech.results.wording import share
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Run, Store, fingerprint, now_ms
from pgmech.store.ensembles import as_finished, entry_runs, roster_of
from pgmech.store.mirror.pages import COUNTED_TAG, SHARES_FIGURE, SHARES_TAG, UNDRAWN
from pgmech.store.mirror.show import link_ensembles, restore_lost_retreats, show_store, upkeep
from pgmech.store.replicas import all_replicas, current_runs
from pgmech.text import counted, first_line
from pgmech.thresholds import CURVES, PAPER_THRESHOLDS

log = logging.getLogger("pgmech")


def tidy(store: Store) -> None:
    """Bring all that the UI shows up to date, but for the figures of runs that were saved without any."""
    if store.mirror == "off":
        return
    with store.one_listing():
        with upkeep(store):
            rejudge(current_runs(all_replicas(store)))
            store.drop_views({run.info.run_id for run in store.search("ensembles")})
        restore_lost_retreats(store)
        show_store(store)
        post_shares(store, store.search("ensembles"))


def post_shares(store: Store, runs: list[Run]) -> None:
    """Bring these ensembles' pages up to date. Their classes are counted again only if their runs changed."""
    if store.mirror == "off":
        return
    with upkeep(store):
        for run in runs:
            with suppress(DamagedError, UsageError):  # Its list is lost, or another ensemble has its name.
                drawn = _hash_of_runs(store, run)
                version = drawn if store.draws else drawn + UNDRAWN
                if run.data.tags.get(COUNTED_TAG) not in (drawn, version):
                    _post(store, run, version)
    link_ensembles(store, runs)


def _hash_of_runs(store: Store, run: Run) -> str:
    """Of all that an ensemble's classes depend on."""
    listed = roster_of(store, run).entries
    entries = as_finished(listed) or listed
    ended: list[tuple[object, ...]] = []
    for entry, replica in zip(entries, entry_runs(store, entries), strict=True):
        if isinstance(replica, str):
            continue
        thresholds = replica.spec.thresholds
        judged = () if thresholds == PAPER_THRESHOLDS else (thresholds,)
        if entry.update in replica.endpoints:
            ended.append((replica.run_id, entry.update, *judged))
        elif replica.status == "FAILED":
            ended.append((replica.run_id, entry.update, "failed", *judged))
    return fingerprint(repr(ended))


def _post(store: Store, run: Run, version: str) -> None:
    cells = select_cells(store, run.info.run_name, columns=CURVES)
    table = class_table(cells)
    counts = class_totals(table)
    total = sum(counts.values())
    tags, metrics = {COUNTED_TAG: version, SHARES_TAG: ""}, []
    if total:
        words = ", ".join(f"{name} {share(count, total)}" for name, count in counts.items())
        over = f" in {len(cells):,} cells" if len(cells) > 1 else ""
        tags[SHARES_TAG] = f"{counted(total, 'replica')}{over}: {words}."
        metrics = [(f"share/{name}", count / total, 0, now_ms()) for name, count in counts.items()]
    if total and store.draws:
        try:
            png = style.render(classes_figure(cells, table, ""), dpi=110)
        except Exception as error:  # No fault in a figure may cost the user the numbers.
            log.warning("The figure of the classes can't be drawn: %s.", first_line(error))
        else:
            Artifacts(store, run).write({SHARES_FIGURE: png})
    store.log(run.info.run_id, metrics=metrics, tags=tags)
    run.data.tags.update(tags)
