"""The forest plot of the rate ratios, and the arms' survival curves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pgmech.analyses.compare.maths import RATE_LEVEL, Difference
from pgmech.analyses.events.maths import ArmRecord
from pgmech.results import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVES = {
    "time_to_learn": ("{}s of training", "share that has not learned"),
    "time_to_retreat": ("{}s since learning", "share without a retreat"),
}


def _forest(axis: Any, found: Sequence[Difference]) -> None:
    """An interval that reaches 0 or has no end runs to the edge, and ends in an arrow."""
    known = [x for one in found for x in (one.rate_ratio.value, *(one.rate_ratio.ci or ())) if x]
    left, right = min([0.6, *known]) / 1.6, max([1.6, *known]) * 1.6
    for row, one in enumerate(found):
        ratio = one.rate_ratio
        if ratio.ci is None:
            axis.annotate(
                "no ratio", (1, row), (4, 0), textcoords="offset points", va="center", color=style.GREY
            )
            continue
        ends = ratio.ci[0] or left, ratio.ci[1] or right
        axis.plot(ends, [row, row], color=style.BLACK, lw=1)
        for known_end, end, arrow in zip(ratio.ci, ends, "<>", strict=True):
            if not known_end:
                axis.plot(end, row, arrow, color=style.BLACK, ms=4, clip_on=False)
        if ratio.value:
            fill = style.BLACK if (one.p_adjusted or 0) < RATE_LEVEL else "white"
            axis.plot(ratio.value, row, "o", color=style.BLACK, mfc=fill, ms=5)
    axis.axvline(1, color=style.GREY, lw=0.8, zorder=0)
    axis.set(xscale="log", xlim=(left, right), ylim=(len(found) - 0.5, -0.5))
    axis.xaxis.get_major_locator().set_params(subs=(1, 2, 5) if right / left < 60 else (1,))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.tick_params(axis="x", which="minor", labelbottom=False)
    axis.set_xlabel(
        f"retreat rate over that of {style.plain(found[0].baseline.name)}\n(filled: Holm's p < {RATE_LEVEL})"
    )


def _learning(axis: Any, found: Sequence[Difference]) -> None:
    for row, one in enumerate(found):
        share = one.arm.learning.mean
        axis.plot(share.ci, [row, row], color=style.BLACK, lw=1)
        axis.plot(share.value, row, "s", color=style.BLACK, ms=4, clip_on=False)
    baseline = found[0].baseline
    axis.axvline(baseline.learning.mean.value, color=style.GREY, lw=0.8, zorder=0)
    axis.set(xlim=(0, 1.02), xlabel=f"share that learns\n(line: {style.plain(baseline.name)})")


def forest_figure(found: Sequence[Difference], title: str) -> Figure:
    figure, (rates, learning) = style.panels(
        1, 2, height=1.3 + 0.22 * len(found), title=title, sharey=True, width_ratios=(2, 1)
    )
    _forest(rates, found)
    _learning(learning, found)
    rates.set_yticks(range(len(found)), [style.plain(one.arm.name) for one in found])
    return figure


def survival_figure(arms: Sequence[ArmRecord], baseline: ArmRecord, unit: str, title: str) -> Figure:
    """Kaplan–Meier curves. Among many arms, only the baseline's has its 95% band."""
    figure, axes = style.panels(1, 2, height=2.7 + 0.04 * len(arms), title=title)
    colours = [colour for colour in style.CYCLE if colour != style.BLACK]
    others = [arm for arm in arms if arm is not baseline]
    looks = [(baseline, style.BLACK, "-")] + [
        (arm, colours[i % len(colours)], ("-", "--", ":")[i // len(colours) % 3])
        for i, arm in enumerate(others)
    ]
    for axis, (kind, (across, up)) in zip(axes, _CURVES.items(), strict=True):
        for arm, colour, dashes in looks:
            if (curve := arm.waits[kind].survival) is None:
                continue
            label = style.plain(arm.name) if axis is axes[0] else None
            axis.step(curve.times, curve.share, where="post", color=colour, ls=dashes, lw=1.2, label=label)
            if arm is baseline or len(arms) < 4:
                axis.fill_between(curve.times, *curve.band, step="post", color=colour, alpha=0.12, lw=0)
        axis.set(xlabel=across.format(unit), ylabel=up, ylim=(-0.02, 1.02))
        axis.set_xlim(left=0)
    style.legend_below(figure, ncols=4)
    return figure
