"""Rough costs of a replica: processor time from a few timed updates, and disk from the model's shapes."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from pgmech.data import encode, named_inputs
from pgmech.models.build import weight_shapes
from pgmech.runner.request import Request
from pgmech.spec import Spec
from pgmech.training.history import blank_history
from pgmech.training.loop import Trainer, stack_key
from pgmech.training.optimizers import moment_names
from pgmech.training.schedules import next_evaluation
from pgmech.training.state import Carried, initial_state

_BATCHES = 16, 128  # Timing two batch sizes separates the cost of an update from that of its inputs.
# The store's overhead, for a store in a local folder.
_SECONDS_A_RUN, _SECONDS_AN_EVALUATION = 0.4, 0.002
_BYTES_A_RUN, _BYTES_AN_EVALUATION = 150_000, 6000
_EVENT_CHECKPOINTS = 6  # With `keep="events"`: the first, the last, and those of about one retreat.
_HESSIAN_GRADIENTS = 300  # A Hessian probe costs about as much as this many gradients on the same inputs.


@dataclass(frozen=True)
class _Speed:
    """Processor time in seconds."""

    update: float  # The part of an update that does not grow with the batch.
    trained_input: float
    scored_input: float


def _timed(work: Callable[[], object], times: int = 4) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(times))


@cache
def _speed(model: str, depth: int, length: int, engine: str) -> _Speed:
    spec = Spec(model=model, depth=depth, length=length, engine=engine, eval_inputs="draws:256:0")
    states, trainers = [initial_state(spec)], [Trainer([replace(spec, batch_size=size)]) for size in _BATCHES]
    few, many = (_timed(partial(trainer.advance, states, 3)) / 3 for trainer in trainers)
    slope = max(many - few, 0) / (_BATCHES[1] - _BATCHES[0])
    scoring = _timed(partial(trainers[0].evaluate, states)) / _distinct(spec, "eval")
    return _Speed(many - slope * _BATCHES[1], slope, scoring)


def _speed_of(spec: Spec) -> _Speed:
    return _speed(spec.model, spec.depth, spec.shape.sequence, spec.engine)  # Parity stands in for any task.


def _distinct(spec: Spec, inputs: str) -> int:
    return len(np.unique(spec.problem.index(named_inputs(spec, inputs))))


def _evaluations(request: Request) -> int:
    count, update = 1, 0
    while update < request.budget:
        count, update = count + 1, next_evaluation(request.spec, update)
    return count


def replica_seconds(request: Request) -> float:
    spec, speed = request.spec, _speed_of(request.spec)
    batch = spec.batch_size if spec.sampling == "replacement" else spec.train_size / spec.updates_per_epoch
    scored = _distinct(spec, "eval") + (_distinct(spec, "train") if spec.track_train else 0)
    training = request.budget * (speed.update + batch * speed.trained_input)
    return (
        _SECONDS_A_RUN
        + training
        + _evaluations(request) * (scored * speed.scored_input + _SECONDS_AN_EVALUATION)
    )


def _measured_seconds(request: Request) -> float:
    """From timing this very spec. That suits any task and model, and takes longer than `replica_seconds`."""
    spec = replace(request.spec, device="cpu")
    trainer, state = Trainer([spec]), initial_state(spec)
    batch, weights = trainer.batches[0][0], trainer.engine.place(state.weights[None])
    minibatch = encode(spec, batch.inputs)[None], batch.labels[None], [Carried(state.buffers, 0)]
    update = _timed(partial(trainer.engine.gradients, weights, *minibatch))
    scoring = _timed(partial(trainer.evaluate, [state]), 2)
    return (
        _SECONDS_A_RUN + request.budget * update + _evaluations(request) * (scoring + _SECONDS_AN_EVALUATION)
    )


def measured_cost(missing: Sequence[tuple[Request, float]]) -> tuple[float, int]:
    """The processor seconds and the bytes for these shares of these requests."""
    costs: dict[object, tuple[float, float]] = {}
    total = np.zeros(2)
    for request, share in missing:
        kind = stack_key(request.spec), request.budget, request.keep
        if kind not in costs:
            costs[kind] = _measured_seconds(request), replica_bytes(request)
        total += share * np.array(costs[kind])
    return float(total[0]), int(total[1])


def hessian_seconds(spec: Spec) -> float:
    return _HESSIAN_GRADIENTS * _distinct(spec, "eval") * _speed_of(spec).trained_input


@cache
def parameters(spec: Spec) -> int:
    return sum(map(math.prod, weight_shapes(spec).values()))


def replica_bytes(request: Request) -> float:
    spec, evaluations = request.spec, _evaluations(request)
    vectors = 1 + len(moment_names(spec)) + bool(spec.average)
    checkpoint = vectors * np.dtype(spec.dtype).itemsize * parameters(stack_key(spec))
    stride = int(request.keep.partition(":")[2] or 0)
    kept = {"all": evaluations, "events": _EVENT_CHECKPOINTS}.get(request.keep, 2)
    kept += int(spec.epoch(request.budget) // stride) if stride else 0
    logits = 4 * spec.shape.outputs * len(named_inputs(spec, "eval"))
    row = blank_history(spec.positions).itemsize + _BYTES_AN_EVALUATION
    return float(_BYTES_A_RUN + kept * checkpoint + logits + evaluations * row)


def duration(seconds: float, kind: str = "core-") -> str:
    """Time in words, to two digits: `3.5 core-hours`."""
    unit, size = ("hour", 3600) if seconds >= 3600 else ("minute", 60) if seconds >= 60 else ("second", 1)
    amount = float(f"{seconds / size:.2g}")
    return f"{amount:g} {kind}{unit}{'' if amount == 1 else 's'}"
