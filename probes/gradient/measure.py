"""How far a checkpoint is from stationary (App. A.1)."""

import numpy as np

from pgmech.context import own_context
from pgmech.models.flat import free_weights
from pgmech.probes.gradient.options import GradientOptions
from pgmech.probes.gradient.result import Gradient
from pgmech.probes.layers import layer_norms, layer_slices
from pgmech.probes.objective import Objective
from pgmech.probes.subject import Subject, array


@own_context()
def gradient(subject: Subject, settings: GradientOptions | None = None) -> Gradient:
    """The loss of Eq. 33 and the Euclidean norm of its gradient."""
    objective, model = Objective(subject), subject.model
    layers = layer_slices(model)
    weights = np.concatenate([array(value).ravel() for value in free_weights(model).values()])
    return Gradient(
        n_inputs=len(subject.inputs),
        loss=objective.loss,
        grad_norm=float(np.linalg.norm(objective.gradient)),
        layer=list(layers),
        layer_size=[part.stop - part.start for part in layers.values()],
        layer_weight_norm=layer_norms(model, weights),
        layer_grad_norm=layer_norms(model, objective.gradient),
    )
