"""Runs one probe over many checkpoints of trained or recorded runs. `probe`, `contrast` and `zoom` share it.

Stored results are reused, and the rest are measured and logged.
"""

from __future__ import annotations

import logging
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

from pgmech.cells import Member
from pgmech.data import is_listed, named_inputs
from pgmech.errors import NoInputsError, StoreError, UsageError
from pgmech.probes.kinds import COPY_VERSION, Probe
from pgmech.probes.result import Reading
from pgmech.probes.worker import measure_state, replay_states, trial_of
from pgmech.progress import Progress, silent
from pgmech.recording import Recording, Setup
from pgmech.runner.pool import Pool, allowed_cores, open_pool
from pgmech.spec import Spec
from pgmech.store.client import Run, Store
from pgmech.store.probe_results import Shelf, result_label
from pgmech.store.replicas import Replica
from pgmech.store.unchanged import require_unchanged
from pgmech.text import counted
from pgmech.training.memory import memory_limit
from pgmech.training.state import State

if TYPE_CHECKING:
    from pgmech.probes.modules import Recorded
    from pgmech.probes.subject import Subject

log = logging.getLogger("pgmech")

WORKER_BYTES = 2 * 10**9  # Room for a Hessian probe that keeps all the graphs it may.
_QUICK_PER_WORKER = 16  # Fewer quick probes than this are done before a worker has imported torch.
_STATES_PER_REPLAY = 64
_CHECKED = 64  # Inputs on which a user's module must give the recorded logits.

Point = tuple[str, int]  # A run's id and an update.
_Missing = Sequence[tuple[Replica, list[int]]]
_Measured = Iterator[tuple[Replica, int, str, dict[str, Any]]]  # With the update, digest and numbers.


