"""Finds the stored run for a request, works out what it still lacks, and saves what the workers return."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import count

from pgmech.errors import DamagedError, MissingPluginError, ReplayError, UsageError
from pgmech.recording import Recording, Setup
from pgmech.runner.request import Request
from pgmech.runner.worker import Job
from pgmech.spec import Spec
from pgmech.store import format1
from pgmech.store.client import Run, Store
from pgmech.store.ensembles import Roster, entry_runs, find_ensemble, label_member, roster_of
from pgmech.store.mirror.events import event_run_ids
from pgmech.store.mirror.metrics import show_progress
from pgmech.store.replicas import Replica, current_replicas, readable, replicas_of, unused_name
from pgmech.store.unchanged import require_unchanged
from pgmech.store.writing import create_replica, save_progress
from pgmech.training import keep
from pgmech.training.engines import engine_version, replayable
from pgmech.training.history import reached_at
from pgmech.training.state import State, initial_state

log = logging.getLogger("pgmech")

_BEHAVIOUR = {"task_data", "model_behaviour"}


def stored_run(store: Store, request: Request, listed: Sequence[Replica] | None = None) -> Replica | None:
    """The run that serves a request. `listed` holds the runs of its `lineage`, if they are known already."""
    runs = _runs_of_lineage(store, request.spec) if listed is None else listed
    # Two runs of one spec differ if their engine versions do, so a branch belongs to a run, not to a spec.
    runs = [run for run in runs if run.parent_run_id == request.parent_run_id]
    runs = [run for run in runs if _is_of_this_code(run, request.spec)]
    by_key = current_replicas(run for run in runs if run.generation >= request.generation)
    current = max(by_key.values(), key=lambda run: run.generation, default=None)
    return next((run for run in runs if run.run_id == request.run_id), current)


def lineage(spec: Setup) -> str:
    """What the runs that may serve a spec have in common.

    With a user's code that is only the settings. The key holds digests of the data, which rounding changes,
    and of the source, which a store of format 1 may have read in another way.
    """
    return repr(spec.settings()) if isinstance(spec, Spec) and _has_own_code(spec) else spec.key


def _has_own_code(spec: Spec) -> bool:
    """A branch has its parent's, whatever that does by now."""
    return spec.has_own_code and not spec.parent


def _runs_of_lineage(store: Store, spec: Spec) -> list[Replica]:
    runs = replicas_of(store, spec)
    if not _has_own_code(spec):
        return runs
    seeds = " AND ".join(f"params.{name} = '{getattr(spec, name)}'" for name in ("init_seed", "data_seed"))
    others = readable(store, store.search("replicas", f"{seeds} AND params.model = '{spec.model}'"))
    return runs + [run for run in others if run.key != spec.key and lineage(run.spec) == lineage(spec)]


def _is_of_this_code(run: Replica, spec: Spec) -> bool:
    """Whether the plugins that sealed `spec` do what they did for a run of its lineage."""
    if not _has_own_code(spec):
        return True
    seal = run.trained.seal
    assert spec.seal and seal
    if spec.seal.differences(seal):
        return False
    try:
        if seal.is_untried:
            require_unchanged(run)
    except MissingPluginError:
        return False
    return True


def _free_generation(store: Store, request: Request) -> int:
    """The generation of a new run. It lies past those that have its key and come from other code."""
    spec = request.spec
    runs = replicas_of(store, spec) if _has_own_code(spec) else []
    others = [run.generation for run in runs if not _is_of_this_code(run, spec)]
    if others:
        log.info("The task or the model does something else than for a stored run, so that is not reused.")
    return max(request.generation, max(others, default=0) + 1)


def renewed(store: Store, request: Request) -> Request:
    """The request changed to ask for a fresh run, as `--new` does, even if the store has one."""
    found = stored_run(store, replace(request, generation=1, run_id=None))
    return replace(request, generation=found.generation + 1 if found else 1, run_id=None)


def _is_untried(spec: Setup) -> bool:
    return isinstance(spec, Spec) and spec.seal is not None and spec.seal.is_untried


