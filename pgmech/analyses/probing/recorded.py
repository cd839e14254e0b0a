"""A probe of a recorded run, whose weights are loaded into a copy of the user's module."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmech.errors import UsageError
from pgmech.probes.options import ProbeOptions
from pgmech.probes.result import Result
from pgmech.store.replicas import Replica

log = logging.getLogger("pgmech")

_LABELS = "labels", "given_labels"  # As class numbers, and as the user's own loss expects them.
_CHECKED = 64  # Inputs on which the module must give the recorded logits.
_TOLERANCE = 0.03  # Of the largest logit. The user's loop may have run in half precision.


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
    from pgmech.probes.modules import module_subject
    from pgmech.probes.subject import array

    stored, weights = replica.evaluation_set(), replica.recorded_weights(update)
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
    reading = measure_module(
        settings, own.module, inputs, labels, own.loss, weights=weights, groups=groups, device=device
    )

    result, as_recorded = reading.result, own.inputs is None and own.loss is None and own.groups is None
    if "inputs" in stored:
        sample, _ = module_subject(
            own.module, stored["inputs"][:_CHECKED], classes[:_CHECKED], weights=weights
        )
        logits = array(sample.outputs(sample.encode(sample.inputs))).ravel()
        recorded = replica.recorded_logits(update)[:_CHECKED].ravel()
        if (
            logits.shape != recorded.shape
            or np.abs(logits - recorded).max() > _TOLERANCE * np.abs(recorded).max()
        ):
            doubt = (
                "With these weights your module does not give the recorded logits. Is it the same "
                "architecture?"
            )
            log.warning("%s: %s", replica.name, doubt)
            result, as_recorded = replace(result, notes=[doubt, *result.notes]), False
    return reading.weights_digest, result, as_recorded
