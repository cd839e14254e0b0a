"""Keeping an ensemble's roster, its stored list of replicas, up to date as commands train it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pgmech.analyses.ensemble.grid import Grid
from pgmech.errors import DamagedError, UsageError
from pgmech.runner.claim import lineage, renewed, require_unchanged_members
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
            listed = stored.entries if stored else ()
            if new and listed:  # Until its repeat has finished, a run is found by its spec, and not its id.
                listed = tuple(
                    replace(one, spec=found.spec) if isinstance(found, Replica) else one
                    for one, found in zip(listed, entry_runs(store, listed), strict=True)
                )
            # Not by spec: a plugin's may differ by rounding. `extending` has refused any other difference.
            known = {(one.seed, frozenset(one.cell.items())): one for one in listed}
            entries, requests = [], []
            for cell, asked in joined.beside(stored, grid) if stored else joined.requests:
                entry = known.get((asked.seed, frozenset(cell.items())))
                if new and grid.holds(asked.seed, cell):
                    asked = renewed(store, asked)
                elif entry:
                    asked = replace(asked, generation=entry.generation, run_id=entry.run_id)
                requests.append(replace(asked, ensemble=name))
                entries.append(_entry(cell, asked, entry))
            roster = Roster(name, tuple(entries), joined.budget, arms=joined.arms)
            run = write_roster(store, roster, run)
            training.enter_context(training_lock(store, run, shared=True))
        yield Enrolment(run, roster, requests)


def _entry(cell: dict[str, Any], asked: Request, stored: Entry | None) -> Entry:
    """Until `pin`, it keeps the spec and the update by which its finished run is found."""
    spec, before = asked.spec, 0
    if stored:
        spec, before = stored.spec, stored.before or (stored.update if stored.run_id else 0)
    before = before if before <= asked.budget else 0
    return Entry(asked.seed, cell, spec, asked.budget, asked.generation, asked.run_id, before)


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
    asked = {lineage(request.spec) for _, request in grid.requests} if members else set()
    seeds = [member.seed for member in members if lineage(member.spec) not in asked]
    return spans(seeds, 40) if seeds else None


def pin(store: Store, enrolment: Enrolment, outcomes: Sequence[Outcome]) -> None:
    """Record each entry's run in the roster, so that a later `train --new` does not change the ensemble.

    If a repeat has failed, the complete run that it was to replace keeps its place. So does the earlier
    budget, if an extension has failed in every replica.
    """
    asked = enrolment.roster.entries
    extended = [one for entry, one in zip(asked, outcomes, strict=True) if 0 < entry.before < entry.update]
    undone = bool(extended) and all(one.error for one in extended)
    observed = [replace(one, update=one.before or one.update) for one in asked] if undone else asked
    stand_ins = entry_runs(store, observed) if any(one.error for one in outcomes) else [None] * len(asked)
    trained = {}
    for entry, request, outcome, found in zip(asked, enrolment.requests, outcomes, stand_ins, strict=True):
        ended = replace(entry, spec=request.spec, run_id=outcome.run_id, before=entry.before if undone else 0)
        if outcome.error and isinstance(found, Replica) and found.endpoints:
            ended = replace(ended, spec=entry.spec, run_id=found.run_id, generation=found.generation)
        trained[entry.seed, entry.generation, frozenset(entry.cell.items())] = ended

    def pinned(entry: Entry) -> Entry:
        own = trained.get((entry.seed, entry.generation, frozenset(entry.cell.items())), entry)
        if entry.update > own.update:  # Another command is extending it.
            own = replace(own, update=entry.update, before=entry.before)
        return replace(own, run_id=own.run_id or entry.run_id)

    with store.failures(), rosters_lock(store):
        latest = roster_of(store, enrolment.run)  # Another command may have added to it meanwhile.
        entries = tuple(map(pinned, latest.entries))
        # A command on another machine sees none of our locks, and may have lowered the budget meanwhile.
        raised = any(new.update > old.update for new, old in zip(entries, latest.entries, strict=True))
        budget = enrolment.roster.budget if raised else latest.budget
        roster = replace(latest, entries=entries, budget=budget, finished=not undone)
        write_roster(store, roster, enrolment.run)
