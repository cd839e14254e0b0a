"""What the walsh probe gives, and its figure."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from pgmech.probes.result import Result, with_error

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Walsh(Result):
    """Lists are by position. Shares are of the nonconstant power, and bits count from 1 as in the paper."""

    SCALARS = ("mean_target_fraction", "late_target_fraction")
    PROFILES = ("target_fraction",)
    TABLES = (("position", "target_fraction", "target_fraction_se", "mean_degree", "strongest"),)
    BRIEF = ("position", "target_fraction", "target_fraction_se", "mean_degree")

    block: int | None  # None for the logits, and for a layer that was chosen by name.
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

    def findings(self) -> list[str]:
        if self.mean_target_fraction is None:
            return [
                "The target's share of the power has no mean: the signal or the target is constant somewhere."
            ]
        how = f"exactly, over all {self.n_inputs:,} inputs" if self.exact else f"estimated {self.over_inputs}"
        mean = with_error(self.mean_target_fraction, self.mean_target_fraction_se)
        if len(self.position) == 1:
            return [f"The target has a share ρ = {mean} of the signal's power ({how})."]
        found = [f"The target's share of the signal's power has the mean ρ = {mean} over positions ({how})."]
        if self.late_target_fraction is not None:
            late = with_error(self.late_target_fraction, self.late_target_fraction_se)
            found.append(f"Over the second half of the positions it is {late}.")
        return found

    def figure(self, title: str) -> Figure:
        from pgmech.results.panels import heatmap, profile
        from pgmech.results.style import VERMILION, legend, panels

        figure, axes = panels(1, 2 if self.exact else 1, height=2.6, title=title)
        profile(axes[0], self.target_fraction, self.target_fraction_se, label=r"target, $\rho_j$")
        axes[0].set(ylabel="share of the power", ylim=(-0.03, 1.03))
        if self.degree_share and self.subset_shares:
            best = [shares[0] if shares else None for shares in self.subset_shares]
            profile(axes[0], best, marker="x", linestyle="", color=VERMILION, label="strongest subset")
            degrees = max(len(row or [0, 0]) for row in self.degree_share) - 1
            shares = [row[1:] if row else [None] * degrees for row in self.degree_share]
            heatmap(axes[1], shares, "share of the power", first_column=1, vmin=0, vmax=1)
            axes[1].set(xlabel="degree", ylabel="position $j$")
        legend(axes[0])
        return figure


def _spans(bits: list[int]) -> str:
    """Ascending numbers, as in `1-4,6`."""
    runs = [[bit for _, bit in run] for _, run in groupby(enumerate(bits), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
