"""What the ablation probe gives, and its figure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgmech.probes.result import Result
from pgmech.results.panels import profile, whole_ticks
from pgmech.results.style import BLUE, GREY, legend, panels, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Ablation(Result):
    """A drop is the accuracy that an edit loses. The controls are random edits; `_se` is over them."""

    SCALARS = ("leading_singular_value", "mean_accuracy_drop", "late_accuracy_drop", "mean_control_drop")
    PROFILES = ("accuracy_drop", "control_drop")
    TABLES = (
        ("mode", "singular_values"),
        ("position", "bit_acc", "accuracy_drop", "control_drop", "control_drop_se"),
    )
    BRIEF = TABLES[1]

    block: int | None  # None for a layer that was chosen by name.
    linear_layer: str | None = None  # That name.
    leading_singular_value: float
    mean_accuracy_drop: float  # Over positions; for prefix parity from 1, since 0 is constant.
    late_accuracy_drop: float | None
    mean_control_drop: float
    mode: list[int]
    singular_values: list[float]
    position: list[int]
    bit_acc: list[float]
    accuracy_drop: list[float]
    control_drop: list[float]
    control_drop_se: list[float] | None

    def findings(self) -> list[str]:
        found = [
            f"Without the chosen modes of {self.place}, accuracy {_moves(self.mean_accuracy_drop)}, "
            f"{self.over_inputs}.",
            f"Under random edits of the same size it {_moves(self.mean_control_drop)} on average.",
        ]
        if len(self.position) == 1 and self.control_drop_se:
            found[-1] = f"{found[-1][:-1]} (SE {100 * self.control_drop_se[0]:.2g} over the edits)."
        most = max(self.accuracy_drop)
        if len(self.position) > 1 and most > 0:
            found.append(f"Position {self.accuracy_drop.index(most)} loses most: {100 * most:.3g} points.")
        return found

    @property
    def place(self) -> str:
        return f"layer {self.linear_layer}".strip() if self.block is None else f"block {self.block}'s FFN"

    def figure(self, title: str) -> Figure:
        figure, (left, right) = panels(1, 2, title=title)
        left.bar(self.mode, self.singular_values)
        left.set(xlabel="mode", ylabel=f"singular value in {plain(self.place)}")
        whole_ticks(left.xaxis)
        right.set_ylabel("accuracy lost")
        if len(self.position) == 1:
            errors = [float("nan"), *(self.control_drop_se or [float("nan")])]
            drops = [*self.accuracy_drop, *self.control_drop]
            right.bar(["modes removed", "random ± SE"], drops, yerr=errors, color=[BLUE, GREY])
            return figure
        profile(right, self.accuracy_drop, label="modes removed")
        profile(right, self.control_drop, self.control_drop_se, color=GREY, marker="^", label="random ± SE")
        legend(right)
        return figure


def _moves(drop: float) -> str:
    change = f"{'falls' if drop > 0 else 'rises'} by {100 * abs(drop):.3g} percentage points"
    return change if drop else "does not change"
