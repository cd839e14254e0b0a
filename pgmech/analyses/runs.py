"""Listing runs, and one run in detail."""

import json
import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.optimum import Optimum, optimum_of
from pgmech.analyses.options.store import RunsOptions
from pgmech.analyses.retreats import event_rows
from pgmech.cells import Member, cadence_notes
from pgmech.errors import DamagedError
from pgmech.observables.retreats import endpoint_class, first_reach, trained_accuracy
from pgmech.options import as_name, flag
from pgmech.public import Name, public
from pgmech.recording import Recording
from pgmech.results.display import Displayed
from pgmech.results.report import Brief, Figures, Report
from pgmech.spec import DERIVED, Spec
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.ensembles import entry_runs, require_roster
from pgmech.store.format1 import changed_settings
from pgmech.store.mirror.figures import trajectory_figure
from pgmech.store.replica_tags import logged_by
from pgmech.store.replicas import Replica, all_replicas, find_replica
from pgmech.text import counted, spans
from pgmech.thresholds import UNSEEN
from pgmech.training.engines import engine_note
from pgmech.training.history import PROFILES, SCALARS, History, class_of, ending_with, own_retreats

log = logging.getLogger("pgmech")

_RUN_COLUMNS = "run_id name seed status epochs endpoint_class block_acc heldout_block_acc retreats ensembles"
_FACTS = ("engine_version", "hardware", "parent_run_id", "failure")
_EVENT_COLUMNS = "event peak_epoch last_high_epoch retreat_epoch recovery_epoch depth duration open"


