"""The binomial-logistic fit of Eq. 16, with profile-likelihood intervals on N_c and w."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special

from pgmech.stats.estimate import Array, Interval, Undefined

# An interval's end is sought this far from the estimate, in ln N_c or ln w. Past that it is open.
_SEARCH = 8.0
_WIDTHS = (-12, 12)  # The range of ln w.
_CHI_SQUARE = float(special.chdtri(1, 0.05))


@dataclass(frozen=True)
class Logistic:
    """The size N_c at which half of the runs succeed, and the width w of the crossover in ln N.

    Intervals are 95%. An end that the data do not bound is None.
    """

    n_c: float
    n_c_ci: Interval
    w: float
    w_ci: Interval
    inflation: float  # The factor, at least 1, by which taking the seed as the unit widens the variances.

    def probability(self, sizes: ArrayLike) -> Array:
        """Eq. 16."""
        return np.asarray(special.expit(np.log(np.divide(sizes, self.n_c)) / self.w))


def _require_crossover(sizes: Array, success: NDArray[np.bool_]) -> None:
    if not len(sizes):
        raise Undefined("there is no run to fit")
    if success.all():
        raise Undefined(f"every run succeeds, even at N = {sizes.min():.0f}; add smaller sizes")
    if not success.any():
        raise Undefined(f"no run succeeds, even at N = {sizes.max():.0f}; add larger sizes or epochs")
    if sizes.min() == sizes.max():
        raise Undefined("a fit needs at least two sizes")
    # The likelihood is concave, so this is the sign of the best slope.
    if np.log(sizes[success]).mean() <= np.log(sizes[~success]).mean() + 1e-12:
        raise Undefined("success does not become more likely with N")
    last_failure, first_success = sizes[~success].max(), sizes[success].min()
    if last_failure <= first_success:
        raise Undefined(
            f"no run fails above N = {last_failure:.0f} and none succeeds below {first_success:.0f}, so the "
            "likelihood has no maximum; add sizes or seeds there"
        )


def _inflation(x: Array, success: NDArray[np.bool_], seeds: ArrayLike, centre: float, w: float) -> float:
    """An interval's squared width with the seed as the unit, over that for independent runs.

    The first has the sandwich variance and Student's t. Of the ratios for N_c and w the larger is returned,
    and at least 1. One seed tells nothing of how seeds differ, and gives infinity.
    """
    _, cluster = np.unique(seeds, return_inverse=True)
    count, p = cluster.max() + 1, special.expit((x - centre) / w)
    if count < 2:
        return math.inf
    design = np.stack([np.ones(len(x)), x - centre], 1)
    binomial = np.linalg.inv(design.T @ (design * (p * (1 - p))[:, None]))
    scores = np.zeros((count, 2))
    np.add.at(scores, cluster, design * (success - p)[:, None])
    influences = scores @ binomial
    ratios = (influences**2).sum(0) * count / (count - 1) / binomial.diagonal()
    return max(1.0, float(ratios.max() * special.stdtrit(count - 1, 0.975) ** 2 / _CHI_SQUARE))


def _interval(excess: Callable[[float], float], best: float, stretch: float) -> Interval:
    """The zeros of `excess` below and above `best`, moved to `stretch` times as far from it.

    These are logarithms; the ends returned are not.
    """

    def end(far: float) -> float | None:
        if excess(far) <= 0:
            return None
        distance = stretch * (optimize.brentq(excess, best, far, xtol=1e-7) - best)
        return math.exp(best + distance) if abs(distance) < _SEARCH else None

    return end(best - _SEARCH), end(best + _SEARCH)


def fit_logistic(sizes: ArrayLike, success: ArrayLike, seeds: ArrayLike) -> Logistic:
    """Fit Eq. 16 to one entry for each run. Raises `Undefined` where the likelihood has no finite maximum.

    Runs with one seed share their initialization and have nested training sets. Their outcomes may be
    correlated, so the intervals of independent runs are stretched by the root of `inflation`.
    """
    sizes, success = np.asarray(sizes, np.float64), np.asarray(success, np.bool_)
    _require_crossover(sizes, success)
    x, sign = np.log(sizes), np.where(success, 1.0, -1.0)

    def deviance(logits: Array) -> float:
        return float(-2 * special.log_expit(sign * logits).sum())

    def at_width(log_w: float) -> tuple[float, float]:
        """The least deviance at this width, and its ln N_c: where expected and counted successes agree."""
        w = math.exp(log_w)
        ends = x.min() - 40 * w, x.max() + 40 * w
        centre = optimize.brentq(lambda c: special.expit((x - c) / w).sum() - success.sum(), *ends)
        return deviance((x - centre) / w), centre

    def at_centre(centre: float) -> float:
        """The least deviance at this ln N_c. It is convex in the slope 1/w, which may not be negative."""
        signed = sign * (x - centre)

        def descent(log_w: float) -> float:
            return float(signed @ special.expit(-signed / math.exp(log_w)))

        steepest, flattest = _WIDTHS
        if descent(flattest) <= 0:
            log_w = flattest
        elif descent(steepest) >= 0:
            log_w = steepest
        else:
            log_w = optimize.brentq(descent, steepest, flattest, xtol=1e-6)
        return deviance((x - centre) / math.exp(log_w))

    best = optimize.minimize_scalar(lambda log_w: at_width(log_w)[0], bounds=_WIDTHS, options={"xatol": 1e-8})
    least, log_w = float(best.fun), float(best.x)
    centre = at_width(log_w)[1]
    if abs(centre - x.mean()) > _SEARCH:
        raise Undefined("success rises too slowly with N to place N_c; widen the range of sizes")
    inflation = _inflation(x, success, seeds, centre, math.exp(log_w))
    limit, stretch = least + _CHI_SQUARE, math.sqrt(inflation)
    return Logistic(
        n_c=math.exp(centre),
        n_c_ci=_interval(lambda c: at_centre(c) - limit, centre, stretch),
        w=math.exp(log_w),
        w_ci=_interval(lambda s: at_width(s)[0] - limit, log_w, stretch),
        inflation=inflation,
    )
