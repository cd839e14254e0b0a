"""The curvature that the optimizer feels, beside the threshold above which it would oscillate."""

from dataclasses import replace

import numpy as np

from pgmech.context import own_context
from pgmech.errors import UsageError
from pgmech.models.build import build_model
from pgmech.probes.layers import layer_slices, layer_sums
from pgmech.probes.objective import Objective, Vector
from pgmech.probes.sharpness.options import SharpnessOptions
from pgmech.probes.sharpness.result import Sharpness
from pgmech.probes.spectrum import NOT_CONVERGED, Solver
from pgmech.probes.stepping import Stepping, refuse_batch_norm, stepping_of_state
from pgmech.probes.subject import Subject

GUIDE_ONLY = "The threshold is a full-batch result, so for minibatches it is a guide only."
# The top eigenvalue usually stands well clear of the rest, so ARPACK can test for it early.
BASIS = 10


@own_context()
def sharpness(subject: Subject, settings: SharpnessOptions | None = None) -> Sharpness:
    """The top eigenvalue of P⁻¹H, with P = √v̂ + ε for Adam and 1 for SGD. Pass the training inputs."""
    settings = settings or SharpnessOptions()
    subject = as_trained(subject)
    stepping, model = _stepping(subject), subject.model
    scale, threshold = stepping.scale, stepping.threshold
    objective = Objective(subject, keep_graphs=scale is not None)

    def product(vector: Vector) -> Vector:
        """Of P^(−1/2) H P^(−1/2), which is symmetric and has the same eigenvalues."""
        assert scale is not None
        return np.asarray(scale * (objective.product(scale * vector) + stepping.l2 * scale * vector))

    solver = Solver(product, objective.size, settings.tol, settings.restarts, settings.seed)
    top = None if scale is None else next(iter(solver.solve(1, "LA", BASIS)), None)

    undefined, notes = {}, [GUIDE_ONLY, *objective.notes]
    if threshold is None:
        undefined["threshold"] = undefined["ratio"] = "the learning rate is 0"
    if top is None:
        reason = "AdamW has no second moments before its first update" if scale is None else NOT_CONVERGED
        undefined["sharpness"] = undefined["ratio"] = reason
    elif not top.converged:
        notes.append("The residual exceeds --tol, which is too fine for this precision.")
    if top and stepping.adam and stepping.momentum**stepping.updates > 0.01:
        notes.append("This early, the first moment's bias correction still enlarges the steps.")
    return Sharpness(
        n_inputs=len(subject.inputs),
        loss=objective.loss,
        sharpness=top.value if top else None,
        sharpness_residual=top.residual if top else None,
        threshold=threshold,
        ratio=top.value / threshold if top and threshold else None,
        lr=stepping.rate,
        converged=bool(top and top.converged),
        n_products=solver.n_products,
        layer=list(layer_slices(model)),
        layer_share=layer_sums(model, top.vector**2) if top else None,
        undefined=undefined,
        notes=notes,
    )


def as_trained(subject: Subject) -> Subject:
    """The weights and the loss that the optimizer has: not their average, and with any label smoothing."""
    spec, state = subject.spec, subject.state
    if not spec or not state:
        return subject
    if state.evaluated is not state.weights:
        subject = replace(
            subject, model=build_model(spec, state.weights, state.buffers).to(subject.weight.device)
        )
    smoothing = spec.at(state.update + 1).label_smoothing
    return replace(subject, smoothing=smoothing) if smoothing else subject


def _stepping(subject: Subject) -> Stepping:
    spec, state = subject.spec, subject.state
    if subject.stepping:
        return subject.stepping
    if not spec or not state or (spec.optimizer == "adamw" and state.update and not state.moments):
        raise UsageError(
            "Sharpness needs the optimizer's state, which weights alone lack. Probe a run, or pass "
            "`optimizer` with a module."
        )
    refuse_batch_norm(subject.model)
    return stepping_of_state(spec, state, subject.model)