@dataclass
class Prober:
    """One probe, with its inputs and where it runs.

    A recorded run needs the user's module as `model`. It is probed on the recorded inputs and labels, unless
    `given` has `inputs` and `labels`; that may also hold `loss` and `groups`.
    """

    probe: Probe
    inputs: str | None = None  # None for the probe's own.
    device: str = "cpu"
    jobs: int | None = None
    scheduler: str | None = None
    progress: Progress = silent
    model: Any = None
    given: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A result on other data is not of the run as it is. This also turns False if a write is refused.
        self.logs = not self.given
        self._defaults: dict[Spec, str] = {}
        # A cluster may have a GPU where this machine has none.
        if self.device != "cpu" and not (self.scheduler and self.device == "cuda"):
            from pgmech.models.build import torch_device  # A stored result needs no torch.

            torch_device(self.device)

    def inputs_for(self, spec: Setup) -> str:
        if "inputs" in self.given:
            return "given"
        return self._default_inputs(spec) if self.inputs is None else self.inputs

    def _default_inputs(self, spec: Setup) -> str:
        if isinstance(spec, Recording):
            return "eval"
        cell, traits = spec.at(0).reseeded(init_seed=0, order_seed=0), self.probe.traits
        if cell not in self._defaults:
            is_same = traits.inputs == traits.unlisted_inputs
            name = traits.inputs if is_same or is_listed(cell) else traits.unlisted_inputs
            if name == "heldout":
                try:
                    named_inputs(cell, name)
                except NoInputsError:  # As where labels are random, and few inputs are possible.
                    name = "eval"
            self._defaults[cell] = name
        return self._defaults[cell]

    def notes(self, specs: Iterable[Setup]) -> list[str]:
        """A caution, if the inputs are not what the probe would have chosen."""
        own = self.probe.traits.inputs, self.probe.traits.unlisted_inputs
        used = {self.inputs_for(spec) for spec in specs if not isinstance(spec, Recording)}
        if self.inputs is not None or used <= set(own):
            return []
        return ["No input is held out, so the probe ran on the evaluation set, which the network has seen."]

    def shelf(self, store: Store, run: Run, spec: Setup) -> Shelf:
        """Where a run keeps this probe's results."""
        probe, inputs = self.probe, self.inputs_for(spec)
        other_inputs = {} if inputs == self._default_inputs(spec) else {"inputs": inputs.replace(":", "_")}
        versions, trial = {"version": probe.traits.version}, None
        if isinstance(spec, Spec) and spec.has_own_model:
            versions["copy_version"] = COPY_VERSION
        if probe.code is not None:
            trial = trial_of(probe, spec) if isinstance(spec, Spec) else []
        label = result_label(probe.kind, other_inputs | probe.changes())
        return Shelf(store, run, spec, label, {**versions, "inputs": inputs, **probe.settings}, trial)

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Turn a failed write into a warning, so that a read-only store still gives results."""
        try:
            yield
        except StoreError as error:
            self.logs = False
            log.warning("The results are not logged. %s", error)

    def write(self, shelf: Shelf, update: int, witness: str, reading: Reading) -> None:
        if self.logs:
            with self.logging():
                result = reading.result
                shelf.write(
                    update, witness, reading.weights_digest, result.to_dict(), result.SCALARS, self.device
                )

    def measure(self, wanted: Iterable[tuple[Replica, Iterable[int]]]) -> dict[Point, Reading]:
        """The probe's reading of each replica at each of its updates."""
        found: dict[Point, Reading] = {}
        missing: list[tuple[Replica, list[int]]] = []
        witnesses: dict[Point, str] = {}
        shelves: dict[str, Shelf] = {}
        for replica, some in wanted:
            self._require_probeable(replica)
            updates = sorted(set(some))
            shelf = shelves[replica.run_id] = self.shelf(replica.store, replica.run, replica.spec)
            for update, witness in _witnesses(replica, updates).items():
                witnesses[replica.run_id, update] = witness
                if stored := shelf.read(update, witness):
                    found[replica.run_id, update] = self._reading(replica, update, *stored, reused=True)
            if absent := [update for update in updates if (replica.run_id, update) not in found]:
                missing.append((replica, absent))
        if found:
            log.info("Reusing %s.", counted(len(found), "stored result"))

        total = sum(len(updates) for _, updates in missing)
        if total:
            self.progress(0, total, "")
        for done, (replica, update, digest, numbers) in enumerate(self._measured(missing), 1):
            point = replica.run_id, update
            found[point] = self._reading(replica, update, digest, numbers, reused=False)
            self.write(shelves[replica.run_id], update, witnesses.get(point, digest), found[point])
            self.progress(done, total, f"{done} of {total}")
        return found

    def _reading(self, replica: Replica, update: int, digest: str, numbers: Any, *, reused: bool) -> Reading:
        result, inputs = self.probe.traits.result.from_dict(numbers), self.inputs_for(replica.spec)
        epoch = replica.spec.epoch(update)
        return Reading(replica.name, inputs, digest, result, reused, replica.run_id, epoch=epoch)

    def _require_probeable(self, replica: Replica) -> None:
        kind = self.probe.kind
        if not replica.is_recorded:
            if self.model is not None:
                raise UsageError(
                    "`model` goes with a recorded run. A run that pgmech trained has its own model, task and "
                    "loss."
                )
            require_unchanged(replica)
        elif self.inputs not in (None, "eval"):
            raise UsageError(
                f"A recorded run has no inputs {self.inputs!r}. Give `inputs` and `labels` as arrays."
            )
        elif self.model is None:
            raise UsageError(
                f"{replica.name} was recorded from your own loop, so a probe needs your module. In Python: "
                f"pgmech.probe({kind!r}, {replica.name!r}, model=module)."
            )
        elif self.probe.traits.needs_optimizer:
            raise UsageError(
                f"The {kind} probe needs the optimizer's state, which is not recorded. Probe the module "
                "itself, with `optimizer`."
            )

    def _measured(self, missing: _Missing) -> _Measured:
        """The user's module stays in this process. Workers can build any other."""
        if self.model is not None:
            for replica, updates in missing:
                yield from self._in_module(replica, updates)
        elif missing:
            first = missing[0][0].trained
            named_inputs(first, self.inputs_for(first))  # Fail before any replay.
            total = sum(len(updates) for _, updates in missing)
            with open_pool(self._jobs(total), self.scheduler, tasks=total) as pool:
                yield from self._in_pool(pool, missing)

    def _in_module(self, replica: Replica, updates: list[int]) -> _Measured:
        from pgmech.probes.modules import measure_module

        stored, data = replica.evaluation_set(), dict(self.given)
        if "inputs" not in data and "inputs" not in stored:
            raise UsageError(
                f"The inputs of {replica.name} were not given, or too large to store. Give `inputs` and "
                "`labels`."
            )
        if ("inputs" in data) != ("labels" in data):
            raise UsageError("Give both `inputs` and `labels`, or neither to use the recorded ones.")
        if "inputs" not in data:
            # The user's own loss expects the labels as they were given, and not as class numbers.
            labels = _without_sole_position(stored["given_labels" if "loss" in data else "labels"])
            data = {"inputs": stored["inputs"], "labels": labels, "groups": stored.get("groups")} | data
        for update in updates:
            recorded = _recorded(replica, update, stored)
            reading = measure_module(self.probe, self.model, **data, recorded=recorded, device=self.device)
            numbers = reading.result.to_dict()
            if recorded.inputs is None:
                numbers["notes"].append(
                    "No inputs are stored with the run, so your module is not checked against its logits."
                )
            yield replica, update, reading.weights_digest, numbers

    def _jobs(self, tasks: int) -> int:
        if self.jobs is not None:
            return self.jobs
        worthwhile = tasks // _QUICK_PER_WORKER if self.probe.traits.quick else tasks
        fitting = memory_limit() // WORKER_BYTES
        return 1 if self.device == "cuda" else max(1, min(allowed_cores(), worthwhile, fitting))

    def _in_pool(self, pool: Pool, missing: _Missing) -> _Measured:
        """Replay and measure the missing checkpoints, and yield each result as it comes.

        Both kinds of task share the pool. Measurements go first, so that few states wait in memory.
        """
        chains = ((replica, chain) for replica, updates in missing for chain in _chains(replica, updates))
        ready: deque[tuple[Replica, State]] = deque()
        while True:
            while len(pool) < pool.capacity:
                if ready:
                    replica, state = ready.popleft()
                    spec = replica.trained
                    name = f"{replica.name} at epoch {spec.epoch(state.update):g}"
                    trial = trial_of(self.probe, spec) if self.scheduler else None
                    arguments = self.probe, spec, state, self.inputs_for(spec), self.device, name, trial
                    pool.submit((replica, state), measure_state, *arguments)
                elif chain := next(chains, None):
                    replica, updates = chain
                    order = replica.replay(updates)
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


