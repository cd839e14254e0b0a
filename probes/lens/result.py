"""What the lens probe gives, and its figure."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from pgmech.probes.result import Result
from pgmech.results.panels import heatmap, label_rows
from pgmech.results.style import SEQUENTIAL, SMALL, VERMILION, legend, panels

_MOST_BLOCKS, _MOST_HEADS = 12, 8  # In the figure.


@dataclass(frozen=True, kw_only=True)
class Lens(Result):
    """Accuracies are `[stage, position]`, on the `n_scored` inputs that no readout was fitted on."""

    SCALARS = ("final_frontier", "final_accuracy")
    PROFILES = ("final_profile",)
    TABLES = (("stage", "frontier", "mean_accuracy", "mean_head_accuracy"),)

    n_fitted: int
    n_scored: int
    final_frontier: float
    final_accuracy: float
    final_profile: list[float]
    stage: list[str]
    accuracy: list[list[float]]  # Of a least-squares readout for each stage and position.
    accuracy_se: list[list[float]]
    head_accuracy: list[list[float]]  # Of the model's own head, applied early.
    frontier: list[float]  # Where the readout's accuracy first falls below 3/4, an overlap of 1/2.
    mean_accuracy: list[float]  # Over positions 1 and up.
    mean_head_accuracy: list[float]
    attention: list[list[list[list[float]]]] | None  # `[block, head, query, key]`, the mean over inputs.

    def figure(self, title: str) -> Figure:
        figure, (blank,) = panels(height=6.6 if self.attention else 2.8, title=title)
        blank.remove()
        parts = figure.subfigures(
            2 if self.attention else 1, squeeze=False, height_ratios=[2, 3] if self.attention else None
        ).ravel()
        fitted, head = parts[0].subplots(1, 2)
        heatmap(fitted, self.accuracy, "accuracy of a fitted readout", vmin=0.5, vmax=1)
        heatmap(head, self.head_accuracy, "accuracy of the model's head", vmin=0.5, vmax=1)
        frontier = np.minimum(self.frontier, len(self.final_profile) - 0.6)
        fitted.plot(frontier, range(len(self.stage)), "o-", color=VERMILION, markersize=4, label="frontier")
        legend(fitted, loc="lower center", bbox_to_anchor=(0.5, 1))
        for axis in (fitted, head):
            label_rows(axis, self.stage)
            axis.set_xlabel("position $j$")
        if self.attention:
            maps = np.array(self.attention[:_MOST_BLOCKS])[:, :_MOST_HEADS]
            grid = parts[1].subplots(
                maps.shape[1], len(maps), squeeze=False, subplot_kw={"xticks": [], "yticks": []}
            )
            for (head_index, block), axis in np.ndenumerate(grid):
                image = axis.imshow(
                    maps[block, head_index], cmap=SEQUENTIAL, vmin=0, vmax=maps.max(), origin="lower"
                )
                axis.set_title("" if head_index else f"block {block}", fontsize=SMALL)
                axis.set_ylabel("" if block else f"head {head_index}", fontsize=SMALL)
            parts[1].colorbar(image, ax=grid, label="mean attention", aspect=40)
            parts[1].supxlabel("In each map, keys run rightwards and queries upwards.", fontsize=SMALL)
        return figure
