"""Tries a user's probe on a fixed network, since its source can't tell all that it depends on."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import PgmechError
from pgmech.origin import once_a_command
from pgmech.plugins.sketch import Sketch, sketch, widened
from pgmech.probes.own import OwnOptions
from pgmech.spec import RecordedSpec, Spec


def trial_of(settings: OwnOptions, spec: Spec) -> list[Sketch]:
    """What the probe gives for a network of this spec, whatever its seed. Empty if it gives no number."""
    if isinstance(spec, RecordedSpec):
        return []
    cell = spec.at(0).reseeded(init_seed=0, order_seed=0)
    return once_a_command(("trial", settings, cell), partial(_tried, settings, cell))


def _tried(settings: OwnOptions, spec: Spec) -> list[Sketch]:
    from pgmech.models.behaviour import TRIAL_INPUTS, jittered, moved  # These import torch.
    from pgmech.probes.subject import Subject
    from pgmech.training.state import initial_state

    state = initial_state(spec)

    def numbers(weights: NDArray[Any]) -> dict[str, NDArray[Any]]:
        subject = Subject.of(spec, replace(state, weights=weights), f"draws:{TRIAL_INPUTS}:0")
        values = vars(settings.measure(subject))["values"]
        return {name: np.array(_flat(value), np.float64) for name, value in values.items()}

    try:
        own, shaken = numbers(moved(state.weights)), numbers(jittered(moved(state.weights)))
    except PgmechError:
        return []
    if not any(np.isfinite(value).any() for value in own.values()):
        return []
    return [widened(sketch([name, own[name]]), sketch([name, shaken.get(name, 0.0)])) for name in own]


def _flat(value: Any) -> list[Any]:
    return [number for item in value for number in _flat(item)] if isinstance(value, list) else [value]
