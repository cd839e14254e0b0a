"""The kinds of panel that the probes' figures are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.results.style import CYCLE, GREY, SEQUENTIAL, legend

TALL = 3.0  # The height of a panel with a row for each layer.
_MOST_LABELS = 20
_QUANTITIES = {
    "eval_block_acc": "block accuracy",
    "grad_norm": "gradient norm",
    "lambda_min": r"$\lambda_\min$",
    "lambda_max": r"$\lambda_\max$",
    "ratio": "sharpness / threshold",
    "accuracy_drop": "accuracy drop, modes removed",
    "control_drop": "accuracy drop, random edits",
    "target_fraction": r"target's share of the power, $\rho_j$",
    "mean_target_fraction": r"mean $\rho_j$",
    "late_target_fraction": r"mean $\rho_j$, second half",
    "late_accuracy_drop": "accuracy drop, second half",
    "flip_needed": "influence of needed bits",
    "flip_spurious": "influence of other bits",
    "mean_flip_needed": "mean influence of needed bits",
    "mean_flip_spurious": "mean influence of other bits",
    "ig_overlap": "IG overlap",
    "mean_ig_overlap": "mean IG overlap",
}


def quantity_label(key: str) -> str:
    """An axis label for a key of a probe's result."""
    return _QUANTITIES.get(key, key.replace("_", " "))


def floats(values: Any) -> NDArray[np.float64]:
    """None becomes NaN, which matplotlib leaves out."""
    return np.array(values, np.float64)


def whole_ticks(axis: Any) -> None:
    axis.get_major_locator().set_params(steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)


def label_rows(axis: Any, names: Sequence[str]) -> None:
    stride = -(-len(names) // _MOST_LABELS)
    axis.set_yticks(range(0, len(names), stride), names[::stride])


def empty(axis: Any, reason: str) -> None:
    axis.text(
        0.5, 0.5, reason.replace("; ", ";\n"), ha="center", va="center", color=GREY, transform=axis.transAxes
    )
    axis.set_axis_off()


def layer_bars(
    axis: Any, layers: Sequence[str], label: str, series: dict[str, Any], errors: Any = None
) -> None:
    """The first layer is at the bottom. Series that are None are left out."""
    shown = {name: values for name, values in series.items() if values is not None}
    for index, (name, values) in enumerate(shown.items()):
        rows = np.arange(len(layers)) + 0.8 * ((index + 0.5) / len(shown) - 0.5)
        axis.barh(
            rows, values, 0.8 / len(shown), xerr=errors, label=name, color=CYCLE[list(series).index(name)]
        )
    label_rows(axis, layers)
    axis.set_xlabel(label)
    if shown and len(series) > 1:
        legend(axis, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(shown))


def profile(axis: Any, values: Any, errors: Any = None, **style: Any) -> None:
    """Values by position."""
    bars = None if errors is None else floats(errors)
    axis.errorbar(range(len(values)), floats(values), bars, **{"marker": "o", "markersize": 4, **style})
    axis.set_xlabel("position $j$")
    whole_ticks(axis.xaxis)


def heatmap(axis: Any, matrix: Any, label: str, *, first_column: int = 0, **style: Any) -> None:
    rows, columns = np.shape(matrix)
    extent = (first_column - 0.5, first_column + columns - 0.5, -0.5, rows - 0.5)
    image = axis.imshow(
        floats(matrix), origin="lower", aspect="auto", extent=extent, **{"cmap": SEQUENTIAL, **style}
    )
    axis.figure.colorbar(image, ax=axis, label=label)
    whole_ticks(axis.xaxis)
    whole_ticks(axis.yaxis)
