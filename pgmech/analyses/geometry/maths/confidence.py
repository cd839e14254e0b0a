"""The luck of the inputs in Δ_N.

Replicas that give the true probabilities have Δ_N = 0 only on average over evaluation sets. On one set they
all share its lucky and unlucky labels, so no number of replicas averages that out.
"""

import math
from dataclasses import replace

import numpy as np

from pgmech.analyses.geometry.maths.outputs import Outputs
from pgmech.stats.estimate import Estimate
from pgmech.stats.intervals import margins, skewness


def with_luck_of_inputs(delta_n: Estimate, outputs: Outputs) -> Estimate:
    """With the margins over inputs added in quadrature to those over replicas. The error stays as it is.

    The variance over inputs is at least what it would be if the labels were drawn from the replicas' mean
    probabilities (Spiegelhalter, 1986), since a set may by luck hold none of the rare, confident errors.
    """
    count, n_inputs, n_positions = outputs.alignment.shape
    if count < 3 or n_inputs < 2 or delta_n.value is None:
        return replace(delta_n, ci=None)
    q_self, label_variance = outputs.by_input
    gaps = q_self - outputs.alignment.mean((0, 2))
    se = math.sqrt(max(gaps.var(ddof=1), label_variance.mean() / n_positions) / n_inputs)
    over_replicas = np.abs(np.array(delta_n.ci, np.float64) - delta_n.value) if delta_n.ci else 0
    below, above = np.hypot(se * np.array(margins(skewness(gaps), n_inputs)), over_replicas).tolist()
    return replace(delta_n, ci=(delta_n.value - below, delta_n.value + above) if below else None)
