"""Tries a user's model on a few inputs, since its source can't tell all that it depends on."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pgmech.errors import PluginError
from pgmech.generators import seeded_streams
from pgmech.models.flat import buffers_of, flat_weights, free_weights, load_buffers, load_weights, shapes_of
from pgmech.models.foreign import logits_in
from pgmech.plugins.registry import Plugin
from pgmech.plugins.seal import Behaviour
from pgmech.plugins.sketch import JITTER, Sketch, sketch, widened

TRIAL_INPUTS = 64
_TRAINED_ON = 8  # Of those.
_GROWTH = 3


def _noise(shape: tuple[int, ...]) -> NDArray[np.float64]:
    return np.random.RandomState(0).uniform(-1, 1, shape)


def moved(weights: NDArray[Any]) -> NDArray[Any]:
    """Weights more like trained ones: larger, and none at zero. Signs stay, as a model may rely on them."""
    filling = np.abs(_noise(weights.shape)) * 0.1
    return np.where(weights == 0, filling, _GROWTH * weights).astype(weights.dtype)


def allowing_for_rounding(at: Callable[[NDArray[Any]], list[Sketch]], weights: NDArray[Any]) -> list[Sketch]:
    """The sketches at these weights, widened by what a jitter of the weights does to each.

    It goes both ways, so that a ReLU which rounding could flip is flipped by one of the two.
    """
    found, jitter = at(weights), JITTER * _noise(weights.shape)
    for factor in (1 + jitter, 1 - jitter):
        found = list(map(widened, found, at((weights * factor).astype(weights.dtype))))
    return found


class _TriedModel:
    def __init__(self, plugin: Plugin, model: nn.Module, encoded: NDArray[Any]) -> None:
        self._plugin, self._model, self._encoded = plugin, model, encoded
        self.weights, self.buffers = flat_weights(model), buffers_of(model)

    def load(self, weights: NDArray[Any]) -> None:
        load_weights(self._model, torch.tensor(weights))
        load_buffers(self._model, self.buffers)

    def is_untouched(self) -> bool:
        now = flat_weights(self._model), *buffers_of(self._model).values()
        then = self.weights, *self.buffers.values()
        return all(ours.tobytes() == theirs.tobytes() for ours, theirs in zip(now, then, strict=True))

    def _logits(self, count: int) -> Tensor:
        output = logits_in(self._model(torch.tensor(self._encoded[:count])))
        return output.flatten() if isinstance(output, Tensor) else torch.zeros(0)  # `check_model` refuses it.

    def at(self, weights: NDArray[Any]) -> list[Sketch]:
        """The outputs, the gradient and the next buffers."""
        model = self._model
        self.load(weights)
        with seeded_streams(0), self._plugin.blamed():
            model.eval()
            with torch.no_grad():
                outputs = self._logits(TRIAL_INPUTS).double().numpy()
            model.train()
            with torch.enable_grad():
                logits = self._logits(_TRAINED_ON)
                # Any smooth loss serves. This one never saturates.
                loss = (logits - torch.tensor(_noise(logits.shape))).square().mean()
                free = list(free_weights(model).values())
                parts = torch.autograd.grad(loss, free, allow_unused=True) if loss.requires_grad else ()
        gradient = [part.to_dense().numpy() for part in parts if part is not None]
        return [sketch([outputs]), sketch(gradient), _of_buffers(buffers_of(model))]

    def moved_to(self, weights: NDArray[Any]) -> list[Sketch]:
        """The outputs and the gradient. A model need not work with weights that are not its own."""
        with suppress(PluginError):
            return self.at(weights)[:2]
        return [sketch([])] * 2


def _of_buffers(buffers: dict[str, NDArray[Any]]) -> Sketch:
    return sketch([list(buffers), *(value * 1.0 for value in buffers.values())])


def tried(
    plugin: Plugin, build: Callable[[], nn.Module], encoded: NDArray[Any], *, for_storing: bool
) -> Behaviour:
    """What the model that `build` makes does. `for_storing` also measures how much it amplifies rounding."""
    model = build()
    trial = _TriedModel(plugin, model, encoded)
    twin = _TriedModel(plugin, build(), encoded) if for_storing else None

    def run(at: Callable[[NDArray[Any]], list[Sketch]], weights: NDArray[Any]) -> list[Sketch]:
        return allowing_for_rounding(at, weights) if for_storing else at(weights)

    try:
        outputs, gradient, next_buffers = run(trial.at, trial.weights)
        moved_outputs, moved_gradient = run(trial.moved_to, moved(trial.weights))
        if twin and not twin.is_untouched():
            raise PluginError(
                f"The model {plugin.name} must make new layers each time, and shares some that training "
                "changes, so one replica would start where another ended. Give it a `copy.deepcopy` of them."
            )
    finally:
        trial.load(trial.weights)
    with seeded_streams(0):
        masks = nn.functional.dropout(torch.ones(256)).numpy()
    return Behaviour(
        inputs=sketch([encoded]),
        weights=sketch([repr(shapes_of(model)), trial.weights]),
        buffers=_of_buffers(trial.buffers),
        outputs=outputs,
        moved_outputs=moved_outputs,
        masks=sketch([masks]),
        gradient=gradient,
        moved_gradient=moved_gradient,
        next_buffers=next_buffers,
    )
