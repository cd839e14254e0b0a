"""The interface for running tasks. `Pool` runs them in this process; its subclasses use workers."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from pgmech.context import own_context
from pgmech.plugins.shipping import Parcel, pack, unpacked

T = TypeVar("T")


def _in_own_context(plugins: Parcel | None, function: Callable[..., T], *arguments: Any) -> T:
    with own_context(), nullcontext() if plugins is None else unpacked(plugins):
        return function(*arguments)


@dataclass
class Submitted:
    tag: Any
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    attempts: int = 0


class Pool:
    """Runs tasks in this process, one at a time. Subclasses run them elsewhere."""

    in_process = True

    def __init__(self) -> None:
        self._tasks: dict[Future[Any], Submitted] = {}

    @cached_property
    def _plugins(self) -> Parcel | None:
        return None if self.in_process else pack()

    @property
    def capacity(self) -> int:
        """How many tasks in flight keep every worker busy."""
        return 1

    def __len__(self) -> int:
        return len(self._tasks)

    def submit(self, tag: Any, function: Callable[..., Any], *arguments: Any) -> None:
        """Start `function(*arguments)`. `take` returns the `tag` with the result."""
        task = Submitted(tag, _in_own_context, (self._plugins, function, *arguments))
        self._tasks[self._start(task)] = task

    def _start(self, task: Submitted) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(task.function(*task.arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def take(self) -> tuple[Any, Future[Any]]:
        """Wait for a task, and give its tag and finished future."""
        future = next(iter(wait(self._tasks, return_when=FIRST_COMPLETED).done))
        return self._tasks.pop(future).tag, future

    def map(self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[tuple[int, T]]:
        """Yield each call's index and result as it finishes. `calls` is read lazily, to bound memory."""
        self._tasks.clear()  # What an earlier map left in flight when it failed is no result of this one.
        pending = enumerate(calls)
        while True:
            while len(self) < self.capacity and (call := next(pending, None)):
                self.submit(call[0], function, *call[1])
            if not len(self):
                return
            index, future = self.take()
            yield index, future.result()

    def close(self) -> None:
        """Stop whatever still runs."""