@dataclass(frozen=True)
class RunResult(Displayed):
    """A run, read at one budget."""

    run_id: str
    name: str
    seed: int
    status: str
    spec: Spec
    epochs: float
    engine: str
    endpoint_class: str | None  # None while the budget is not complete.
    weights_digest: str | None
    history: pd.DataFrame  # A row for each evaluation, from epoch 0.
    profiles: dict[str, np.ndarray[Any, Any]]  # Accuracy, m and q_self, each `[evaluation, position]`.
    events: pd.DataFrame
    stored_epochs: tuple[float, ...]
    provenance: dict[str, Any]
    optimum: Optimum | None = None  # Where the task knows the best possible answers.

    @property
    def report(self) -> Report:
        history = self.history[self.history["update"] > 0]
        last = history.iloc[-1] if len(history) else pd.Series(dtype=float)
        values = {
            name: getattr(self, name) for name in ("run_id", "name", "seed", "status", "epochs", "engine")
        }
        values |= {
            "endpoint_class": self.endpoint_class,
            "thresholds": vars(self.spec.thresholds),
            "weights_digest": self.weights_digest,
            "final": last.to_dict(),
            "history": history.to_dict("list"),
            "events": self.events,
            "stored_epochs": self.stored_epochs,
            "spec": self.spec.to_dict(),
            **self.provenance,
        }
        scores = pd.DataFrame(
            {"inputs": label} | {name: last.get(prefix + name) for name in ("block_acc", "bit_acc", "loss")}
            for label, prefix in [
                (f"evaluation ({self.spec.eval_inputs})", ""),
                ("its unseen part", "heldout_"),
                ("training", "train_"),
            ]
        )
        if self.optimum:
            values["optimum"] = self.optimum.values()
            scores.loc[len(scores)] = {"inputs": "evaluation, best possible", **self.optimum.sampled}
        tables = {
            "scores": scores,
            "overlaps": pd.DataFrame([{k: last.get(k) for k in ("m", "q_self", "delta_n")}]),
        }
        if len(self.events):
            tables["retreats"] = self.events[_EVENT_COLUMNS.split()].rename(
                columns=lambda name: name.removesuffix("_epoch")
            )
        notes = [
            *map(str, filter(None, [self.optimum])),
            *self._origin(),
            *self._judging(),
            f"Stored epochs: {spans(self.stored_epochs)}.",
            *cadence_notes("It", self.spec),
        ]
        if self.spec.parent:
            notes.append(
                f"A branch of run {self.provenance['parent_run_id']} from epoch "
                f"{self.spec.epoch(self.spec.branch_at):g}. Up to there its curves are that run's, and the "
                "retreats in them are not listed."
            )
        if isinstance(self.spec, Recording):
            values["undefined"] = {"heldout_block_acc": "the training inputs are not known"}
            scores = tables["scores"] = scores.dropna(how="all", subset=["block_acc", "loss"])
        elif len(history) and np.isnan(last["heldout_block_acc"]):
            values["undefined"] = {"heldout_block_acc": "every evaluation input is in the training set"}
            notes.append("Every evaluation input is in the training set, so there are no held-out scores.")
        if self.status == "FAILED":
            notes.append(f"It failed: {self.provenance['failure']}.")
        state = f"class {self.endpoint_class} (Table C1)" if self.endpoint_class else self.status.lower()
        main = {"scores": scores} | (
            {"retreats": tables["retreats"].drop(columns="peak")} if len(self.events) else {}
        )
        figure = partial(trajectory_figure, self.spec, self.history.to_records(), self.name)
        return Report(
            f"{self.name} at epoch {self.epochs:g}: {state}",
            values,
            tables,
            figures=Figures({"trajectory": figure} if len(history) else {}),
            notes=notes,
            findings=self._findings(),
            brief=Brief(main, notes),
            subject=self.run_id,
        )

    def _origin(self) -> list[str]:
        if isinstance(self.spec, Recording):
            settings = " ".join(f"{name}={value}" for name, value in self.spec.used().items())
            return [
                f"Run {self.run_id}, on {counted(self.spec.n_inputs, 'input')}. Settings: "
                f"{settings or 'none'}."
            ]
        changed = changed_settings(self.spec, Spec(init_seed=self.seed, order_seed=self.seed + 1))
        settings = " ".join(
            f"{flag(name)}{'=' if '.' in name else ' '}{shlex.quote(str(value))}"
            for name, value in changed.items()
            if name not in DERIVED
        )
        return [
            f"Run {self.run_id}, {self.engine} engine, weights {self.weights_digest or 'not saved yet'}.",
            f"Settings apart from --seed {self.seed} and the paper's: {settings or 'none'}.",
            *[engine_note(self.spec)] * bool(self.spec.seal),
        ]

    def _judging(self) -> list[str]:
        if self.spec.is_parity:
            return []
        own = self.spec.thresholds
        inputs = "the evaluation inputs" + (" that it was not trained on" if own.curve == UNSEEN else "")
        note = f"It is judged on {inputs}: high from {own.reach:g}, and low below {own.fall:g}."
        return [f"{note} A constant answer scores {own.constant:.3g}." if own.constant else note]

    def _findings(self) -> list[str]:
        if not len(self.history):
            return []
        own = self.spec.thresholds
        reach = first_reach(trained_accuracy(self.history.to_records(), own.curve), own)
        level, last = f"a {own.curve_name} of {own.reach:g}", self.history[own.curve].iloc[-1]
        if reach is None:
            return [f"It has not reached {level}, and stands at {last:.3f}."]
        return [
            f"It first reached {level} at epoch {self.history['epoch'].iloc[reach]:g}, has "
            f"{counted(len(self.events), 'retreat')}, and stands at {last:.3f}."
        ]


def _status(replica: Replica) -> str:
    """MLflow's, except that a run whose process died is KILLED. Only on this machine can that be told."""
    if replica.status == "RUNNING" and replica.store.location.database:
        with suppress(OSError):
            return "KILLED" if replica.store.lock(replica.key).is_free() else "RUNNING"
    return replica.status


def curves(spec: Spec, history: History) -> pd.DataFrame:
    columns = {"epoch": [spec.epoch(update) for update in history["update"]], "update": history["update"]}
    return pd.DataFrame(columns | {name: history[name] for name in SCALARS})


def run_result(replica: Replica, update: int) -> RunResult:
    spec, history, complete = replica.spec, replica.history(update), update in replica.endpoints
    if complete:
        history = ending_with(history, replica.endpoint(update))
    update = int(history["update"][-1]) if len(history) else 0
    provenance: dict[str, Any] = {name: replica.tags.get(name) for name in _FACTS} | {"versions": None}
    with suppress(KeyError, ValueError):  # The tag was deleted or edited.
        provenance["versions"] = json.loads(replica.tags["versions"])
    return RunResult(
        run_id=replica.run_id,
        name=replica.name,
        seed=replica.seed,
        status=_status(replica),
        spec=spec,
        epochs=spec.epoch(update),
        engine=spec.engine,
        endpoint_class=class_of(spec, history) if complete else None,
        weights_digest=history["digest"][-1].decode() if len(history) else None,
        history=curves(spec, history),
        profiles={name: history[name] for name in PROFILES},
        events=event_rows([Member(replica.seed, replica, history)]),
        stored_epochs=tuple(map(spec.epoch, replica.stored_updates())),
        provenance=provenance,
        optimum=optimum_of(replica),
    )


