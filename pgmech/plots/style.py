"""The look that every figure shares. Figures are built without pyplot, so they touch no global state."""

import io
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under the common colour-vision deficiencies.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
BLACK, GREY, LIGHT_GREY = "#000000", "#777777", "#CCCCCC"
CYCLE = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, BLACK)

# A regime or endpoint class has one colour throughout, and so has an observable.
REGIME_COLOURS = {
    "memorization": PURPLE,
    "never": GREY,
    "stable": GREEN,
    "retreat": VERMILION,
    "recovery": BLUE,
    "neither": ORANGE,
}
OBSERVABLE_COLOURS = {"m": BLUE, "q_self": ORANGE, "q_cross": GREEN, "delta_n": VERMILION, "chi_sg": PURPLE}
SYMBOLS = {
    "m": "m",
    "q_self": r"$q_\mathrm{self}$",
    "q_cross": r"$q_\mathrm{cross}$",
    "delta_n": r"$\Delta_N$",
    "chi_sg": r"$\chi_\mathrm{SG}$",
}
SEQUENTIAL, DIVERGING = "viridis", "RdBu_r"


def panels(
    rows: int = 1,
    columns: int = 1,
    *,
    size: tuple[float, float] = (4.0, 3.0),
    title: str = "",
    **options: Any,
) -> tuple[Figure, list[Any]]:
    """A figure and its axes, row by row. `size` is one panel's, in inches; `title` may be a user's text."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.set_prop_cycle(color=CYCLE)
    if title:
        figure.suptitle(plain(title))
    return figure, axes


def plain(text: str) -> str:
    """A user's text, kept from being read as mathematics."""
    return text.replace("$", r"\$")


def legend(axis: Any, **options: Any) -> None:
    axis.legend(**{"frameon": False, "fontsize": "small", **options})


def legend_below(figure: Figure, *entries: Any, **options: Any) -> None:
    figure.legend(*entries, loc="outside lower center", frameon=False, fontsize="small", **options)


def render(figure: Figure, format: str = "png", dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format, dpi=dpi)
    return buffer.getvalue()
