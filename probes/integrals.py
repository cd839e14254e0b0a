"""What an input's features do to the outputs: Captum's Integrated Gradients, and exact bit flips."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from captum.attr import IntegratedGradients
from numpy.typing import NDArray
from torch import Tensor, nn

from pgmech.errors import UsageError
from pgmech.models.networks import Network
from pgmech.probes.sites import stream
from pgmech.probes.subject import Rows, Subject, array
from pgmech.text import first_line

Values = NDArray[np.float64]


class Space:
    """The space that paths run in: that of the subject's features or, for tokens, of their embeddings."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        takes_floats = subject.encode(subject.inputs[:1]).is_floating_point()
        self.embedding = None if takes_floats else _token_embedding(subject)

    @torch.no_grad()
    def points(self, rows: Rows) -> Values:
        features = self.subject.features[rows]
        if self.embedding is None:
            return features.astype(float)
        return array(self.embedding(self.subject.native(features).long()))

    def centre(self) -> Values:
        """The middle of the cube for bits, and otherwise the mean input."""
        features = self.subject.features
        # From the centre, a 0 and a 1 are equally far; from all zeros, no 0 bit could get any credit.
        if self.subject.bits is not None and self.embedding is None:
            return np.full(features.shape[1:], 0.0 if features.min() < 0 else 0.5)
        return np.asarray(sum(self.points(rows).sum(0) for rows in self.subject.slices()) / len(features))

    def random(self, count: int, generator: np.random.Generator) -> Values:
        """Some of the subject's inputs. In a task of parities, any string of bits is as likely an input."""
        if self.subject.parities:
            return generator.choice([0.0, 1.0], (count, self.subject.parities.n_bits))
        return self.points(generator.choice(len(self.subject.inputs), count))

    def explained(self, points: Tensor, rows: Tensor) -> Tensor:
        """`[point, position]`: the one logit, or the label's among several; without classes, every output."""
        subject, chosen = self.subject, rows.cpu().numpy()
        if self.embedding is None:
            outputs = subject.outputs(subject.from_features(points).clone())
        else:
            with self.embedding.register_forward_hook(lambda *_: points.clone()):
                outputs = subject.outputs_at(chosen)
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

    def __init__(self, space: Space, start: Values, rows: NDArray[np.intp], steps: int) -> None:
        subject = space.subject
        self._space, self._steps, self._batch = space, steps, max(subject.chunk_size, len(rows))
        self._start, self._end = subject.tensor(start), subject.tensor(space.points(rows))
        self._rows = torch.tensor(rows)
        with torch.no_grad():
            before, after = (space.explained(end, self._rows) for end in (self._start, self._end))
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
        n_features = self._space.subject.features[:1].size

        def credit(position: int) -> Values:
            def output(points: Tensor, rows: Tensor) -> Tensor:
                return self._space.explained(points, rows)[:, position]

            found = self._integrate(output, self._start, self._end)
            return np.asarray(found.reshape(len(found), n_features, -1).sum(-1))

        return np.stack([credit(position) for position in range(self.change.shape[1])], 1)

    def stage_credit(self, network: Network) -> dict[str, Values]:
        """`[input, position]` by stage: the readout sees the sum of what the embedding and blocks write."""
        with torch.no_grad():
            start, end = (
                stream(network, self._space.subject.from_features(x)) for x in (self._start, self._end)
            )

        def writes(states: dict[str, Tensor]) -> Tensor:
            stacked = torch.stack(list(states.values()), 1)
            return stacked.diff(dim=1, prepend=torch.zeros_like(stacked[:, :1]))

        def total(parts: Tensor, rows: Tensor) -> Tensor:
            # The readout acts on each position alone, so one pass over the sum credits them all.
            return network.readout(parts.sum(1)).sum(1)

        credit = self._integrate(total, writes(start), writes(end)).sum(-1)
        return dict(zip(start, credit.swapaxes(0, 1), strict=True))


@torch.no_grad()
def flip_influence(subject: Subject) -> Values:
    """`[position, bit]`: how often flipping the bit changes the answer, counted over all the inputs."""

    def answers(features: NDArray[Any]) -> NDArray[Any]:
        return subject.answers(subject.outputs(subject.from_features(subject.native(features))))

    spins, shape = subject.features.min() < 0, subject.features.shape[1:]
    n_bits = subject.features[:1].size
    flipped = np.zeros((subject.n_positions, n_bits))
    for features in subject.chunks(subject.features):
        before = answers(features)
        opposite = -features if spins else (features == 0).astype(features.dtype)
        for bit in range(n_bits):
            changed = np.where((np.arange(n_bits) == bit).reshape(shape), opposite, features)
            flipped[:, bit] += (answers(changed) != before).sum(0)
    return flipped / len(subject.inputs)