@public()
def show(run: Name, *, store: StoreLike = None, project: str | None = None) -> RunResult:
    """One run in detail: its curves, retreats, class and spec.

    Arguments:
        run: A run's name, its id, a unique prefix of its id, or the result of `train` or `show`.

    Example:
        >>> run = pgmech.show(pgmech.runs()["run_id"][0])
        >>> run.spec.positions, run.profiles["m_by_position"].shape
        (5, (61, 5))
    """
    run = as_name("run", run)
    replica = find_replica(open_store(store, project), run)
    return run_result(replica, replica.done)


@public(RunsOptions)
def runs(
    *, ensemble: Name | None = None, store: StoreLike = None, project: str | None = None
) -> pd.DataFrame:
    """A table with a row for each run, oldest first. Scores are blank until a run has completed its budget.

    An ensemble's runs are listed as they were at its own epoch, even if they have been trained further since.

    Example:
        >>> pgmech.runs(ensemble="small")["seed"].tolist()
        [0, 1, 2, 3, 4, 5, 6, 7]
    """
    options = RunsOptions.among(locals())
    opened = open_store(store, project)
    if options.ensemble:
        listed = list(_members(opened, options.ensemble))
    else:
        listed = [(replica, replica.done) for replica in all_replicas(opened)]
    rows = []
    for replica, update in listed:
        row = {name: getattr(replica, name) for name in ("run_id", "name", "seed")}
        row |= {"status": _status(replica), "epochs": replica.spec.epoch(max(update, 0))}
        try:
            row |= _scores(replica, update) if update in replica.endpoints else {}
        except DamagedError as error:
            log.warning("%s is listed without its scores. %s", replica.name, error)
        rows.append(row | {"ensembles": replica.tags.get("ensembles", "")})
    return pd.DataFrame(rows, columns=_RUN_COLUMNS.split()).astype({"retreats": "Int64"})


def _members(store: Store, ensemble: str) -> Iterator[tuple[Replica, int]]:
    """Each run of an ensemble, with the update at which to list it."""
    entries, absent = require_roster(store, ensemble).entries, defaultdict(list)
    for entry, replica in zip(entries, entry_runs(store, entries), strict=True):
        if isinstance(replica, str):
            absent[replica].append(entry.seed)
        else:
            yield replica, entry.observed(replica)
    for reason, seeds in absent.items():
        log.info("Not listed (%s): seeds %s.", reason, spans(seeds, 40))


def _scores(replica: Replica, update: int) -> dict[str, Any]:
    """At a completed budget. The longest one's are in the run's metrics, which saves reading a file."""
    metrics = replica.run.data.metrics.items()
    end = {name.removeprefix("end/"): value for name, value in metrics if name.startswith("end/")}
    tagged = replica.tags.get("endpoint_class")
    is_current = update == replica.done and not replica.unshown.ends
    is_current = is_current and logged_by(replica.tags, replica.spec) == replica.spec.thresholds
    if is_current and tagged and tagged == _implied_class(end, replica.spec):
        return end | {"endpoint_class": tagged}
    history = replica.history(update)
    return {name: history[name][-1] for name in ("block_acc", "heldout_block_acc")} | {
        "endpoint_class": class_of(replica.spec, history),
        "retreats": len(own_retreats(replica.spec, history)),
    }


def _implied_class(end: dict[str, float], spec: Spec) -> str | None:
    """The class that the metrics imply, as a check on the tag, which anyone can edit."""
    if not {spec.thresholds.curve, "retreats"} <= end.keys() or end.get("first_reach_epoch") == 0:
        return None
    reached, fell = "first_reach_epoch" in end, end["retreats"] > 0
    return endpoint_class([*[1.0] * reached, *[0.0] * fell, end[spec.thresholds.curve]], spec.thresholds)
