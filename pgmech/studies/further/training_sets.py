"""Is it this training set? Fixed before the runs:

Hypothesis: whether and how often a replica retreats depends on its seed's course, and little on which
training set it has: the set explains under a tenth of the variance.

Measure: the variance components of a crossed design, set by seed, for the number of retreats (the main one),
learning at all, retreating at all, and the last block accuracy. Seeds: 0 to 31 on each of 8 training sets at
(L, N) = (12, 1280), for 150 epochs. The first set is the paper's.
"""

from dataclasses import replace

from pgmech.spec import Spec
from pgmech.studies.lab import Ensemble, Runs
from pgmech.studies.paper.protocols import MAIN


def _crossed(runs: Runs, sets: int, seeds: int) -> Runs:
    data_seeds = [Spec.data_seed + number for number in range(sets)]
    return replace(runs, name="training-sets", seeds=seeds, vary={"data_seed": data_seeds})


CROSSED = Ensemble(_crossed(MAIN.paper, 8, 32), _crossed(MAIN.quick, 3, 4))
