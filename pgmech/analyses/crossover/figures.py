"""Scans over the training-set size: Figs. 1, 5 and B1."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from pgmech.analyses.crossover.maths.curves import Curve, Probability, ScanRun, TailPoint
from pgmech.results import style
from pgmech.thresholds import PAPER_THRESHOLDS

_INPUTS = {"test": "all test draws", "unseen": "unseen inputs only"}
_ACCURACY = (-0.03, 1.03)
_MARKERS = "os^Dv"


def _size_axis(axis: Any, sizes: Sequence[int]) -> None:
    """Make the axis of N logarithmic, with labels at scanned sizes far enough apart to read."""
    axis.set(xscale="log", xlabel="training-set size N")
    ordered, ticks = sorted(set(sizes)), list[int]()
    for size in ordered:
        if not ticks or np.log(size / ticks[-1]) >= np.log(ordered[-1] / ordered[0]) / 7:
            ticks.append(size)
    axis.set_xticks(ticks, map(str, ticks))
    axis.xaxis.set_minor_locator(NullLocator())


def _n_c_label(curve: Probability) -> str:
    fit, (low, high) = curve.fit, curve.n_c_ci
    if fit and low and high:
        return f"$N_c$ = {fit.n_c:.0f}, w = {fit.w:.2f}"
    if low and high:
        return f"{low:.0f} < $N_c$ < {high:.0f}"
    if low or high:
        return f"$N_c$ > {low:.0f}" if low else f"$N_c$ < {high:.0f}"
    return "$N_c$ not found"


def probability_figure(curves: Sequence[Probability]) -> Figure:
    """Fig. 1b and c, on the test draws and on their unseen part. Dotted lines mark N_c."""
    figure, axes = style.panels(1, 2, height=3.1, sharey=True)
    sizes = [point.train_size for curve in curves for point in curve.points]
    for axis, (inputs, title) in zip(axes, _INPUTS.items(), strict=True):
        for place, curve in enumerate(curve for curve in curves if curve.inputs == inputs):
            if not curve.points:
                continue
            colour, fit = style.CYCLE[place % len(style.CYCLE)], curve.fit
            n, p, low, high = np.array(
                [(q.train_size, q.probability, *q.probability_ci) for q in curve.points]
            ).T
            axis.vlines(n, low, high, color=colour, lw=0.8, alpha=0.6)
            label = f"{style.plain(curve.label)}: {_n_c_label(curve)}"
            axis.plot(n, p, _MARKERS[place % len(_MARKERS)], color=colour, ms=4.5, label=label)
            if fit:
                grid = np.geomspace(n[0], n[-1], 200)
                axis.plot(grid, fit.probability(grid), color=colour)
                if all(curve.n_c_ci):
                    axis.axvline(fit.n_c, color=colour, ls=":", lw=1)
        axis.set(title=title, ylim=_ACCURACY)
        _size_axis(axis, sizes)
        if axis.lines:
            style.legend(axis, loc="upper center", bbox_to_anchor=(0.5, -0.17))
    axes[0].set_ylabel("learning probability, 95% Wilson")
    return figure


def bit_block_figure(curves: Sequence[Curve]) -> Figure:
    """Fig. B1b, a row for each scan."""
    figure, axes = style.panels(len(curves) // len(_INPUTS), len(_INPUTS), height=2.9)
    for axis, curve in zip(axes, curves, strict=True):
        found = curve.bit_block
        r = found.estimates["correlation"].value
        axis.plot(found.x, found.y, ".", ms=1.5, color=style.GREY, alpha=0.3, rasterized=True)
        axis.plot(*found.binned(), color=style.BLACK, label="binned mean")
        axis.plot([0, 1], [0, 1], "--", color=style.GREEN, label="independent positions")
        about = f"{len(found.x):,} checkpoints" + ("" if r is None else f", r = {r:.3f}")
        axis.set_title(f"{style.plain(curve.label)}\n{_INPUTS[curve.inputs]}: {about}")
        axis.set(xlabel=rf"$(A_\mathrm{{bit}})^{{{curve.length}}}$", ylabel="block accuracy")
        style.legend(axis, loc="lower right")
    return figure


def examples_figure(runs: Mapping[str, ScanRun]) -> Figure:
    """Figs. 1a and B1a: single runs, and a close-up of the first one around its first crossing."""
    figure, (curves, detail) = style.panels(1, 2, height=2.7)
    reach = PAPER_THRESHOLDS.reach
    for colour, (label, run) in zip(style.CYCLE, runs.items(), strict=False):
        curves.plot(run.epochs, run.history["block_acc"], color=colour, lw=1, label=label)
        if (crossing := run.crossing("block_acc", reach)) is not None:
            curves.plot(crossing, reach, "o", color=colour, mfc="white")
    curves.set(title="circles: first crossings", xlabel="epoch", ylabel="block accuracy")

    label, run = next(iter(runs.items()))
    crossing = run.crossing("block_acc", reach)
    tau = run.epochs - (crossing or 0)
    near = np.abs(tau) <= (np.inf if crossing is None else 50)
    for name, colour in (("bit", style.SKY), ("block", style.BLACK)):
        detail.plot(tau[near], run.history[f"{name}_acc"][near], color=colour, label=name)
    xlabel = "epoch" if crossing is None else f"epochs from the first crossing, at {crossing:g}"
    detail.set(title=label, xlabel=xlabel, ylabel="accuracy")
    for axis in (curves, detail):
        axis.axhline(reach, color=style.GREY, lw=0.7, ls=":")
        axis.set_ylim(_ACCURACY)
        style.legend(axis, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
    return figure


def tail_figure(points: Sequence[TailPoint], title: str) -> Figure:
    """Fig. 5. Bars are one jackknife standard error."""
    figure, (overlaps, accuracies) = style.panels(1, 2, height=2.9, title=title)
    sizes = [point.train_size for point in points]
    unseen, train = [point.unseen for point in points], [point.train for point in points]
    colours, symbols = style.OBSERVABLE_COLOURS, style.SYMBOLS
    names = ("m", "q_self", "q_cross", "chi_sg")
    lines = [(overlaps, unseen, name, colours[name], symbols[name]) for name in names]
    lines += [
        (accuracies, train, "bit_acc", style.BLACK, "training accuracy"),
        (accuracies, unseen, "bit_acc", style.SKY, "test accuracy"),
        (accuracies, train, "q_self", colours["q_self"], f"training {symbols['q_self']}"),
    ]
    for (axis, by_size, name, colour, label), marker in zip(lines, "os^Dos^", strict=True):
        values, errors = np.array([(one[name].value, one[name].se) for one in by_size], np.float64).T
        axis.errorbar(sizes, values, errors, color=colour, marker=marker, ms=4, capsize=2, label=label)
    accuracies.axhline(0.5, color=style.GREY, lw=0.7, ls=":")
    overlaps.set(title="(a) unseen inputs", ylabel="overlap")
    accuracies.set(title="(b) training set and unseen inputs", ylabel="bit accuracy, overlap")
    for axis in (overlaps, accuracies):
        _size_axis(axis, sizes)
        style.legend(axis, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=4, columnspacing=1)
    return figure
