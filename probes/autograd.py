"""Any module's derivatives by autograd, and finite differences that check its Hessian or take its place.

Autograd's second derivative is silently wrong wherever a backward pass uses a value that it saved without a
graph, as `weight_norm` and many custom functions do.

A difference that crosses a kink, such as a ReLU's, is huge on one side only. So each is taken ahead and
behind, and counts only where the two agree. Steps are tiny, in float64, so that they seldom cross one.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pgmech.errors import PgmechError, UsageError
from pgmech.models.flat import free_weights, load_weights
from pgmech.probes.copies import differentiable
from pgmech.probes.fidelity import SAMPLE
from pgmech.probes.subject import Rows, Subject, array
from pgmech.text import first_line

Vector = NDArray[np.float64]

# As shares of the weights' size. The long ones serve a module that rounds to float32 inside.
_FINE = 1e-7
_CHECKING_STEPS = (_FINE, 1e-9, 1e-5, 1e-3)
_PRODUCT_STEPS = (1e-8, 1e-10, 1e-11)
_NUDGE = 0.01  # Off the checkpoint, since a zero bias on a zero input lies exactly on a kink.
_SMOOTH, _ROUGH = 1e-4, 0.03  # How far the two sides may differ: in float64, and at most.
_AGREEMENT = 1e-5  # Of autograd's product with the differences, beyond what those leave in doubt.
_ROUNDINGS = 100

_WRONG = (
    "Autograd's second derivative of this module is missing or disagrees with finite differences, as under "
    "`weight_norm` or a custom function. The differences can't take its place, since"
)


class AutogradChunk:
    """The loss of a chunk of inputs, with its gradient and Hessian products, as flat vectors.

    `loss` runs the model.
    """

    def __init__(self, model: nn.Module, loss: Callable[[], Tensor], *, keep_graph: bool = False) -> None:
        self._model, self._parameters = model, list(free_weights(model).values())
        with differentiable(model):
            value = loss()
            if not value.requires_grad:
                raise UsageError(
                    "The loss has no gradient in any weight. Is the module's output detached, or computed "
                    "under `torch.no_grad()`?"
                )
            self.loss, self.gradient = value.detach(), self._derivative(value, create_graph=keep_graph)

    def _derivative(self, value: Tensor, **options: Any) -> Tensor:
        parts = torch.autograd.grad(value, self._parameters, materialize_grads=True, **options)
        return torch.cat([part.to_dense().flatten() for part in parts])

    def product(self, vector: Tensor) -> Tensor:
        if not self.gradient.requires_grad:  # The loss is linear in the weights.
            return torch.zeros_like(vector)
        try:
            # Of a scalar, since torch imports SymPy to check a vector's shape.
            with differentiable(self._model):
                return self._derivative(self.gradient @ vector, retain_graph=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UsageError(f"The module has no second derivative: {first_line(error)}.") from error


@dataclass
class _Sides:
    """The gradient's change along a direction, ahead of a point and behind it, and the loss's slope."""

    ahead: Tensor
    behind: Tensor
    slope: float

    @property
    def central(self) -> Tensor:
        return (self.ahead + self.behind) / 2


class _Point:
    """A loss at some weights of a subject's model, whose own weights are overwritten."""

    def __init__(
        self, subject: Subject, loss: Callable[[], Tensor], weights: Tensor, *, keep_graph: bool = False
    ) -> None:
        self._model, self._loss, self._weights = subject.model, loss, weights
        self.here = self._at(weights, keep_graph=keep_graph)
        self.gradient = self.here.gradient.detach()

    def _at(self, weights: Tensor, *, keep_graph: bool = False) -> AutogradChunk:
        load_weights(self._model, weights)
        return AutogradChunk(self._model, self._loss, keep_graph=keep_graph)

    def sides(self, direction: Tensor, step: float) -> _Sides:
        ahead, behind = (self._at(self._weights + sign * step * direction) for sign in (1, -1))
        return _Sides(
            (ahead.gradient - self.gradient) / step,
            (self.gradient - behind.gradient) / step,
            float(ahead.loss - behind.loss) / (2 * step),
        )


