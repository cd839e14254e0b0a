"""The words that choose what is observed: a class of replicas, and a window of positions.

Options name them, so this module imports nothing slow.
"""

from pgmech.errors import UsageError
from pgmech.options import pattern

# Table C1's five endpoint classes, and App. A.2's three.
CLASSES = ("never", "stable", "retreat", "recovery", "neither")
ENDPOINT_ONLY_CLASSES = ("retreat", "stable", "other")
WINDOW = pattern("all|tail|FIRST:LAST", r"all|tail|\d{1,9}:\d{1,9}")


def class_label(name: str) -> str:
    """A class as it is printed. Table C1 and App. A.2 each define a `stable`, so the label says which."""
    return {"stable": "stable (Table C1)", "endpoint-stable": "endpoint-stable (App. A.2)"}.get(name, name)


def window_of(window: str, n_positions: int) -> tuple[int, int]:
    """The first and last position of a window, both included. The paper's tail is j ≥ 2L/3.

    >>> window_of("tail", 12)
    (8, 11)
    """
    if window == "all":
        return 0, n_positions - 1
    if window == "tail":
        first, last = -(-2 * n_positions // 3), n_positions - 1
    else:
        first, last = map(int, window.split(":"))
    if not first <= last < n_positions:
        raise UsageError(
            f"--window {window} does not fit positions 0 to {n_positions - 1}. "
            "Use all, or FIRST:LAST within them, both included."
        )
    return first, last
