"""The Hessian's extreme eigenvalues (Eq. 35), each layer's share of their eigenvectors, and its trace."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgmech.errors import UsageError
from pgmech.options import option, whole, word
from pgmech.probes.kinds import register_probe, restarts_option, seed_option, tol_option
from pgmech.probes.result import Result, largest_share, layers_height, loss_sentence, with_error

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pgmech.probes.subject import Subject

# A well-fitted classifier's λ_min lies next to a cluster at zero, and takes a wider basis to tell apart.
WIDE_BASIS, BASIS_BYTES = 64, 2**30


@dataclass(frozen=True, kw_only=True)
class Hessian(Result):
    """A `_residual` bounds the distance from its value to a true eigenvalue, apart from rounding."""

    SCALARS = ("loss", "grad_norm", "lambda_min", "lambda_max", "trace")
    TABLES = (
        ("rank", "top_eigenvalues", "top_residuals"),
        ("layer", "layer_grad_norm", "layer_share_min", "layer_share_max", "layer_trace", "layer_trace_se"),
    )
    BRIEF = ("layer", "layer_grad_norm", "layer_share_min", "layer_share_max")

    loss: float
    grad_norm: float
    lambda_min: float | None
    lambda_min_residual: float | None
    lambda_max: float | None
    lambda_max_residual: float | None
    trace: float | None
    trace_se: float | None
    converged: bool
    n_products: int
    rank: list[int]
    top_eigenvalues: list[float]
    top_residuals: list[float]
    layer: list[str]
    layer_grad_norm: list[float]
    layer_share_min: list[float] | None  # Of the eigenvector's squared norm.
    layer_share_max: list[float] | None
    layer_trace: list[float] | None
    layer_trace_se: list[float] | None

    def findings(self) -> list[str]:
        found = [loss_sentence(self.loss, self.grad_norm, self)]
        ends = [
            ("largest", "max", self.lambda_max, self.lambda_max_residual, self.layer_share_max),
            ("smallest", "min", self.lambda_min, self.lambda_min_residual, self.layer_share_min),
        ]
        for extreme, end, value, residual, shares in ends:
            if value is None or shares is None:
                found.append(f"The {extreme} eigenvalue was not found: {self.undefined[f'lambda_{end}']}.")
                continue
            sentence = f"The {extreme} curvature is λ_{end} = {value:.5g} (residual {residual:.1e})."
            if len(self.layer) > 1:
                sentence += f" Its eigenvector's largest share is in {largest_share(self.layer, shares)}."
            found.append(sentence)
        if self.lambda_min is not None and self.lambda_min_residual is not None:
            # Well clear of the products' rounding too, which no residual shows.
            doubt = self.lambda_min_residual + 1e-4 * max(abs(self.lambda_min), abs(self.lambda_max or 0))
            if self.lambda_min < -doubt:
                found.append("The loss curves down in some direction, so this is not a minimum of it.")
            elif self.lambda_min <= doubt:
                found.append("λ_min is too near zero to tell its sign.")
        if self.trace is not None:
            found.append(f"The trace is {with_error(self.trace, self.trace_se)}.")
        return found

    def figure(self, title: str) -> Figure:
        from pgmech.results.panels import layer_bars
        from pgmech.results.style import BLUE, GREY, ORANGE, SMALL, panels

        figure, axes = panels(
            1, 2 if self.trace is None else 3, height=layers_height(self.layer), title=title
        )
        ends = {str(rank): value for rank, value in zip(self.rank, self.top_eigenvalues, strict=True)}
        if self.lambda_min is not None:
            ends["min"] = self.lambda_min
        bars = axes[0].bar(
            list(ends), list(ends.values()), color=[ORANGE if k == "min" else BLUE for k in ends]
        )
        if len(ends) <= 8:
            axes[0].bar_label(bars, fmt="%.3g", fontsize=SMALL, padding=1)
        else:
            axes[0].set_xticks(range(len(ends) - 1, -1, -(len(ends) // 8)))
        axes[0].axhline(0, color=GREY, linewidth=0.8)
        axes[0].margins(x=0.15, y=0.14)
        axes[0].set(xlabel="rank", ylabel="eigenvalue", title="" if self.converged else "not converged")
        shares = {r"$\lambda_\max$": self.layer_share_max, r"$\lambda_\min$": self.layer_share_min}
        layer_bars(axes[1], self.layer, "share of the eigenvector", shares)
        if self.trace is not None:
            label = f"trace ({self.trace:.3g} ± {self.trace_se:.2g} in all)"
            layer_bars(axes[2], self.layer, label, {"": self.layer_trace}, self.layer_trace_se)
            axes[2].tick_params(labelleft=False)
        return figure


@register_probe("hessian", result=Hessian, quick=False)
def hessian(
    subject: Subject,
    top: int = option(1, whole(1, 100), "How many of the largest eigenvalues to find."),
    trace: int = option(0, whole(0, 10**5), "Random vectors for the trace, one product each; 0 skips it."),
    tol: float = tol_option(),
    restarts: int = restarts_option(30),
    precision: str = option("model", word("model", "float64"), "Precision of the Hessian–vector products."),
    seed: int = seed_option("the start vector and the trace's vectors"),
) -> Hessian:
    """The ends of the Hessian's spectrum, and on request its trace (App. A.1)."""
    import numpy as np

    from pgmech.probes.objective import Objective
    from pgmech.probes.sites import layer_norms, layer_slices, layer_sums
    from pgmech.probes.spectrum import NOT_CONVERGED, Solver

    if trace == 1:
        raise UsageError("--trace needs at least 2 vectors, to give an error.")
    if precision == "float64":
        subject = subject.in_float64()
    objective, model = Objective(subject, keep_graphs=True), subject.model
    if top >= objective.size - 1:
        raise UsageError(f"--top must be below {objective.size - 1} for a model of {objective.size} weights.")
    solver = Solver(objective.product, objective.size, tol, restarts, seed)
    highest, lowest = solver.ends(top)
    if not lowest and not subject.network:  # With the paper's networks, a try would take many minutes.
        lowest = solver.solve(1, "SA", min(WIDE_BASIS, BASIS_BYTES // (8 * objective.size)))
    if highest and lowest and lowest[0].value > lowest[0].residual:
        lowest = solver.lowest_with_null_space(lowest[0], highest[0].value)
    pairs = highest + lowest

    ends = {"lambda_min": lowest, "lambda_max": highest}
    undefined = {name: NOT_CONVERGED for name, found in ends.items() if not found}
    traces = None  # `[sample, layer]`
    if trace:
        traces = np.array([layer_sums(model, one) for one in solver.diagonal_samples(pairs, trace)])
    else:
        undefined["trace"] = "not asked for; --trace 30 estimates it"
    loose, notes = not all(pair.converged for pair in pairs), objective.notes
    if loose:
        notes.append("A residual exceeds --tol. Raise it, or use --precision float64.")
    return Hessian(
        n_inputs=len(subject.inputs),
        loss=objective.loss,
        grad_norm=float(np.linalg.norm(objective.gradient)),
        lambda_min=lowest[0].value if lowest else None,
        lambda_min_residual=lowest[0].residual if lowest else None,
        lambda_max=highest[0].value if highest else None,
        lambda_max_residual=highest[0].residual if highest else None,
        trace=None if traces is None else float(traces.sum(1).mean()),
        trace_se=None if traces is None else float(traces.sum(1).std(ddof=1) / len(traces) ** 0.5),
        converged=bool(highest and lowest) and not loose,
        n_products=solver.n_products,
        rank=list(range(1, len(highest) + 1)),
        top_eigenvalues=[pair.value for pair in highest],
        top_residuals=[pair.residual for pair in highest],
        layer=list(layer_slices(model)),
        layer_grad_norm=layer_norms(model, objective.gradient),
        layer_share_min=layer_sums(model, lowest[0].vector ** 2) if lowest else None,
        layer_share_max=layer_sums(model, highest[0].vector ** 2) if highest else None,
        layer_trace=None if traces is None else traces.mean(0).tolist(),
        layer_trace_se=None if traces is None else (traces.std(0, ddof=1) / len(traces) ** 0.5).tolist(),
        undefined=undefined,
        notes=notes,
    )
