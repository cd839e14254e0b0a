"""The curvature that the optimizer feels, beside the threshold above which it would oscillate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgmech.probes.kinds import register_probe, restarts_option, seed_option, tol_option
from pgmech.probes.result import Result, largest_share, layers_height

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pgmech.probes.objective import Vector
    from pgmech.probes.subject import Subject

GUIDE_ONLY = "The stability threshold is a full-batch result, so for minibatches it is a guide only."
# The top eigenvalue usually stands well clear of the rest, so ARPACK can test for it early.
BASIS = 10


@dataclass(frozen=True, kw_only=True)
class Sharpness(Result):
    SCALARS = ("sharpness", "threshold", "ratio")
    TABLES = (("layer", "layer_share"),)
    BRIEF = TABLES[0]

    loss: float
    sharpness: float | None
    sharpness_residual: float | None
    threshold: float | None
    ratio: float | None  # Sharpness over threshold.
    lr: float  # Of the next update.
    converged: bool
    n_products: int
    layer: list[str]
    layer_share: list[float] | None  # Of the squared norm of the eigenvector of P^(−1/2) H P^(−1/2).

    def findings(self) -> list[str]:
        if self.sharpness is None or self.layer_share is None:
            return [f"There is no sharpness: {self.undefined['sharpness']}."]
        found = [
            f"The optimizer feels a curvature of {self.sharpness:.5g} "
            f"(residual {self.sharpness_residual:.1e}), {self.over_inputs}."
        ]
        if self.ratio is not None:
            found.append(
                f"That is {self.ratio:.3g} times the stability threshold, {self.threshold:.5g}, above which "
                "full-batch steps would diverge on a quadratic."
            )
        if len(self.layer) > 1:
            found.append(
                f"That direction's largest share is in {largest_share(self.layer, self.layer_share)}."
            )
        return found

    def figure(self, title: str) -> Figure:
        from pgmech.results.panels import empty, floats, layer_bars
        from pgmech.results.style import BLUE, GREY, SMALL, panels

        figure, (left, right) = panels(1, 2, height=layers_height(self.layer), title=title)
        values = floats([self.sharpness, self.threshold])
        bars = left.bar(["sharpness", "threshold\n(full batch: a guide only)"], values, color=[BLUE, GREY])
        left.bar_label(bars, fmt="%.5g", fontsize=SMALL)
        left.margins(y=0.12)
        right.locator_params(axis="x", nbins=5)
        left.set(ylabel="preconditioned curvature", title="" if self.converged else "not converged")
        if self.layer_share is None:
            empty(right, self.undefined["sharpness"])
        else:
            layer_bars(right, self.layer, "share of the eigenvector", {"": self.layer_share})
        return figure


@register_probe("sharpness", result=Sharpness, inputs="train", needs_optimizer=True, quick=False)
def sharpness(
    subject: Subject,
    tol: float = tol_option(),
    restarts: int = restarts_option(15),
    seed: int = seed_option("the start vector"),
) -> Sharpness:
    """The curvature that the optimizer feels, beside its stability threshold.

    It is the top eigenvalue of P⁻¹H, with P = √v̂ + ε for Adam and 1 for SGD.
    """
    from pgmech.probes.objective import Objective
    from pgmech.probes.sites import layer_slices, layer_sums
    from pgmech.probes.spectrum import NOT_CONVERGED, Solver
    from pgmech.probes.stepping import as_trained, stepping_of

    subject = as_trained(subject)
    stepping, model = stepping_of(subject), subject.model
    scale, threshold = stepping.scale, stepping.threshold
    objective = Objective(subject, keep_graphs=scale is not None)

    def product(vector: Vector) -> Vector:
        """Of P^(−1/2) H P^(−1/2), which is symmetric and has the same eigenvalues."""
        assert scale is not None
        return scale * (objective.product(scale * vector) + stepping.l2 * scale * vector)

    solver = Solver(product, objective.size, tol, restarts, seed)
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
