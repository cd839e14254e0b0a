"""Writes a replica's run: first artifacts, then metrics, then the tag that says how far it is complete.

A write that is cut short anywhere can simply be repeated. Each metric carries the time of its evaluation,
which the history file keeps, so a repeated metric is an exact duplicate and MLflow ignores it.
"""

import json
import logging
import time
from collections.abc import Iterable, Iterator

from pgmech.data import evaluation_set
from pgmech.observables.retreats import first_reach, trained_accuracy
from pgmech.origin import versions
from pgmech.recording import Recording
from pgmech.spec import Spec
from pgmech.store import formats, template
from pgmech.store.client import Point, Store
from pgmech.store.events import record_events
from pgmech.store.judged import thresholds_tags
from pgmech.store.replica_tags import PARENT_TAG, identity_tags, progress_tags
from pgmech.store.replicas import (
    EVALUATION_SET,
    HISTORY,
    RESUME,
    TRAJECTORY,
    Replica,
    checkpoint_path,
    endpoint_path,
    metric_step,
)
from pgmech.training.engines import engine_version
from pgmech.training.history import SCALARS, TRAIN_SCORES, History, class_of, ending_with, own_retreats
from pgmech.training.stretch import Endpoint, RunFigures, Stretch

log = logging.getLogger("pgmech")


def create_replica(
    store: Store, spec: Spec, *, seed: int, name: str, generation: int, parent: Replica | None
) -> Replica:
    tags = {
        **identity_tags(spec, seed, generation),
        **thresholds_tags(spec),
        template.FORMAT_TAG: str(template.FORMAT),
        "engine_version": "none" if isinstance(spec, Recording) else engine_version(spec),
        "versions": json.dumps(versions()),
    }
    if parent:
        tags[PARENT_TAG] = parent.run_id
    return Replica(store, store.create_run("replicas", name, tags))


def _is_thinned(spec: Spec, step: int) -> bool:
    """Past epoch 1,000, logging every curve at every epoch costs more than a small network's training."""
    is_dense = spec.eval_every == "epoch" and not isinstance(spec, Recording)
    return is_dense and step % 10 ** max(0, len(str(step)) - 3) != 0


def curves(spec: Spec, history: History, *, whole: bool = False) -> Iterator[Point]:
    """The UI's curves. The judged one has every evaluation, as the others have with `whole`."""
    names = [name for name in SCALARS if spec.track_train or name not in TRAIN_SCORES]
    for row in history[history["update"] >= spec.branch_at]:
        if (step := metric_step(spec, int(row["update"]))) is not None:
            logged = [spec.thresholds.curve] if _is_thinned(spec, step) and not whole else names
            yield from ((name, row[name], step, row["time_ms"]) for name in logged)


def _summary(spec: Spec, history: History) -> Iterator[Point]:
    """The `end/` metrics of a completed budget. Their step is the update, so the UI shows the latest."""
    last, thresholds = history[-1], spec.thresholds
    reach = first_reach(trained_accuracy(history, thresholds.curve), thresholds)
    values = {name: last[name] for name in ("block_acc", "heldout_block_acc", *TRAIN_SCORES)}
    values |= {"epoch": spec.epoch(last["update"]), "retreats": len(own_retreats(spec, history))}
    if reach is not None:
        values["first_reach_epoch"] = spec.epoch(history["update"][reach])
    return ((f"end/{name}", value, last["update"], last["time_ms"]) for name, value in values.items())


