"""Captum's Integrated Gradients, along straight paths to some of a subject's inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from captum.attr import IntegratedGradients
from numpy.typing import NDArray
from torch import Tensor, nn

from pgmech.errors import UsageError
from pgmech.models.networks import Network
from pgmech.probes.subject import Subject, array
from pgmech.text import first_line

Values = NDArray[np.float64]


class Features:
    """The space that paths run in: that of the inputs or, for tokens, of their embeddings."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.embedding = subject, None
        if subject.parity:
            # The encoding is linear, so it extends off the cube and gives a bit both channels' credit.
            self._encoding = subject.encode(np.eye(subject.parity.n_bits, dtype=np.uint8))
        elif subject.inputs.dtype.kind != "f":
            self.embedding = _token_embedding(subject)

    @torch.no_grad()
    def points(self, inputs: NDArray[Any]) -> Values:
        if self.embedding is None:
            return inputs.astype(float)
        return array(self.embedding(self.subject.encode(inputs).long()))

    def centre(self) -> Values:
        """The middle of the cube for bits, and otherwise the mean input."""
        inputs = self.subject.inputs
        # From the centre, a 0 and a 1 are equally far; from all zeros, no 0 bit could get any credit.
        if self.subject.bits is not None and self.embedding is None:
            return np.full(inputs.shape[1:], 0.0 if inputs.min() < 0 else 0.5)
        return np.asarray(sum(self.points(chunk).sum(0) for chunk in self.subject.chunks()) / len(inputs))

    def encode(self, points: Tensor) -> Tensor:
        return torch.tensordot(points, self._encoding, 1) if self.subject.parity else points

    def explained(self, points: Tensor, rows: Tensor) -> Tensor:
        """`[point, position]`: the one logit, or the label's among several; without classes, every output."""
        subject, chosen = self.subject, rows.cpu().numpy()
        if self.embedding is None:
            outputs = subject.outputs(self.encode(points).clone())
        else:
            with self.embedding.register_forward_hook(lambda *_: points.clone()):
                outputs = subject.outputs(subject.encode(subject.inputs[chosen]))
        if subject.classes is None or subject.logits(outputs).shape[-1] == 1:
            return outputs.reshape(len(outputs), -1)
        labels = subject.tensor(subject.labels_at(chosen)).long()
        return subject.logits(outputs).gather(-1, labels[..., None])[..., 0]


@torch.no_grad()
def _token_embedding(subject: Subject) -> nn.Embedding | None:
    """The layer that looks integer inputs up. None if the model takes them as floats just as well."""
    tokens = subject.encode(subject.inputs[:2])
    calls: list[tuple[nn.Embedding, Tensor]] = []
    hooks = [
        part.register_forward_pre_hook(lambda part, arguments: calls.append((part, arguments[0])))
        for part in subject.model.modules()
        if isinstance(part, nn.Embedding)
    ]
    outputs = subject.outputs(tokens)
    for hook in hooks:
        hook.remove()
    readers = [part for part, given in calls if given.shape == tokens.shape and (given == tokens).all()]
    if len(readers) == 1 and sum(part is readers[0] for part, _ in calls) == 1:
        return readers[0]
    try:
        as_floats = torch.allclose(subject.outputs(subject.tensor(subject.inputs[:2])), outputs)
    except Exception:  # The user's code.
        as_floats = False
    if calls or not as_floats:
        raise UsageError(
            "Attribution needs inputs that are floats, or tokens that one nn.Embedding looks up as they are."
        )
    return None


class Paths:
    """Paths from the points `start` to the subject's inputs at `rows`."""

    def __init__(self, features: Features, start: Values, rows: NDArray[np.intp], steps: int) -> None:
        subject = features.subject
        self._features, self._steps, self._batch = features, steps, max(subject.chunk_size, len(rows))
        self._start, self._end = subject.tensor(start), subject.tensor(features.points(subject.inputs[rows]))
        self._rows = torch.tensor(rows)
        with torch.no_grad():
            before, after = (features.explained(end, self._rows) for end in (self._start, self._end))
        self.change = array(after - before)  # `[input, position]`: what complete credits add up to.

    def _integrate(self, function: Callable[[Tensor, Tensor], Tensor], start: Tensor, end: Tensor) -> Values:
        steps = {"n_steps": self._steps, "internal_batch_size": self._batch}
        try:
            credit = IntegratedGradients(function).attribute(end, start, None, (self._rows,), **steps)
        except RuntimeError as error:
            if "not have been used in the graph" not in str(error):
                raise
            raise UsageError(f"The module has no gradient in its inputs: {first_line(error)}.") from error
        return array(credit)

    def feature_credit(self) -> Values:
        """`[input, position, feature]`, with an input's features flattened. A token is one feature."""
        n_features = self._features.subject.inputs[0:1].size

        def credit(position: int) -> Values:
            def output(points: Tensor, rows: Tensor) -> Tensor:
                return self._features.explained(points, rows)[:, position]

            found = self._integrate(output, self._start, self._end)
            return np.asarray(found.reshape(len(found), n_features, -1).sum(-1))

        return np.stack([credit(position) for position in range(self.change.shape[1])], 1)

    def stage_credit(self, model: Network) -> Values:
        """`[input, stage, position]`: the readout sees the sum of what the embedding and the blocks write."""

        @torch.no_grad()
        def writes(points: Tensor) -> Tensor:
            hidden = model.embed(self._features.encode(points))
            states = [torch.zeros_like(hidden), hidden]
            for block in model.blocks:
                states.append(block(states[-1]))
            return torch.stack(states, 1).diff(dim=1)

        def total(parts: Tensor, rows: Tensor) -> Tensor:
            # The readout acts on each position alone, so one pass over the sum credits them all.
            return model.readout(parts.sum(1)).sum(1)

        return np.asarray(self._integrate(total, writes(self._start), writes(self._end)).sum(-1))
