"""Keeping an ensemble's roster, its stored list of replicas, up to date as commands train it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from pgmech.analyses.ensemble.grid import Grid
from pgmech.errors import DamagedError, UsageError
from pgmech.runner.claim import renewed, require_unchanged_members
from pgmech.runner.coordinator import Outcome
from pgmech.runner.request import Request
from pgmech.store.client import Run, Store
from pgmech.store.ensembles import (
    Entry,
    Roster,
    entry_runs,
    find_ensemble,
    labelled_runs,
    roster_of,
    rosters_lock,
    training_lock,
    was_written,
    write_roster,
)
from pgmech.store.replicas import Replica, readable
from pgmech.text import spans

log = logging.getLogger("pgmech")


@dataclass(frozen=True)
class Enrolment:
    """An ensemble whose roster is written, and the training that it asks for."""

    run: Run  # The MLflow run that stands for the ensemble.
    roster: Roster
    requests: list[Request]  # One for each entry.


@contextmanager
def enrolled(store: Store, name: str, grid: Grid, new: bool) -> Iterator[Enrolment]:
    """Add `grid` to the ensemble's roster, and hold its training lock until the `with` block ends."""
    with ExitStack() as training:
        with store.failures(), rosters_lock(store):
            run = find_ensemble(store, name)
            stored = _stored(store, name, run, grid)
            name = stored.name if stored else name
            try:
                joined = grid.extending(stored) if stored else grid
            except UsageError:
                if not (run and stored and _is_empty(store, run, stored)):
                    raise
                joined, stored = grid, None
            if stored:
                require_unchanged_members(store, stored)
            # Not by spec: a plugin's may differ by rounding. `extending` has refused any other difference.
            known = {(one.seed, frozenset(one.cell.items())): one for one in stored.entries} if stored else {}
            entries, requests = [], []
            for cell, asked in joined.beside(stored, grid) if stored else joined.requests:
                if new and grid.holds(asked.seed, cell):
                    asked = renewed(store, asked)
                elif entry := known.get((asked.seed, frozenset(cell.items()))):
                    asked = replace(asked, generation=entry.generation, run_id=entry.run_id)
                requests.append(replace(asked, ensemble=name))
                entries.append(
                    Entry(asked.seed, cell, asked.spec, asked.budget, asked.generation, asked.run_id)
                )
            roster = Roster(name, tuple(entries), joined.budget, arms=joined.arms)
            run = write_roster(store, roster, run)
            training.enter_context(training_lock(store, run, shared=True))
        yield Enrolment(run, roster, requests)


def _stored(store: Store, name: str, run: Run | None, grid: Grid) -> Roster | None:
    """The stored roster that `grid` extends, or None if there is none.

    If the roster was deleted or damaged, the user is told of any seeds that it had and `grid` lacks.
    """
    if run is None:
        if seeds := _seeds_outside(store, name, grid):
            log.warning("An ensemble of this name was deleted. It had more replicas: seeds %s.", seeds)
        return None
    if not was_written(store, run):
        return None
    try:
        roster = roster_of(store, run)
    except DamagedError as error:
        if seeds := _seeds_outside(store, run, grid):
            raise DamagedError(f"{error} This command lacks replicas with the seeds {seeds}.") from error
        log.warning("The list of the ensemble %s was lost, and is rebuilt from this command.", name)
        return None
    # An interrupted extension may be undone by asking for fewer epochs. One that another command is still
    # training may not, so it counts as finished.
    return roster if training_lock(store, run).is_free() else replace(roster, finished=True)


def _is_empty(store: Store, run: Run, roster: Roster) -> bool:
    """Whether its commands all ended before they saved anything, so that its name is free."""
    saved = (
        found.done >= 0 if isinstance(found, Replica) else found != "not started"
        for found in entry_runs(store, roster.entries)
    )
    return training_lock(store, run).is_free() and not any(saved)


def _seeds_outside(store: Store, ensemble: Run | str, grid: Grid) -> str | None:
    """The seeds of the ensemble's runs that `grid` does not ask for, as text."""
    members = readable(store, labelled_runs(store, ensemble))
    asked = {request.spec.key for _, request in grid.requests} if members else set()
    seeds = [member.seed for member in members if member.key not in asked]
    return spans(seeds, 40) if seeds else None


def pin(store: Store, enrolment: Enrolment, outcomes: Sequence[Outcome]) -> None:
    """Record each entry's run in the roster, so that a later `train --new` does not change the ensemble.

    If a repeat has failed, the complete run that it was to replace keeps its place.
    """
    asked = enrolment.roster.entries
    stand_ins = entry_runs(store, asked) if any(one.error for one in outcomes) else [None] * len(asked)
    trained = {}
    for entry, outcome, found in zip(asked, outcomes, stand_ins, strict=True):
        ended = replace(entry, run_id=outcome.run_id)
        if outcome.error and isinstance(found, Replica) and entry.update in found.endpoints:
            ended = replace(entry, run_id=found.run_id, generation=found.generation)
        trained[entry.spec, entry.generation, *entry.cell.values()] = ended

    def pinned(entry: Entry) -> Entry:
        own = trained.get((entry.spec, entry.generation, *entry.cell.values()), entry)
        # A command on another machine sees none of our locks, and may have lowered the budget meanwhile.
        return replace(own, run_id=own.run_id or entry.run_id, update=max(entry.update, own.update))

    with store.failures(), rosters_lock(store):
        latest = roster_of(store, enrolment.run)  # Another command may have added to it meanwhile.
        entries = tuple(map(pinned, latest.entries))
        raised = any(new.update > old.update for new, old in zip(entries, latest.entries, strict=True))
        budget = enrolment.roster.budget if raised else latest.budget
        roster = replace(latest, entries=entries, budget=budget, finished=True)
        write_roster(store, roster, enrolment.run)
