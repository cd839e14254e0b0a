"""What the sharpness probe gives, and its figure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgmech.probes.result import Result, largest_share, layers_height
from pgmech.results.panels import empty, floats, layer_bars
from pgmech.results.style import BLUE, GREY, SMALL, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
                f"That is {self.ratio:.3g} times {self.threshold:.5g}, above which full-batch steps would "
                "diverge on a quadratic."
            )
        if len(self.layer) > 1:
            found.append(
                f"That direction's largest share is in {largest_share(self.layer, self.layer_share)}."
            )
        return found

    def figure(self, title: str) -> Figure:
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
