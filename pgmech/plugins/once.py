"""Keeps what is known of a plugin until the command ends. By the next, the user may have changed it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_known: ContextVar[dict[Hashable, Any] | None] = ContextVar("known", default=None)


@contextmanager
def one_command() -> Iterator[None]:
    """The calls that it makes in turn belong to it."""
    known = _known.get()
    token = _known.set({} if known is None else known)
    try:
        yield
    finally:
        _known.reset(token)


def once_a_command(key: Hashable, compute: Callable[[], T]) -> T:
    if (known := _known.get()) is None:
        return compute()
    if key not in known:
        known[key] = compute()
    result: T = known[key]
    return result
