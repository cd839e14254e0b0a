"""What the hessian probe gives, and its figure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgmech.probes.result import Result, largest_share, layers_height, with_error
from pgmech.results.panels import layer_bars
from pgmech.results.style import BLUE, GREY, ORANGE, SMALL, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
        ends = [
            ("largest", "λ_max", self.lambda_max, self.lambda_max_residual, self.layer_share_max),
            ("smallest", "λ_min", self.lambda_min, self.lambda_min_residual, self.layer_share_min),
        ]
        found = [
            f"The loss is {self.loss:.4g} and its gradient's norm {self.grad_norm:.4g}, {self.over_inputs}."
        ]
        for word, symbol, value, residual, shares in ends:
            if value is None or shares is None:
                found.append(f"The {word} eigenvalue was not found: {self.undefined['lambda' + symbol[1:]]}.")
                continue
            where = f" Its eigenvector's largest share is in {largest_share(self.layer, shares)}."
            found.append(
                f"The {word} curvature is {symbol} = {value:.5g} (residual {residual:.1e})."
                + where * (len(self.layer) > 1)
            )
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
