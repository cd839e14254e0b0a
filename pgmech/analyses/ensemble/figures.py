"""The endpoint classes of an ensemble, cell by cell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pgmech.cells import Cell
from pgmech.observables.classes import CLASSES
from pgmech.results import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def classes_figure(cells: Sequence[Cell], shares: pd.DataFrame, title: str) -> Figure:
    """A panel for each class, with a row for each cell. `shares` has `class`, `share` and `share_ci`."""
    height = min(60, 1.1 + 0.18 * len(cells))
    figure, axes = style.panels(1, len(CLASSES), height=height, title=title, sharex=True, sharey=True)
    for axis, name in zip(axes, CLASSES, strict=True):
        rows = shares[shares["class"] == name]
        share = rows["share"].to_numpy(float, na_value=np.nan)
        low, high = np.array(
            [pair if isinstance(pair, tuple) else (np.nan, np.nan) for pair in rows["share_ci"]]
        ).T
        errors, colour = np.maximum([share - low, high - share], 0), style.REGIME_COLOURS[name]
        axis.barh(range(len(cells)), share, 0.7, xerr=errors, color=colour, error_kw={"lw": 0.8})
        axis.set_title(name)
    labels = [style.plain(cell.label.removeprefix(cell.ensemble).strip()) for cell in cells]
    axes[0].set_yticks(range(len(cells)), labels)
    axes[0].set(xlim=(0, 1), xticks=[0, 0.5, 1], ylim=(len(cells) - 0.5, -0.5))
    figure.supxlabel("share of replicas in each class of Table C1, with its 95% interval")
    return figure
