"""Several sets of replicas side by side (Figs. 6, 8 and 9), for `geometry` and for the studies.

An outline is a set's numbers without its matrices: enough to compare it, and small enough to keep. In the
figures, each set is labelled by its number in the list.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from pgmech.observables.choices import class_label
from pgmech.observables.overlaps import OBSERVABLES, TREE_STATISTICS
from pgmech.results import style
from pgmech.stats.estimate import Estimate

MARKERS = {"memorization": "s", "retreat": "^", "recovery": "o"}
LABELS = {
    **style.SYMBOLS,
    "gap_connected": "connected gap",
    "residual_share": "residual share",
    "obtuse_fraction": "$P(R^W < 0)$",
    "matched r2_tree": r"matched $R^2_\mathrm{tree}$",
    "matched near_ultrametric": r"matched $P(\delta_\mathrm{um} < 0.1)$",
}
LOGARITHMIC = ("gap_connected", "chi_sg")


@dataclass(frozen=True)
class Outline:
    """What the figures that compare sets need to know about one set."""

    name: str
    endpoint_class: str
    window: str
    n_positions: int
    n_replicas: int
    matched_count: int
    estimates: dict[str, Estimate]

    def __getitem__(self, name: str) -> Estimate:
        """An estimate, without a value if the set lacks it. `matched NAME` is NAME at the matched count."""
        if name.startswith("matched "):
            name = f"{name.removeprefix('matched ')} at {self.matched_count}"
        return self.estimates.get(name, Estimate(None))


def at_count(count: int, estimates: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """The tree statistics under the names `NAME at COUNT`."""
    return {f"{name} at {count}": estimates[name] for name in TREE_STATISTICS}


def _look(one: Outline) -> dict[str, Any]:
    name = one.endpoint_class.removeprefix("endpoint-")
    return {
        "color": style.REGIME_COLOURS.get(name, style.BLACK),
        "marker": MARKERS.get(name, "D"),
        "markersize": 5,
    }


def _scale(sets: Sequence[Outline], name: str) -> str:
    """Logarithmic where the paper's is, unless that would hide a zero or show less than a decade."""
    estimates = [one[name] for one in sets]
    values = [estimate.value for estimate in estimates if estimate.value is not None]
    return "log" if name in LOGARITHMIC and values and 0 < 10 * min(values) <= max(values) else "linear"


def _names(sets: Sequence[Outline]) -> list[str]:
    return [
        style.plain(f"{k}. {one.name}, {class_label(one.endpoint_class)} ({one.n_replicas})")
        for k, one in enumerate(sets, 1)
    ]


def _say_if_empty(axis: Any) -> None:
    if not axis.containers:
        axis.text(
            0.5, 0.5, "undefined for every set", ha="center", color=style.GREY, transform=axis.transAxes
        )


def _rows(axis: Any, estimates: Sequence[Estimate], sets: Sequence[Outline], name: str) -> None:
    for number, (estimate, one) in enumerate(zip(estimates, sets, strict=True), 1):
        if estimate.value is not None:
            axis.errorbar(estimate.value, number, xerr=estimate.se, **_look(one))
    _row_axis(axis, len(sets), LABELS[name])
    _say_if_empty(axis)


def _row_axis(axis: Any, count: int, label: str) -> None:
    axis.set(xlabel=label, yticks=range(1, count + 1), ylim=(count + 0.5, 0.5))
    axis.xaxis.set_major_locator(MaxNLocator(2, steps=(1, 2, 4, 5, 10)))
    axis.grid(axis="y", color=style.LIGHT_GREY, linewidth=0.4)


def _points(axis: Any, sets: Sequence[Outline], pairs: Sequence[tuple[Estimate, Estimate]]) -> None:
    """Draw a numbered point for each set. Set the axis's scales first, since they place the numbers."""
    places = {}
    for number, (one, (x, y)) in enumerate(zip(sets, pairs, strict=True), 1):
        if x.value is not None and y.value is not None:
            axis.errorbar(x.value, y.value, xerr=x.se, yerr=y.se, elinewidth=0.8, **_look(one))
            places[str(number)] = x.value, y.value
    style.label_points(axis, places)
    axis.margins(0.16)  # Keeps the outermost numbers off the axes.


def _plane(axis: Any, sets: Sequence[Outline], x: str, y: str, *, narrow: bool = False) -> None:
    axis.set(xlabel=LABELS[x], ylabel=LABELS[y], xscale=_scale(sets, x), yscale=_scale(sets, y))
    _points(axis, sets, [(one[x], one[y]) for one in sets])
    if axis.get_xscale() == "log":
        low, high = axis.get_xlim()
        is_short = high < (30 if narrow else 300) * low
        if is_short:  # Matplotlib would label minor ticks, which run into each other.
            axis.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.xaxis.set_major_formatter("{x:g}")
        axis.xaxis.set_minor_formatter(NullFormatter())
    elif narrow:
        axis.xaxis.set_major_locator(MaxNLocator(3, steps=(1, 2, 5, 10)))
    _say_if_empty(axis)