def require_unchanged_members(store: Store, roster: Roster) -> None:
    """Refuse to add to an ensemble whose plugins have changed, where only its runs' files can tell."""
    untried = [entry for entry in roster.entries if _is_untried(entry.spec)]
    for found in entry_runs(store, untried) if untried else ():
        try:
            if isinstance(found, Replica):
                require_unchanged(found)
        except MissingPluginError as error:
            raise UsageError(
                f"The ensemble {roster.name!r} already exists with other code or data. {error} A new one "
                "needs another --name."
            ) from error


def name_for_this_code(store: Store, name: str, requests: Sequence[Request]) -> str:
    """A default name, with `-v2` or the like if its ensemble was trained before a plugin changed."""
    for version in count(1):
        own = name if version == 1 else f"{name}-v{version}"
        run = find_ensemble(store, own) if _has_own_code(requests[0].spec) else None
        if run is None or not _has_other_code(store, run, requests):
            break
    return own


def _has_other_code(store: Store, ensemble: Run, requests: Sequence[Request]) -> bool:
    with suppress(DamagedError):
        roster = roster_of(store, ensemble)
        stored = roster.entries[0].spec
        if isinstance(stored, Recording):
            return False
        if any(stored.differences(one.spec).keys() & _BEHAVIOUR for one in requests):
            return True
        try:
            require_unchanged_members(store, roster)
        except UsageError:
            return True
    return False


def missing_checkpoints(replica: Replica, request: Request) -> list[int]:
    """The updates already trained whose checkpoints `--keep` wants but the store lacks.

    The list is empty if the run can't be replayed to recover them.
    """
    wanted = keep.wanted(request.keep, request.spec, replica.evaluations(), request.budget)
    missing = sorted(update for update in wanted - set(replica.stored_updates()) if update <= replica.done)
    outdated = replica.tags["engine_version"] != engine_version(request.spec)
    if missing and (outdated or not replayable(request.spec)):
        log.info(
            "%s lacks checkpoints that --keep %s asks for. It was trained %s, so they can't be recomputed. "
            "Use --new to train it afresh.",
            *(replica.name, request.keep, "by another engine version" if outdated else "on a GPU"),
        )
        return []
    return missing


def is_satisfied(replica: Replica, request: Request) -> bool:
    """Whether a run already has all that the request asks for, so that it can be reused without its lock."""
    return (
        replica.status == "FINISHED"
        and not replica.repairs
        and request.budget in replica.endpoints
        and not missing_checkpoints(replica, request)
    )


@lru_cache(maxsize=2)
def branch_point(store: Store, run_id: str, update: int) -> State:
    """A run's state at `update`. It is cached, since many branches start from it and replay is slow."""
    replica = Replica(store, store.get(run_id))
    # A stored checkpoint may have noted its first reach by other thresholds than the run's own.
    return replace(
        replica.state(update), reached_at=reached_at(replica.trained, replica.evaluations(), update)
    )


