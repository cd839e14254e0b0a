"""The Hessian's extreme eigenvalues (Eq. 35), each layer's share of their eigenvectors, and its trace."""

import numpy as np
from torch import nn

from pgmech.context import own_context
from pgmech.errors import UsageError
from pgmech.models.networks import Network
from pgmech.probes.hessian.options import HessianOptions
from pgmech.probes.hessian.result import Hessian
from pgmech.probes.layers import layer_norms, layer_slices, layer_sums
from pgmech.probes.objective import Objective, Vector
from pgmech.probes.spectrum import NOT_CONVERGED, Eigenpair, Solver
from pgmech.probes.subject import Subject

# Both ends usually stand clear of the bulk and settle within this many products; ARPACK's own choice is 20.
BASIS = 12
# A well-fitted classifier's λ_min lies next to a cluster at zero, and takes a wider basis to tell apart.
WIDE_BASIS, BASIS_BYTES = 64, 2**30


@own_context()
def hessian(subject: Subject, settings: HessianOptions | None = None) -> Hessian:
    """The smallest and the largest eigenvalues of the loss's Hessian, and its trace if asked for."""
    settings = settings or HessianOptions()
    if settings.trace == 1:
        raise UsageError("--trace needs at least 2 vectors, to give an error.")
    if settings.precision == "float64":
        subject = subject.in_float64()
    objective, model = Objective(subject, keep_graphs=True), subject.model
    if settings.top >= objective.size - 1:
        raise UsageError(f"--top must be below {objective.size - 1} for a model of {objective.size} weights.")
    solver = Solver(objective.product, objective.size, settings.tol, settings.restarts, settings.seed)
    top, bottom = _ends(solver, settings.top)
    if not bottom and not isinstance(model, Network):  # With those, a try would take many minutes.
        bottom = solver.solve(1, "SA", min(WIDE_BASIS, BASIS_BYTES // (8 * objective.size)))
    if top and bottom and bottom[0].value > bottom[0].residual:
        bottom = solver.lowest_with_null_space(bottom[0], top[0].value)
    pairs = top + bottom
    traces = _trace_samples(solver, model, pairs, settings.trace) if settings.trace else None

    undefined = {
        name: NOT_CONVERGED for name, end in [("lambda_min", bottom), ("lambda_max", top)] if not end
    }
    if traces is None:
        undefined["trace"] = "not asked for; --trace 30 estimates it"
    loose, notes = not all(pair.converged for pair in pairs), objective.notes
    if loose:
        notes.append("A residual exceeds --tol. Raise it, or use --precision float64.")
    return Hessian(
        n_inputs=len(subject.inputs),
        loss=objective.loss,
        grad_norm=float(np.linalg.norm(objective.gradient)),
        lambda_min=bottom[0].value if bottom else None,
        lambda_min_residual=bottom[0].residual if bottom else None,
        lambda_max=top[0].value if top else None,
        lambda_max_residual=top[0].residual if top else None,
        trace=None if traces is None else float(traces.sum(1).mean()),
        trace_se=None if traces is None else float(traces.sum(1).std(ddof=1) / len(traces) ** 0.5),
        converged=bool(top and bottom) and not loose,
        n_products=solver.n_products,
        rank=list(range(1, len(top) + 1)),
        top_eigenvalues=[pair.value for pair in top],
        top_residuals=[pair.residual for pair in top],
        layer=list(layer_slices(model)),
        layer_grad_norm=layer_norms(model, objective.gradient),
        layer_share_min=layer_sums(model, bottom[0].vector ** 2) if bottom else None,
        layer_share_max=layer_sums(model, top[0].vector ** 2) if top else None,
        layer_trace=None if traces is None else traces.mean(0).tolist(),
        layer_trace_se=None if traces is None else (traces.std(0, ddof=1) / len(traces) ** 0.5).tolist(),
        undefined=undefined,
        notes=notes,
    )


def _ends(solver: Solver, count: int) -> tuple[list[Eigenpair], list[Eigenpair]]:
    """The `count` largest pairs and the smallest one; a list is empty where ARPACK fails."""
    if count > 2:
        return solver.solve(count, "LA"), solver.solve(1, "SA")
    # One Krylov space serves both ends. Asked for three, ARPACK takes two from the top.
    if both := solver.solve(count + 1, "BE", BASIS):
        return both[:-1], both[-1:]
    # The hard end is the lower one, where a minimum has a cluster of eigenvalues near zero.
    return solver.solve(count, "LA", BASIS), []


def _trace_samples(solver: Solver, model: nn.Module, known: list[Eigenpair], count: int) -> Vector:
    """Hutchinson's estimates `[sample, layer]` of the trace.

    The known pairs cause most of the variance, so their part is taken out of each sample and added back
    exactly. That is unbiased however accurate they are.
    """
    generator = np.random.default_rng([solver.seed, 1])
    samples = []
    for _ in range(count):
        signs = generator.choice([-1.0, 1.0], solver.size)
        diagonal = signs * solver.product(signs)
        for pair in known:
            diagonal += pair.value * pair.vector * (pair.vector - signs * (signs @ pair.vector))
        samples.append(layer_sums(model, diagonal))
    return np.array(samples)
