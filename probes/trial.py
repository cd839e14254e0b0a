"""Tries a user's probe on a fixed network, since its source can't tell all that it depends on."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import MissingPluginError, PgmechError
from pgmech.plugins.registry import once_a_command
from pgmech.plugins.sketch import Sketch, all_agree, sketch
from pgmech.probes.options import ProbeOptions
from pgmech.probes.own import OwnOptions
from pgmech.probes.result import Result
from pgmech.probes.worker import measure_state
from pgmech.recording import Recording
from pgmech.spec import Spec


def trial_of(settings: OwnOptions, spec: Spec) -> list[Sketch]:
    """What the probe gives for a network of this spec, whatever its seed. Empty if it gives no number."""
    if isinstance(spec, Recording):
        return []
    cell = spec.at(0).reseeded(init_seed=0, order_seed=0)
    return once_a_command(("trial", settings, cell), partial(_tried, settings, cell))


def measuring_elsewhere(settings: ProbeOptions, spec: Spec) -> Callable[..., Result]:
    """`measure_state` for another machine, where a user's probe may read other files than here."""
    trial = trial_of(settings, spec) if isinstance(settings, OwnOptions) else []
    return partial(_measure_if_alike, trial) if trial else measure_state


def _measure_if_alike(trial: list[Sketch], settings: OwnOptions, spec: Spec, *rest: Any) -> Result:
    if not all_agree(trial, trial_of(settings, spec)):
        raise MissingPluginError(
            f"The probe {settings.name} gives other numbers on a worker than here. Give every machine the "
            "same files and libraries."
        )
    return measure_state(settings, spec, *rest)


def _tried(settings: OwnOptions, spec: Spec) -> list[Sketch]:
    from pgmech.models.behaviour import TRIAL_INPUTS, allowing_for_rounding, moved  # These import torch.
    from pgmech.probes.subject import Subject
    from pgmech.training.state import initial_state

    state = initial_state(spec)

    def sketches(weights: NDArray[Any]) -> list[Sketch]:
        subject = Subject.of(spec, replace(state, weights=weights), f"draws:{TRIAL_INPUTS}:0")
        values = vars(settings.measure(subject))["values"]
        numbers = {name: np.array(_flat(value), np.float64) for name, value in values.items()}
        is_telling = any(np.isfinite(value).any() for value in numbers.values())
        return [sketch(pair) for pair in numbers.items()] if is_telling else []

    try:
        return allowing_for_rounding(sketches, moved(state.weights))
    except PgmechError:  # It may need a trained network, or more inputs.
        return []


def _flat(value: Any) -> list[Any]:
    return [number for item in value for number in _flat(item)] if isinstance(value, list) else [value]
