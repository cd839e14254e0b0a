"""Whether a user's task and model still do what they did for a stored run.

A run's seal holds sketches of that. A stored seal may have none, and then the run's files must tell.
"""

from __future__ import annotations

import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pgmech.data import evaluation_set, named_examples, task_of
from pgmech.errors import DamagedError, DivergedError, MissingPluginError
from pgmech.plugins.registry import once_a_command
from pgmech.plugins.seal import Behaviour, Seal
from pgmech.plugins.sketch import agree, sketch
from pgmech.recording import Setup
from pgmech.spec import Spec
from pgmech.tasks.examples import sketch_of_groups
from pgmech.training.engines import engine_version
from pgmech.training.history import History
from pgmech.training.replica import advance, evaluate
from pgmech.training.state import State, initial_state

if TYPE_CHECKING:
    from pgmech.store.replicas import Replica

_SCORES = ("loss", "m", "q_self")
_LONGEST_REPLAY = 500  # Updates.


def _has_own_code(spec: Setup) -> bool:
    return isinstance(spec, Spec) and spec.has_own_code


def _seal(spec: Setup) -> Seal:
    """Of a spec that has a user's code."""
    assert isinstance(spec, Spec) and spec.seal
    return spec.seal


def alike(spec: Setup, runs: Iterable[Replica]) -> list[Replica]:
    """Of some runs with the spec's key, those whose plugins did the same. It needs no plugin."""
    return [run for run in runs if not _has_own_code(spec) or _seal(spec).is_like(_seal(run.spec))]


def require_unchanged(replica: Replica) -> None:
    """Raise `MissingPluginError` unless the run's task and model are at hand, and do what they did.

    The spec of a run without sketches then gets those of its model, so that workers are held to them too.
    """
    if not _has_own_code(replica.spec):
        return
    spec, seal = replica.trained, _seal(replica.spec)
    cell = spec.reseeded(init_seed=0, order_seed=0)
    once_a_command(("unchanged", cell, seal.sketches), lambda: _require_sealed(replica))
    if seal.has_own_model and not seal.behaviour:
        behaviour = once_a_command(("unchanged", replica.run_id), lambda: _shown_by_files(replica, cell))
        replica.spec = _behaving(spec, behaviour)


def _behaving(spec: Spec, behaviour: Behaviour) -> Spec:
    parent = spec.parent and _behaving(spec.parent, behaviour)
    return replace(spec, seal=replace(_seal(spec), behaviour=behaviour), parent=parent)


def _require_sealed(replica: Replica) -> None:
    """The checks whose answer is the same for all seeds."""
    spec = replica.trained
    spec.require_plugins()
    if spec.has_own_task:
        named_examples(spec, "train")
        if not _has_its_groups(replica):
            raise MissingPluginError(
                f"The task {spec.task} gives other groups or another posterior here than this run was made "
                "with. Put back what they depend on, or train anew."
            )
    if _seal(spec).behaviour:
        from pgmech.models.build import require_behaviour  # Only a user's model needs torch.

        require_behaviour(spec)


def _has_its_groups(replica: Replica) -> bool:
    spec, seal = replica.trained, _seal(replica.spec)
    if seal.sketches:
        return seal.has_data(2, sketch_of_groups(task_of(spec), named_examples(spec, "eval")))
    now = evaluation_set(spec)
    with suppress(DamagedError):
        then = replica.evaluation_set()
        names = [name for name in now.keys() | then.keys() if name.startswith(("groups.", "posterior"))]
        return all(agree(sketch([then.get(name)]), sketch([now.get(name)])) for name in names)
    return True


def _shown_by_files(replica: Replica, cell: Spec) -> Behaviour:
    """What the model does now, if that is what the run's checkpoints and history show it to have done."""
    from pgmech.models.build import behaviour_of, changed_model

    with suppress(DamagedError):  # Whoever needs a damaged file reports it.
        if change := _change_in_files(replica, cell):
            raise changed_model(cell, change)
    return once_a_command(("behaviour", cell), lambda: behaviour_of(cell, for_storing=True))


def _change_in_files(replica: Replica, cell: Spec) -> str | None:
    history = np.concatenate([replica.evaluations(), *map(replica.endpoint, sorted(replica.endpoints)[-1:])])
    stored = [update for update in replica.stored_updates() if update in history["update"]]
    if not stored:
        return None
    first, last, start = *map(replica.stored_state, (stored[0], stored[-1])), initial_state(replica.trained)
    if first.weights.shape != start.weights.shape or first.buffers.keys() != start.buffers.keys():
        return "first weights"
    if first.update == 0 and not _same_weights(first, start):
        return "first weights"
    logged = history[history["update"] == last.update][:1]
    try:
        scored = evaluate(cell, last)
        if not _same_scores(scored, logged, _SCORES):
            return "outputs"
        # Training amplifies rounding, so it is compared only on a processor that rounds as the run's did.
        same_bits = scored["loss"] == logged["loss"] and _same_setup(replica)
        if same_bits and not once_a_command(("replays", cell), lambda: _trains_alike(replica, first)):
            return "gradients"
    except DivergedError:
        return "outputs"
    return None


def _same_weights(one: State, other: State) -> bool:
    return agree(sketch([one.weights]), sketch([other.weights])) and all(
        agree(sketch([value]), sketch([other.buffers[name]])) for name, value in one.buffers.items()
    )


def _same_scores(ours: History, theirs: History, names: Iterable[str]) -> bool:
    return all(np.allclose(ours[name], theirs[name], rtol=1e-3, atol=1e-6) for name in names)


def _same_setup(replica: Replica) -> bool:
    return (
        replica.trained.device == "cpu"
        and replica.tags["engine_version"] == engine_version(replica.trained)
        and replica.tags.get("hardware", "").endswith(platform.machine())
    )


def _trains_alike(replica: Replica, first: State) -> bool:
    """Whether training from `first` leads to the run's next evaluation, if that is near."""
    history = replica.evaluations()
    ahead = history[
        (history["update"] > first.update) & (history["update"] <= first.update + _LONGEST_REPLAY)
    ]
    if not len(ahead):
        return True
    _, rows = advance(replica.trained, first, int(ahead["update"][0]))
    return _same_scores(rows[-1:], ahead[:1], (*_SCORES, "grad_norm"))
