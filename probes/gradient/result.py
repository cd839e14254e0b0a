"""What the gradient probe gives, and its figure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgmech.probes.result import Result, largest_share, layers_height
from pgmech.results.panels import layer_bars
from pgmech.results.style import panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Gradient(Result):
    SCALARS = ("loss", "grad_norm")
    TABLES = (("layer", "layer_size", "layer_weight_norm", "layer_grad_norm"),)
    BRIEF = TABLES[0]

    loss: float
    grad_norm: float
    layer: list[str]
    layer_size: list[int]
    layer_weight_norm: list[float]
    layer_grad_norm: list[float]

    def findings(self) -> list[str]:
        found = [
            f"The loss is {self.loss:.4g} and its gradient's norm {self.grad_norm:.4g}, {self.over_inputs}."
        ]
        if self.grad_norm and len(self.layer) > 1:
            squares = [norm**2 for norm in self.layer_grad_norm]
            found.append(f"The squared norm's largest share is in {largest_share(self.layer, squares)}.")
        return found

    def figure(self, title: str) -> Figure:
        figure, (left, right) = panels(1, 2, height=layers_height(self.layer), title=title)
        layer_bars(
            left, self.layer, f"gradient norm ({self.grad_norm:.3g} in all)", {"": self.layer_grad_norm}
        )
        layer_bars(right, self.layer, "weight norm", {"": self.layer_weight_norm})
        return figure
