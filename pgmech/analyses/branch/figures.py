"""Branches fanning out from their parent, and an ensemble's pooled rates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pgmech.results import style
from pgmech.spec import Spec
from pgmech.thresholds import Thresholds
from pgmech.training.history import History

_COLOURS = {True: style.REGIME_COLOURS["retreat"], False: style.REGIME_COLOURS["stable"]}


@dataclass(frozen=True)
class Fan:
    """The complete branches from one epoch."""

    label: str
    origin: Any  # The row of the parent's history at that epoch.
    end: int
    branches: Sequence[tuple[History, bool]]  # Each one's history, and whether it retreats.
    rate_ci: tuple[float, float] | None


def branches_figure(
    spec: Spec, parent: History, fans: Sequence[Fan], thresholds: Thresholds, title: str
) -> Figure:
    """The block accuracy of the parent and of its branches, in a panel for each arm."""
    figure, axes = style.panels(1, len(fans), height=2.8, narrow=len(fans) == 1, title=title, sharey=True)
    for axis, fan in zip(axes, fans, strict=True):
        start, per_epoch = int(fan.origin["update"]), spec.updates_per_epoch
        for history, fell in fan.branches:
            own = history[history["update"] > start]
            epochs = [start / per_epoch, *own["update"] / per_epoch]
            accuracy = [fan.origin[thresholds.curve], *own[thresholds.curve]]
            axis.plot(
                epochs, accuracy, color=_COLOURS[fell], lw=1.2, alpha=max(0.15, len(fan.branches) ** -0.2)
            )
        shown = parent[(parent["update"] >= start - (fan.end - start) / 2) & (parent["update"] <= fan.end)]
        axis.plot(
            shown["update"] / per_epoch, shown[thresholds.curve], color=style.BLACK, lw=1.6, ls=(0, (3, 1.5))
        )
        axis.plot(start / per_epoch, fan.origin[thresholds.curve], "o", color=style.BLACK)
        for level in (thresholds.reach, thresholds.fall):
            axis.axhline(level, color=style.LIGHT_GREY, lw=0.8, zorder=0)
        count = f"{sum(fell for _, fell in fan.branches)} of {len(fan.branches)} retreat"
        interval = f" [{fan.rate_ci[0]:.0%}, {fan.rate_ci[1]:.0%}]" if fan.rate_ci else ""
        axis.set_title(f"{fan.label}: {count}{interval}")
        axis.set(xlabel="epoch", ylim=(-0.02, 1.02))
        axis.xaxis.get_major_locator().set_params(integer=True)
    axes[0].set_ylabel(thresholds.curve_name)
    keys = [
        Line2D([], [], color=style.BLACK, ls=(0, (3, 1.5)), label="parent"),
        Line2D([], [], color=_COLOURS[True], label="branch that retreats"),
        Line2D([], [], color=_COLOURS[False], label="branch that does not"),
    ]
    style.legend_below(figure, handles=keys, ncols=3)
    return figure


def pooled_figure(rates: pd.DataFrame, seeds: pd.DataFrame, title: str) -> Figure:
    """Each arm's rate and interval, beside circles whose area counts the seeds with each rate."""
    figure, (axis,) = style.panels(height=2.8, narrow=True, title=title)
    for place, row in enumerate(rates.to_dict("records")):
        counts = seeds.loc[seeds["arm"] == row["arm"], "rate"].value_counts()
        areas = 300 * counts / row["seeds"]
        axis.scatter([place - 0.15] * len(counts), counts.index, areas, style.LIGHT_GREY, linewidths=0)
        if row["rate_ci"]:
            axis.plot([place + 0.15] * 2, row["rate_ci"], color=style.BLACK, lw=1.2)
            axis.plot(place + 0.15, row["rate"], "o", color=style.BLACK, ms=4)
    axis.set_xticks(range(len(rates)), rates["arm"])
    axis.set(xlim=(-0.6, len(rates) - 0.4), ylim=(-0.08, 1.08), ylabel="share of branches that retreat")
    axis.set_xlabel("grey: the seeds; black: their mean")
    return figure
