"""The figure of a probe's scalar results over many checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from pgmech.results.panels import floats, quantity_label, whole_ticks
from pgmech.results.style import CYCLE, legend, panels, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACCURACY = "eval_block_acc"


class RunSeries(NamedTuple):
    """One run's checkpoints, each with its `epoch`, `eval_block_acc` and numbers. A group shares a colour."""

    group: str
    points: list[dict[str, float | None]]


def sweep_figure(curves: Sequence[RunSeries], title: str) -> Figure:
    """A panel for each scalar against the epoch, or against block accuracy if runs have a point or two."""
    points = [point for curve in curves for point in curve.points]
    sparse = len(curves) > 1 and len(points) <= 2 * len(curves)
    across = _ACCURACY if sparse and all(point[_ACCURACY] is not None for point in points) else "epoch"
    names = [n for n in points[0] if n not in (across, "epoch") and any(p[n] is not None for p in points)]
    columns = 2 if len(names) == 4 else max(1, min(len(names), 3))
    figure, axes = panels(max(1, -(-len(names) // columns)), columns, height=2.1, title=title)
    groups = list(dict.fromkeys(curve.group for curve in curves))
    for axis, name in zip(axes, names, strict=False):
        lines = {}
        for group, run in curves:
            (lines[plain(group)],) = axis.plot(
                *(floats([point[key] for point in run]) for key in (across, name)),
                "o-",
                color=CYCLE[groups.index(group) % len(CYCLE)],
                alpha=1 if len(curves) == 1 else 0.6,
                markersize=3,
                linewidth=1,
            )
        axis.set(xlabel=quantity_label(across), ylabel=quantity_label(name))
        if axis is not axes[0]:
            axis.sharex(axes[0])
        if across == "epoch":
            whole_ticks(axis.xaxis)
        if len(groups) > 1 and axis is axes[0]:
            legend(axis, handles=list(lines.values()), labels=list(lines))
    for axis in axes[len(names) :]:
        axis.set_axis_off()
    return figure
