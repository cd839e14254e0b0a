"""One retreat, update by update: when the rule broke, and where."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pgmech.observables.retreats import Retreat
from pgmech.results import style
from pgmech.thresholds import EVALUATED, UNSEEN, Thresholds

_MOST_LAYER_LABELS = 20


def zoom_figure(
    updates: pd.DataFrame,
    *,
    acc_by_position: pd.DataFrame,
    layer_grad_norm: pd.DataFrame,
    layer_step_norm: pd.DataFrame,
    swaps: pd.DataFrame,
    fall: Retreat,
    thresholds: Thresholds,
    title: str,
) -> Figure:
    """Six panels of one retreat: accuracies, losses, each layer's gradient and step, and the swaps.

    The indices in `fall` are rows of `updates`.
    """
    figure, axes = style.panels(3, 2, height=2.5, title=title)
    accuracy, gradient, positions, step, loss, swap = axes
    time, (high, low) = updates["update"], (updates.iloc[row] for row in (fall.last_high, fall.retreat))

    for curve, label in {EVALUATED: "block", UNSEEN: "block, unseen"}.items():
        if curve == thresholds.curve:
            accuracy.plot(time, updates[curve], ".-", color=style.BLACK, ms=3, label=label)
        elif updates[curve].notna().any():
            accuracy.plot(time, updates[curve], color=style.SKY, lw=1, label=label)
    accuracy.plot(time, updates["bit_acc"], color=style.GREY, lw=1, label="bit")
    for level in (thresholds.reach, thresholds.fall):
        accuracy.axhline(level, color=style.LIGHT_GREY, lw=0.8, zorder=0)
    accuracy.set(ylabel="accuracy", ylim=(-0.02, 1.02))
    _legend_above(accuracy)

    _heatmap(
        positions, acc_by_position, "bit accuracy", vmin=min(0.5, acc_by_position.to_numpy().min()), vmax=1
    )
    positions.set_ylabel("position j")
    positions.yaxis.set_major_locator(MaxNLocator(integer=True))
    for axis, norms, label in [
        (gradient, layer_grad_norm, "gradient norm"),
        (step, layer_step_norm, "step norm"),
    ]:
        _heatmap(axis, norms, label, norm=LogNorm() if norms.to_numpy().any() else None)
        _label_layers(axis, list(norms.columns))
    _losses(loss, updates)
    for axis in (accuracy, gradient, positions, step, loss):
        axis.axvline(high["update"], color=style.VERMILION, lw=1, ls=":")
        axis.axvline(low["update"], color=style.VERMILION, lw=1.4)
        axis.set(xlabel="update", xlim=(time.iloc[0] - 0.5, time.iloc[-1] + 0.5))
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _swaps(swap, swaps, high, low, thresholds)
    return figure


def _legend_above(axis: Any, **options: Any) -> None:
    look = {"ncols": 3, "borderaxespad": 0, "handlelength": 1.2, "columnspacing": 1}
    style.legend(axis, loc="lower right", bbox_to_anchor=(1, 1), **look | options)


def _heatmap(axis: Any, table: pd.DataFrame, label: str, **scale: Any) -> None:
    extent = (table.index[0] - 0.5, table.index[-1] + 0.5, -0.5, table.shape[1] - 0.5)
    image = axis.imshow(
        table.to_numpy().T,
        origin="lower",
        aspect="auto",
        extent=extent,
        cmap=style.SEQUENTIAL,
        interpolation="nearest",
        **scale,
    )
    axis.figure.colorbar(image, ax=axis, label=label, pad=0.01)


def _label_layers(axis: Any, layers: list[str]) -> None:
    stride = -(-len(layers) // _MOST_LAYER_LABELS)
    axis.set_yticks(range(0, len(layers), stride), layers[::stride], fontsize=style.SMALL)


def _losses(axis: Any, updates: pd.DataFrame) -> None:
    lines = axis.plot(updates["update"], updates["loss"], color=style.BLACK, label="evaluation")
    lines += axis.plot(updates["update"], updates["batch_loss"], color=style.GREY, lw=1, label="minibatch")
    axis.set(ylabel="loss", yscale="log")
    if "sharpness" in updates:
        measured, right = updates.dropna(subset="sharpness"), axis.twinx()
        lines += right.plot(
            measured["update"], measured["sharpness"], "o-", color=style.BLUE, ms=3, lw=1, label="sharpness"
        )
        lines += right.plot(
            measured["update"], measured["threshold"], "--", color=style.BLUE, lw=1, label="threshold (guide)"
        )
        right.set_ylabel("preconditioned sharpness", color=style.BLUE)
        right.set_yscale("log")
        right.spines["top"].set_visible(False)
    _legend_above(axis, handles=lines, ncols=2)


def _swaps(axis: Any, swaps: pd.DataFrame, high: Any, low: Any, thresholds: Thresholds) -> None:
    """Draw the swaps. A bar runs from a state's accuracy to its accuracy with one layer exchanged."""
    rows = np.arange(len(swaps))
    for name, host, offset, colour, label in [
        (
            "inserted",
            high,
            0.2,
            style.VERMILION,
            f"update {high['update']:.0f} with a layer of {low['update']:.0f}",
        ),
        ("restored", low, -0.2, style.BLUE, "the reverse"),
    ]:
        base = host[thresholds.curve]
        axis.barh(rows + offset, swaps[f"{name}_block_acc"] - base, 0.4, left=base, color=colour, label=label)
        axis.axvline(base, color=colour, lw=0.8)
    _label_layers(axis, list(swaps["layer"]))
    axis.set(
        xlabel=f"{thresholds.curve_name} with one layer swapped",
        xlim=(0, 1.01),
        ylim=(-0.5, len(swaps) - 0.5),
    )
    _legend_above(axis)