def _between_classes(sets: Sequence[Outline], name: str) -> list[tuple[float, float]]:
    """The intervals outside every class's range of a quantity. A range takes at least two sets."""
    values = defaultdict[str, list[float]](list)
    for one in sets:
        value = one[name].value
        if value is not None:
            values[one.endpoint_class].append(value)
    if any(len(own) < 2 for own in values.values()):
        return []
    ranges = [(min(own), max(own)) for own in values.values()]
    return [
        (start, end)
        for start, end in pairwise(sorted({end for ends in ranges for end in ends}))
        if not any(low <= start and end <= high for low, high in ranges)
    ]


def _shade(axis: Any, sets: Sequence[Outline], x: str, y: str) -> None:
    for draw, name in ((axis.axvspan, x), (axis.axhspan, y)):
        for ends in _between_classes(sets, name):
            draw(*ends, color=style.LIGHT_GREY, alpha=0.4, linewidth=0, zorder=0)


def _key(figure: Figure, sets: Sequence[Outline]) -> None:
    """The legend goes below the panels, and the figure grows to hold it."""
    names = _names(sets)
    columns = max(1, int(figure.get_figwidth() / (0.058 * max(map(len, names)) + 0.45)))
    handles = [Line2D([], [], linestyle="", **_look(one)) for one in sets]
    style.legend_below(figure, handles, names, ncols=columns, title="sets, with their numbers of replicas")
    figure.set_figheight(figure.get_figheight() + 0.15 * (1 + np.ceil(len(sets) / columns)))


def _window(sets: Sequence[Outline]) -> str:
    windows = sorted({one.window for one in sets})
    return "positions: " + ", ".join(windows)


def _title(sets: Sequence[Outline]) -> str:
    counts = sorted({one.matched_count for one in sets})
    return f"{_window(sets)}; matched count: {', '.join(map(str, counts))}"


def overlaps_figure(sets: Sequence[Outline]) -> Figure:
    """Fig. 6. Sets measured on all positions get a second row, for the tail."""
    rows = {_window(sets): ""}
    if all("tail m" in one.estimates for one in sets):
        rows["positions: tail"] = "tail "
    figure, axes = style.panels(len(rows), 5, height=0.9 + 0.12 * len(sets), sharey=True)
    for row, (title, prefix) in enumerate(rows.items()):
        for axis, name in zip(axes[5 * row :], OBSERVABLES, strict=False):
            _rows(axis, [one[prefix + name] for one in sets], sets, name)
        axes[5 * row].set_ylabel("set")
        axes[5 * row + 2].set_title(title)
    _key(figure, sets)
    return figure


def separation_figure(sets: Sequence[Outline]) -> Figure:
    """Fig. 8. Bars are one standard error, except in the spread of R^W. Grey bands lie between classes."""
    figure, axes = style.panels(2, 4, height=max(2.0, 0.8 + 0.12 * len(sets)), title=_title(sets))
    lengths = sorted({one.n_positions for one in sets})
    across = [one.n_positions if len(lengths) > 1 else number for number, one in enumerate(sets, 1)]
    axes[0].set(ylabel=LABELS["gap_connected"], yscale=_scale(sets, "gap_connected"))
    _points(axes[0], sets, [(Estimate(x), one["gap_connected"]) for x, one in zip(across, sets, strict=True)])
    axes[0].set_xlabel("positions L" if len(lengths) > 1 else "set")
    axes[0].xaxis.set_major_locator(MaxNLocator(4, integer=True))
    _plane(axes[1], sets, "gap_connected", "residual_share", narrow=True)
    _plane(axes[2], sets, "matched r2_tree", "matched near_ultrametric", narrow=True)
    _plane(axes[3], sets, "obtuse_fraction", "matched near_ultrametric", narrow=True)
    _shade(axes[1], sets, "gap_connected", "residual_share")
    _shade(axes[3], sets, "obtuse_fraction", "matched near_ultrametric")

    for number, one in enumerate(sets, 1):
        low, high, mean, sd = (one[f"pairs {name}"].value for name in ("p1", "p99", "mean", "sd"))
        if mean is not None and sd is not None:
            colour = _look(one)["color"]
            axes[4].hlines(number, low, high, color=colour, linewidth=1)
            axes[4].hlines(number, mean - sd, mean + sd, color=colour, linewidth=5)
    axes[4].axvline(0, color=style.GREY, linewidth=0.6)
    _row_axis(axes[4], len(sets), "$R^W$: mean ± s.d.,\n1% to 99%")
    axes[4].set_ylabel("set")
    for axis, name in zip(
        axes[5:], ("matched r2_tree", "matched near_ultrametric", "obtuse_fraction"), strict=True
    ):
        _rows(axis, [one[name] for one in sets], sets, name)
    _key(figure, sets)
    return figure


def planes_figure(sets: Sequence[Outline]) -> Figure:
    """Fig. 9, which the paper draws for sets measured on the tail. Bars are one standard error."""
    figure, (gaps, angles) = style.panels(1, 2, height=2.9, title=_title(sets))
    _plane(gaps, sets, "chi_sg", "delta_n")
    _plane(angles, sets, "obtuse_fraction", "matched near_ultrametric")
    _shade(angles, sets, "obtuse_fraction", "matched near_ultrametric")
    _key(figure, sets)
    return figure


FIGURES: dict[str, Callable[[Sequence[Outline]], Figure]] = {
    "overlaps": overlaps_figure,
    "separation": separation_figure,
    "planes": planes_figure,
}
