"""Which checkpoints of a cell a contrast must probe, and the comparisons that their results give."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pgmech.analyses.contrast.maths import (
    ClassContrast,
    EventContrast,
    PeakContrast,
    class_contrast,
    event_contrast,
    pairings,
    peak_contrast,
)
from pgmech.analyses.measuring import Point
from pgmech.cells import Cell, Member
from pgmech.observables.choices import ENDPOINT_ONLY_CLASSES
from pgmech.observables.retreats import endpoint_only_class, trained_accuracy
from pgmech.probes.result import Reading, Result
from pgmech.store.replicas import Replica
from pgmech.thresholds import Thresholds
from pgmech.training.history import retreats


@dataclass(frozen=True)
class ComparedCheckpoint:
    """A replica's weights at one update, and the part that they play in a comparison."""

    member: Member
    update: int
    comparison: str  # `events`, `classes` or `peak`.
    role: str  # For these three: a field of `Pairing`; the replica's class; `peak` or `retreat`.
    offset: int | None = None  # For `events`.

    @property
    def point(self) -> Point:
        return self.member.replica.run_id, self.update


@dataclass(frozen=True)
class CellContrast:
    """The comparisons in one cell of an ensemble, by the name of the probe's quantity."""

    cell: Cell
    events: dict[str, dict[int, EventContrast]]  # Then by offset; none unless `events` was asked for.
    classes: dict[str, ClassContrast]  # Empty unless `classes` was asked for.
    peak: dict[str, PeakContrast]  # Empty unless `peak` was asked for and some replica retreats.
    profiles: dict[str, list[PeakContrast]]  # The peak comparison at each position.
    measured: list[str]  # The quantities that have a value at some checkpoint.
    checkpoints: list[tuple[ComparedCheckpoint, Result]]  # Everything that went in.


class Plan:
    """Chooses checkpoints from the accuracy curves. Probe `wanted()`, and pass the results to `compare`."""

    def __init__(
        self,
        cell: Cell,
        compare: Sequence[str],
        offsets: Sequence[int],
        first_only: bool,
        thresholds: Thresholds,
    ) -> None:
        self.cell = cell
        # By offset, four checkpoints for each retreat; by class, one for each replica; two for each replica.
        self._events: dict[int, list[list[ComparedCheckpoint]]] = {
            offset: [] for offset in offsets if "events" in compare
        }
        self._classes: dict[str, list[ComparedCheckpoint]] = {
            name: [] for name in ENDPOINT_ONLY_CLASSES if "classes" in compare
        }
        self._peaks: list[list[ComparedCheckpoint]] = []
        self._unpaired: Counter[int] = Counter()
        self._n_retreats = 0
        for member in cell.members:
            accuracy, updates = trained_accuracy(member.history, thresholds.curve), member.history["update"]
            events = retreats(member.history, thresholds)[: 1 if first_only else None]
            self._n_retreats += len(events)
            for offset, paired in self._events.items():
                for pairing in pairings(accuracy, updates, offset, thresholds)[: len(events)]:
                    if pairing:
                        paired.append(_checkpoints(member, "events", asdict(pairing), offset))
                    else:
                        self._unpaired[offset] += 1
            if "classes" in compare:
                name = endpoint_only_class(accuracy, thresholds)
                self._classes[name] += _checkpoints(member, "classes", {name: -1})
            if "peak" in compare and events:
                rows = {"peak": events[0].peak, "retreat": events[0].retreat}
                self._peaks.append(_checkpoints(member, "peak", rows))

        every_event = [event for paired in self._events.values() for event in paired]
        self._all = [one for group in (*every_event, *self._classes.values(), *self._peaks) for one in group]

    def wanted(self) -> list[tuple[Replica, list[int]]]:
        """The replicas to probe, each with the updates at which to probe it."""
        updates = defaultdict(list)
        for one in self._all:
            updates[one.member.seed].append(one.update)
        return [(one.replica, updates[one.seed]) for one in self.cell.members if one.seed in updates]

    def compare(self, kind: type[Result], found: Mapping[Point, Reading]) -> CellContrast:
        given = (name for reading in found.values() for name in reading.result.SCALARS)  # A user's probe's.
        scalars = list(dict.fromkeys([*kind.SCALARS, *given]))

        def values(group: Sequence[ComparedCheckpoint], name: str) -> list[Any]:
            return [getattr(found[one.point].result, name, None) for one in group]

        events: dict[str, dict[int, EventContrast]] = {name: {} for name in scalars}
        classes, peak, profiles = {}, {}, {}
        for name in scalars:
            for offset, paired in self._events.items():
                events[name][offset] = event_contrast(
                    [(event[0].member.seed, values(event, name)) for event in paired]
                )
            if self._classes:
                classes[name] = class_contrast({k: values(group, name) for k, group in self._classes.items()})
            if self._peaks:
                peak[name] = peak_contrast([values(pair, name) for pair in self._peaks])
        for name in kind.PROFILES if self._peaks else ():
            pairs = [values(pair, name) for pair in self._peaks]
            profiles[name] = [
                peak_contrast([(before[position], after[position]) for before, after in pairs])
                for position in range(self.cell.spec.positions)
            ]
        measured = [name for name in scalars if any(x is not None for x in values(self._all, name))]
        checkpoints = [(one, found[one.point].result) for one in self._all]
        return CellContrast(self.cell, events, classes, peak, profiles, measured, checkpoints)

    def notes(self, found: Mapping[Point, Reading]) -> Iterator[str]:
        """Sentences that say which retreats and checkpoints the comparisons leave out, and why."""
        label = self.cell.label
        if not self._n_retreats:
            yield f"No replica of {label} retreats, so there is no retreat to compare."
        for offset, count in sorted(self._unpaired.items()):
            lack = "too little high accuracy around them" if offset else "no control interval of their length"
            yield f"Left out of {label} at offset {offset}: {count} of {self._n_retreats} retreats ({lack})."
        results = [found[point].result for point in {one.point for one in self._all}]
        failed = sum(not getattr(result, "converged", True) for result in results)
        if failed:
            yield f"In {label}, {failed} of {len(results)} solves did not converge."
        reasons = Counter(
            (name, r.undefined[name]) for r in results for name in r.SCALARS if name in r.undefined
        )
        for (name, reason), count in sorted(reasons.items()):
            yield f"Left out of {label}: {name} at {count} of {len(results)} checkpoints ({reason})."


def _checkpoints(
    member: Member, comparison: str, rows: Mapping[str, int], offset: int | None = None
) -> list[ComparedCheckpoint]:
    """`rows` gives, for each role, a row of the replica's history."""
    updates = member.history["update"]
    return [
        ComparedCheckpoint(member, int(updates[row]), comparison, role, offset) for role, row in rows.items()
    ]
