"""Recording the seeds of a user's own training loop as an ensemble."""

import hashlib
import logging
import numbers
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.options import NEW_NAME
from pgmech.analyses.options.record import RecordOptions
from pgmech.analyses.record.enrolment import enrol, note_end, require_shape
from pgmech.analyses.record.reading import Bounded, Reader, checked_curves
from pgmech.analyses.upkeep import post_shares
from pgmech.context import own_context
from pgmech.errors import PgmechError, UsageError
from pgmech.generators import random_streams_kept
from pgmech.observables.judging import usual_thresholds
from pgmech.options import as_name, plain
from pgmech.public import Name, public
from pgmech.recording import Recording
from pgmech.spec import MAX_UPDATES
from pgmech.store import format1
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.ensembles import training_lock
from pgmech.store.mirror.metrics import show_progress
from pgmech.store.mirror.show import show_replicas
from pgmech.store.writing import EpochWriter, save_endpoint
from pgmech.text import first_line
from pgmech.training.evaluation import scores
from pgmech.training.history import Endpoint, blank_history

log = logging.getLogger("pgmech")

_MOST_INPUT_BYTES = 20 * 10**6  # Larger inputs are not stored with each replica.
_TRIED = 32  # The inputs on which a module's bounds are tried.


def _digest(array: NDArray[Any]) -> str:
    """A hash of an array's values, the same for integers of any width, and for float32 and float64."""
    usual = np.float32 if array.dtype.kind in "biuf" and np.abs(array).max() < 2**24 else array.dtype
    values = np.ascontiguousarray(array, usual)
    return hashlib.sha256(repr(values.shape).encode() + values.tobytes()).hexdigest()[:16]


def _logits_digest(logits: NDArray[Any]) -> str:
    """Stands where a trained run has the hash of its weights, which a recorded one may lack."""
    return hashlib.sha256(np.ascontiguousarray(logits).data).hexdigest()[:32]


