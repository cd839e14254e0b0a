"""What the walsh probe gives, and its figure."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from pgmech.probes.result import Result
from pgmech.results.panels import heatmap, profile
from pgmech.results.style import VERMILION, legend, panels


@dataclass(frozen=True, kw_only=True)
class Walsh(Result):
    """Lists are by position. Shares are of the nonconstant power, and bits count from 1 as in the paper."""

    SCALARS = ("mean_target_fraction", "late_target_fraction")
    PROFILES = ("target_fraction",)
    TABLES = (("position", "target_fraction", "target_fraction_se", "mean_degree", "strongest"),)

    block: int | None  # None for the logits.
    exact: bool
    mean_target_fraction: float | None
    mean_target_fraction_se: float | None = None
    late_target_fraction: float | None
    late_target_fraction_se: float | None = None
    position: list[int]
    target_fraction: list[float | None]  # ρ_j
    target_fraction_se: list[float | None] | None = None
    variance: list[float]
    # The rest needs the whole spectrum, and so every input.
    degree_share: list[list[float] | None] | None = None  # From degree 0, which holds nothing.
    mean_degree: list[float | None] | None = None
    subsets: list[list[list[int]]] | None = None  # The strongest first.
    subset_coefficients: list[list[float]] | None = None
    subset_shares: list[list[float]] | None = None

    @property
    def strongest(self) -> list[str] | None:
        """Each position's subsets and shares as text, such as `1-4,6 (0.52)`."""
        if self.subsets is None or self.subset_shares is None:
            return None
        return [
            "  ".join(f"{_spans(bits)} ({share:.2f})" for bits, share in zip(subsets, shares, strict=True))
            for subsets, shares in zip(self.subsets, self.subset_shares, strict=True)
        ]

    def figure(self, title: str) -> Figure:
        figure, axes = panels(1, 2 if self.exact else 1, height=2.6, title=title)
        profile(axes[0], self.target_fraction, self.target_fraction_se, label=r"target, $\rho_j$")
        axes[0].set(ylabel="share of the power", ylim=(-0.03, 1.03))
        if self.degree_share and self.subset_shares:
            best = [shares[0] if shares else None for shares in self.subset_shares]
            profile(axes[0], best, marker="x", linestyle="", color=VERMILION, label="strongest subset")
            shares = [row[1:] if row else [None] * (len(best) - 1) for row in self.degree_share]
            heatmap(axes[1], shares, "share of the power", first_column=1, vmin=0, vmax=1)
            axes[1].set(xlabel="degree (the target's is $j$)", ylabel="position $j$")
        legend(axes[0])
        return figure


def _spans(bits: list[int]) -> str:
    runs = np.split(np.array(bits), np.flatnonzero(np.diff(bits) > 1) + 1)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