def _witnesses(replica: Replica, updates: list[int]) -> dict[int, str]:
    """For each update, the last digest that the run logged by then, which decides its weights there.

    A recorded run has none. So its results are never reused, as is right: the user's module may have changed.
    """
    if replica.is_recorded:
        return {}
    digests = replica.witness().digests
    evaluated = sorted(digests)
    return {update: digests[evaluated[max(bisect_right(evaluated, update) - 1, 0)]] for update in updates}


def _without_sole_position(labels: Any) -> Any:
    return labels[:, 0] if labels.shape[1] == 1 else labels


def _recorded(replica: Replica, update: int, stored: Mapping[str, Any]) -> Recorded:
    """`stored` is the run's evaluation set. Where the inputs were too large, it has only the first."""
    from pgmech.probes.modules import Recorded

    weights, inputs = replica.recorded_weights(update), stored.get("inputs", stored.get("first_inputs"))
    if inputs is None:
        return Recorded(replica.name, weights)
    inputs = inputs[:_CHECKED]
    return Recorded(replica.name, weights, inputs, replica.recorded_logits(update)[: len(inputs)])


def subjects_of(
    members: Sequence[Member], inputs: str, model: Any, jobs: int | None, progress: Progress
) -> Callable[[int], Subject]:
    """From a member's place to its network at the observation, on the named inputs."""
    from pgmech.probes.modules import module_subject
    from pgmech.probes.subject import Subject

    first = members[0].replica
    if first.is_recorded:
        stored = first.evaluation_set()
        if model is None or "inputs" not in stored or inputs != "eval":
            raise UsageError(
                "A recorded ensemble needs its recorded inputs and your module. In Python, pass model=module."
            )
        labels = _without_sole_position(stored["labels"])

        def recorded_subject(place: int) -> Subject:
            recorded = _recorded(members[place].replica, members[place].update, stored)
            return module_subject(model, stored["inputs"], labels, recorded=recorded)[0]

        return recorded_subject
    if model is not None:
        raise UsageError("`model` goes with a recorded ensemble, and this one has its own.")
    states, replayed = {}, sum(one.update not in one.replica.endpoints for one in members)
    with open_pool(jobs, tasks=replayed // 8 + 1) as pool:
        orders = ((one.replica.replay([one.update]),) for one in members)
        for place, [state] in pool.map(replay_states, orders):
            states[place] = state
            progress(len(states), len(members), "loading")
    return lambda place: Subject.of(members[place].replica.trained, states[place], inputs)
