"""The figures of `contrast`, drawn from the rows of its tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from pgmech.results.panels import empty, floats, profile, quantity_label
from pgmech.results.style import BLUE, GREY, MOMENT_LOOKS, legend_below, panels

Rows = Sequence[Mapping[str, Any]]


def contrast_figure(events: Rows, classes: Rows, peak: Rows, title: str) -> Figure:
    """A panel for each quantity, with each difference and its interval."""
    effects = []  # Each is a row, the column to draw from it, and a label.
    for row in events:
        interval = f"offset {row['offset']}" if row["offset"] else "the fall"
        effects.append((row, "delta_delta", f"ΔΔ, {interval} ({row['n_seeds']})"))
    for row in classes:
        label = f"retreat − stable,\nApp. A.2 ({row['n_retreat']}, {row['n_stable']})"
        effects.append((row, "difference", label))
    effects += [(row, "change", f"retreat − peak ({row['n_seeds']})") for row in peak]
    names = list(dict.fromkeys(row["quantity"] for row, _, _ in effects))
    columns, height = min(len(names), 2), 0.9 + 0.28 * len(effects) / len(names)
    figure, axes = panels(
        -(-len(names) // columns), columns, height=height, title=f"{title}: 95% intervals (seeds)"
    )
    for axis, name in zip(axes, names, strict=False):
        own = [effect for effect in effects if effect[0]["quantity"] == name]
        for place, (row, key, _) in enumerate(own):
            axis.plot(floats([row[key]]), [place], "o", color=BLUE)
            if row[f"{key}_ci"]:
                axis.hlines(place, *row[f"{key}_ci"], color=BLUE)
        if all(row[key] is None for row, key, _ in own):
            empty(axis, f"{quantity_label(name)}: nothing to compare")
            continue
        axis.axvline(0, color=GREY, linewidth=0.8)
        axis.set_yticks(range(len(own)), [label for _, _, label in own])
        axis.set(xlabel=quantity_label(name), ylim=(len(own) - 0.5, -0.5))
        axis.locator_params(axis="x", nbins=5)
    for axis in axes[len(names) :]:
        axis.set_axis_off()
    return figure


def profile_figure(rows: Rows, title: str) -> Figure:
    """Fig. A1b and c: means by position at the peak and at the retreat."""
    names = list(dict.fromkeys(row["quantity"] for row in rows))
    title = f"{title}: mean ± SE over {max(row['n_seeds'] for row in rows)} seeds"
    figure, axes = panels(1, len(names), height=2.6, title=title, sharey=True)
    for axis, name in zip(axes, names, strict=True):
        own = [row for row in rows if row["quantity"] == name]
        for moment, look in MOMENT_LOOKS.items():
            means, errors = ([row[key] for row in own] for key in (moment, f"{moment}_se"))
            profile(axis, means, errors, label=moment, **look)
        axis.set_ylabel(quantity_label(name))
    legend_below(figure, *axes[0].get_legend_handles_labels(), ncols=2)
    return figure
