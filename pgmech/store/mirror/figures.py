"""The figures of a run and of its retreats. Workers draw them, so this module imports no MLflow.

Margins are fixed, since automatic layout doubles the time to draw.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmech.context import own_context
from pgmech.observables.overlaps import frontier
from pgmech.observables.retreats import Retreat
from pgmech.recording import Setup
from pgmech.results import style
from pgmech.text import first_line
from pgmech.thresholds import EVALUATED, UNSEEN
from pgmech.training.history import History, own_retreats, retreats

if TYPE_CHECKING:
    from matplotlib.figure import Figure


HEATMAP = "heatmap.png"
# As `MlflowClient.log_image` names an image for the UI's charts, but always the same, so that it is replaced.
_CHARTED = "images/heatmap+step+0+timestamp+0+00000000-0000-0000-0000-000000000000"
_PREVIEW_PIXELS = 340, 340  # The UI shows a preview at its own size, and this lets three share a row.


def trajectory_figure(spec: Setup, history: History, title: str) -> Figure:
    """Accuracies (top) and overlaps (bottom) against the epoch, with each retreat shaded until recovery."""
    figure, (top, bottom) = style.panels(2, height=2.1, title=title, sharex=True)
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.085, right=0.8, top=0.91, bottom=0.11, hspace=0.12)
    epochs = history["update"] / spec.updates_per_epoch

    if spec.positions > 1:
        top.plot(epochs, history["bit_acc"], color=style.GREY, lw=1, label="bit")
    for curve, label in {EVALUATED: "block" if spec.positions > 1 else "accuracy", UNSEEN: "unseen"}.items():
        colour, width = (style.BLACK, 1.4) if curve == spec.thresholds.curve else (style.SKY, 1)
        if np.isfinite(history[curve]).any():
            top.plot(epochs, history[curve], color=colour, lw=width, label=label)
    if spec.track_train and np.isfinite(history["train_block_acc"]).any():
        top.plot(epochs, history["train_block_acc"], color=style.GREEN, lw=1, label="training set")
    for level in (spec.thresholds.reach, spec.thresholds.fall):
        top.axhline(level, color=style.LIGHT_GREY, lw=0.8, ls="--", zorder=0)
    for number, event in enumerate(retreats(history, spec.thresholds)):
        end = epochs[-1 if event.recovery is None else event.recovery]
        shade = {"color": style.REGIME_COLOURS["retreat"], "alpha": 0.15, "lw": 1}
        top.axvspan(epochs[event.retreat], end, label=None if number else "in retreat", **shade)
    top.set(ylabel="accuracy", ylim=(-0.02, 1.02))

    for name in ("m", "q_self", "delta_n"):
        colour, label = style.OBSERVABLE_COLOURS[name], style.SYMBOLS[name]
        bottom.plot(epochs, history[name], color=colour, lw=1.2, label=label)
    bottom.set(xlabel="epoch", ylabel="overlap")
    if spec.eval_every == "log":
        bottom.set_xscale("symlog", linthresh=1)
    bottom.set_xlim(0, epochs[-1] or 1)
    for axis in (top, bottom):
        style.legend(axis, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def retreat_figure(spec: Setup, history: History, event: Retreat, title: str) -> Figure:
    """A heatmap of the truth alignment m by position and time around one retreat, with its frontier."""
    figure, [axis] = style.panels(height=2.4, narrow=True, title=title)
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.13, right=0.8, top=0.88, bottom=0.18)
    tau = (history["update"][event.window] - history["update"][event.retreat]) / spec.updates_per_epoch
    profiles = history["m_by_position"][event.window]
    rows, colours = np.arange(spec.positions, dtype=float), profiles.T
    if spec.positions == 1:  # It fills the height, behind the accuracy.
        rows, colours = np.array([0.25, 0.75]), colours.repeat(2, 0)
    mesh = axis.pcolormesh(tau, rows, colours, vmin=0, vmax=1, cmap=style.SEQUENTIAL)
    if spec.positions > 1:
        # A profile that never falls has its frontier at L, which is drawn just inside the top edge.
        axis.plot(tau, np.minimum(frontier(profiles), spec.positions - 0.6), color=style.VERMILION, lw=1.5)
        axis.set_ylabel("position j")
        axis.yaxis.get_major_locator().set_params(integer=True)
    else:
        axis.plot(tau, history[spec.thresholds.curve][event.window], color=style.VERMILION, lw=1.5)
        axis.set_ylabel(spec.thresholds.curve_name.replace("block ", ""))
    axis.axvline(0, color="white", lw=1, ls="--")
    axis.set_xlabel("epochs from the retreat, τ")
    label = "m(j, τ); line: frontier" if spec.positions > 1 else "m(τ)"
    figure.colorbar(mesh, cax=figure.add_axes((0.82, 0.18, 0.03, 0.7)), label=label)
    return figure


def heatmap_files(png: bytes) -> dict[str, bytes]:
    """A retreat's heatmap as a file, and as an image that the UI can set beside other runs'."""
    from PIL import Image, UnidentifiedImageError

    try:
        small, preview = Image.open(io.BytesIO(png)), io.BytesIO()
    except UnidentifiedImageError:  # A stored one may be damaged.
        return {}
    small.thumbnail(_PREVIEW_PIXELS)
    small.save(preview, "png")
    return {HEATMAP: png, f"{_CHARTED}.png": png, f"{_CHARTED}+compressed.png": preview.getvalue()}


@dataclass(frozen=True)
class RunFigures:
    """PNG files. One that can't be drawn is left out, and `failure` says why."""

    trajectory: bytes | None
    heatmaps: dict[str, dict[str, bytes]]  # Each retreat's files, by the value of its `UPDATE_TAG`.
    failure: str | None


def draw_run(spec: Setup, history: History, title: str, drawn_to: int) -> RunFigures:
    """A run's trajectory, and the heatmap of each retreat that reaches past the update `drawn_to`."""
    failures = []

    def drawn(make_figure: Callable[..., Figure], *arguments: Any, dpi: int) -> bytes | None:
        try:
            with own_context():
                return style.render(make_figure(spec, history, *arguments), dpi=dpi)
        except Exception as error:  # No fault in a figure may cost the user the numbers.
            failures.append(f"{type(error).__name__}: {first_line(error)}")
            return None

    trajectory, heatmaps = drawn(trajectory_figure, title, dpi=120), {}
    for number, event in own_retreats(spec, history):
        if history["update"][event.window][-1] > drawn_to:
            heatmap = drawn(retreat_figure, event, f"{title}, retreat {number}", dpi=150)
            if heatmap:
                heatmaps[str(history["update"][event.retreat])] = heatmap_files(heatmap)
    return RunFigures(trajectory, heatmaps, failures[0] if failures else None)
