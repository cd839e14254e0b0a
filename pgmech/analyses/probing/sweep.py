"""Runs one probe over many checkpoints. Stored results are reused; the rest are measured and logged."""

import logging
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby

from pgmech.analyses.probing.recorded import OwnModel, measure_recorded
from pgmech.data import named_inputs
from pgmech.errors import StoreError, UsageError
from pgmech.probes.options import ProbeOptions
from pgmech.probes.result import Result
from pgmech.probes.trial import measuring_elsewhere
from pgmech.probes.worker import measure_state, replay_states
from pgmech.progress import Progress
from pgmech.runner.local import allowed_cores, open_pool
from pgmech.runner.pool import Pool
from pgmech.spec import Spec
from pgmech.store.probe_results import Shelf
from pgmech.store.replicas import Replica
from pgmech.store.unchanged import require_unchanged
from pgmech.text import counted
from pgmech.training.memory import memory_limit
from pgmech.training.state import State

log = logging.getLogger("pgmech")

WORKER_BYTES = 2 * 10**9  # Room for a Hessian probe that keeps all the graphs it may.
_QUICK_PER_WORKER = 16  # Fewer quick probes than this are done before a worker has imported torch.
_STATES_PER_REPLAY = 64

Point = tuple[str, int]  # A run's id and an update.


@dataclass(frozen=True)
class Probed:
    weights_digest: str
    result: Result
    reused: bool