class Differences:
    """Finite differences on a copy of a subject, in float64 if the module runs so."""

    def __init__(self, subject: Subject) -> None:
        self._rows = np.linspace(0, len(subject.inputs) - 1, min(SAMPLE, subject.chunk_size + 1)).astype(int)
        self._subject = subject.copied()
        with suppress(Exception), torch.no_grad():  # The user's code may insist on its precision.
            wide = subject.in_float64()
            theirs, ours = (one.outputs_at(self._rows) for one in (subject, wide))
            if (ours - theirs).norm() <= _ROUGH * theirs.norm():
                self._subject = wide
        weights = [value.detach().flatten() for value in free_weights(self._subject.model).values()]
        self._weights, self._sizes = torch.cat(weights), list(map(len, weights))
        sizes = [float(value.square().mean().sqrt()) for value in weights]
        self._scale = torch.cat(
            [
                torch.full_like(one, size if size > 1e-6 else 0.01)
                for one, size in zip(weights, sizes, strict=True)
            ]
        )
        self._rounding = _ROUNDINGS * torch.finfo(self._weights.dtype).eps
        self._generator = np.random.default_rng(0)
        self._nudged = self._weights  # Until `confirm_autograd` finds a point nearby that serves.
        self._trains: Tensor | None = None
        self._curvature = 0.0  # The largest ‖Hv‖ / ‖v‖ so far.

    def _noise(self, like: Tensor) -> Tensor:
        return self._subject.tensor(self._generator.standard_normal(like.shape))

    def _checked_loss(self, rows: Rows) -> Callable[[], Tensor]:
        """The loss of some inputs, plus a squared error that curves even where that loss is saturated."""
        subject = self._subject
        load_weights(subject.model, self._weights)
        with torch.no_grad():
            first = subject.outputs_at(rows)
            share = max(abs(float(subject.losses_of(first, rows).mean())), 1e-3)
        size, targets = float(first.square().mean().sqrt()) or 1.0, self._noise(first)

        def loss() -> Tensor:
            outputs = subject.outputs_at(rows)
            return (
                subject.losses_of(outputs, rows).mean() + share * (outputs / size - targets).square().mean()
            )

        return loss

    def confirm_autograd(self) -> bool:
        """Whether one of autograd's products equals the differences.

        Raises if it does not and they can't take its place, or if they are too rough to tell.
        """
        # A nudge in proportion keeps each weight's sign, on which a module may rely.
        nudges = self._scale, self._weights.abs().where(self._weights != 0, self._scale)
        single = [self._rows[[place] * 2] for place in (0, len(self._rows) // 2, -1)]  # With fewer kinks.
        for rows, nudge in itertools.product([self._rows, *single], nudges):
            self._nudged = self._weights + _NUDGE * nudge * self._noise(nudge)
            try:
                point = _Point(self._subject, self._checked_loss(rows), self._nudged, keep_graph=True)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, PgmechError):  # These weights are out of the module's range.
                continue
            agrees = self._agrees(point)
            if agrees is not None:
                return agrees
        raise UsageError(
            "Autograd's second derivative can't be checked on this module, and may be wrong: finite "
            "differences are too rough, as where it has kinks and insists on float32. Let it run in float64."
        )

    def _agrees(self, point: _Point) -> bool | None:
        """None if the differences at this point are too rough to tell."""
        # A weight that gets no gradient, such as an embedding's padding, counts as frozen.
        scale = self._scale * (point.gradient != 0)
        direction = scale * self._noise(scale)
        product = None
        with suppress(UsageError):
            product = scale * point.here.product(direction)
        level = self._rounding * float(point.here.loss.abs() + (scale * point.gradient).norm())
        slopes = point.gradient * direction

        steps = [step for step in _CHECKING_STEPS if step > 10 * self._rounding]
        measured: dict[float, _Sides] = {}
        other_slope = False
        for limit, step in itertools.product((_SMOOTH, _ROUGH), steps):
            sides = measured[step] = measured.get(step) or point.sides(direction, step)
            central, noise = scale * sides.central, level / step
            apart = scale * (sides.ahead - sides.behind)
            if not apart.norm() <= limit * central.norm() + noise:
                continue
            fine = step <= _FINE
            if abs(sides.slope - slopes.sum()) > (_SMOOTH if fine else _ROUGH) * slopes.norm() + noise:
                other_slope |= step >= _FINE  # A shorter step may be lost whole in a rounding to float32.
                continue
            is_exact = fine and limit == _SMOOTH
            if product is not None:
                # Each weight tensor by itself where rounding allows, or a large part would hide a small one.
                sizes = self._sizes if is_exact else [len(central)]
                parts = (torch.split(one, sizes) for one in (product - central, central, apart))
                if all(
                    error.norm() <= _AGREEMENT * size.norm() + 2 * doubt.norm() + noise
                    for error, size, doubt in zip(*parts, strict=True)
                ):
                    return True
            if is_exact:
                return False
            if not other_slope:
                raise UsageError(f"{_WRONG} the module does not compute in float64.")
        if other_slope:
            raise UsageError(
                "The module's gradient is not the slope of its loss, as under a straight-through estimator, "
                "gradient reversal, a `detach`, an embedding's `max_norm`, or its `padding_idx` if it is "
                "tied. So the loss has no second derivative that goes with it."
            )
        return None

    def product(self, batches: Sequence[tuple[Rows, NDArray[np.float64]]], vector: Vector) -> Vector:
        """The Hessian of the loss over these chunks, times a vector."""
        subject = self._subject
        losses = [partial(subject.mean_loss, rows, subject.tensor(shares)) for rows, shares in batches]
        if self._trains is None:
            self._trains = torch.zeros_like(self._weights, dtype=torch.bool)
            for loss, weights in itertools.product(losses, (self._weights, self._nudged)):
                self._trains |= _Point(subject, loss, weights).gradient != 0
        direction, total = subject.tensor(vector) * self._trains, np.zeros(len(vector))
        for loss in losses:
            total += array(self._smooth_difference(_Point(subject, loss, self._weights), direction))
        return total

    def _smooth_difference(self, point: _Point, direction: Tensor) -> Tensor:
        length = float(direction.norm())
        if not length:
            return direction
        for share in _PRODUCT_STEPS:
            step = share * float(self._scale.norm()) / length
            sides = point.sides(direction, step)
            size = max(float(sides.central.norm()), self._curvature * length)
            noise = self._rounding * point.gradient.norm() / step
            if (sides.ahead - sides.behind).norm() <= _SMOOTH * size + noise:
                self._curvature = size / length
                return sides.central
        raise UsageError(f"{_WRONG} these weights lie on a kink of the loss.")
