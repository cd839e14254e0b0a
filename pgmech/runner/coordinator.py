"""Trains many requests: claims their runs, sends jobs to a pool, and writes the results to the store."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from pgmech.errors import DamagedError, PgmechError, ReplayError, StoreError
from pgmech.locks import Lock
from pgmech.progress import Progress, silent
from pgmech.runner.claim import Claim, is_satisfied, lineage, stored_run
from pgmech.runner.pool import Pool
from pgmech.runner.request import Request
from pgmech.runner.worker import Job, run_stretch
from pgmech.spec import Spec
from pgmech.store.client import Store
from pgmech.store.ensembles import label_member
from pgmech.store.replicas import LIST_ALL_FROM, Replica, all_replicas
from pgmech.text import first_line
from pgmech.training import simd
from pgmech.training.history import History
from pgmech.training.memory import memory_needs
from pgmech.training.stack import stack_key

log = logging.getLogger("pgmech")

# Seconds between saves: often enough to watch one run in the UI, seldom enough for many not to queue.
SAVE_ALONE, SAVE_TOGETHER = 3.0, 20.0
_STACK_SIZE = {"cpu": 16, "cuda": 200}  # The most replicas in a stack.
_STACK_BYTES = {"cpu": 5 * 10**8, "cuda": 6 * 10**9}  # For one of many workers, and for a small GPU.
_STACK_SECONDS = 2.0  # On a CPU. A longer stack would be no faster, and would delay its replicas' results.


@dataclass(frozen=True)
class Outcome:
    """What became of one request."""

    run_id: str | None
    started_at: int | None  # The update from which it was trained on; None if the run was reused as it was.
    error: Exception | None = None


def train_requests(
    store: Store, requests: Sequence[Request], pool: Pool, *, threads: int = 1, progress: Progress = silent
) -> list[Outcome]:
    """Train each request's run to its budget. A failed run does not stop the rest, but a store error does."""
    coordinator = _Coordinator(store, requests, pool, threads, progress)
    try:
        coordinator.run()
    finally:
        coordinator.abandon()
    return [coordinator.outcomes[index] for index in range(len(requests))]


