"""What the gradient probe gives, and its figure."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from pgmech.probes.result import Result
from pgmech.results.panels import TALL, layer_bars
from pgmech.results.style import panels


@dataclass(frozen=True, kw_only=True)
class Gradient(Result):
    SCALARS = ("loss", "grad_norm")
    TABLES = (("layer", "layer_size", "layer_weight_norm", "layer_grad_norm"),)

    loss: float
    grad_norm: float
    layer: list[str]
    layer_size: list[int]
    layer_weight_norm: list[float]
    layer_grad_norm: list[float]

    def figure(self, title: str) -> Figure:
        figure, (left, right) = panels(1, 2, height=TALL, title=title)
        layer_bars(
            left, self.layer, f"gradient norm ({self.grad_norm:.3g} in all)", {"": self.layer_grad_norm}
        )
        layer_bars(right, self.layer, "weight norm", {"": self.layer_weight_norm})
        return figure
