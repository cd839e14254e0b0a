"""Joining two ensembles of one name, as when seeds were trained on two machines."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import product

from pgmech.errors import UsageError
from pgmech.recording import Recording
from pgmech.spec import SETTINGS, difference_text
from pgmech.store.ensembles import ARM, Entry, Roster, in_cells, varied_words
from pgmech.store.location import Location
from pgmech.store.replicas import Replica, standing
from pgmech.text import spans

log = logging.getLogger("pgmech")

_FOLLOW_THE_SEED = ("init_seed", "order_seed", "data_seed")
_BUDGET = ("epochs", "updates", "train_size", "batch_size")
# The options whose values a setting may follow, if it is not given.
_IMPLIED_BY = {
    "depth": ("model",),
    "eval_inputs": ("split",),
    "eval_every": _BUDGET,
    "horizon": (*_BUDGET, "schedule"),
    "engine": ("model", "width", "heads", "ffn", "dtype", "device"),
    "init_seed": ("seeding", "data_seed"),
    "order_seed": ("seeding", "data_seed"),
}

CellKey = frozenset[tuple[str, object]]


def _cells(entries: tuple[Entry, ...]) -> dict[CellKey, dict[int, Entry]]:
    """Each cell's entries, by seed."""
    cells: dict[CellKey, dict[int, Entry]] = defaultdict(dict)
    for entry in entries:
        cells[frozenset(entry.cell.items())][entry.seed] = entry
    return dict(cells)


def _differences(one: Entry, other: Entry, arms: Mapping[str, Mapping[str, object]]) -> list[str]:
    """The settings in which two replicas differ, apart from those that their seeds and cells explain."""

    varied = {name for name in one.cell if one.cell[name] != other.cell[name]}
    if ARM in varied:
        varied |= {*arms.get(one.cell[ARM], ()), *arms.get(other.cell[ARM], ())}

    def accounted_for(name: str) -> bool:
        spellings = {name, f"task.{name}", f"model.{name}", name.rpartition(".")[2]}
        if varied & {*spellings, *_IMPLIED_BY.get(name, ())}:
            return True
        if name == "decay_from":
            return True  # It follows from the data.
        if name in SETTINGS and one.spec.seal and any(key.startswith("task") for key in varied):
            return True  # A task's defaults may follow its options.
        return name in _FOLLOW_THE_SEED and (
            getattr(one.spec, name) - getattr(other.spec, name) == one.seed - other.seed
        )

    return [name for name in one.spec.differences(other.spec) if not accounted_for(name)]


def require_one_spec(there: Roster, arriving: Roster, place: Location) -> None:
    """Raises unless one `ensemble` command could have trained both, or one script recorded them."""
    refusal = f"{place} has another ensemble named {there.name!r}"
    remedy = (
        "Nothing was merged. Rename the one to be copied in the MLflow UI, or copy into another --to-project."
    )
    first, second = there.entries[0], arriving.entries[0]
    if isinstance(first.spec, Recording) != isinstance(second.spec, Recording):
        raise UsageError(f"{refusal}, and only one of the two was recorded from your own loop. {remedy}")
    if isinstance(first.spec, Recording):  # Any `params` are cells of one sweep.
        for name, ours in vars(first.spec).items():
            values = ours, getattr(second.spec, name)
            if name == "judged" or ours == values[1]:
                continue
            if name.endswith("_digest"):
                raise UsageError(f"{refusal}, with other {name.removesuffix('_digest')}. {remedy}")
            if name in ("reach", "fall"):
                raise UsageError(f"{refusal}, with {difference_text(name, *values)}. {remedy}")
        return
    if there.entries[0].cell.keys() != arriving.entries[0].cell.keys():
        raise UsageError(f"{refusal}, which varies {varied_words(there.entries[0].cell)}. {remedy}")
    cells = _cells(there.entries)
    for key, entries in _cells(arriving.entries).items():
        ours, theirs = list(entries.values()), list(cells.get(key, next(iter(cells.values()))).values())
        # Two seeds of each tell a seed setting that is fixed from one that follows the replica's seed.
        for one, other in product((ours[0], ours[-1]), (theirs[0], theirs[-1])):
            for name in _differences(one, other, there.arms | arriving.arms):
                values = other.spec.differences(one.spec)[name]
                raise UsageError(f"{refusal}, with {difference_text(name, *values)}. {remedy}")


def _latest_recordings(entries: list[Entry], runs: Mapping[str, Replica]) -> tuple[Entry, ...]:
    """For each seed and settings, the latest finished recording, or else the latest. Each has its own end."""

    def rank(entry: Entry) -> tuple[bool, int]:
        replica = runs.get(entry.run_id or "")
        return standing(replica) if replica else (False, -1)

    best: dict[tuple[object, ...], Entry] = {}
    for entry in entries:
        if entry.place not in best or rank(entry) >= rank(best[entry.place]):
            best[entry.place] = entry
    return in_cells(best.values())


def merged(there: Roster, arriving: Roster, runs: Mapping[str, Replica], place: Location) -> Roster:
    """One list with the replicas of the ensemble already `there` and of the one `arriving`.

    `runs` are the target store's replicas, by id. A cell takes the arriving ensemble's observation epoch if
    that is later, and some replica has reached it.
    """
    require_one_spec(there, arriving, place)
    if isinstance(there.entries[0].spec, Recording):
        return replace(there, entries=_latest_recordings([*there.entries, *arriving.entries], runs))

    def has_reached(entry: Entry, update: int) -> bool:
        replica = runs.get(entry.run_id or "")
        return replica is not None and update in replica.endpoints

    cells, new = _cells(there.entries), _cells(arriving.entries)
    entries: list[Entry] = []
    behind, budget = set(), there.budget
    for key in cells | new:
        theirs, ours = cells.get(key, {}), new.get(key, {})
        update = next(iter((theirs or ours).values())).update
        if later := [
            one.update for one in ours.values() if one.update > update and has_reached(one, one.update)
        ]:
            update, budget = later[0], arriving.budget
        for seed in sorted(theirs.keys() | ours.keys()):
            both = [side[seed] for side in (ours, theirs) if seed in side]
            best = max(both, key=lambda one: (has_reached(one, update), one.run_id in runs, one.generation))
            if best.update != update and not has_reached(best, update):
                behind.add(seed)
            entries.append(best if best.update == update else replace(best, update=update, before=0))
    if behind:
        log.warning(
            "The two parts of %s had different budgets. Until `pgmech ensemble` brings the seeds %s to its "
            "own, analyses need an earlier --epoch to include them.",
            there.name,
            spans(behind, 40),
        )
    return Roster(
        there.name, tuple(entries), budget, there.finished and not behind, there.arms | arriving.arms
    )
