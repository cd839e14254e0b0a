"""The retreats of stored replicas: naming one, listing them, and measuring a set of replicas as an arm."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pgmech.analyses.arms import Arm
from pgmech.analyses.options.retreats import COLUMNS
from pgmech.analyses.selection import run_member
from pgmech.cells import Cell, Member
from pgmech.errors import UsageError
from pgmech.observables.retreats import Retreat, find_retreats, first_reach, retreat_size, trained_accuracy
from pgmech.recording import Recording
from pgmech.stats.paired import Events, Means, Measure, Shares
from pgmech.stats.survival import Waits
from pgmech.store.client import Store
from pgmech.store.mirror.events import REPLICA_TAG, UPDATE_TAG
from pgmech.store.replicas import find_runs
from pgmech.text import counted
from pgmech.thresholds import OWN_LEVELS, PAPER_THRESHOLDS, Levels, Thresholds
from pgmech.training.history import History, own_retreats, retreats

Unit = Literal["update", "epoch"]

# To the first crossing; from there to the first retreat; and from each retreat to its recovery.
WAITS = ("time_to_learn", "time_to_retreat", "duration")
# Their names in each unit.
WAIT_KEYS: dict[Unit, tuple[str, ...]] = {
    "update": ("time_to_learn", "time_to_retreat", "duration_updates"),
    "epoch": ("time_to_learn_epochs", "time_to_retreat_epochs", "duration"),
}


def shared_unit(cells: Iterable[Cell]) -> Unit:
    """What time is counted in for all of them. The updates of a recording are not seen."""
    return "epoch" if any(isinstance(cell.spec, Recording) for cell in cells) else "update"


def unseen_updates(keys: Iterable[str]) -> dict[str, str]:
    """Those of the keys that count updates, each with the reason that it is null for a recording."""
    counting = [key for key in keys if "update" in key or ("time_to" in key and "epochs" not in key)]
    return dict.fromkeys(counting, "the updates of a recorded run are not seen")


def find_event(store: Store, text: str, thresholds: Levels = OWN_LEVELS) -> tuple[Member, Retreat]:
    """`RUN:K`, the K-th retreat of a run; a run alone, for its first; or the id of an event's own run."""
    if find_runs(store, "replicas", text):
        return _numbered(run_member(store, text), 1, thresholds)
    match = re.fullmatch(r"(.+):([1-9]\d{0,8})", text)
    if match:
        return _numbered(run_member(store, match[1]), int(match[2]), thresholds)
    found = find_runs(store, "events", text)
    hint = f"Give RUN:K, as `{store.location.command_line('events')}` lists them."
    if len(found) != 1 or REPLICA_TAG not in found[0].data.tags:
        problem = "is ambiguous" if len(found) > 1 else "is no event"
        raise UsageError(f"{text!r} {problem}. {hint}")
    member = run_member(store, found[0].data.tags[REPLICA_TAG])
    own = thresholds.of(member.replica.spec)
    for event in retreats(member.history, own):
        if str(member.history["update"][event.retreat]) == found[0].data.tags.get(UPDATE_TAG):
            return member, event
    raise UsageError(f"{text!r} is no retreat at {own}. {hint}")


def _numbered(member: Member, number: int, asked: Levels) -> tuple[Member, Retreat]:
    thresholds = asked.of(member.replica.spec)
    found = retreats(member.history, thresholds)
    if number > len(found):
        raise UsageError(
            f"{member.replica.name} has {counted(len(found), 'retreat')} at {thresholds}, so none "
            f"numbered {number}."
        )
    return member, found[number - 1]


def event_rows(members: Iterable[Member], thresholds: Levels = OWN_LEVELS) -> pd.DataFrame:
    """A row for each retreat of these replicas, with the columns COLUMNS."""
    rows = []
    for member in members:
        spec, history = member.replica.spec, member.history
        own = thresholds.of(spec)
        for number, event in own_retreats(spec, history, own):
            size = retreat_size(event, history)
            points = (event.reach, event.peak, event.last_high, event.retreat, event.recovery)
            epochs = [
                None if row is None else spec.epoch(history["update"][row])
                for row in (*points, *(event.stable or (None, None)))
            ]
            identity = (f"{member.replica.name}:{number}", member.replica.run_id, member.seed, number)
            in_updates = np.nan if isinstance(spec, Recording) else size.updates
            length = (spec.epoch(size.updates), in_updates, event.recovery is None)
            sizes = (size.depth, *length, size.delta_n_peak, size.frontier_loss)
            rows.append((*identity, *epochs, *sizes, own.reach, own.fall))
    table = pd.DataFrame(rows, columns=COLUMNS)
    # Nullable integers, so that a missing epoch does not turn the 12 in another row into 12.0.
    whole = table.filter(like="_epoch").apply(pd.to_numeric).convert_dtypes()
    return table.assign(**{str(name): column for name, column in whole.items()})


def control_time(
    accuracy: ArrayLike,
    times: ArrayLike,
    start: int,
    horizon: int,
    thresholds: Thresholds = PAPER_THRESHOLDS,
    *,
    earliest: int = 0,
) -> int | None:
    """The control for branches that begin at `start`: a time from which the accuracy stays high.

    A time qualifies if it is not before `earliest`, the accuracy is high at every evaluation for `horizon`
    after it, none of these is a retreat's last high point, and this span does not overlap the one from
    `start`. The nearest earlier time is preferred, because after a fall Adam's second moments still hold
    its large gradients. Failing that the nearest later time is returned, and failing that None.
    """
    clock, calm = np.asarray(times), np.asarray(accuracy) >= thresholds.reach
    calm[[event.last_high for event in find_retreats(accuracy, thresholds)]] = False
    breaks = np.concatenate([[0], np.cumsum(~calm), [len(calm) + 1]])  # Past the end counts as a break.
    ends = np.searchsorted(clock, clock + horizon)  # The first evaluation that covers the horizon.
    stable = clock[(breaks[ends + 1] == breaks[: len(clock)]) & (clock >= earliest)]
    choices = [*stable[stable <= start - horizon][::-1], *stable[stable >= start + horizon]]
    return int(choices[0]) if choices else None


