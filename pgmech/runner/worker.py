"""A worker trains for some seconds (a stretch) and returns what to store. It never opens the store."""

import platform
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import ClusterError, DivergedError
from pgmech.spec import Spec
from pgmech.training import keep
from pgmech.training.engines import engine_version
from pgmech.training.history import History
from pgmech.training.loop import Trainer, trainer_for
from pgmech.training.replay import Witness
from pgmech.training.state import State
from pgmech.training.stretch import Endpoint, Stretch

_MAX_SHIPPED_BYTES = 64 << 20
_ROWS_A_HELD_STATE = 200


@dataclass(frozen=True)
class Job:
    """An order to train one replica from `state` towards the update `until`.

    Updates that the run has already evaluated are checked against their digests, and not recorded again.
    """

    spec: Spec
    engine_version: str  # The command's, which the worker's must equal.
    state: State
    until: int
    budget: int
    finish: bool  # Whether to compute the final scores and logits on reaching the budget.
    policy: str  # The value of --keep.
    history: History
    stored: frozenset[int]  # The updates that have a checkpoint already.
    held: dict[int, State]  # Earlier states that the policy may yet want.
    witness: Witness


@dataclass
class _Lane:
    """One replica's progress within a stretch."""

    job: Job
    history: History
    state: State
    held: dict[int, State]
    checkpoints: dict[int, State] = field(default_factory=dict)
    unsettled: list[History] = field(default_factory=list)  # The evaluations that `history` still lacks.

    def arrive(self, state: State, records: History) -> None:
        """Take in the next state, and check it."""
        job, self.state = self.job, state
        job.witness.check(job.spec, state.update, state.digest)
        if not len(self.history) or state.update > self.history["update"][-1]:
            self.unsettled.append(records)
        self.held[state.update] = state
        # Settling reads the whole history, so a long run does it seldom, and an epoch's cost stays the same.
        is_due = len(self.held) > len(self.history) // _ROWS_A_HELD_STATE
        if is_due or 4 * len(self.held) * state.weights.nbytes > _MAX_SHIPPED_BYTES:
            self.settle()

    def settle(self) -> None:
        """Extend the history, and keep those of the held states that the policy wants or may want."""
        job = self.job
        self.history, self.unsettled = np.concatenate([self.history, *self.unsettled]), []
        wanted = keep.wanted(job.policy, job.spec, self.history, job.budget) - job.stored
        self.checkpoints |= {update: self.held[update] for update in self.held.keys() & wanted}
        candidates = keep.candidates(job.policy, job.spec, self.history)
        self.held = {update: self.held[update] for update in self.held.keys() & candidates}


def run_stretch(
    jobs: Sequence[Job], seconds: float, threads: int = 1, watch: Callable[[int, History], None] | None = None
) -> list[Stretch]:
    """Train the jobs in step, as one stack, for about `seconds`. They must start and end together."""
    spec, until, deadline = jobs[0].spec, jobs[0].until, time.monotonic() + seconds
    if jobs[0].engine_version != engine_version(spec):
        raise ClusterError(
            f"A worker has version {engine_version(spec)} of the {spec.engine} engine, and the command has "
            f"{jobs[0].engine_version}. Install the same on every machine."
        )
    trainer = trainer_for([job.spec for job in jobs], threads)
    lanes = [_Lane(job, job.history, job.state, dict(job.held)) for job in jobs]
    failures: dict[int, str] = {}
    endpoints: Sequence[Endpoint | None] = [None] * len(lanes)
    try:
        fresh = jobs[0].state.update == 0
        firsts = trainer.evaluate([job.state for job in jobs]) if fresh else [job.history[:0] for job in jobs]
        for lane, record in zip(lanes, firsts, strict=True):
            lane.arrive(lane.state, record)
        while (update := lanes[0].state.update) < until:
            stop = min(until, keep.next_stop(jobs[0].policy, spec, update))
            states, records = trainer.advance([lane.state for lane in lanes], stop)
            for lane, state, record in zip(lanes, states, records, strict=True):
                lane.arrive(state, record)
            if watch:
                history = lanes[0].history
                watch(stop, history[: bisect_right(history["update"], stop)][-1:])
            shipped = 4 * sum(len(lane.checkpoints) for lane in lanes) * lanes[0].state.weights.nbytes
            if time.monotonic() > deadline or shipped > _MAX_SHIPPED_BYTES * min(len(lanes), 16):
                break
        if lanes[0].state.update == jobs[0].budget and jobs[0].finish:
            endpoints = _endpoints(trainer, lanes)
    except DivergedError as error:
        failures[error.replica] = str(error)
    for lane in lanes:
        lane.settle()
        lane.job.witness.vouch(lane.job.spec, lane.state)
        if not keep.replayable(spec):  # Store the held states now: they can't be replayed if the run stops.
            for update in keep.next_peak_and_last_high(spec, lane.history) & lane.held.keys():
                lane.checkpoints[update] = lane.held[update]
    return [
        Stretch(lane.state, lane.history, lane.checkpoints, lane.held, end, failures.get(i), hardware(spec))
        for i, (lane, end) in enumerate(zip(lanes, endpoints, strict=True))
    ]


def _endpoints(trainer: Trainer, lanes: list[_Lane]) -> list[Endpoint]:
    states = [lane.state for lane in lanes]
    records = trainer.evaluate(states, score_training_set=True)
    return list(map(_endpoint, lanes, records, trainer.logits(states)))


def _endpoint(lane: _Lane, record: History, logits: NDArray[Any]) -> Endpoint:
    lane.settle()
    if len(same := lane.history[lane.history["update"] == lane.state.update]):
        record["time_ms"] = same["time_ms"]
    return Endpoint(record, logits)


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