class Claim:
    """The hold on one replica's run while a command trains it.

    It finds or creates the run, and decides what to do next: train on, or replay to store missing
    checkpoints. The caller holds the spec's lock, so a run that is still marked RUNNING was left by a process
    that died.
    """

    def __init__(self, store: Store, request: Request, found: Replica | None) -> None:
        self.request, self.spec = request, request.spec
        parent = Replica(store, store.get(request.parent_run_id)) if request.parent_run_id else None
        if parent:
            require_unchanged(parent)
        stored = parent or found
        if stored:  # Its seal may differ from the request's by rounding.
            self.spec = replace(self.spec, seal=stored.trained.seal)
        generation = found.generation if found else _free_generation(store, request)
        if found and found.repairs:
            store.log(found.run_id, tags=found.repairs)
        if found and self._discard_if_outdated(found):
            found = None
        elif not found and generation > 1:
            superseded = stored_run(store, replace(request, generation=1))
            if superseded and superseded.status == "RUNNING":
                store.set_status(superseded.run_id, "KILLED")
        self._parent = parent
        self._latest: State | None = None
        self._held: dict[int, State] = {}
        self.started_at = max(0, found.done) if found else 0
        self.replica = found or self._create(store, generation)

    def _create(self, store: Store, generation: int) -> Replica:
        name = self.request.name
        if format1.name_may_clash(self.spec):
            name = unused_name(store, name, self.spec)
        if generation > 1:
            name += f"-v{generation}"
        return create_replica(
            store, self.spec, seed=self.request.seed, name=name, generation=generation, parent=self._parent
        )

    def _discard_if_outdated(self, replica: Replica) -> bool:
        """Delete an unfinished run of another engine version, and say whether it was deleted.

        A run is never continued with another version. A finished one is kept, but can't be extended.
        """
        then, now = replica.tags["engine_version"], engine_version(self.spec)
        if then == now or (replica.endpoints and self.request.budget <= replica.done):
            return False
        if replica.endpoints:
            raise UsageError(
                f"{replica.name} was trained with version {then} of the {self.spec.engine} engine, and "
                f"this is {now}, so it can't be extended. Use --new to start afresh, or `pgmech branch` "
                "to go on from it."
            )
        log.info("%s was begun with another engine version, and starts over.", replica.name)
        replica.store.set_status(replica.run_id, "KILLED")
        for run_id in [*event_run_ids(replica.store, replica.run_id), replica.run_id]:
            replica.store.delete(run_id)
        return True

    def next_job(self) -> Job | None:
        """The next job: train to the budget, then replay for missing checkpoints. None when done."""
        replica, request = self.replica, self.request
        if request.ensemble:
            label_member(replica, request.ensemble)
        finish = request.budget not in replica.endpoints
        if finish:
            first = until = request.budget
        elif missing := missing_checkpoints(replica, request):
            first = missing[0]
            barrier = min((u for u in replica.stored_updates() if u > first), default=missing[-1])
            until = max(update for update in missing if update <= barrier)
        else:
            return None
        state = self._start_for(first)
        history = replica.evaluations()
        if not len(history) and self._parent:
            history = self._parent.evaluations()
            history = history[history["update"] <= self.spec.branch_at]
        witness = replica.witness()
        if not replayable(self.spec):
            if state.update < min(until, replica.done):
                raise ReplayError(
                    f"{replica.name} was trained further on a GPU, and can't be replayed to this budget. "
                    f"Its stored epochs are {witness.stored}. Use one of them, or --new."
                )
            # Evaluations that a crash left ahead of the last state will not come out the same again.
            history = history[history["update"] <= max(state.update, replica.done)]
            witness = replace(witness, digests={})
        if replica.status != "RUNNING":
            self._set_status("RUNNING")
        return Job(
            spec=self.spec,
            engine_version=engine_version(self.spec),
            state=state,
            until=until,
            budget=request.budget,
            finish=finish,
            policy=request.keep,
            history=history,
            stored=frozenset(replica.stored_updates()),
            held=dict(self._held),
            witness=witness,
        )

    def _start_for(self, update: int) -> State:
        """The latest state at or before `update`, from memory or from the store."""
        replica = self.replica
        stored = max((u for u in replica.stored_updates() if u <= update), default=-1)
        latest = self._latest or replica.resume_state()
        if latest and stored <= latest.update <= update:
            return latest
        if stored >= 0:
            return replica.stored_state(stored)
        if self._parent:
            return branch_point(replica.store, self._parent.run_id, self.spec.branch_at)
        return initial_state(self.spec)

    def save(self, job: Job) -> None:
        """Store what a worker made of the last job."""
        save_progress(self.replica, job.state, job.history, job.checkpoints, job.endpoint, job.hardware)
        show_progress(self.replica)
        self._latest, self._held = job.state, job.held

    def _set_status(self, status: str) -> None:
        self.replica.store.set_status(self.replica.run_id, status)
        self.replica.status = status

    def close(self, status: str, failure: str | None = None) -> None:
        """Set the run's final status.

        A run that has completed its longest budget stays FINISHED, even if a replay of it failed.
        """
        replica = self.replica
        extending = self.request.budget > replica.done
        if replica.done in replica.endpoints and not extending:
            status = "FINISHED"
        elif status == "FINISHED":  # A shorter budget is complete, and a longer one was left unfinished.
            status = "FAILED" if replica.tags.get("failure") else "KILLED"
        elif failure:
            replica.store.log(replica.run_id, tags={"failure": failure})
        if status != replica.status:
            self._set_status(status)
