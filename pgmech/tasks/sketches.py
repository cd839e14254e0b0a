"""Sketches of what a user's task gives, by which it is known again within rounding."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from pgmech.plugins.sketch import Sketch, sketch
from pgmech.tasks.examples import CheckedTask, Examples

_ROUNDING = 1e-5  # Data goes through fewer operations than a network's numbers.
_ENCODED_AT_ONCE = 4096


def sketch_of_data(task: CheckedTask, examples: Examples) -> Sketch:
    """Of the labels, the inputs and their encoding."""

    def arrays() -> Iterator[NDArray[Any]]:
        for first in range(0, len(examples), _ENCODED_AT_ONCE):
            some = examples[first : first + _ENCODED_AT_ONCE]
            yield from (some.labels, some.inputs, task.encode(some.inputs))

    return sketch(arrays(), _ROUNDING)


def sketch_of_groups(task: CheckedTask, examples: Examples) -> Sketch:
    """Of the groups, the posterior and the optimum, which a run stores beside its labels."""
    named = {**task.groups(examples), **task.optimum()}
    return sketch([list(named), *named.values(), task.posterior(examples)], _ROUNDING)
