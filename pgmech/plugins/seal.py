"""What a spec keeps of its task and model: enough to read the run without them, and to notice an edit."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pgmech.plugins.sketch import Sketch, agree, all_agree

BUILT_IN = "built in"  # In place of the digest of pgmech's own source.

# How the names begin of the settings that decide a task, its data, and what a model does.
_OF_THE_TASK = ("task", "length")
_OF_THE_DATA = (*_OF_THE_TASK, "train_size", "data_seed", "split", "eval_inputs")
_OF_THE_MODEL = (*_OF_THE_TASK, "model", "depth", "width", "heads", "ffn", "dtype")


@dataclass(frozen=True)
class Shape:
    """What a model must fit.

    >>> shape = Shape(inputs=(2, 47), positions=1, classes=47)
    >>> shape.outputs, shape.tokens, shape.channels, shape.sequence
    (47, 2, 47, 3)
    """

    inputs: tuple[int, ...]  # Of one input.
    positions: int  # Labels for each input.
    classes: int

    @property
    def outputs(self) -> int:
        """Logits for each input. Two classes take one for each position."""
        return self.positions * (1 if self.classes == 2 else self.classes)

    @property
    def logits(self) -> tuple[int, ...]:
        """The shape of one input's logits."""
        return (self.positions,) if self.classes == 2 else (self.positions, self.classes)

    @property
    def channels(self) -> int:
        """The Transformer and CNN read an input as tokens, whose channels are its last of several axes."""
        return self.inputs[-1] if len(self.inputs) > 1 else 1

    @property
    def tokens(self) -> int:
        return math.prod(self.inputs) // self.channels

    @property
    def sequence(self) -> int:
        """The tokens and, unless each has a label of its own, a blank token after them for each label."""
        return self.tokens if self.tokens == self.positions else self.tokens + self.positions


class Behaviour(NamedTuple):
    """What a user's model does from the seed 0, on a few draws of its task."""

    inputs: Sketch
    weights: Sketch
    buffers: Sketch
    outputs: Sketch  # In evaluation mode.
    moved_outputs: Sketch  # With larger weights and none at zero, which wakes what is idle at the start.
    masks: Sketch  # Of a bare dropout. Torch draws other ones on ARM than on x86.
    gradient: Sketch  # In training mode.
    moved_gradient: Sketch
    next_buffers: Sketch  # After one pass in training mode.

    def change_to(self, other: "Behaviour") -> str | None:
        """The first thing in which `other` differs beyond rounding, in words."""
        words = {"inputs": "inputs", "weights": "first weights", "buffers": "buffers or frozen weights"}
        words |= dict.fromkeys(("outputs", "moved_outputs"), "outputs")
        if agree(self.masks, other.masks):
            words |= dict.fromkeys(("gradient", "moved_gradient"), "gradients") | {"next_buffers": "buffers"}
        changed = (name for name in words if not agree(getattr(self, name), getattr(other, name)))
        return words.get(next(changed, ""))


@dataclass(frozen=True)
class Seal:
    """What a spec's task and model gave when it was requested. The fields up to `data` are in its key."""

    task_code: str  # Digests of the source.
    model_code: str
    shape: Shape
    reach: float
    fall: float
    data: tuple[str, ...] = ()  # Digests of the training set and of the evaluation set.
    behaviour: Behaviour | None = None
    # Of a user's task: its training set, its evaluation set, and that set's groups and posterior.
    sketches: tuple[Sketch, ...] = field(default=(), compare=False)
    # The digests that `ReleasedReach` gives to the same two sources, if they are others.
    released_code: tuple[str, ...] = field(default=(), compare=False)

    @property
    def has_own_task(self) -> bool:
        return self.task_code != BUILT_IN

    @property
    def has_own_model(self) -> bool:
        return self.model_code != BUILT_IN

    @property
    def is_untried(self) -> bool:
        """Whether it names a user's code, and holds nothing of what that did."""
        return (self.has_own_task and not self.sketches) or (self.has_own_model and not self.behaviour)

    def has_data(self, place: int, sketch: Sketch) -> bool:
        """Whether its sketch at this place agrees with the given one."""
        return bool(self.sketches) and agree(self.sketches[place], sketch)

    def differences(self, other: "Seal", settings: Collection[str] = ()) -> dict[str, tuple[Any, Any]]:
        """How the plugins of `other` differ, as far as the `settings` that differ don't explain it."""

        def explained(beginnings: tuple[str, ...]) -> bool:
            return any(name.startswith(beginnings) for name in [*settings, *found])

        found: dict[str, tuple[Any, Any]] = {}
        for place, kind in enumerate(("task", "model")):
            ours, theirs = getattr(self, f"{kind}_code"), getattr(other, f"{kind}_code")
            same = ours == theirs or self._released(place) == theirs or other._released(place) == ours
            if not same and kind not in settings:
                found[f"{kind}_code"] = ours, theirs
        facts = (self.shape, self.reach, self.fall), (other.shape, other.reach, other.fall)
        if facts[0] != facts[1] and not explained(_OF_THE_TASK):
            found["task_code"] = facts
        sketched = self.sketches and other.sketches
        same_data = all_agree(self.sketches, other.sketches) if sketched else self.data == other.data
        if not same_data and not explained(_OF_THE_DATA):
            found["task_data"] = self.data, other.data
        change = self.behaviour and other.behaviour and self.behaviour.change_to(other.behaviour)
        if change and not explained(_OF_THE_MODEL):
            found["task_data" if change == "inputs" else "model_behaviour"] = change, change
        return found

    def _released(self, place: int) -> str | None:
        return self.released_code[place] if self.released_code else None

    def is_like(self, other: "Seal") -> bool:
        """Whether two seals with one key are known to be of the same code, or nothing is known of either."""
        return self.is_untried == other.is_untried and not self.differences(other)


def change_text(name: str, change: Any) -> str | None:
    """One of `Seal.differences` in words."""
    return {
        "task_code": "other code of its task",
        "model_code": "other code of its model",
        "task_data": "other data from its task",
        "model_behaviour": f"other {change} of its model",
    }.get(name)