class _Coordinator:
    """The state of one `train_requests` call. Its dictionaries are keyed by the request's index."""

    def __init__(
        self, store: Store, requests: Sequence[Request], pool: Pool, threads: int, progress: Progress
    ):
        self.store, self.requests, self.pool = store, requests, pool
        self.threads, self.progress = threads, progress
        self.outcomes: dict[int, Outcome] = {}
        self.waiting: deque[int] = deque()
        self.claims: dict[int, Claim] = {}
        self.keys = [request.spec.key for request in requests]  # Of the run to lock.
        self.locks: dict[int, Lock] = {}
        self.ready: dict[int, Job] = {}
        self.stack_keys = cache(lambda index: stack_key(requests[index].spec))
        self.seconds_an_update: dict[Spec, float] = {}  # By stack key, from the last job that came back.
        self.reached: dict[int, int] = {}  # The update that each claimed replica has got to.
        self.total = self.finished = 0  # In updates.

    def run(self) -> None:
        self._reuse()
        self.total = sum(self.requests[index].budget for index in self.waiting)
        announced = False
        while self.waiting or self.claims:
            self._dispatch()
            if len(self.pool):
                self._collect()
            elif self.waiting:
                if not announced:
                    log.info("Another command is training the same replica; waiting for it.")
                announced = True
                time.sleep(0.25)

    def _reuse(self) -> None:
        """Settle the requests that the store already satisfies, and queue the rest."""
        many, listed = len(self.requests) >= LIST_ALL_FROM, defaultdict(list)
        for run in all_replicas(self.store) if many else ():
            listed[lineage(run.spec)].append(run)
        for index, request in enumerate(self.requests):
            with suppress(DamagedError):  # A damaged run is reported when it is claimed.
                replica = stored_run(self.store, request, listed[lineage(request.spec)] if many else None)
                self.keys[index] = replica.key if replica else self.keys[index]
                if replica and is_satisfied(replica, request):
                    self._reused(index, replica)
            if index not in self.outcomes:
                self.waiting.append(index)

    def _reused(self, index: int, replica: Replica) -> None:
        ensemble = self.requests[index].ensemble
        if ensemble:
            label_member(replica, ensemble)
        self.outcomes[index] = Outcome(replica.run_id, None)

    def _dispatch(self) -> None:
        """Claim waiting requests and submit their jobs until the pool is full."""
        untried = len(self.waiting)
        while len(self.pool) < self.pool.capacity:
            while untried and len(self.ready) < self._stack_size(self.waiting[0]):
                untried -= 1
                self._claim(self.waiting.popleft())
            if not self.ready:
                return
            self._submit()

    def _claim(self, index: int) -> None:
        request = self.requests[index]
        lock = self.store.lock(self.keys[index])
        with self.store.failures():
            if not lock.try_acquire():
                self.waiting.append(index)
                return
        self.locks[index] = lock
        try:
            self.claims[index] = Claim(self.store, request, stored_run(self.store, request))
            self._plan(index)
        except PgmechError as error:
            self._finish(index, error)

    def _plan(self, index: int) -> None:
        if job := self.claims[index].next_job():
            self.ready[index] = job
            self._report([index], job.state.update, "")
        else:
            self._finish(index)

    def _stack_size(self, index: int) -> int:
        """How many replicas like this one are to train as one stack."""
        request, key = self.requests[index], self.stack_keys(index)
        if key.device != "cpu":
            return _largest_stack(key)
        # Torch would take them in turn, and an error in one replica's model would stop the others.
        if key.engine == "torch" or key not in self.seconds_an_update:
            return 1
        in_time = int(_STACK_SECONDS / (self.seconds_an_update[key] * request.budget))
        fair_share = (len(self.waiting) + len(self.ready)) // self.pool.capacity
        return max(1, min(_largest_stack(key), in_time, fair_share))

    def _submit(self) -> None:
        """Submit the first ready job, stacked with the others that can train in step with it."""

        def lockstep(index: int) -> object:
            job = self.ready[index]
            start = job.state.update, job.state.moments.keys()
            return self.stack_keys(index), start, job.until, job.budget, job.finish, job.policy

        first = next(iter(self.ready))
        indices = [index for index in self.ready if lockstep(index) == lockstep(first)]
        indices = indices[: self._stack_size(first)]
        jobs = [self.ready.pop(index) for index in indices]
        if jobs[0].spec.engine == "simd":
            simd.prepare(jobs[0].spec)  # Here, so that the workers find it compiled.

        def watch(update: int, last: History) -> None:
            self._report(indices, update, _describe(jobs[0], last))

        seconds = SAVE_ALONE if len(self.requests) == 1 else SAVE_TOGETHER
        self.pool.submit(
            indices, run_stretch, jobs, seconds, self.threads, watch if self.pool.in_process else None
        )

    def _collect(self) -> None:
        indices, future = self.pool.take()
        error = future.exception()
        for place, index in enumerate(indices):
            if isinstance(error, Exception):
                self._finish(index, error)
            else:
                self._take_back(index, future.result()[place])

    def _take_back(self, index: int, job: Job) -> None:
        if job.seconds_an_update:
            self.seconds_an_update[self.stack_keys(index)] = job.seconds_an_update
        if not isinstance(job.failure, ReplayError):  # What does not match the run is not stored in it.
            self.claims[index].save(job)  # A store that fails to write ends the command.
        if job.failure:
            self._finish(index, job.failure)
            return
        try:
            self._plan(index)
        except PgmechError as error:
            self._finish(index, error)

    def _finish(self, index: int, error: Exception | None = None) -> None:
        if isinstance(error, StoreError) and not isinstance(error, DamagedError):
            raise error  # An outage is no fault of this replica.
        self.outcomes[index] = Outcome(None, None, error)
        if claim := self.claims.get(index):
            claim.close("FAILED" if error else "FINISHED", first_line(error) if error else None)
            self.outcomes[index] = Outcome(claim.replica.run_id, claim.started_at, error)
            del self.claims[index]
        self.locks.pop(index).release()
        self.reached.pop(index, None)
        self.finished += self.requests[index].budget
        self._report([], 0, "")

    def _report(self, indices: Sequence[int], update: int, detail: str) -> None:
        for index in indices:
            self.reached[index] = max(update, self.reached.get(index, 0))
        if len(self.requests) > 1:
            detail = f"{len(self.outcomes):,} of {len(self.requests):,} replicas"
        self.progress(self.finished + sum(self.reached.values()), self.total, detail)

    def abandon(self) -> None:
        """Mark the runs that are still claimed as KILLED, if the store answers, and release their locks."""
        try:
            with suppress(StoreError):
                for claim in self.claims.values():
                    claim.close("KILLED")
        finally:
            for lock in self.locks.values():
                lock.release()


def _largest_stack(spec: Spec) -> int:
    return max(1, min(_STACK_SIZE[spec.device], _STACK_BYTES[spec.device] // _bytes_for(spec)))


@cache
def _bytes_for(spec: Spec) -> int:
    return sum(memory_needs(spec).values())


def _describe(job: Job, last: History) -> str:
    epoch, end = job.spec.epoch(last["update"][0]), job.spec.epoch(job.budget)
    return f"epoch {epoch:g} of {end:g}, block accuracy {last['block_acc'][0]:.3f}"