@dataclass
class Prober:
    """Runs one probe, with fixed settings and inputs, on stored runs."""

    settings: ProbeOptions
    inputs: str | None
    device: str
    jobs: int | None
    scheduler: str | None
    progress: Progress
    own: OwnModel = field(default_factory=OwnModel)  # For recorded runs.
    logged: bool = True  # False once the store refuses a write, or a result is not of the run as it is.

    def __post_init__(self) -> None:
        # A cluster may have a GPU where this machine has none.
        if self.device != "cpu" and not (self.scheduler and self.device == "cuda"):
            from pgmech.models.build import torch_device  # A stored result needs no torch.

            torch_device(self.device)

    def inputs_for(self, spec: Spec) -> str:
        if self.own.inputs is not None:
            return "given"
        return self.settings.default_inputs(spec) if self.inputs is None else self.inputs

    def shelf(self, replica: Replica) -> Shelf:
        return Shelf(replica.store, replica.run, replica.spec, self.settings, self.inputs_for(replica.spec))

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Turn a failed write into a warning, so that a read-only store still gives results."""
        try:
            yield
        except StoreError as error:
            self.logged = False
            log.warning("The results are not logged. %s", error)

    def measure(self, wanted: Iterable[tuple[Replica, Iterable[int]]]) -> dict[Point, Probed]:
        """The probe's result for each replica at each of its updates, keyed by (run id, update)."""
        wanted = list(wanted)
        if any(replica.is_recorded for replica, _ in wanted):
            return self._measure_recorded(
                [(replica, update) for replica, some in wanted for update in sorted(set(some))]
            )
        if stray := [name for name, value in vars(self.own).items() if value is not None]:
            raise UsageError(
                f"`{stray[0].replace('module', 'model')}` goes with a module or a recorded run. A run that "
                "pgmech trained has its own model, task and loss."
            )
        found: dict[Point, Probed] = {}
        missing: list[tuple[Replica, list[int]]] = []
        witnesses: dict[Point, str] = {}
        for replica, updates in wanted:
            require_unchanged(replica)
            shelf, digests, absent = self.shelf(replica), replica.witness().digests, []
            evaluated = sorted(digests)
            for update in sorted(set(updates)):
                # No digest is logged between evaluations, but the one before decides the weights after it.
                point = replica.run_id, update
                witnesses[point] = digests[evaluated[max(bisect_right(evaluated, update) - 1, 0)]]
                if stored := shelf.read(update, witnesses[point]):
                    found[point] = Probed(*stored, reused=True)
                else:
                    absent.append(update)
            if absent:
                missing.append((replica, absent))
        if found:
            log.info("Reusing %s.", counted(len(found), "stored result"))
        if not missing:
            return found

        named_inputs(missing[0][0].spec, self.inputs_for(missing[0][0].spec))  # Fail before any replay.
        total, reused = sum(len(updates) for _, updates in missing), len(found)
        with open_pool(self._jobs(total), self.scheduler, tasks=total) as pool:
            self.progress(0, total, "")
            for replica, update, digest, result in self._work(pool, missing):
                found[replica.run_id, update] = Probed(digest, result, reused=False)
                if self.logged:
                    with self.logging():
                        witness = witnesses[replica.run_id, update]
                        self.shelf(replica).write(update, witness, digest, result, self.device)
                self.progress(len(found) - reused, total, f"{len(found) - reused} of {total}")
        return found

    def _measure_recorded(self, points: Sequence[tuple[Replica, int]]) -> dict[Point, Probed]:
        """No stored result is reused, since the user's code may have changed."""
        if self.inputs not in (None, "eval"):
            raise UsageError(
                f"A recorded run has no inputs {self.inputs!r}. Give `inputs` and `labels` as arrays."
            )
        found = {}
        for done, (replica, update) in enumerate(points):
            self.progress(done, len(points), f"{done} of {len(points)}")
            digest, result, as_recorded = measure_recorded(
                self.settings, self.own, replica, update, self.device
            )
            found[replica.run_id, update] = Probed(digest, result, reused=False)
            self.logged &= as_recorded
            if self.logged:
                with self.logging():
                    self.shelf(replica).write(update, digest, digest, result, self.device)
        return found

    def _jobs(self, tasks: int) -> int:
        if self.jobs is not None:
            return self.jobs
        worthwhile = tasks // _QUICK_PER_WORKER if self.settings.quick else tasks
        fitting = memory_limit() // WORKER_BYTES
        return 1 if self.device == "cuda" else max(1, min(allowed_cores(), worthwhile, fitting))

    def _work(
        self, pool: Pool, missing: Sequence[tuple[Replica, list[int]]]
    ) -> Iterator[tuple[Replica, int, str, Result]]:
        """Replay and measure the missing checkpoints, and yield each result as it comes.

        Both kinds of task share the pool. Measurements go first, so that few states wait in memory.
        """
        chains = ((replica, chain) for replica, updates in missing for chain in _chains(replica, updates))
        ready: deque[tuple[Replica, State]] = deque()
        while True:
            while len(pool) < pool.capacity:
                if ready:
                    replica, state = ready.popleft()
                    spec, name = replica.spec, f"{replica.name} at epoch {replica.spec.epoch(state.update):g}"
                    arguments = self.settings, spec, state, self.inputs_for(spec), self.device, name
                    measure = measuring_elsewhere(self.settings, spec) if self.scheduler else measure_state
                    pool.submit((replica, state), measure, *arguments)
                elif chain := next(chains, None):
                    replica, order = chain[0], chain[0].replay(chain[1])
                    if set(order.updates) <= set(order.starts):
                        ready.extend((replica, state) for state in order.states())
                    else:
                        pool.submit((replica, None), replay_states, order)
                else:
                    break
            if not len(pool):
                return
            (replica, measured), future = pool.take()
            if measured is None:
                ready.extend((replica, state) for state in future.result())
            else:
                yield replica, measured.update, measured.digest, future.result()


def _chains(replica: Replica, updates: list[int]) -> Iterator[list[int]]:
    """Group the updates by the stored checkpoint before them, so that one replay serves each group."""
    stored = replica.stored_updates()
    for _, group in groupby(updates, lambda update: bisect_right(stored, update)):
        chain = list(group)
        yield from (chain[i : i + _STATES_PER_REPLAY] for i in range(0, len(chain), _STATES_PER_REPLAY))
