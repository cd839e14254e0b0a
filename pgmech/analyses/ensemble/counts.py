"""How many replicas of a cell end in each class."""

from collections import Counter

from pgmech.cells import Cell
from pgmech.observables.classes import CLASSES
from pgmech.training.history import class_of, retreats


def class_counts(cell: Cell) -> dict[str, tuple[int, int]]:
    """Table C1 as (count, out of). A class is out of all replicas, and `returning` out of those that fell."""
    classes = Counter(class_of(member.replica.spec, member.history) for member in cell.members)
    by_replica = [retreats(member.history, member.replica.spec.thresholds) for member in cell.members]
    returned = [events[0].recovery is not None for events in by_replica if events]
    counts = {name: (classes[name], len(cell.members)) for name in CLASSES}
    return counts | {"returning": (sum(returned), len(returned))}