def _storable(arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Of inputs that are too large, the first few stay, by which a probe checks the user's module."""
    kept = dict(arrays)
    if "inputs" in kept and kept["inputs"].nbytes > _MOST_INPUT_BYTES:
        inputs = kept.pop("inputs")
        kept["first_inputs"] = inputs[: max(1, min(64, 2 * 10**6 // inputs[:1].nbytes))]
    return kept


class Recorder:
    """One replica while it is being recorded. `run_id` and `name` are those of its run."""

    def __init__(self, store: Store, spec: Recording, reader: Reader, options: RecordOptions) -> None:
        self._store, self._spec, self._reader, self._options = store, spec, reader, options
        self._arrays = reader.arrays
        self._history = blank_history(spec.positions)
        self._logits: NDArray[Any] | None = None
        self._locks = ExitStack()
        self._writer: EpochWriter | None = None
        self.run_id, self.name = "", ""

    def __repr__(self) -> str:
        return f"Recorder({self.name or self._spec.ensemble}, {len(self._history):,} epochs logged)"

    def __enter__(self) -> Self:
        if self.run_id:
            raise UsageError("Each replica needs a `pgmech.record` of its own.")
        with random_streams_kept(), own_context(), ExitStack() as locks, self._store.failures():
            lock = self._store.lock(self._spec.key)
            if not lock.try_acquire():
                raise UsageError(
                    f"Seed {self._spec.init_seed} of {self._spec.ensemble} is being recorded already."
                )
            locks.callback(lock.release)
            self._ensemble, self._replica = enrol(self._store, self._spec)
            locks.enter_context(training_lock(self._store, self._ensemble, shared=True))
            self._locks = locks.pop_all()
        self.run_id, self.name = self._replica.run_id, self._replica.name
        self._writer = EpochWriter(
            self._replica, self._options.keep, self._options.disk_mb * 1e6, show_progress
        )
        return self

    def log(self, epoch: int, model: Any = None, *, logits: Any = None, **curves: float) -> None:
        """Evaluate the replica, and store its scores, logits and weights.

        Arguments:
            epoch: A whole number above the last. Steps serve too. At 0 the network counts as untrained.
            model: A torch module, which is run on the inputs in evaluation mode unless `logits` are given.
            logits: `[input, class]`, or `[input]` for two classes, with a position axis if the labels have.
            **curves: Any of `train_loss`, `train_bit_acc`, `train_block_acc`, `lr`, `grad_norm` and
                `weight_norm`, to keep beside the scores.
        """
        if self._writer is None:
            raise UsageError("Log within `with pgmech.record(...) as run:`.")
        epoch, own = self._checked_epoch(plain(epoch)), checked_curves(curves)
        weights = None if model is None else weights_of(model)
        bounded = None
        if logits is None:
            if weights is None or "inputs" not in self._arrays:
                raise UsageError("Give log() the `logits`, or a `model` after giving record() the `inputs`.")
            logits = logits_of(model, self._arrays["inputs"], self._options.batch_size)
            bounded = partial(is_bounded, model, self._arrays["inputs"], self._options.batch_size)
        with np.errstate(all="ignore"):
            labels, logits = self._read(logits, epoch, bounded)
            measured = scores(logits, labels)
        row = blank_history(self._spec.positions, 1)
        stamps = {"update": epoch, "time_ms": time.time_ns() // 10**6, "digest": _logits_digest(logits)}
        for name, value in (measured | own | stamps).items():
            row[name] = value
        history = np.concatenate([self._history, row])
        self._writer.add(history, logits, weights)
        self._history, self._logits = history, logits

    def _checked_epoch(self, epoch: Any) -> int:
        least = int(self._history["update"][-1]) + 1 if len(self._history) else 0
        if (
            isinstance(epoch, bool)
            or not isinstance(epoch, numbers.Real)
            or epoch % 1
            or not least <= float(epoch) <= MAX_UPDATES
        ):
            raise UsageError(
                f"`epoch` must be a whole number from {least:,} to {MAX_UPDATES:,}, not {epoch!r}. Each must "
                "be above the last, since a run has one history."
            )
        return int(float(epoch))

    def _read(self, given: Any, epoch: int, bounded: Bounded | None) -> tuple[NDArray[Any], NDArray[Any]]:
        """The labels as class numbers, and a copy of the logits as `[input, position]` or with the class."""
        labels, logits = self._reader.read(given, epoch, self.name, bounded)
        if self._logits is None:
            assert self._writer
            with random_streams_kept():
                require_shape(self._store, self._ensemble, self._spec, logits.shape)
                kept = _storable(self._arrays)
                self._writer.write_evaluation_set(kept | {"labels": labels, "given_labels": kept["labels"]})
        elif logits.shape != self._logits.shape:
            raise UsageError(
                f"These `logits` have the shape {logits.shape}, and the earlier {self._logits.shape}."
            )
        return labels, logits

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is None and self._logits is None:
            error = UsageError("Nothing was logged")
            log.warning("Nothing was logged to %s.", self.name)
        with self._locks, random_streams_kept(), own_context():
            try:
                self._close(error)
            except PgmechError as failure:
                with suppress(PgmechError):
                    self._fail(error or failure)
                if error is None:
                    raise
                # The user's own error goes on.
                log.warning("%s is not saved in full. %s", self.name, failure)

    def _close(self, error: BaseException | None) -> None:
        writer, self._writer = self._writer, None
        store, replica, history = self._store, self._replica, self._history
        assert writer
        writer.close(history)
        if error is None:
            assert self._logits is not None
            save_endpoint(replica, Endpoint(history[-1:], self._logits))
            note_end(store, self._ensemble, replica)
            store.set_status(replica.run_id, "FINISHED")
        else:
            self._fail(error)
            note_end(store, self._ensemble, replica)
        self._locks.close()  # The mirror takes the run's lock itself.
        show_replicas(store, [replica])
        post_shares(store, [store.get(self._ensemble.info.run_id)])

    def _fail(self, error: BaseException) -> None:
        self._store.log(self.run_id, tags={"failure": f"{type(error).__name__}: {first_line(error)}"})
        self._store.set_status(self.run_id, "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")


@public(RecordOptions)
def record(
    name: Name,
    *,
    seed: int,
    params: Mapping[str, Any] | None = None,
    reach: float | None = None,
    fall: float | None = None,
    keep: str = "all",
    disk_mb: float = 100.0,
    batch_size: int = 1024,
    labels: Any,
    inputs: Any = None,
    groups: Any = None,
    store: StoreLike = None,
    project: str | None = None,
) -> Recorder:
    """Record one seed of your own training loop, as a replica of the ensemble `name`.

    Use it in a `with` block, and call `log(epoch, model)` or `log(epoch, logits=...)` on it. That changes no
    bit of your training. Recording a seed again makes a new run, which takes the old one's place once
    it has finished. The old one stays until you delete it.

    The curves of every epoch are kept. Past `disk_mb`, the weights and logits of every second epoch are
    removed, then of every second of the rest, and so on. Those at a retreat go last, and the last epoch
    always stays. Inputs are stored up to 20 MB; past that, give the probes `inputs` and `labels`.

    If your script raises an error, what was logged stays readable and the run is marked as failed. If it is
    killed, a folder store loses no point of the curves, but the UI goes on showing the run as running. A
    seed that ends earlier than the others is observed at its own last epoch. To record on several machines,
    use a server or `copy`.

    Arguments:
        name: The ensemble's.
        labels: The class of each evaluation input, `[input]` or `[input, position]`.
        inputs: The evaluation inputs, as one array or tensor. They are needed to log a model.
        groups: A name or number for each input, for `geometry`'s `by_group`.

    Example:
        >>> with pgmech.record("mine", seed=0, labels=[0, 1]) as run:
        ...     run.log(1, logits=[[2.0, 0.0], [1.0, 0.0]])
        ...     run.log(2, logits=[[2.0, 0.0], [0.0, 1.0]])
        >>> pgmech.show(run).history["block_acc"].tolist()
        [0.5, 1.0]
    """
    options = RecordOptions.among(locals())
    name = as_name("name", name)
    reader = Reader(labels, inputs, groups)
    arrays = reader.arrays
    keyed = format1.keyed_levels(options.thresholds)
    spec = Recording(
        ensemble=NEW_NAME.check("name", name),
        init_seed=options.seed,
        positions=arrays["labels"].shape[1],
        n_inputs=len(arrays["labels"]),
        params=tuple((options.params or {}).items()),
        reach=keyed.reach,
        fall=keyed.fall,
        labels_digest=_digest(arrays["labels"]),
        inputs_digest=_digest(arrays["inputs"]) if "inputs" in arrays else None,
        groups_digest=_digest(arrays["groups"]) if "groups" in arrays else None,
    )
    spec = spec.judged_by(options.thresholds.over(usual_thresholds(arrays["labels"])))
    with random_streams_kept():
        return Recorder(open_store(store, project, create=True), spec, reader, options)


# Reading a user's module in the midst of their training. Without a module, torch is not imported.


def logits_of(model: Any, inputs: NDArray[Any], batch_size: int) -> Any:
    """The module's outputs in evaluation mode, as one tensor on the CPU, in the user's precision."""
    import torch

    from pgmech.models.foreign import borrowed, output_tensor

    weights = [*model.parameters(), *model.buffers()]
    like = next((one for one in weights if one.is_floating_point()), torch.empty(0, device="cpu"))
    parts = []
    with borrowed(model), torch.no_grad():
        model.eval()
        for start in range(0, len(inputs), batch_size):
            batch = torch.tensor(inputs[start : start + batch_size], device=like.device)
            output = output_tensor(model(batch.to(like.dtype) if batch.is_floating_point() else batch))
            if output.shape[:1] != batch.shape[:1]:
                raise UsageError(
                    f"The model must give a row for each of its {len(batch)} inputs, not the shape "
                    f"{tuple(output.shape)}. Or give log(epoch, model, logits=...)."
                )
            parts.append(output.to("cpu", copy=True))
    return torch.cat(parts)


def is_bounded(model: Any, inputs: NDArray[Any], batch_size: int, low: float, high: float) -> bool:
    """Whether the module can't give outputs beyond these bounds."""
    from pgmech.models.foreign import stays_within

    return stays_within(model, lambda: logits_of(model, inputs[:_TRIED], batch_size), low, high)


def weights_of(model: Any) -> dict[str, Any]:
    """A copy of the module's state dict on the CPU, which later training does not touch."""
    import torch

    from pgmech.models.foreign import is_lazy, state_of

    if not isinstance(model, torch.nn.Module):
        raise UsageError(
            f"`model` must be a torch module, not {type(model).__name__}. From any other framework, give "
            "log(epoch, logits=...)."
        )
    if is_lazy(model):
        raise UsageError(
            "The model has lazy layers that are not initialized yet. Log it after its first step."
        )
    return state_of(model)
