"""A worker trains a stack of jobs for a stretch of some seconds. It never opens the store."""

import platform
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pgmech.errors import ClusterError, DivergedError, ReplayError
from pgmech.spec import Spec
from pgmech.training import keep
from pgmech.training.engines import engine_for, engine_version, replayable
from pgmech.training.history import Endpoint, History
from pgmech.training.loop import Engine
from pgmech.training.replay import Witness
from pgmech.training.stack import Stack
from pgmech.training.state import State

_MAX_SHIPPED_BYTES = 64 << 20
_ROWS_A_HELD_STATE = 200

# Called with the update that a stack has reached, and its first replica's last evaluation.
Watch = Callable[[int, History], None]


@dataclass
class Job:
    """The training of one replica towards the update `until`. A worker moves it on, and returns it.

    Updates that the run has already evaluated are checked against their digests, and not recorded again.
    """

    spec: Spec
    engine_version: str  # The command's, which the worker's must equal.
    until: int
    budget: int
    finish: bool  # Whether to compute the final scores and logits on reaching the budget.
    policy: str  # The value of --keep.
    stored: frozenset[int]  # The updates that have a checkpoint already.
    witness: Witness

    # Where the replica stands.
    state: State
    history: History  # The whole run's.
    held: dict[int, State]  # Earlier states that the policy may yet want.

    # What the worker adds.
    checkpoints: dict[int, State] = field(default_factory=dict)  # To be stored.
    endpoint: Endpoint | None = None
    failure: DivergedError | ReplayError | None = None
    hardware: str = ""
    seconds_an_update: float | None = None  # This replica's share of the stack's time.
    _unsettled: list[History] = field(default_factory=list)  # The evaluations that `history` still lacks.

    def arrive(self, state: State, evaluations: History) -> None:
        """Check the next state, and take it in."""
        if state.update in self.witness.digests:
            self.witness.check(self.spec, state.update, state.digest)
        self.state = self.held[state.update] = state
        if not len(self.history) or state.update > self.history["update"][-1]:
            self._unsettled.append(evaluations)
        # Settling reads the whole history, so a long run does it seldom, and an epoch's cost stays the same.
        is_due = len(self.held) > len(self.history) // _ROWS_A_HELD_STATE
        if is_due or 4 * len(self.held) * state.weights.nbytes > _MAX_SHIPPED_BYTES:
            self.settle()

    def settle(self) -> None:
        """Extend the history, and keep those of the held states that the policy wants or may want."""
        self.history, self._unsettled = np.concatenate([self.history, *self._unsettled]), []
        wanted = keep.wanted(self.policy, self.spec, self.history, self.budget) - self.stored
        self.checkpoints |= {update: self.held[update] for update in self.held.keys() & wanted}
        candidates = keep.candidates(self.policy, self.spec, self.history)
        self.held = {update: self.held[update] for update in self.held.keys() & candidates}

    def close(self) -> None:
        """Make the job ready to be saved."""
        self.settle()
        self.hardware = hardware(self.spec)
        if not replayable(self.spec):  # Store the held states now: they can't be replayed if the run stops.
            for update in keep.next_peak_and_last_high(self.spec, self.history) & self.held.keys():
                self.checkpoints[update] = self.held[update]
        try:
            self.witness.vouch(self.spec, self.state)
        except ReplayError as error:
            self.failure = error


def run_stretch(
    jobs: Sequence[Job], seconds: float, threads: int = 1, watch: Watch | None = None
) -> Sequence[Job]:
    """Train the jobs as one stack for about `seconds`. One that fails stops alone."""
    first = jobs[0]
    if first.engine_version != engine_version(first.spec):
        raise ClusterError(
            f"A worker has version {engine_version(first.spec)} of the {first.spec.engine} engine, and the "
            f"command has {first.engine_version}. Install the same on every machine."
        )
    engine, stack = engine_for([job.spec for job in jobs], threads), Stack.of([job.state for job in jobs])
    start, started = stack.update, time.monotonic()
    evaluations = engine.evaluate(stack)[:, None] if start == 0 else [job.history[:0] for job in jobs]
    _hand_out(jobs, stack, evaluations)
    while stack.update < first.until and not all(job.failure for job in jobs):
        stop = min(first.until, keep.next_stop(first.policy, first.spec, stack.update))
        _hand_out(jobs, stack, engine.advance(stack, stop))
        if watch and not first.failure:
            watch(stop, first.history[: bisect_right(first.history["update"], stop)][-1:])
        shipped = 4 * sum(len(job.checkpoints) for job in jobs) * first.state.weights.nbytes
        if time.monotonic() > started + seconds or shipped > _MAX_SHIPPED_BYTES * min(len(jobs), 16):
            break
    if stack.update == first.budget and first.finish:
        _finish(jobs, stack, engine)
    for job in jobs:
        if stack.update > start and not job.failure:
            job.seconds_an_update = (time.monotonic() - started) / (len(jobs) * (stack.update - start))
    for job in jobs:
        job.close()
    return jobs


def _hand_out(jobs: Sequence[Job], stack: Stack, evaluations: History | Sequence[History]) -> None:
    """Give each job its new state and evaluations. One that has failed stays where it last was."""
    for replica, job in enumerate(jobs):
        if not job.failure:
            try:
                job.arrive(stack.state(replica), evaluations[replica])
            except (DivergedError, ReplayError) as error:
                job.failure = error


def _finish(jobs: Sequence[Job], stack: Stack, engine: Engine) -> None:
    """Score the completed budget, on the training set too."""
    if all(job.failure for job in jobs):
        return
    rows, inputs = engine.evaluate(stack, score_training_set=True), engine.input_set(0, "eval")
    logits = engine.logits(stack, inputs.encoded)
    for replica, job in enumerate(jobs):
        job.failure = job.failure or stack.failures.get(replica)
        if not job.failure:
            job.settle()
            row = rows[[replica]]
            scheduled = job.history[job.history["update"] == stack.update]
            if len(scheduled):
                row["time_ms"] = scheduled["time_ms"]
            job.endpoint = Endpoint(row, logits[replica, inputs.rows])


def hardware(spec: Spec) -> str:
    """The processor or GPU and the operating system, for the run's `hardware` tag."""
    processor = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    if spec.device == "cuda":
        import torch

        processor = torch.cuda.get_device_name()
    return f"{processor}, {platform.system()} {platform.machine()}"
