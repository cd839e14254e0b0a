"""The `torch` engine for any module, with its dropout, buffers and frozen weights."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgmech.context import own_context
from pgmech.data import encode, named_examples
from pgmech.errors import PluginError
from pgmech.generators import seeded_streams
from pgmech.models.build import build_model, torch_device
from pgmech.models.flat import buffers_of, flat_weights, free_weights, load_buffers, load_weights
from pgmech.models.foreign import logits_in
from pgmech.spec import Spec
from pgmech.training.state import Buffers, Carried
from pgmech.training.torch_engine import mean_losses, one_thread

log = logging.getLogger("pgmech")

_INPUTS_AT_ONCE = 1024  # In an evaluation.


class ModuleEngine:
    """Runs a stack's replicas in turn, each loaded into one module."""

    def __init__(self, spec: Spec) -> None:
        self._device, self._shape, self._plugin = torch_device(spec.device), spec.shape, spec.plugin("model")
        self._model = build_model(spec).to(self._device)
        self._weights, self._smoothing = free_weights(self._model), spec.label_smoothing
        self.unreached: list[str] = []  # The weights that the last gradient did not reach.

    def place(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def fetch(self, array: Tensor) -> NDArray[Any]:
        return array.cpu().numpy()

    @contextmanager
    def _running(self, seed: int) -> Iterator[None]:
        """Subnormal numbers count as 0. A confident softmax is full of them, and they are slow."""
        torch.set_flush_denormal(True)
        try:
            with seeded_streams(seed), one_thread(), self._plugin.blamed():
                yield
        finally:
            torch.set_flush_denormal(False)

    def holds(self, weights: Tensor) -> bool:
        """Whether the module has these weights now."""
        return np.array_equal(flat_weights(self._model), self.fetch(weights), equal_nan=True)

    def _load(self, weights: Tensor, buffers: Buffers) -> None:
        """In training mode, since leaving `eval()` may change the weights, as an adapter's unfolding does."""
        with self._plugin.blamed():
            self._model.train()
        load_weights(self._model, weights)
        load_buffers(self._model, buffers)

    def _forward(self, encoded: NDArray[Any]) -> Tensor:
        count, expected = len(encoded), self._shape.outputs
        output = self._model(torch.tensor(encoded, device=self._device))  # A copy: it may work in place.
        output = logits_in(output)
        if not isinstance(output, Tensor) or output.shape[:1] != (count,) or output[0].numel() != expected:
            came = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise PluginError(
                f"The model {self._plugin.name} must give `shape.outputs` = {expected} logits for each "
                "input, "
                f"such as the shape {(count, expected)}, not {came}. Two classes take one logit a position."
            )
        return output.reshape(count, *self._shape.logits)

    @own_context()
    def gradients(
        self, weights: Tensor, encoded: NDArray[Any], targets: NDArray[Any], carried: Sequence[Carried] = ()
    ) -> tuple[Tensor, Tensor]:
        losses, gradients = [], []
        for row, inputs, labels, own in zip(weights, encoded, targets, carried, strict=True):
            self._load(row, own.buffers)
            with self._running(own.seed), torch.enable_grad():
                loss = mean_losses(self._forward(inputs)[None], self.place(labels)[None], self._smoothing)[0]
                gradients.append(self._gradient(loss))
            losses.append(loss.detach())
            own.buffers = buffers_of(self._model)
        return torch.stack(losses), torch.stack(gradients)

    def _gradient(self, loss: Tensor) -> Tensor:
        weights = list(self._weights.values())
        parts = (
            torch.autograd.grad(loss, weights, allow_unused=True)
            if loss.requires_grad
            else [None] * len(weights)
        )
        self.unreached = [name for name, part in zip(self._weights, parts, strict=True) if part is None]
        dense = (
            torch.zeros_like(w) if p is None else p.to_dense() for w, p in zip(weights, parts, strict=True)
        )
        return torch.cat([part.reshape(-1) for part in dense])

    @own_context()
    def logits(self, weights: Tensor, encoded: NDArray[Any], buffers: Sequence[Buffers] = ()) -> NDArray[Any]:
        found = []
        for row, own in zip(weights, buffers, strict=True):
            self._load(row, own)
            with self._running(0), torch.no_grad():
                self._model.eval()
                chunks = np.array_split(encoded, math.ceil(len(encoded) / _INPUTS_AT_ONCE))
                found.append(torch.cat(list(map(self._forward, chunks))))
        return self.fetch(torch.stack(found))


def check_model(spec: Spec) -> None:
    """Try the model on a minibatch of each size that training will give it."""
    engine, who, examples = ModuleEngine(spec), f"The model {spec.model}", named_examples(spec, "train")
    model, again = build_model(spec), build_model(spec)
    if not np.array_equal(flat_weights(model), flat_weights(again), equal_nan=True):
        raise PluginError(f"{who} must have the same initial weights for the same seed, and has others.")
    weights, buffers = engine.place(flat_weights(model)[None]), buffers_of(model)

    def step(size: int) -> tuple[float, Tensor]:
        batch = examples[:size]
        loss, gradient = engine.gradients(
            weights, encode(spec, batch.inputs)[None], batch.labels[None], [Carried(buffers, 0)]
        )
        return float(loss), gradient

    loss, gradient = step(spec.batch_size)
    if not engine.holds(weights[0]):
        raise PluginError(
            f"{who} must leave its weights to the optimizer, and changes them, as `max_norm` does."
        )
    if not math.isfinite(loss):
        raise PluginError(f"{who} must give finite logits, and its first loss is {loss}.")
    if not gradient.any():
        raise PluginError(
            f"{who} must pass a gradient to its weights, and none reaches them. Is it detached?"
        )
    if engine.unreached:
        log.warning("In the model %s, no gradient reaches %s.", spec.model, ", ".join(engine.unreached[:6]))
    if not torch.equal(step(spec.batch_size)[1], gradient):
        raise PluginError(
            f"{who} must give the same gradient from the same state, or it can't be resumed or replayed. "
            "Keep "
            "what changes in buffers, and draw from torch's global generator."
        )
    if spec.sampling == "shuffle":
        step(spec.train_size % spec.batch_size or spec.batch_size)
    engine.logits(weights, encode(spec, examples[: spec.batch_size].inputs), [buffers])
