"""How long work tells its caller how far it is."""

from collections.abc import Callable

# Called with the work done, the total, and a few words on the latest result.
Progress = Callable[[float, float, str], None]


def silent(done: float, total: float, detail: str) -> None:
    """Reports nothing."""
