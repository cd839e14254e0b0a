"""What `crossover` says first."""

from collections.abc import Iterator, Sequence

from pgmech.analyses.crossover.maths.curves import Curve, TailPoint
from pgmech.results.wording import at_most, side, stated, with_interval
from pgmech.stats.estimate import Estimate
from pgmech.text import counted

_INPUTS = {"test": "on all test draws", "unseen": "on unseen inputs"}
_REST = "The tables have {} more, and no difference between scans is tested."


def _half_way(curve: Curve) -> str:
    runs, where = counted(curve.n_runs, "run"), _INPUTS[curve.inputs]
    if not (fit := curve.fit):
        return (
            f"the data can't tell at what size half of the runs learn {where}, over {runs}: {curve.no_fit}."
        )
    outside = not curve.points[0].train_size <= fit.n_c <= curve.points[-1].train_size
    return (
        f"half of the runs learn {where} at N_c = {stated(Estimate(fit.n_c, ci=fit.n_c_ci))}, with a width "
        "of "
        f"w = {stated(Estimate(fit.w, ci=fit.w_ci))}, over "
        f"{runs}{'; that is outside the scanned sizes' * outside}."
    )


def _lag_and_independence(curve: Curve) -> Iterator[str]:
    if (lag := with_interval(curve.lag.mean, min(curve.n_seeds, curve.lag.runs))).value is not None:
        claim = {
            1: "The test set is learned after the training set",
            -1: "The test set is learned before the training set",
            0: "The data can't tell whether the test set is learned after the training set",
        }[side(lag)]
        yield f"{claim}: the lag is {stated(lag)} epochs, over {counted(curve.lag.runs, 'run')}."
    if curve.length > 1 and (found := curve.bit_block.estimates["correlation"]).value is not None:
        yield (
            f"Block accuracy and the bit accuracy to the power {curve.length} have a correlation of "
            f"{stated(with_interval(found, curve.n_seeds, -1, 1))}, over {counted(curve.n_seeds, 'seed')}."
        )


def crossover_findings(curves: Sequence[Curve]) -> list[str]:
    """`curves` has each scan on the test draws, and then on their unseen part."""
    if len({curve.label for curve in curves}) > 1:
        return at_most(
            [f"In {curve.label}, {_half_way(curve)}" for curve in curves if curve.inputs == "test"], _REST
        )
    return [
        *(text[0].upper() + text[1:] for text in map(_half_way, curves)),
        *_lag_and_independence(curves[0]),
    ]


def tail_findings(points: Sequence[TailPoint]) -> list[str]:
    """The smallest and the largest size of each scan."""
    scans = {point.scan: [one for one in points if one.scan == point.scan] for point in points}
    ends = [point for own in scans.values() for point in (own[:1] + own[1:][-1:])]

    def sentence(point: TailPoint) -> str:
        numbers = [
            f"{symbol} = {stated(with_interval(point.unseen[name], point.n_replicas, least))}"
            for name, symbol, least in (("m", "m", -1), ("chi_sg", "χ_SG", 0))
            if point.unseen[name].value is not None
        ]
        where = f" of {point.scan}" * (len(scans) > 1)
        over = counted(point.n_replicas, "replica")
        return (
            f"At N = {point.train_size}{where}, the tail of unseen inputs has {' and '.join(numbers)}, over "
            f"{over}."
        )

    return at_most(list(map(sentence, ends)), _REST)
