"""The endpoint classes of an ensemble, cell by cell."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pgmech.observables.classes import CLASSES
from pgmech.results import style


def classes_figure(cells: Sequence[str], shares: pd.DataFrame, title: str) -> Figure:
    """`shares` has a row for each cell and class, with `class`, `share` and `share_ci`."""
    figure, [axis] = style.panels(height=2.6, title=title)
    for place, name in enumerate(CLASSES):
        rows = shares[shares["class"] == name]
        share = rows["share"].to_numpy(float, na_value=np.nan)
        low, high = np.array(
            [pair if isinstance(pair, tuple) else (np.nan, np.nan) for pair in rows["share_ci"]]
        ).T
        errors = np.maximum([share - low, high - share], 0)
        x = np.arange(len(cells)) + 0.16 * (place - 2)
        axis.bar(
            x, share, 0.15, yerr=errors, color=style.REGIME_COLOURS[name], label=name, error_kw={"lw": 0.8}
        )
    axis.set_xticks(
        range(len(cells)), [style.plain(cell).replace(" ", "\n") for cell in cells], fontsize=style.SMALL
    )
    axis.set(ylabel="share of replicas (95% interval)", ylim=(0, 1.02))
    style.legend(axis, loc="center left", bbox_to_anchor=(1, 0.5), title="class (Table C1)")
    return figure
