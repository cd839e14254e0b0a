"""The tasks of a probe sweep. They need no store, so any worker can run them."""

from pgmech.errors import PgmechError, UsageError
from pgmech.probes.options import ProbeOptions
from pgmech.probes.result import Result
from pgmech.spec import Spec
from pgmech.training.replay import Replay
from pgmech.training.state import State


def replay_states(order: Replay) -> list[State]:
    return list(order.states())


def measure_state(
    settings: ProbeOptions, spec: Spec, state: State, inputs: str, device: str, name: str
) -> Result:
    """Run a probe on one state. `name` identifies the checkpoint in an error message."""
    from pgmech.probes.subject import Subject  # A stored result needs no torch.

    try:
        return settings.measure(Subject.of(spec, state, inputs, device))
    except UsageError:
        raise
    except PgmechError as error:
        raise PgmechError(f"Can't probe {name}. {error}") from error
