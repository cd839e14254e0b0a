"""The tasks of a probe sweep, which need no store, and the trial of a user's probe on a fixed network.

A probe's source can't tell all that it depends on, such as a file that it reads, but its trial can.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import MissingPluginError, PgmechError, UsageError
from pgmech.plugins.registry import once_a_command
from pgmech.plugins.sketch import Sketch, all_agree, sketch
from pgmech.probes.kinds import Probe
from pgmech.spec import Spec
from pgmech.training.replay import Replay
from pgmech.training.state import State, initial_state


def replay_states(order: Replay) -> list[State]:
    return list(order.states())


def measure_state(
    probe: Probe,
    spec: Spec,
    state: State,
    inputs: str,
    device: str,
    name: str,
    trial: list[Sketch] | None = None,
) -> dict[str, Any]:
    """A probe's numbers at one state. `name` identifies the checkpoint in an error message.

    On another machine, `trial` is what the command's own `trial_of` gave.
    """
    from pgmech.probes.subject import Subject  # A stored result needs no torch.

    if trial and not all_agree(trial, trial_of(probe, spec)):
        raise MissingPluginError(
            f"The probe {probe.kind} gives other numbers on a worker than here. Give every machine the "
            "same files and libraries."
        )
    try:
        return probe.numbers(Subject.of(spec, state, inputs, device))
    except UsageError:
        raise
    except PgmechError as error:
        raise PgmechError(f"Can't probe {name}. {error}") from error


def trial_of(probe: Probe, spec: Spec) -> list[Sketch]:
    """What a user's probe gives for a network of this spec, whatever its seed. It may be nothing."""
    if probe.code is None:
        return []
    cell = spec.at(0).reseeded(init_seed=0, order_seed=0)
    return once_a_command(("trial", probe, cell), partial(_tried, probe, cell))


def _tried(probe: Probe, spec: Spec) -> list[Sketch]:
    from pgmech.models.behaviour import TRIAL_INPUTS, allowing_for_rounding, moved  # These import torch.
    from pgmech.probes.subject import Subject

    state = initial_state(spec)

    def sketches(weights: NDArray[Any]) -> list[Sketch]:
        subject = Subject.of(spec, replace(state, weights=weights), f"draws:{TRIAL_INPUTS}:0")
        values = probe.numbers(subject)
        for name in ("n_inputs", "undefined", "notes"):
            del values[name]
        numbers = {name: np.array(_flat(value), np.float64) for name, value in values.items()}
        is_telling = any(np.isfinite(value).any() for value in numbers.values())
        return [sketch(pair) for pair in numbers.items()] if is_telling else []

    try:
        return allowing_for_rounding(sketches, moved(state.weights))
    except PgmechError:  # It may need a trained network, or more inputs.
        return []


def _flat(value: Any) -> list[Any]:
    if isinstance(value, str):
        return []
    return [number for item in value for number in _flat(item)] if isinstance(value, list) else [value]
