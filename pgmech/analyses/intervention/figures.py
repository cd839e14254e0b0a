"""The figure of the learning-rate intervention."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from pgmech.analyses.intervention.maths import ARMS, OUTCOMES, Pair, Rate
from pgmech.results import style
from pgmech.results.panels import floats
from pgmech.thresholds import PAPER_THRESHOLDS
from pgmech.training.history import retreats

_LOOK = {"constant": (style.GREY, "o", 3.0), "intervention": (style.BLACK, "s", 1.2)}


def intervention_figure(example: Pair, rates: Sequence[Rate]) -> Figure:
    """Fig. 10: the two arms of one pair, and how often each outcome occurs. Bars are 95% Wilson intervals."""
    figure, (curves, *axes) = style.panels(1, 3, height=2.8)
    for arm, history in example.histories.items():
        colour, _, width = _LOOK[arm]
        updates, accuracy = history["update"], history["block_acc"]
        curves.plot(updates, accuracy, color=colour, lw=width, label=arm)
        for event in retreats(history)[:1]:
            curves.plot(updates[event.retreat], accuracy[event.retreat], "v", color=colour, ms=8)
        at_onset = updates == example.onset
        curves.plot(updates[at_onset], accuracy[at_onset], "o", color=colour, mfc="white", ms=7)
    for level in (PAPER_THRESHOLDS.reach, PAPER_THRESHOLDS.fall):
        curves.axhline(level, color=style.GREY, lw=0.7, ls=":", zorder=0)
    title = f"(a) N = {example.size}, split {example.split}, seed {example.seed}\n○ t*, ▼ first retreat"
    curves.set(title=title, xlabel="update", ylabel="test block accuracy")

    sizes = sorted({rate.train_size for rate in rates})
    for axis, outcome, title in zip(axes, OUTCOMES, ("(b) retreats", "(c) ends high"), strict=True):
        for arm, shift in zip(ARMS, (-0.18, 0.18), strict=True):
            colour, marker, _ = _LOOK[arm]
            own = [rate for rate in rates if (rate.outcome, rate.arm) == (outcome, arm)]
            places = np.array([sizes.index(rate.train_size) for rate in own]) + shift
            axis.plot(places, [rate.share.value for rate in own], marker, color=colour, label=arm)
            for place, rate in zip(places, own, strict=True):
                low, high = floats(rate.share.ci)
                axis.vlines(place, low, high, color=colour)
                axis.text(place, high + 0.035, f"{rate.count}/{rate.of}", ha="center", size=style.SMALL)
        axis.set_xticks(range(len(sizes)), map(str, sizes))
        axis.set(title=title, xlabel="training-set size N", ylabel="share of the pairs that reach 0.8")
        axis.set_xlim(-0.5, max(len(sizes), 1) - 0.5)
    for axis in figure.axes:
        axis.set_ylim(-0.03, 1.13)
        style.legend(axis, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
    return figure
