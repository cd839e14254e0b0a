"""What `crossover` says first."""

from collections.abc import Iterator, Sequence

from pgmech.analyses.crossover.maths.curves import BitBlock, Curve, Lag, Probability, TailPoint
from pgmech.results.wording import at_most, negligible, side, stated
from pgmech.stats.estimate import Estimate
from pgmech.text import counted

_INPUTS = {"test": "on all test draws", "unseen": "on unseen inputs"}
_REST = "The tables have {} more, and no difference between scans is tested."
_NEGLIGIBLE_LAG = 0.05  # Of the time that it takes to learn the training set.


def half_way(curve: Probability) -> str:
    over = f"over {counted(curve.n_runs, 'run')} of {counted(curve.n_seeds, 'seed')}"
    where, fit, (low, high) = _INPUTS[curve.inputs], curve.fit, curve.n_c_ci
    if fit and low and high:
        n_c, w = stated(Estimate(fit.n_c, ci=fit.n_c_ci)), stated(Estimate(fit.w, ci=fit.w_ci))
        return f"half of the runs learn {where} at N_c = {n_c}, with a width of w = {w}, {over}."
    why = curve.no_fit or "the fit's interval is open; add seeds"
    bounds = " and ".join(f"{word} {end:.0f}" for word, end in (("above", low), ("below", high)) if end)
    if bounds:
        return f"half of the runs learn {where} at a size N_c {bounds}, {over}. That is all they show: {why}."
    return f"the data can't tell at what size half of the runs learn {where}, {over}: {why}."


def lag_findings(lag: Lag) -> Iterator[str]:
    if lag.mean.value is None or lag.training_epochs is None:
        return
    found = f"the lag is {stated(lag.mean)} epochs, over {counted(lag.runs, 'run')}"
    if negligible(lag.mean, _NEGLIGIBLE_LAG * lag.training_epochs):
        yield (
            f"The test set is learned nearly together with the training set: {found}, which is under "
            f"{_NEGLIGIBLE_LAG:.0%} of the {lag.training_epochs:.0f} epochs that the training set takes."
        )
        return
    claim = {
        1: "The test set is learned after the training set",
        -1: "The test set is learned before the training set",
        0: "The data can't tell whether the test set is learned after the training set",
    }[side(lag.mean)]
    yield f"{claim}: {found}."


def _independence(found: BitBlock, length: int, seeds: int) -> Iterator[str]:
    correlation = found.estimates["correlation"]
    if length > 1 and correlation.value is not None:
        yield (
            f"Block accuracy and the bit accuracy to the power {length} have a correlation of "
            f"{stated(correlation)}, over {counted(seeds, 'seed')}."
        )


def crossover_findings(curves: Sequence[Curve], inputs: str) -> list[str]:
    """`curves` has each scan on both kinds of inputs, and `inputs` is the kind that runs are judged on."""
    judged = [curve for curve in curves if curve.inputs == inputs]
    if len(judged) > 1:
        return at_most([f"In {curve.label}, {half_way(curve)}" for curve in judged], _REST)
    [first], others = judged, [curve for curve in curves if curve.inputs != inputs]
    return [
        *(text[0].upper() + text[1:] for text in map(half_way, [first, *others])),
        *lag_findings(first.lag),
        *_independence(first.bit_block, first.length, first.n_seeds),
    ]


def tail_findings(points: Sequence[TailPoint]) -> list[str]:
    """The smallest and the largest size of each scan."""
    scans = {point.scan: [one for one in points if one.scan == point.scan] for point in points}
    ends = [point for own in scans.values() for point in (own[:1] + own[1:][-1:])]

    def sentence(point: TailPoint) -> str:
        numbers = [
            f"{symbol} = {stated(point.unseen[name])}"
            for name, symbol in (("m", "m"), ("chi_sg", "χ_SG"))
            if point.unseen[name].value is not None
        ]
        where = f" of {point.scan}" * (len(scans) > 1)
        over = counted(point.n_replicas, "replica")
        return (
            f"At N = {point.train_size}{where}, the tail of unseen inputs has {' and '.join(numbers)}, over "
            f"{over}."
        )

    return at_most(list(map(sentence, ends)), _REST)
