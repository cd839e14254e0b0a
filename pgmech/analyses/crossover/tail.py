"""The tail crossover of Sec. 3.5: overlaps and accuracies on the last positions, against the size N."""

from dataclasses import replace

import numpy as np

from pgmech.analyses.crossover.maths.curves import TailPoint
from pgmech.analyses.geometry.ensembles import cell_sources
from pgmech.analyses.options.ensembles import CrossoverOptions
from pgmech.analyses.options.predictions import GeometryOptions
from pgmech.cells import Cell
from pgmech.observables.choices import window_of
from pgmech.predictions.decomposition import decompose
from pgmech.predictions.outputs import Outputs
from pgmech.progress import Progress
from pgmech.stats.estimate import TOLERANCE, Estimate
from pgmech.stats.intervals import mean_of
from pgmech.stats.variances import half_distances, variance
from pgmech.store.client import Store

# Each overlap, and the field of `Overlaps` that holds its jackknife error.
_ERRORS = {
    "m": "m_se",
    "q_self": "q_self_se",
    "q_cross": "q_cross_jackknife_se",
    "chi_sg": "chi_sg_jackknife_se",
}


def tail_estimates(outputs: Outputs) -> dict[str, Estimate]:
    """The bit accuracy and the overlaps, with the delete-one jackknife errors of Fig. 5.

    m and χ_SG, which the findings state, have intervals over replicas too.
    """
    found = outputs.overlaps()
    estimates = {"bit_acc": mean_of(outputs.right.mean((1, 2)))}
    for name, error in _ERRORS.items():
        reason = found.undefined.get(name) or found.undefined.get(error)
        estimates[name] = Estimate(getattr(found, name), getattr(found, error), reason=reason)
    estimates["m"] = replace(estimates["m"], ci=mean_of(outputs.alignment.mean((1, 2))).ci).within(-1, 1)
    if estimates["chi_sg"].se:
        gap = variance(half_distances(decompose(outputs).raw), rounding=TOLERANCE)
        estimates["chi_sg"] = replace(estimates["chi_sg"], ci=gap.ci).within(0, 1)
    return estimates


def tail_point(
    store: Store, scan: str, cell: Cell, options: CrossoverOptions, progress: Progress
) -> TailPoint:
    """Measure the replicas of one size, on the inputs outside their training set and on that set."""

    def on_the_tail(inputs: str) -> Outputs:
        asked = GeometryOptions(inputs=inputs, epoch=options.epoch, where=cell.values, jobs=options.jobs)
        [source], _ = cell_sources(store, cell.ensemble, asked, progress)
        outputs = source.replicas.outputs(np.arange(len(cell.members)))
        return outputs.within(window_of("tail", cell.spec.positions))

    unseen = on_the_tail("heldout")
    return TailPoint(
        scan=scan,
        train_size=cell.spec.train_size,
        n_replicas=len(cell.members),
        updates=cell.members[0].update,
        n_unseen_inputs=len(unseen.labels),
        unseen=tail_estimates(unseen),
        train=tail_estimates(on_the_tail("train")),
    )
