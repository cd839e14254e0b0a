"""Worker processes on this machine: how many are allowed, starting them, and the choice of a pool."""

import logging
import math
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

import loky

from pgmech.errors import PgmechError
from pgmech.runner.cluster import ClusterPool
from pgmech.runner.pool import Pool, Submitted
from pgmech.training.memory import cgroup_numbers

log = logging.getLogger("pgmech")

_ATTEMPTS = 5  # When a worker dies, every running task fails, so a task is tried several times.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def allowed_cores() -> int:
    """The cores this process may use: the least of its affinity mask, cgroup quota and Slurm grant."""
    counts = [int(loky.cpu_count())]  # loky reads the mask, but the quota of the topmost group alone.
    quotas = cgroup_numbers("cpu", "cpu.max") + cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    counts += [math.ceil(quota / period) for quota, period in quotas]
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):  # Not every site enforces them.
        granted = os.environ.get(name, "")
        if granted.isdecimal() and int(granted):
            counts.append(int(granted))
    return min(counts)


def _serve(parent: int) -> None:
    """Set up a worker to ignore Ctrl-C, which the command handles, and to exit if the command dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class LocalPool(Pool):
    in_process = False

    def __init__(self, jobs: int) -> None:
        super().__init__()
        self._jobs = jobs
        self._executor: Any = None
        # loky renews a worker whose memory has grown, as importing torch makes it, and warns that it did.
        warnings.filterwarnings("ignore", "A worker (stopped|was restarted) while some jobs", UserWarning)

    @property
    def capacity(self) -> int:
        return self._jobs + 1

    def _start(self, task: Submitted) -> Future[Any]:
        # Ctrl-C raises in the main thread alone, so in another it can't leave a worker half started.
        with ThreadPoolExecutor(1) as starter:
            return starter.submit(self._hand_over, task).result()

    def _hand_over(self, task: Submitted) -> Future[Any]:
        """Submit a task with Ctrl-C blocked. New workers inherit that block until `_serve` has run."""
        resource_tracker.ensure_running()  # loky would start it later, and starting it clears the mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        if self._executor is None:
            self._executor = loky.ProcessPoolExecutor(
                self._jobs, initializer=_serve, initargs=(os.getpid(),), env=_ONE_THREAD
            )
        try:
            future: Future[Any] = self._executor.submit(task.function, *task.arguments)
        except BrokenExecutor:
            self.close()
            return self._hand_over(task)
        return future

    def take(self) -> tuple[Any, Future[Any]]:
        while True:
            future = next(iter(wait(self._tasks, return_when=FIRST_COMPLETED).done))
            task = self._tasks.pop(future)
            if not isinstance(future.exception(), BrokenExecutor):
                return task.tag, future
            task.attempts += 1
            if task.attempts == _ATTEMPTS:
                future = Future()
                future.set_exception(
                    PgmechError("Its worker kept dying, perhaps for memory. Try fewer --jobs.")
                )
                return task.tag, future
            self._tasks[self._start(task)] = task

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)
            self._executor = None


@contextmanager
def open_pool(
    jobs: int | None = None, scheduler: str | None = None, *, tasks: int | None = None
) -> Iterator[Pool]:
    """Open a pool: the Dask cluster at `scheduler`, or else `jobs` local workers.

    `jobs` defaults to the allowed cores, and is capped at the number of `tasks`. One job runs in this
    process.
    """
    jobs = allowed_cores() if jobs is None else jobs
    jobs = min(jobs, tasks or jobs)
    if jobs > 1 and not scheduler and multiprocessing.current_process().daemon:
        log.info("Working in this process alone, since a daemonic process may not start workers.")
        jobs = 1
    if scheduler:
        pool: Pool = ClusterPool(scheduler)
    else:
        pool = LocalPool(jobs) if jobs > 1 else Pool()
    try:
        yield pool
    finally:
        pool.close()
