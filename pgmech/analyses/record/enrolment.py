"""Enters a recorded replica in its ensemble, whose other seeds may be recorded at the same time."""

import logging
from dataclasses import replace

from pgmech.errors import UsageError
from pgmech.spec import RecordedSpec
from pgmech.store.client import Run, Store
from pgmech.store.ensembles import (
    Entry,
    Roster,
    find_ensemble,
    label_member,
    roster_of,
    rosters_lock,
    write_roster,
)
from pgmech.store.recording import create_replica
from pgmech.store.replicas import Replica, replicas_of, unused_name

log = logging.getLogger("pgmech")

_SHAPE_TAG = "pgmech.outputs"  # Of the ensemble's run: the shape of every replica's logits.


def enrol(store: Store, spec: RecordedSpec) -> tuple[Run, Replica]:
    """The ensemble's run, and a new run for the replica, which takes the place of any earlier one."""
    with store.failures(), rosters_lock(store):
        run = find_ensemble(store, spec.ensemble)
        stored = roster_of(store, run) if run else Roster(spec.ensemble, (), {}, True)
        for entry in stored.entries[:1]:
            _require_alike(spec, entry)
        spec = replace(spec, ensemble=stored.name)  # Its first name, if it was renamed.
        earlier = replicas_of(store, spec)
        generation = max((one.generation for one in earlier), default=0) + 1
        name = unused_name(store, f"{spec.ensemble}-seed-{spec.init_seed}", spec)
        name += f"-v{generation}" if generation > 1 else ""
        replica = create_replica(
            store, spec, seed=spec.init_seed, name=name, generation=generation, parent=None
        )
        store.log(replica.run_id, params={**spec.used(), "seed": replica.seed})
        label_member(replica, stored.name)
        if earlier:
            log.warning("%s takes the place of %s, which stays until you delete it.", name, earlier[-1].name)

        entries = [entry for entry in stored.entries if entry.spec != spec]
        entries.append(Entry(replica.seed, {}, spec, 0, generation, replica.run_id))
        return write_roster(store, replace(stored, entries=_in_cells(entries)), run), replica


def _require_alike(spec: RecordedSpec, entry: Entry) -> None:
    other, name = entry.spec, spec.ensemble
    remedy = f"Record under another name, or remove it with `pgmech delete {name}`."
    if not isinstance(other, RecordedSpec):
        raise UsageError(f"The ensemble {name} was trained by pgmech. {remedy}")
    for what in ("labels", "inputs", "groups"):
        ours, theirs = getattr(spec, f"{what}_digest"), getattr(other, f"{what}_digest")
        if ours != theirs:
            how = (
                "differ from" if ours and theirs else "are given, unlike" if ours else "are left out, unlike"
            )
            raise UsageError(
                f"The {what} {how} those of seed {entry.seed} of {name}. Replicas are compared on one "
                f"evaluation set, in one order, so it must not depend on the seed. {remedy}"
            )
    if spec.thresholds != other.thresholds:
        raise UsageError(f"{name} has reach={other.reach} and fall={other.fall}. Give the same. {remedy}")


def _in_cells(entries: list[Entry]) -> tuple[Entry, ...]:
    """The entries in order of seed, each in the cell of the settings in which any two of them differ."""
    settings = [entry.spec.used() for entry in entries]
    names = sorted({name for one in settings for name in one})
    varied = [name for name in names if len({one.get(name) for one in settings}) > 1]
    cells = [{name: one.get(name) for name in varied} for one in settings]
    placed = [replace(entry, cell=cell) for entry, cell in zip(entries, cells, strict=True)]
    return tuple(sorted(placed, key=lambda entry: (cells.index(entry.cell), entry.seed)))


def require_shape(store: Store, ensemble: Run, shape: tuple[int, ...]) -> None:
    """Raise if another seed gave logits of another shape, as for another count of classes."""
    with store.failures(), rosters_lock(store):
        usual = store.get(ensemble.info.run_id).data.tags.get(_SHAPE_TAG)
        if usual is None:
            store.log(ensemble.info.run_id, tags={_SHAPE_TAG: str(shape)})
        elif usual != str(shape):
            raise UsageError(
                f"These logits are read as {shape}, and those of the other seeds of {ensemble.info.run_name} "
                f"as {usual}, by input, position and class."
            )


def note_end(store: Store, ensemble: Run, replica: Replica) -> None:
    """Let the ensemble observe the replica at its last epoch."""
    with store.failures(), rosters_lock(store):
        roster = roster_of(store, ensemble)
        entries = (
            replace(one, update=replica.done) if one.run_id == replica.run_id else one
            for one in roster.entries
        )
        write_roster(store, replace(roster, entries=tuple(entries)), ensemble)
