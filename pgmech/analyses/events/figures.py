"""How long retreats last."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pgmech.results import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def survival_figure(survival: pd.DataFrame) -> Figure:
    """The Kaplan–Meier curve of each set's durations, in its 95% band."""
    sets = survival.groupby("set", sort=False)
    figure, (axis,) = style.panels(height=2.4 + 0.15 * len(sets), narrow=True)
    for colour, (name, rows) in zip(cycle(style.CYCLE), sets):
        durations, band = rows["duration"], np.array([*rows["longer_ci"]], np.float64)
        axis.step(durations, rows["longer"], where="post", color=colour, label=style.plain(str(name)))
        axis.fill_between(durations, *band.T, step="post", color=colour, alpha=0.15, lw=0)
    axis.set(xlabel="epochs since the retreat", ylabel="share not yet recovered", ylim=(-0.02, 1.02))
    axis.set_xlim(left=0)
    style.legend_below(figure)
    return figure
