"""From anyone's module, inputs and labels to a `Subject`, checking whatever could give a wrong number."""

import copy
import math
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pgmech.context import own_context
from pgmech.errors import PgmechError, UsageError
from pgmech.models import torch_device
from pgmech.probes.copies import private_copy
from pgmech.probes.stepping import stepping_of_optimizer
from pgmech.probes.subject import Loss, Subject, array
from pgmech.text import counted, first_line

_SAMPLE = 32  # Inputs that the module is tried on.
_IGNORED = -100  # The label that torch's losses pass over.


@own_context()
def module_subject(
    module: nn.Module,
    inputs: Any,
    labels: Any,
    loss: Loss | None = None,
    *,
    weights: Mapping[str, Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    device: str = "cpu",
) -> tuple[Subject, list[str]]:
    """The subject, with the state dict `weights` loaded into its copy, and notes on how it was read."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not {reprlib.repr(module)}.")
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        raise UsageError(f"`loss` must be a function of (outputs, labels), not {reprlib.repr(loss)}.")
    inputs, labels = _as_array("inputs", inputs, "biuf"), _as_array("labels", labels, "biufUSO")
    if len(inputs) != len(labels):
        raise UsageError(f"There are {counted(len(inputs), 'input')}, but {counted(len(labels), 'label')}.")
    subject = Subject(
        None, module if weights is None else with_weights(module, weights), inputs, labels=labels
    )
    notes = _prepare(subject.model, device)
    outputs = _tried(subject)
    if optimizer is not None:
        subject = replace(subject, stepping=stepping_of_optimizer(optimizer, module))

    if loss is None:
        labels, classes, read = _class_labels(labels, outputs)
        return replace(subject, labels=labels, classes=classes), [*read, *notes]
    if labels.dtype.kind not in "biuf":
        raise UsageError(f"With `loss`, labels must be numbers, not {labels.dtype}.")
    if isinstance(loss, nn.Module):  # It may hold weights for the classes.
        loss = copy.deepcopy(loss).to(subject.weight).requires_grad_(False)
    labels = labels.astype(np.int64) if labels.dtype.kind in "iu" else labels
    subject = replace(subject, labels=labels, loss=loss, classes=_classes_if_plain(labels, outputs))
    _check_loss(subject, outputs)
    return subject, ["The loss is the one given, of all the inputs together.", *notes]


def _as_array(name: str, given: Any, kinds: str) -> NDArray[Any]:
    if given is None or isinstance(given, str | Mapping):
        raise UsageError(f"A module needs `{name}`, an array or a tensor; not {reprlib.repr(given)}.")
    if np.ma.is_masked(given):
        raise UsageError(f"`{name}` has masked entries. Leave those inputs out.")
    try:
        if isinstance(given, Tensor):
            given = (given.float() if given.dtype == torch.bfloat16 else given).detach().cpu()
        values = np.asarray(given.numpy() if isinstance(given, Tensor) else given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"`{name}` must be one array or tensor: {first_line(error)}.") from error
    if values.dtype.kind not in kinds or not values.ndim or not values.size:
        raise UsageError(
            f"`{name}` must be an array of numbers with a row for each input, not a "
            f"{type(given).__name__} of shape {values.shape} and type {values.dtype}."
        )
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UsageError(f"`{name}` holds values that are NaN or infinite.")
    return np.ascontiguousarray(values)


def with_weights(module: nn.Module, weights: Mapping[str, Any]) -> nn.Module:
    """A copy of the module in evaluation mode, with this state dict loaded."""
    model = private_copy(module)
    state = {name.removeprefix("_orig_mod."): torch.as_tensor(value) for name, value in weights.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).partition("\n")[2].split())[:300]
        raise UsageError(f"The weights do not fit this {type(model).__name__}. {cause}") from error
    return model


def _prepare(model: nn.Module, device: str) -> list[str]:
    """Give the copy one precision, a device and weights that are free. The notes say what that took."""
    parameters = [value for value in model.parameters() if value.is_floating_point()]
    if not parameters or any(isinstance(value, nn.UninitializedParameter) for value in parameters):
        raise UsageError("The module has no weights, or lazy ones that are not made yet. Run it once first.")
    notes = ["The module is probed in evaluation mode: no dropout, and BatchNorm's running statistics."]
    types = {value.dtype for value in parameters}
    precision = torch.float64 if torch.float64 in types else torch.float32
    if types != {precision}:
        notes.append(f"Its weights are taken as {str(precision).removeprefix('torch.')}.")
    frozen = sum(value.numel() for value in parameters if not value.requires_grad)
    if frozen == sum(value.numel() for value in parameters):
        notes.append("All its weights are frozen, so derivatives are taken in all of them.")
        for value in parameters:
            value.requires_grad_()
    elif frozen:
        notes.append(f"Derivatives leave out its {counted(frozen, 'frozen weight')}.")
    model.to(torch_device(device), precision)
    return notes


@torch.no_grad()
def _tried(subject: Subject) -> Tensor:
    """The outputs for the first inputs. Each must be a function of its own input, for chunks to add up."""

    def run(inputs: NDArray[Any]) -> Tensor:
        encoded = subject.encode(inputs)
        try:
            outputs = subject.outputs(encoded)
        except PgmechError:
            raise
        except Exception as error:  # The user's code.
            raise UsageError(
                f"The module fails on inputs of shape {tuple(encoded.shape)} and type {encoded.dtype}: "
                f"{first_line(error)}."
            ) from error
        if outputs.shape[:1] != (len(inputs),):
            raise UsageError(
                f"The module must give a row for each of {len(inputs)} inputs, not the shape "
                f"{tuple(outputs.shape)}."
            )
        return outputs

    sample = subject.inputs[np.arange(_SAMPLE) % len(subject.inputs)]
    outputs = run(sample)
    together = array(outputs)
    tolerance = torch.finfo(outputs.dtype).eps ** 0.5 * np.abs(together).max()
    if np.abs(array(run(sample)) - together).max() > tolerance / 100:
        raise UsageError("The module's outputs are random even in evaluation mode, so it has no one loss.")
    if np.abs(array(run(sample[2:5])) - together[2:5]).max() > tolerance:
        raise UsageError(
            "The module's output for an input depends on the others in its batch, as with BatchNorm without "
            "running statistics, or attention without batch_first=True. Probes need it not to."
        )
    return outputs


def _class_count(labels: NDArray[Any], outputs: Tensor) -> int:
    positions, shape = labels[0:1].size, tuple(outputs.shape[1:])
    each, rest = divmod(math.prod(shape), positions)
    if rest or labels.ndim > 2 or (len(shape) > 1 and each > 1 and shape[-1] != each):
        raise UsageError(
            f"Labels of shape {labels.shape} don't fit outputs of shape {(len(labels), *shape)}. Labels are "
            "[input] or [input, position], and outputs have one logit for each, or the classes along their "
            "last axis. For anything else, pass `loss`."
        )
    return max(each, 2)


def _classes_if_plain(labels: NDArray[Any], outputs: Tensor) -> int | None:
    """The count of classes, if the labels number them as they stand."""
    try:
        numbered, classes, _ = _class_labels(labels, outputs)
    except UsageError:
        return None
    return classes if np.array_equal(numbered, labels) else None


def _class_labels(labels: NDArray[Any], outputs: Tensor) -> tuple[NDArray[np.int64], int, list[str]]:
    """The labels as 0 to K − 1, K, and notes on how they were read."""
    classes, positions = _class_count(labels, outputs), labels[0:1].size
    logits = array(outputs).reshape(len(outputs), positions, -1)
    where = f" at each of {positions} positions" if positions > 1 else ""
    each = "one logit" if logits.shape[-1] == 1 else "a logit each"
    notes = [f"The loss is the mean cross-entropy of {classes} classes{where}, with {each}."]
    if ((logits >= 0) & (logits <= 1)).all() and (logits.shape[-1] == 1 or np.allclose(logits.sum(-1), 1)):
        notes.append(
            "The outputs look like probabilities, but are read as logits. If they are not, pass `loss`."
        )
    try:
        values, ranks = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise UsageError(f"The labels can't be sorted into classes: {first_line(error)}.") from error

    if labels.dtype.kind in "biuf":
        if (values.astype(float) % 1).any() or _IGNORED in values:
            odd = _IGNORED if _IGNORED in values else values[values % 1 != 0][0]
            raise UsageError(f"Labels must be classes, and {odd:g} is none. For other labels, pass `loss`.")
        if values[0] >= 0 and values[-1] < classes:
            if positions > 1 and logits.shape[-1] == 1 and (labels.sum(1) == 1).all():
                raise UsageError(
                    f"The labels look one-hot. For {positions} classes, pass `labels.argmax(1)`; for as many "
                    "yes-or-no outputs, pass `loss=torch.nn.BCEWithLogitsLoss()`."
                )
            return labels.astype(np.int64), classes, notes
    listed = reprlib.repr(values.tolist())
    if len(values) != classes:
        raise UsageError(
            f"The outputs are of {classes} classes, so labels must be 0 to {classes - 1}, or {classes} other "
            f"values. They take {counted(len(values), 'value')}: {listed}."
        )
    return (
        ranks.reshape(labels.shape),
        classes,
        [*notes, f"The labels {listed} are the classes, in that order."],
    )


def _check_loss(subject: Subject, outputs: Tensor) -> None:
    rows = np.arange(len(outputs)) % len(subject.inputs)
    wanted = "`loss(outputs, labels)` must give a tensor: one number, or numbers to average"
    try:
        with torch.enable_grad():
            constant = subject.own_loss(outputs, rows)
            varying = subject.own_loss(outputs.clone().requires_grad_(), rows)
    except Exception as error:  # The user's code.
        assert subject.labels is not None
        raise UsageError(
            f"{wanted}. On outputs {tuple(outputs.shape)} and labels {subject.labels[rows].shape} of type "
            f"{subject.labels.dtype} it fails: {first_line(error)}."
        ) from error
    if constant.requires_grad:
        raise UsageError(
            "`loss` uses weights by itself, as a penalty does. A probe works on a copy of the module, and "
            "would miss that term. Give a function of the outputs and labels alone."
        )
    if not varying.requires_grad:
        raise UsageError(f"{wanted}, with a gradient in the outputs. This one has none.")
