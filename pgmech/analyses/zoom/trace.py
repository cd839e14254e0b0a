"""Replays training one update at a time, and swaps layers between two states to find the damaging one."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pgmech.context import own_context
from pgmech.data import encode
from pgmech.models.build import build_model
from pgmech.probes.sites import layer_norms, layer_slices
from pgmech.progress import Progress, silent
from pgmech.spec import Spec
from pgmech.training.history import History
from pgmech.training.replay import Witness
from pgmech.training.replica import advance
from pgmech.training.state import State
from pgmech.training.trainer import Carried, evaluator_for, trainer_for


@dataclass(frozen=True)
class Trace:
    """What was measured at each update of a replay. Update u takes the weights from state u − 1 to u."""

    history: History  # The evaluation of every state, from the one before the first update.
    layers: list[str]
    batch_loss: NDArray[np.float64]  # `[update]`: on its minibatch, before the step.
    layer_grad_norm: NDArray[np.float64]  # `[update, layer]`: of that minibatch's gradient.
    layer_step_norm: NDArray[np.float64]  # `[update, layer]`: of the change in the weights.


@dataclass(frozen=True)
class Swap:
    """Scores with one layer taken from the other state. The accuracies are of the curve that is judged."""

    layer: str
    distance: float  # The norm of the layer's change.
    inserted_block_acc: float  # The weights before, with this layer from after.
    inserted_loss: float
    restored_block_acc: float  # The weights after, with this layer from before.
    restored_loss: float


def _evaluate(spec: Spec, state: State) -> History:
    return evaluator_for(spec.at(state.update)).evaluate([state])[0]


@own_context()
def trace_updates(
    spec: Spec, start: State, until: int, witness: Witness, progress: Progress = silent
) -> Trace:
    """Replay from `start` to update `until` with the run's own engine, checked against its digests."""
    model, state = build_model(spec), start
    rows, losses, gradients, steps = [_evaluate(spec, state)], [], [], []
    for update in range(start.update + 1, until + 1):
        trainer = trainer_for([spec.at(update)])
        engine, batch, weights = trainer.engine, trainer.batches[0][update - 1], state.weights
        carried = [Carried.into(spec.at(update), update - 1, state.buffers)]
        loss, gradient = engine.gradients(
            engine.place(weights[None].copy()), encode(spec, batch.inputs)[None], batch.labels[None], carried
        )
        losses.append(float(engine.fetch(loss)[0]))
        gradients.append(layer_norms(model, engine.fetch(gradient)[0]))
        state, evaluated = advance(spec, state, update)
        witness.check(spec, update, state.digest)
        steps.append(layer_norms(model, state.weights.astype(np.float64) - weights))
        rows.append(evaluated if len(evaluated) else _evaluate(spec, state))
        progress(update - start.update, until - start.update, f"update {update}")
    witness.vouch(spec, state)
    return Trace(np.concatenate(rows), list(layer_slices(model)), *map(np.array, (losses, gradients, steps)))


@own_context()
def swap_layers(spec: Spec, before: State, after: State) -> list[Swap]:
    """Score each state with one layer taken from the other, for every layer in turn."""

    def scores(host: State, donor: State, layer: str, part: slice) -> tuple[float, float]:
        weights = host.evaluated.copy()
        weights[part] = donor.evaluated[part]
        own = {name: value for name, value in donor.buffers.items() if name.rpartition(".")[0] == layer}
        [row] = _evaluate(spec, replace(host, weights=weights, moments={}, buffers={**host.buffers, **own}))
        return float(row[spec.thresholds.curve]), float(row["loss"])

    model = build_model(spec)
    distances = layer_norms(model, after.evaluated.astype(np.float64) - before.evaluated)
    return [
        Swap(layer, distance, *scores(before, after, layer, part), *scores(after, before, layer, part))
        for (layer, part), distance in zip(layer_slices(model).items(), distances, strict=True)
    ]
