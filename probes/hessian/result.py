"""What the hessian probe gives, and its figure."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from pgmech.probes.result import Result
from pgmech.results.panels import TALL, layer_bars
from pgmech.results.style import BLUE, GREY, ORANGE, SMALL, panels


@dataclass(frozen=True, kw_only=True)
class Hessian(Result):
    """A `_residual` bounds the distance from its value to a true eigenvalue, apart from rounding."""

    SCALARS = ("loss", "grad_norm", "lambda_min", "lambda_max", "trace")
    TABLES = (
        ("rank", "top_eigenvalues", "top_residuals"),
        ("layer", "layer_grad_norm", "layer_share_min", "layer_share_max", "layer_trace", "layer_trace_se"),
    )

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

    def figure(self, title: str) -> Figure:
        figure, axes = panels(1, 2 if self.trace is None else 3, height=TALL, title=title)
        ends = {str(rank): value for rank, value in zip(self.rank, self.top_eigenvalues, strict=True)}
        if self.lambda_min is not None:
            ends["min"] = self.lambda_min
        bars = axes[0].bar(
            list(ends), list(ends.values()), color=[ORANGE if k == "min" else BLUE for k in ends]
        )
        if len(ends) <= 8:
            axes[0].bar_label(bars, fmt="%.3g", fontsize=SMALL)
        else:
            axes[0].set_xticks(range(len(ends) - 1, -1, -(len(ends) // 8)))
        axes[0].axhline(0, color=GREY, linewidth=0.8)
        axes[0].margins(y=0.1)
        axes[0].set(xlabel="rank", ylabel="eigenvalue", title="" if self.converged else "not converged")
        shares = {r"$\lambda_\max$": self.layer_share_max, r"$\lambda_\min$": self.layer_share_min}
        layer_bars(axes[1], self.layer, "share of the eigenvector", shares)
        if self.trace is not None:
            label = f"trace ({self.trace:.3g} ± {self.trace_se:.2g} in all)"
            layer_bars(axes[2], self.layer, label, {"": self.layer_trace}, self.layer_trace_se)
        return figure
