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
    """The space that paths run in: that of the subject's inputs or, for tokens, of their embeddings."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        takes_floats = subject.encode(subject.inputs[:1]).is_floating_point()
        self.embedding = None if takes_floats else _token_embedding(subject)
        if subject.parities:
            n_bits = subject.parities.n_bits
            self._of_zeros = subject.encode(np.zeros((1, n_bits), np.uint8))
            self._of_each_bit = subject.encode(np.eye(n_bits, dtype=np.uint8)) - self._of_zeros

    def encode(self, points: Tensor) -> Tensor:
        """An affine encoding of bits extends off the cube. A bit then gets the credit of all its channels."""
        if not self.subject.parities:
            return points
        encoded: Tensor = self._of_zeros + torch.tensordot(points, self._of_each_bit, 1)
        return encoded

    @torch.no_grad()
    def points(self, rows: Rows) -> Values:
        inputs = self.subject.inputs[rows]
        if self.embedding is None:
            return inputs.astype(float)
        return array(self.embedding(self.subject.encode(inputs).long()))

    def centre(self) -> Values:
        """The middle of the cube for bits, and otherwise the mean input."""
        inputs = self.subject.inputs
        # From the centre, a 0 and a 1 are equally far; from all zeros, no 0 bit could get any credit.
        if self.subject.bits is not None and self.embedding is None:
            return np.full(inputs.shape[1:], 0.0 if inputs.min() < 0 else 0.5)
        return np.asarray(sum(self.points(rows).sum(0) for rows in self.subject.slices()) / len(inputs))

    def random(self, count: int, generator: np.random.Generator) -> Values:
        """Some of the subject's inputs. In a task of parities, any string of bits is as likely an input."""
        if self.subject.parities:
            return generator.choice([0.0, 1.0], (count, self.subject.parities.n_bits))
        return self.points(generator.choice(len(self.subject.inputs), count))

    def explained(self, points: Tensor, rows: Tensor) -> Tensor:
        """`[point, position]`: the one logit, or the label's among several; without classes, every output."""
        subject, chosen = self.subject, rows.cpu().numpy()
        if self.embedding is None:
            outputs = subject.outputs(self.encode(points).clone())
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
        n_features = self._space.subject.inputs[:1].size

        def credit(position: int) -> Values:
            def output(points: Tensor, rows: Tensor) -> Tensor:
                return self._space.explained(points, rows)[:, position]

            found = self._integrate(output, self._start, self._end)
            return np.asarray(found.reshape(len(found), n_features, -1).sum(-1))

        return np.stack([credit(position) for position in range(self.change.shape[1])], 1)

    def stage_credit(self, network: Network) -> dict[str, Values]:
        """`[input, position]` by stage: the readout sees the sum of what the embedding and blocks write."""
        with torch.no_grad():
            start, end = (stream(network, self._space.encode(x)) for x in (self._start, self._end))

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

    def answers(inputs: NDArray[Any]) -> NDArray[Any]:
        return subject.answers(subject.outputs(subject.encode(inputs)))

    spins, shape, n_bits = subject.inputs.min() < 0, subject.inputs.shape[1:], subject.inputs[:1].size
    flipped = np.zeros((subject.n_positions, n_bits))
    for inputs in subject.chunks():
        before = answers(inputs)
        opposite = -inputs if spins else (inputs == 0).astype(inputs.dtype)
        for bit in range(n_bits):
            changed = np.where((np.arange(n_bits) == bit).reshape(shape), opposite, inputs)
            flipped[:, bit] += (answers(changed) != before).sum(0)
    return flipped / len(subject.inputs)
