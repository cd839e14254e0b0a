"""How far a checkpoint is from stationary (App. A.1)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgmech.probes.kinds import register_probe
from pgmech.probes.result import Result, largest_share, layers_height, loss_sentence

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pgmech.probes.subject import Subject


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
        found = [loss_sentence(self.loss, self.grad_norm, self)]
        if self.grad_norm and len(self.layer) > 1:
            squares = [norm**2 for norm in self.layer_grad_norm]
            found.append(f"The squared norm's largest share is in {largest_share(self.layer, squares)}.")
        return found

    def figure(self, title: str) -> Figure:
        from pgmech.results.panels import layer_bars
        from pgmech.results.style import panels

        figure, (left, right) = panels(1, 2, height=layers_height(self.layer), title=title)
        layer_bars(
            left, self.layer, f"gradient norm ({self.grad_norm:.3g} in all)", {"": self.layer_grad_norm}
        )
        layer_bars(right, self.layer, "weight norm", {"": self.layer_weight_norm})
        return figure


@register_probe("gradient", result=Gradient)
def gradient(subject: Subject) -> Gradient:
    """Loss and gradient norm, in all and by layer (App. A.1).

    The loss is that of Eq. 33, and the norms are Euclidean.
    """
    import numpy as np

    from pgmech.models.flat import flat_weights
    from pgmech.probes.objective import Objective
    from pgmech.probes.sites import layer_norms, layer_slices

    objective, model = Objective(subject), subject.model
    layers = layer_slices(model)
    return Gradient(
        n_inputs=len(subject.inputs),
        loss=objective.loss,
        grad_norm=float(np.linalg.norm(objective.gradient)),
        layer=list(layers),
        layer_size=[part.stop - part.start for part in layers.values()],
        layer_weight_norm=layer_norms(model, flat_weights(model)),
        layer_grad_norm=layer_norms(model, objective.gradient),
    )