def thresholds_note(by_name: Mapping[str, Thresholds]) -> str:
    """What counts as a retreat in the first of these sets of replicas, and in each that differs from it."""

    def fall(one: Thresholds) -> str:
        return f"{one.curve_name} falls from at least {one.reach:g} to below {one.fall:g}."

    first = next(iter(by_name.values()), PAPER_THRESHOLDS)
    others = [f"In {name}, the {fall(one)}" for name, one in by_name.items() if one != first]
    return " ".join([f"In a retreat, the {fall(first)}", *others])


def updates_at_risk(events: list[Retreat], updates: NDArray[Any], reach: int | None) -> int:
    """The updates in which a retreat could begin: those after the first crossing, outside any retreat."""
    if reach is None:
        return 0
    ends = [-1 if event.recovery is None else event.recovery for event in events]
    in_retreat = sum(updates[end] - updates[event.retreat] for event, end in zip(events, ends, strict=True))
    return int(updates[-1] - updates[reach] - in_retreat)


def _columns(rows: Sequence[tuple[Any, ...]], *types: type) -> list[NDArray[Any]]:
    return [np.array([row[place] for row in rows], kind) for place, kind in enumerate(types)]


def retreat_arm(
    name: str,
    replicas: Mapping[int, tuple[History, Thresholds]],
    *,
    since: int = 0,
    n_failed: int = 0,
    updates_per_epoch: int = 1,
    recorded: bool = False,
) -> Arm:
    """What became of each seed's history. Retreats and risk up to the update `since` are a parent run's."""
    learners, at_risk, depths = set(), [], []
    waits: dict[str, list[tuple[int, int, bool]]] = {kind: [] for kind in WAITS}
    for seed, (history, thresholds) in replicas.items():
        if not len(history):
            continue
        updates, accuracy = history["update"], trained_accuracy(history, thresholds.curve)
        reach, events = first_reach(accuracy, thresholds), find_retreats(accuracy, thresholds)
        waits["time_to_learn"].append((seed, updates[-1 if reach is None else reach], reach is None))
        if reach is None:
            continue
        learners.add(seed)
        first = updates[events[0].retreat if events else -1]
        waits["time_to_retreat"].append((seed, first - updates[reach], not events))
        own = [event for event in events if updates[event.retreat] > since]
        exposure = updates_at_risk(events, np.maximum(updates, since), reach)
        if exposure:
            at_risk.append((seed, len(own), exposure))
        for event in own:
            depths.append((seed, event.depth))
            length = updates[event.recovery or -1] - updates[event.retreat]
            waits["duration"].append((seed, length, event.recovery is None))

    seeds, values = _columns(depths, int, float)
    return measured_arm(
        name,
        Shares(np.array(list(replicas), int), np.array([seed in learners for seed in replicas], float)),
        Events(*_columns(at_risk, int, float, float)),
        Means(seeds, values, least=0, most=1, clumped=True),
        {kind: Waits(*_columns(rows, int, float, bool)) for kind, rows in waits.items()},
        n_failed=n_failed,
        updates_per_epoch=updates_per_epoch,
        recorded=recorded,
    )


def measured_arm(
    name: str,
    learned: Shares,
    events: Events,
    depths: Means,
    waits: Mapping[str, Waits],
    *,
    n_failed: int = 0,
    updates_per_epoch: int = 1,
    recorded: bool = False,
) -> Arm:
    """Takes times as histories count them. If the arm is `recorded`, its measures in updates are empty."""
    per_epoch = replace(events, exposure=events.exposure / updates_per_epoch)
    in_epochs = [replace(waits[kind], times=waits[kind].times / updates_per_epoch) for kind in WAITS]
    per_update, in_updates = events, [waits[kind] for kind in WAITS]
    if recorded:
        per_update = Events(*_columns([], int, float, float))
        in_updates = [Waits(*_columns([], int, float, bool)) for _ in WAITS]
    counts = {
        "n_replicas": len(learned.seed),
        "n_failed": n_failed,
        "n_learned": int(learned.shares.sum()),
        "n_retreated": int(np.count_nonzero(events.counts)),
        "n_events": int(events.counts.sum()),
        "updates_at_risk": None if recorded else int(events.exposure.sum()),
        "epochs_at_risk": float(events.exposure.sum() / updates_per_epoch),
    }
    measures: dict[str, Measure] = {
        "rate_per_update": per_update,
        "rate_per_epoch": per_epoch,
        "share_learned": learned,
        **dict(zip(WAIT_KEYS["update"], in_updates, strict=True)),
        **dict(zip(WAIT_KEYS["epoch"], in_epochs, strict=True)),
        "depth": depths,
    }
    return Arm(name, counts, measures)


def retreat_row(arm: Arm) -> dict[str, Any]:
    """The row of a `retreat_arm`. One replica's retreats say nothing of how other seeds' would differ."""
    row = arm.row()
    if arm.counts["n_replicas"] < 2:
        for name in ("rate_per_update", "rate_per_epoch", "median_duration", "median_duration_updates"):
            row[f"{name}_ci"] = None
    return row
