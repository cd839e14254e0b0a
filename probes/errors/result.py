"""What the errors probe gives, and its figure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmech.probes.result import Result
from pgmech.results.panels import label_rows, whole_ticks
from pgmech.results.style import BLACK, GREY, panels, plain
from pgmech.text import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CUT_FIELDS = ("cut", "cut_agreement", "baseline_agreement", "block_acc_within", "block_acc_beyond")


@dataclass(frozen=True, kw_only=True)
class Errors(Result):
    SCALARS = (*CUT_FIELDS, "block_acc")
    TABLES = (("group", "group_size", "group_block_acc"),)
    BRIEF = TABLES[0]

    group_by: str
    block_acc: float
    group: list[Any]
    group_size: list[int]
    group_block_acc: list[float]
    # These are None unless the groups are numbers.
    cut: float | None  # The c for which "right exactly where group ≤ c" fits the most inputs.
    cut_agreement: float | None  # The share that it fits.
    baseline_agreement: float | None  # The share that always guessing the commoner outcome fits.
    block_acc_within: float | None  # Where group ≤ c.
    block_acc_beyond: float | None

    def findings(self) -> list[str]:
        found = [f"Block accuracy is {self.block_acc:.3f}, {self.over_inputs}."]
        if self.block_acc_within is not None and self.block_acc_beyond is not None:
            found += [
                f"It is {self.block_acc_within:.3f} up to {self.group_by} = {self.cut:g}, and "
                f"{self.block_acc_beyond:.3f} beyond.",
                f"That cut tells right from wrong for {self.cut_agreement:.1%} of the inputs, against "
                f"{self.baseline_agreement:.1%} for guessing the commoner outcome.",
            ]
        elif self.cut is not None:
            found.append(f"No cut on {self.group_by} does better than guessing the commoner outcome.")
        if len(found) < 3 and min(self.group_block_acc) < max(self.group_block_acc):
            worst = int(np.argmin(self.group_block_acc))
            found.append(
                f"It is lowest for {self.group_by} = {self.group[worst]}: {self.group_block_acc[worst]:.3f}, "
                f"over {counted(self.group_size[worst], 'input')}."
            )
        return found

    def figure(self, title: str) -> Figure:
        ordered, name = self.cut is not None, plain(self.group_by)
        figure, axes = panels(1, 2, title=title, sharex=ordered, sharey=not ordered)
        looks = zip(axes, (self.group_block_acc, self.group_size), ("block accuracy", "inputs"), strict=True)
        for (axis, values, label), colour in zip(looks, (None, GREY), strict=True):
            if self.cut is None:
                axis.barh(range(len(self.group)), values, color=colour)
                label_rows(axis, [plain(str(one)) for one in self.group])
                axis.set(xlabel=label, ylabel=name if axis is axes[0] else "")
                continue
            gap = float(min(np.diff(self.group), default=1))
            axis.bar(self.group, values, 0.8 * gap, color=colour)
            axis.axvline(max(self.cut, self.group[0] - gap) + gap / 2, color=BLACK, ls="--", lw=1)
            axis.set(xlabel=f"{name} (dashed: the cut)", ylabel=label)
            if gap >= 1:
                whole_ticks(axis.xaxis)
        return figure
