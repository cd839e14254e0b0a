"""What the sharpness probe gives, and its figure."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from pgmech.probes.result import Result
from pgmech.results.panels import TALL, empty, floats, layer_bars
from pgmech.results.style import BLUE, GREY, panels


@dataclass(frozen=True, kw_only=True)
class Sharpness(Result):
    SCALARS = ("sharpness", "threshold", "ratio")
    TABLES = (("layer", "layer_share"),)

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

    def figure(self, title: str) -> Figure:
        figure, (left, right) = panels(1, 2, height=TALL, title=title)
        values = floats([self.sharpness, self.threshold])
        bars = left.bar(["sharpness", "threshold\n(full batch: a guide only)"], values, color=[BLUE, GREY])
        left.bar_label(bars, fmt="%.5g")
        left.set(ylabel="preconditioned curvature", title="" if self.converged else "not converged")
        if self.layer_share is None:
            empty(right, self.undefined["sharpness"])
        else:
            layer_bars(right, self.layer, "share of the eigenvector", {"": self.layer_share})
        return figure