def record_stretch(replica: Replica, stretch: Stretch, figures: RunFigures | None) -> None:
    spec, store = replica.spec, replica.store
    state, history, checkpoints, endpoint = (
        stretch.state,
        stretch.history,
        stretch.checkpoints,
        stretch.endpoint,
    )
    advanced = state.update > replica.done
    files = {HISTORY: formats.encode_arrays(history=history)} if advanced else {}
    files |= {checkpoint_path(spec, u): formats.encode_state(spec, kept) for u, kept in checkpoints.items()}
    if advanced and not endpoint and state.update not in checkpoints:
        files[RESUME] = formats.encode_state(spec, state)
    if spec.seal and replica.done < 0:
        files[EVALUATION_SET] = formats.encode_arrays(**evaluation_set(spec))
    replica.artifacts.write(files)

    new = history[(history["update"] > replica.done) & (history["update"] <= state.update)]
    if replica.done < 0:
        params = {"seed": replica.seed, "engine_version": replica.tags["engine_version"], **spec.used()}
        store.log(replica.run_id, params=params, tags={"hardware": stretch.hardware})
    if endpoint:
        record_end(replica, history, endpoint, figures, curves(spec, new))
        if state.update == replica.done:
            replica.artifacts.remove(RESUME)
    else:
        _mark(replica, curves(spec, new), max(replica.done, state.update), replica.endpoints, {})


def record_end(
    replica: Replica,
    history: History,
    endpoint: Endpoint,
    figures: RunFigures | None,
    unlogged: Iterable[Point] = (),
) -> None:
    """Store a completed budget: its scores and logits and, if it is the longest, the run's retreats."""
    spec, update = replica.spec, int(endpoint.record["update"][0])
    record = _record_endpoint(replica, update, endpoint)
    seen, tags = ending_with(history, record), {}
    metrics = [*unlogged, *_summary(spec, seen)]
    if update not in history["update"] or _is_thinned(spec, update // spec.updates_per_epoch):
        metrics += curves(spec, record, whole=True)
    if figures and update >= replica.done:
        _record_figures_and_events(replica, seen, figures)
        tags = _class_tags(spec, seen)
    endpoints = replica.endpoints | {update: record["digest"][0].decode()}
    _mark(replica, metrics, max(replica.done, update), endpoints, tags)


def record_judgement(replica: Replica, history: History, figures: RunFigures) -> None:
    """Log a finished run's class and retreats again. Of two values at one step, the UI shows the later."""
    _record_figures_and_events(replica, history, figures)
    now = time.time_ns() // 10**6
    metrics = [(name, value, step, now) for name, value, step, _ in _summary(replica.spec, history)]
    _mark(replica, metrics, replica.done, replica.endpoints, _class_tags(replica.spec, history))


def _class_tags(spec: Spec, history: History) -> dict[str, str]:
    return {"endpoint_class": class_of(spec, history), **thresholds_tags(spec)}


def _mark(
    replica: Replica, metrics: Iterable[Point], done: int, endpoints: dict[int, str], tags: dict[str, str]
) -> None:
    """Log the metrics, and only then the tags that say how far the run is complete."""
    replica.store.log(replica.run_id, metrics=metrics)
    tags = tags | dict(progress_tags(done, endpoints).items() - replica.tags.items())
    replica.store.log(replica.run_id, tags=tags)
    replica.done, replica.endpoints = done, endpoints
    replica.tags |= tags


def _record_figures_and_events(replica: Replica, history: History, figures: RunFigures) -> None:
    """Store the run's figure and its retreats' runs. Only the UI uses them, so either may be missing."""
    if figures.failure:
        log.warning("A figure of a run can't be drawn: %s.", figures.failure)
    if figures.trajectory:
        replica.artifacts.write({TRAJECTORY: figures.trajectory})
    if "events" not in replica.store.deleted_experiments:
        record_events(replica, history, figures.heatmaps)
    elif own_retreats(replica.spec, history):
        log.warning(
            "The events' experiment was deleted, so the UI won't show new retreats. `pgmech events` does."
        )


def _record_endpoint(replica: Replica, update: int, endpoint: Endpoint) -> History:
    """Store a completed budget's scores and logits, and return the stored row.

    A row from an interrupted attempt is kept, since its timestamp may already be in the metrics.
    """
    path = endpoint_path(replica.spec, update)
    if (
        replica.artifacts.read(path) is None
        or replica.endpoint(update)["digest"] != endpoint.record["digest"]
    ):
        replica.artifacts.write({path: formats.encode_arrays(record=endpoint.record, logits=endpoint.logits)})
    return replica.endpoint(update)
