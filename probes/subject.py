"""A probe's subject: a model with inputs, labels and a loss, taken in chunks to bound the memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from pgmech.context import own_context
from pgmech.data import encode, named_examples, parities_of, task_of
from pgmech.errors import UsageError
from pgmech.models.build import build_model, torch_device
from pgmech.probes.copies import InFloat64, private_copy, widen
from pgmech.probes.fidelity import SAMPLE, Copy, faithful_copy, finite, outputs_of
from pgmech.spec import Spec
from pgmech.tasks.parities import Bits, Parities

if TYPE_CHECKING:
    from pgmech.probes.stepping import Stepping
    from pgmech.training.state import State

# Activations of one chunk of inputs. Larger chunks leave the processor's cache and are no faster.
CHUNK_BYTES = 2**25

Rows = slice | NDArray[np.intp]
# From the model's outputs and the labels of some inputs to one number, or to numbers that are averaged.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Subject:
    """A private copy of a model, in evaluation mode, and the inputs `[input, ...]` to try it on.

    With a `spec` whose task is of parities, the inputs are bits, which that task encodes and labels.
    Otherwise the model takes the inputs as they are and `labels` are needed; `modules.module_subject` checks
    a user's.
    """

    spec: Spec | None
    model: nn.Module
    inputs: NDArray[Any]
    state: State | None = None  # Only `sharpness` needs it.
    labels: NDArray[Any] | None = None  # `[input]` or `[input, position]`.
    loss: Loss | None = None  # In place of cross-entropy.
    classes: int | None = 2  # Labels are 0 to `classes` − 1. None if they are no classes, under own `loss`.
    stepping: Stepping | None = None  # For `sharpness`, in place of `state`.
    smoothing: float = 0.0  # Of the labels, in the cross-entropy.
    groups: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # Ways to sort the inputs, by name.
    # The checked copy, which `replace` hands on. With another `model`, a new one is made.
    copy: Copy | None = None
    all_float64: bool = False  # Whether the model's own casts to a lower precision are undone.

    @own_context()
    def __post_init__(self) -> None:
        if self.parity:
            _check_bits(self.inputs, self.parity.n_bits)
        elif self.labels is None:
            raise UsageError("A subject needs a spec or labels, and has neither.")
        if self.copy is not None and self.copy.model is self.model:
            return
        if self.is_built_in:
            made = Copy(private_copy(self.model).eval().requires_grad_())
        else:
            first = self.inputs[:SAMPLE]
            made = faithful_copy(self.model, np.asarray(self.parity.encode(first)) if self.parity else first)
        vars(self).update(model=made.model, copy=made)

    @property
    def is_built_in(self) -> bool:
        """Whether the model and the loss are pgmech's own, which need no checks."""
        ours = type(self.model).__module__.startswith("pgmech.")
        return ours and self.spec is not None and self.loss is None

    def require(self, *needs: str) -> None:
        """Raise if the checks found that a probe can't rely on one of these. `Copy.faults` lists them."""
        assert self.copy
        for need in needs:
            if need in self.copy.faults:
                raise UsageError(self.copy.faults[need])

    def copied(self) -> Subject:
        """The same subject with a model of its own, which may be changed."""
        assert self.copy
        model = private_copy(self.model)
        return replace(self, model=model, copy=replace(self.copy, model=model))

    def in_float64(self) -> Subject:
        wide = self.copied()
        widen(wide.model, torch.float64, self.weight.device)
        loss = deepcopy(self.loss).double() if isinstance(self.loss, nn.Module) else self.loss
        return replace(wide, loss=loss, all_float64=not self.is_built_in)

    def _precision(self) -> AbstractContextManager[Any]:
        return InFloat64() if self.all_float64 else nullcontext()

    @classmethod
    @own_context()
    def of(cls, spec: Spec, state: State, inputs: str = "heldout", device: str = "cpu") -> Subject:
        """The model that a training state holds, on the spec's inputs of that name."""
        model = build_model(spec, state.evaluated, state.buffers).to(torch_device(device))
        examples = named_examples(spec, inputs)
        groups = task_of(spec).groups(examples)
        if parities_of(spec):
            return cls(spec, model, examples.inputs, state, groups=groups)
        labels = examples.labels.astype(np.int64)
        labels = labels[:, 0] if spec.positions == 1 else labels
        return cls(
            spec,
            model,
            encode(spec, examples.inputs),
            state,
            labels,
            classes=spec.shape.classes,
            groups=groups,
        )

    @cached_property
    def parity(self) -> Parities | None:
        """The task, if its outputs are known parities. Whatever relies on that in a probe asks for this."""
        return parities_of(self.spec) if self.spec else None

    @property
    def scored(self) -> slice:
        """The positions that means are taken over: all but those at the start that depend on no bit."""
        return slice(int(self.parity.dependence.any(1).argmax()) if self.parity else 0, None)

    @property
    def n_positions(self) -> int:
        return self.labels_at(slice(1)).size

    def labels_at(self, rows: Rows) -> NDArray[Any]:
        """The labels `[input, position]` of these rows."""
        if self.labels is not None:
            chosen = self.labels[rows]
            return chosen.reshape(len(chosen), -1)
        assert self.parity
        return self.parity.targets(self.inputs[rows])

    @cached_property
    def bits(self) -> Bits | None:
        """The inputs as `[input, bit]`, if they are strings of 0 and 1, or of spins, where −1 is bit 1."""
        if self.parity:
            return self.inputs
        flat = self.inputs.reshape(len(self.inputs), -1)
        for zero, one in ((0, 1), (1, -1)):
            if ((flat == zero) | (flat == one)).all():
                return np.asarray(flat == one, np.uint8)
        return None

    @property
    def weight(self) -> Tensor:
        """One of the model's weights, which shows its precision and device."""
        return next(value for value in self.model.parameters() if value.is_floating_point())

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """A copy with the model's precision, on its device."""
        return torch.tensor(array, dtype=self.weight.dtype, device=self.weight.device)

    def encode(self, inputs: NDArray[Any]) -> Tensor:
        """Inputs as the model takes them. Integers, such as tokens, stay integers."""
        return self._native(np.asarray(self.parity.encode(inputs)) if self.parity else inputs)

    def _native(self, array: NDArray[Any]) -> Tensor:
        return (
            self.tensor(array) if array.dtype.kind == "f" else torch.tensor(array, device=self.weight.device)
        )

    def outputs(self, encoded: Tensor) -> Tensor:
        with self._precision():
            return outputs_of(self.model, encoded)

    def logits(self, outputs: Tensor) -> Tensor:
        """The model's outputs as `[input, position, class]`. Two classes may have one logit, for class 1."""
        return outputs.reshape(len(outputs), self.n_positions, -1)

    def answers(self, outputs: Tensor) -> NDArray[Any]:
        """The predicted classes `[input, position]`. A tie goes to the lowest."""
        logits = array(self.logits(outputs))
        return np.asarray(logits[..., 0] > 0 if logits.shape[-1] == 1 else logits.argmax(-1))

    def require_classes(self, probe: str) -> int:
        if self.classes is None:
            raise UsageError(
                f"The {probe} probe needs labels that are classes, with a logit for each class, and these "
                "are not. `gradient`, `hessian` and `attribution` need only the loss."
            )
        return self.classes

    def losses(self, rows: Rows) -> Tensor:
        """Each row's loss, averaged over positions. An own `loss` gives its one value to them all."""
        return self.losses_of(self.outputs(self.encode(self.inputs[rows])), rows)

    def mean_loss(self, rows: Rows, shares: Tensor) -> Tensor:
        """What one of `loss_batches` adds to the loss."""
        return self.losses(rows).to(shares.dtype) @ shares

    def losses_of(self, outputs: Tensor, rows: Rows) -> Tensor:
        if self.loss is not None:
            return self.own_loss(outputs, rows).expand(len(outputs))
        logits, labels = self.logits(outputs), self.labels_at(rows)
        if logits.shape[-1] == 1:
            losses = bit_losses(logits[..., 0], self.tensor(labels))
        else:
            losses = class_losses(logits, self._native(labels).long())
        if self.smoothing:
            every_class = F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits
            losses = losses.lerp(-every_class.log_softmax(-1).mean(-1), self.smoothing)
        return losses.mean(1)

    def own_loss(self, outputs: Tensor, rows: Rows) -> Tensor:
        assert self.loss is not None
        labels = self.tensor(self.labels_at(rows)) if self.labels is None else self._native(self.labels[rows])
        with self._precision():
            return self.loss(outputs, labels).mean().to(self.weight.dtype)

    def loss_batches(self) -> list[tuple[Rows, NDArray[np.float64]]]:
        """Chunks of rows, with each row's share in the loss."""
        count = len(self.inputs)
        if self.loss is not None and not self._own_loss_is_a_mean():
            return [(slice(None), np.full(count, 1 / count))]
        rows, repeats = np.arange(count), np.ones(count, np.intp)
        if self.parity and self.loss is None and self.labels is None:
            # A repeated input is computed once and weighted: a quarter of the paper's training set repeats.
            _, rows, repeats = np.unique(
                self.parity.index(self.inputs), return_index=True, return_counts=True
            )
        return [(rows[part], repeats[part] / count) for part in self.slices(len(rows))]

    def _own_loss_is_a_mean(self) -> bool:
        """Whether chunks add up to the whole. They don't for a sum, or a mean with class weights."""
        parts = list(self.slices())
        if len(parts) == 1:
            return True
        with torch.no_grad():
            outputs = torch.cat([self.outputs(self.encode(self.inputs[part])) for part in parts])
        with torch.enable_grad():
            whole = self.own_loss(outputs.requires_grad_(), slice(None))
            shares = [
                self.own_loss(outputs[part], part) * len(outputs[part]) / len(outputs) for part in parts
            ]
            added = torch.stack(shares).sum()
            slope, added_slope = (torch.autograd.grad(value, outputs)[0] for value in (whole, added))
        rounding = 32 * torch.finfo(outputs.dtype).eps
        same_slope = (slope - added_slope).abs().max() <= rounding * slope.abs().max()
        return bool(same_slope and (whole - added).abs() <= rounding * whole.abs())

    @cached_property
    @own_context()
    def bytes_per_input(self) -> int:
        """The bytes of activations that autograd keeps per input. It is measured, so any model works."""

        def kept(count: int) -> int:
            storages = {}

            def keep(tensor: Tensor) -> None:
                if tensor.layout == torch.strided:
                    storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
                self.outputs(self.encode(self.inputs[[0] * count]))
            return sum(storage.nbytes() for storage in storages.values())

        return max(kept(3) - kept(2), 1024)

    @property
    def chunk_size(self) -> int:
        return max(1, CHUNK_BYTES // self.bytes_per_input)

    def slices(self, count: int | None = None) -> Iterator[slice]:
        """Chunks of the subject's rows, or of `count` rows."""
        count, size = len(self.inputs) if count is None else count, self.chunk_size
        return (slice(start, start + size) for start in range(0, count, size))

    def chunks(self, inputs: NDArray[Any] | None = None) -> Iterator[NDArray[Any]]:
        """The subject's inputs, or the given rows, a few at a time."""
        rows = self.inputs if inputs is None else inputs
        return (rows[part] for part in self.slices(len(rows)))


def _check_bits(inputs: NDArray[Any], n_bits: int) -> None:
    if inputs.ndim != 2 or inputs.shape[1] != n_bits or not len(inputs):
        raise UsageError(f"Inputs must be one or more rows of {n_bits} bits, not {inputs.shape}.")
    if inputs.dtype.kind not in "ub" or inputs.max() > 1:
        raise UsageError("Inputs must be zeros and ones, of type uint8.")


def bit_losses(logits: Tensor, bits: Tensor) -> Tensor:
    """Not `binary_cross_entropy_with_logits`: its σ(z) − y rounds to 0 for a confident, right output."""
    return F.softplus(-logits * (2 * bits - 1), threshold=40)


def class_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy from the label's margin over the other classes, for the same reason as `bit_losses`."""
    own = logits.gather(-1, labels[..., None])[..., 0]
    others = logits.scatter(-1, labels[..., None], -torch.inf)
    return F.softplus(others.logsumexp(-1) - own, threshold=40)


def array(tensor: Tensor) -> NDArray[Any]:
    """The tensor as a float64 NumPy array. Raises if a value is not finite."""
    return finite(tensor).detach().cpu().double().numpy()
