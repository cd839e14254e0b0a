"""Tasks on a Dask cluster. Results come back over the wire, so workers need no shared disk."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import pgmech
from pgmech.errors import ClusterError, UsageError
from pgmech.runner.pool import Pool, Submitted
from pgmech.text import first_line
from pgmech.training import simd

log = logging.getLogger("pgmech")

_CONNECT_SECONDS = 8
_RECOUNT_SECONDS = 10


def _guard() -> Callable[..., Any]:
    """Make the wrapper that runs a task only on a worker with our version of pgmech.

    The wrapper returns (complaint, result). It is nested so that it is pickled by value, and so runs even on
    a worker without pgmech.
    """
    ours = f"pgmech {pgmech.__version__} (kernel {simd.VERSION})"

    def guarded(function: Callable[..., Any] | None = None, *arguments: Any) -> tuple[str | None, Any]:
        try:
            import pgmech
            from pgmech.training.simd import VERSION

            theirs = f"pgmech {pgmech.__version__} (kernel {VERSION})"
        except ImportError:
            theirs = "no pgmech"
        if theirs != ours:
            return (
                f"A worker has {theirs}, and this is {ours}. Install the same version on every machine.",
                None,
            )
        return None, function and function(*arguments)

    return guarded


class ClusterPool(Pool):
    in_process = False

    def __init__(self, address: str) -> None:
        super().__init__()
        try:
            import distributed
        except ImportError as error:
            raise UsageError(
                '--scheduler needs Dask: run `pip install ".[cluster]"` in the clone.'
            ) from error
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        connect: Any = distributed.Client
        try:
            self._client = connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ClusterError(
                f"No Dask scheduler answers at {address} ({first_line(error)}). Check --scheduler."
            ) from error
        self._address, self._guarded = address, _guard()
        self._lost = (distributed.comm.core.CommClosedError, distributed.client.ClosedClientError)
        self._executor = self._client.get_executor(pure=False)
        self._threads, self._counted_at = 0, -float(_RECOUNT_SECONDS)
        for complaint, _ in self._client.run(self._guarded).values():
            if complaint:
                self.close()
                raise ClusterError(complaint)
        if not self._client.nthreads():
            log.info("The scheduler has no workers yet; waiting for them.")

    def _gone(self) -> ClusterError:
        return ClusterError(f"The Dask scheduler at {self._address} went away. The same command carries on.")

    @property
    def capacity(self) -> int:
        """A little more than the workers' threads, since waiting tasks make an adaptive cluster grow.

        Workers come and go, so they are counted again every few seconds.
        """
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            try:
                self._threads, self._counted_at = sum(self._client.nthreads().values()), time.monotonic()
            except (OSError, AttributeError, *self._lost) as error:
                raise self._gone() from error
        return self._threads + self._threads // 4 + 2

    def _start(self, task: Submitted) -> Future[Any]:
        try:
            future: Future[Any] = self._executor.submit(self._guarded, task.function, *task.arguments)
        except self._lost as error:
            raise self._gone() from error
        return future

    def take(self) -> tuple[Any, Future[Any]]:
        tag, future = super().take()
        if future.cancelled():
            raise self._gone()
        if future.exception() is None:
            complaint, result = future.result()
            if complaint:
                raise ClusterError(complaint)
            future = Future()
            future.set_result(result)
        return tag, future

    def close(self) -> None:
        self._client.close(timeout=2)
