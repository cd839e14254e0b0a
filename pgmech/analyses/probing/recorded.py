"""A probe of a recorded run, whose weights are loaded into a copy of the user's module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pgmech.errors import UsageError
from pgmech.probes.options import ProbeOptions
from pgmech.probes.result import Result
from pgmech.store.replicas import Replica

if TYPE_CHECKING:
    from pgmech.probes.modules import Recorded

_LABELS = "labels", "given_labels"  # As class numbers, and as the user's own loss expects them.
_CHECKED = 64  # Inputs on which the module must give the recorded logits.


@dataclass(frozen=True)
class OwnModel:
    """What the user gives to probe recorded runs. Without `inputs` and `labels`, the recorded ones serve."""

    module: Any = None
    inputs: Any = None
    labels: Any = None
    loss: Any = None
    groups: Any = None


def measure_recorded(
    settings: ProbeOptions, own: OwnModel, replica: Replica, update: int, device: str
) -> tuple[str, Result, bool]:
    """The weights' digest, the result, and whether that is of the run as recorded, and so worth logging."""
    if own.module is None:
        raise UsageError(
            f"{replica.name} was recorded from your own loop, so a probe needs your module. In Python: "
            f"pgmech.probe({settings.kind!r}, {replica.name!r}, {update}, model=module)."
        )
    if settings.needs_optimizer:
        raise UsageError(
            f"The {settings.kind} probe needs the optimizer's state, which is not recorded. Probe the "
            "module itself, with `optimizer`."
        )
    from pgmech.analyses.probing.modules import measure_module

    stored = replica.evaluation_set()
    classes, given = (one[:, 0] if one.shape[1] == 1 else one for one in map(stored.__getitem__, _LABELS))
    if own.inputs is None and "inputs" not in stored:
        raise UsageError(
            f"The inputs of {replica.name} were not given, or too large to store. Give `inputs` and `labels`."
        )
    if (own.inputs is None) != (own.labels is None):
        raise UsageError("Give both `inputs` and `labels`, or neither to use the recorded ones.")
    inputs, labels, groups = own.inputs, own.labels, own.groups
    if inputs is None:
        groups = stored.get("groups") if groups is None else groups
        inputs, labels = stored["inputs"], classes if own.loss is None else given
    recorded = recorded_checkpoint(replica, update, stored)
    reading = measure_module(
        settings, own.module, inputs, labels, own.loss, recorded=recorded, groups=groups, device=device
    )
    result = reading.result
    if recorded.inputs is None:
        unchecked = "No inputs are stored with the run, so your module is not checked against its logits."
        result = replace(result, notes=[*result.notes, unchecked])
    return reading.weights_digest, result, own.inputs is None and own.loss is None and own.groups is None


def recorded_checkpoint(replica: Replica, update: int, stored: Mapping[str, Any]) -> Recorded:
    """`stored` is the run's evaluation set. Where the inputs were too large, it has only the first."""
    from pgmech.probes.modules import Recorded

    weights, inputs = replica.recorded_weights(update), stored.get("inputs", stored.get("first_inputs"))
    if inputs is None:
        return Recorded(replica.name, weights)
    inputs = inputs[:_CHECKED]
    return Recorded(replica.name, weights, inputs, replica.recorded_logits(update)[: len(inputs)])
