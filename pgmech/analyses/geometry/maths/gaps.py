"""How much a set fragments: the gaps of Eq. 25, each a self-overlap minus a cross-overlap."""

import numpy as np

from pgmech.analyses.geometry.maths.decomposition import ZERO_RESIDUAL, Decomposition
from pgmech.analyses.geometry.maths.resampling import Resamples, resample
from pgmech.stats.estimate import TOLERANCE, Array, Estimate
from pgmech.stats.variances import correlation, half_distances, share_interval, variance

GAPS = ("gap_raw", "gap_scalar", "gap_connected", "gap_profile", "gap_residual", "residual_share")
RESIDUALS = ("shared_residual", "individual_residual")


def gaps(parts: Decomposition, *, draws: int, seed: int) -> dict[str, Estimate]:
    """The gaps, the residual share and Eq. 32's two mean squares, with errors and intervals.

    The overlaps are included as well, so that their intervals come from the same resamples.
    """
    count = len(parts.m)
    if count < 2:
        return dict.fromkeys((*GAPS, *RESIDUALS), Estimate(None, reason="needs at least 2 replicas"))
    terms, raw = (parts.scalar, parts.profile, parts.residual), parts.raw
    # Eq. 25 is a mean over replicas minus a mean over pairs. Resampled separately, the two would weight the
    # replicas differently and the gap could come out negative, so it is written as one mean over pairs.
    pair_gaps = list(map(half_distances, terms))

    def statistics(resamples: Resamples) -> dict[str, Array]:
        own = np.array([resamples.mean(term.diagonal()) for term in terms])
        found = np.array([resamples.pair_mean(matrix) for matrix in pair_gaps])
        # Identical replicas must give 0 and no share, not a ratio of rounding errors.
        scalar, profile, residual = np.where(found > TOLERANCE * own + ZERO_RESIDUAL, found, 0)
        connected = profile + residual
        m, individual = resamples.mean(parts.m), residual * (count - 1) / count
        return {
            "m": m,
            "q_self": own.sum(0),
            "q_cross": resamples.pair_mean(raw),
            "delta_n": own.sum(0) - m,
            "chi_sg": scalar + connected,
            "gap_raw": scalar + connected,
            "gap_scalar": scalar,
            "gap_connected": connected,
            "gap_profile": profile,
            "gap_residual": residual,
            "residual_share": residual / np.where(connected > 0, connected, np.nan),
            "shared_residual": own[2] - individual,
            "individual_residual": individual,
        }

    def gap(products: Array) -> Estimate:
        return variance(
            half_distances(products), rounding=TOLERANCE * products.trace() / count + ZERO_RESIDUAL
        )

    whole, (scalar, profile, residual) = gap(raw), map(gap, terms)
    intervals = {
        "chi_sg": whole.ci,
        "gap_raw": whole.ci,
        "gap_scalar": scalar.ci,
        "gap_connected": gap(parts.connected).ci,
        "gap_profile": profile.ci,
        "gap_residual": residual.ci,
        "residual_share": share_interval(residual, profile, correlation(*pair_gaps[1:])),
        "individual_residual": gap(parts.residual * (count - 1) / count).ci,
    }
    no_value = "the connected gap is zero"
    return resample(statistics, count, no_value=no_value, intervals=intervals, draws=draws, seed=seed)
