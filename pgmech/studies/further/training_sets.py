"""Is it this training set? Fixed before the runs:

Hypothesis: whether and how often a replica retreats depends on its seed's course, and little on which
training set it has: the set explains under a tenth of the variance.

Measure: the variance components of a crossed design, set by seed, for the number of retreats (the main one),
learning at all, retreating at all, and the last block accuracy. Seeds: 0 to 31 on each of 8 training sets at
(L, N) = (12, 1280), for 150 epochs. The first set is the paper's.

After the runs, the intervals were widened to hold for skewed effects too.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from pgmech.cells import Member
from pgmech.results import style
from pgmech.results.wording import percent
from pgmech.spec import Spec
from pgmech.stats.estimate import Array, Estimate
from pgmech.studies.lab import Ensemble, Lab, Runs
from pgmech.studies.protocols import BEYOND, MAIN
from pgmech.studies.study import Findings, Study
from pgmech.training.history import class_of, retreats

OUTCOMES = {
    "retreats": "the number of retreats",
    "learned": "whether a replica learns",
    "retreated": "whether it retreats at all",
    "block_acc": "its last block accuracy",
}


def _crossed(runs: Runs, sets: int, seeds: int) -> Runs:
    data_seeds = [Spec.data_seed + number for number in range(sets)]
    return replace(runs, name="training-sets", seeds=seeds, vary={"data_seed": data_seeds})


CROSSED = Ensemble(_crossed(MAIN.paper, 8, 32), _crossed(MAIN.quick, 3, 4))


@dataclass(frozen=True)
class Component:
    share: Estimate  # Of the whole variance.
    p: float | None  # Of the F test that it is 0.


def _over_the_rest(f: float, levels: int, each: int) -> Array:
    """A component over the rest of the variance, and the two ends of its interval, from its F ratio.

    The F interval needs normal effects, and holds skewed ones only 80% of the time. So each end has fewer
    degrees of freedom, the more of the mean square the component would make up there. More levels show more
    of a heavy tail; the factor is set for a lognormal's with σ = 0.5.
    """
    f, tails = max(f, 1), [0.975, 0.025]
    freedom = (levels - 1) * np.array([[1], [each - 1]])
    made_up = np.maximum(1 - stats.f.ppf(tails, *freedom) / f, 0)
    fewer = freedom / (1 + math.sqrt(levels - 1) / 4 * made_up**2)
    return np.asarray(np.maximum(f / np.r_[1, stats.f.ppf(tails, *fewer)] - 1, 0) / each)


def _share(own: Array, other: Array) -> Estimate:
    """Of own / (own + other + 1). What the two's margins do to it is added in quadrature."""
    by_own, by_other = own / (own + other[0] + 1), own[0] / (own[0] + other[[0, 2, 1]] + 1)
    value = float(by_own[0])
    _, below, above = np.hypot(by_own - value, by_other - value).tolist()
    return Estimate(value, ci=(value - below, value + above)).within(0, 1)


def variance_components(values: Array) -> tuple[Component, Component]:
    """Those of the rows and of the columns, in a two-way design with one value in each cell.

    The rest belongs to the combination. An estimate below 0 counts as 0.
    """
    rows, columns = values.mean(1) - values.mean(), values.mean(0) - values.mean()
    freedom = (len(rows) - 1) * (len(columns) - 1)
    squares = float(np.square(values - values.mean() - rows[:, None] - columns).sum())
    if not freedom or squares < 1e-12:
        return Component(Estimate(None), None), Component(Estimate(None), None)

    def tested(means: Array, each: int) -> tuple[Array, float]:
        f = each * means.var(ddof=1) / (squares / freedom)
        return _over_the_rest(f, len(means), each), float(stats.f.sf(f, len(means) - 1, freedom))

    (of_rows, rows_p), (of_columns, columns_p) = tested(rows, len(columns)), tested(columns, len(rows))
    return Component(_share(of_rows, of_columns), rows_p), Component(_share(of_columns, of_rows), columns_p)


def _outcomes(member: Member) -> list[float]:
    count = len(retreats(member.history))
    learned = class_of(member.replica.spec, member.history) != "never"
    return [count, learned, count > 0, member.history["block_acc"][-1]]


def _sentence(words: str, of_set: Component, of_seed: Component) -> str:
    if of_set.share.value is None:
        return f"The data can't split the variance of {words}."
    return (
        f"Of the variance of {words}, the training set explains {percent(of_set.share)} (p = {of_set.p:.2g}) "
        f"and the seed {percent(of_seed.share)}."
    )


def _figure(counts: Array, data_seeds: list[int], split: dict[str, tuple[Component, Component]]) -> Figure:
    figure, (grid, shares) = style.panels(
        1, 2, height=2.6, width_ratios=(3, 2), title="Training set and seed"
    )
    image = grid.imshow(counts, aspect="auto", cmap=style.SEQUENTIAL)
    figure.colorbar(image, ax=grid, label="retreats").locator.set_params(integer=True)  # type: ignore[call-arg]
    grid.set_yticks(range(len(data_seeds)), map(str, data_seeds))
    grid.set(xlabel="seed", ylabel="seed of the training set")
    for k, (label, colour) in enumerate([("training set", style.VERMILION), ("seed", style.BLUE)]):
        found = [pair[k].share for pair in split.values()]
        places = np.arange(len(found)) + 0.3 * (k - 0.5)
        shares.plot([one.value for one in found], places, "o", color=colour, ms=4, label=label, clip_on=False)
        shares.hlines(places, *np.array([one.ci or (0, 0) for one in found]).T, color=colour, lw=1)
    shares.set_yticks(range(len(split)), [name.replace("block_acc", "last accuracy") for name in split])
    shares.set(xlabel="share of the variance", xlim=(0, None), ylim=(len(split) - 0.5, -0.5))
    style.legend_below(figure, ncols=2)
    return figure


def _read(lab: Lab) -> Findings:
    cells = lab.cells(CROSSED)
    grids = np.moveaxis(np.array([list(map(_outcomes, cell.members)) for cell in cells], np.float64), -1, 0)
    outcomes, data_seeds = dict(zip(OUTCOMES, grids, strict=True)), [cell.trained.data_seed for cell in cells]
    split = {name: variance_components(grid) for name, grid in outcomes.items()}
    components = pd.DataFrame(
        {"outcome": name}
        | of_set.share.columns("set_share", se=False)
        | {"set_p": of_set.p}
        | of_seed.share.columns("seed_share", se=False)
        | {"seed_p": of_seed.p}
        for name, (of_set, of_seed) in split.items()
    )
    means = pd.DataFrame({"data_seed": data_seeds} | {name: grid.mean(1) for name, grid in outcomes.items()})
    sentences = [
        f"Over {len(cells)} training sets of {len(cells[0].members)} seeds each, the share that learns is "
        f"from {means['learned'].min():.0%} to {means['learned'].max():.0%}, and the share that retreats "
        f"from {means['retreated'].min():.0%} to {means['retreated'].max():.0%}.",
        *(_sentence(words, *split[name]) for name, words in OUTCOMES.items()),
        "The rest belongs to the combination of a set with a seed.",
    ]
    figure = partial(_figure, outcomes["retreats"], data_seeds, split)
    return Findings(
        {}, {"Variance": figure}, {"components": components, "by_set": means}, sentences=sentences
    )


STUDY = Study("training-sets", BEYOND, "Does retreat depend on the training set?", [CROSSED], _read)
