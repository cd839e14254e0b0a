"""What the attribution probe gives, and its figure."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from pgmech.probes.result import Result
from pgmech.results.panels import heatmap, label_rows
from pgmech.results.style import DIVERGING, VERMILION, panels


@dataclass(frozen=True, kw_only=True)
class Attribution(Result):
    """Maps are `[position, bit]`. A completeness error is Σ|credits' sum − logit's change| / Σ|change|."""

    SCALARS = ("mean_flip_needed", "mean_flip_spurious", "mean_ig_overlap", "completeness_error")
    PROFILES = ("flip_needed", "flip_spurious", "ig_overlap")
    TABLES = (
        ("position", "flip_needed", "flip_spurious", "ig_on_target", "ig_overlap", "ig_completeness_error"),
        ("stage", "mean_stage_credit"),
    )

    n_samples: int  # The inputs behind the integrals.
    mean_flip_needed: float
    mean_flip_spurious: float
    mean_ig_overlap: float | None
    mean_ig_overlap_se: float | None  # By jackknife over the samples.
    completeness_error: float | None
    stage_completeness_error: float | None
    position: list[int]
    dependence: list[list[bool]]  # The truth.
    flip_influence: list[list[float]]  # How often flipping the bit flips the prediction.
    flip_needed: list[float | None]  # Its mean over the bits that the output needs: ideally 1.
    flip_spurious: list[float | None]  # And over the others: ideally 0.
    ig: list[list[float]]  # Mean absolute Integrated Gradients, in logits.
    ig_on_target: list[float | None]  # Its share on the needed bits.
    ig_overlap: list[float | None]  # Its overlap with equal shares on them: 1 only if it is that.
    ig_completeness_error: list[float | None]
    stage: list[str]
    stage_credit: list[list[float]]  # `[stage, position]`, in logits towards the right answer.
    mean_stage_credit: list[float]

    def figure(self, title: str) -> Figure:
        figure, (flips, credit, stages) = panels(1, 3, height=2.5, title=title)
        heatmap(flips, self.flip_influence, "chance of flipping the output", first_column=1, vmin=0, vmax=1)
        heatmap(credit, self.ig, "mean |credit|, in logits", first_column=1, vmin=0)
        error = (
            "" if self.completeness_error is None else f", completeness error {self.completeness_error:.1%}"
        )
        needed = np.pad(self.dependence, ((0, 0), (1, 1))).repeat(8, 0).repeat(8, 1)
        extent = (-0.5, needed.shape[1] / 8 - 0.5, -0.5, needed.shape[0] / 8 - 0.5)
        for axis, name in [
            (flips, "Bit flips; needed bits outlined"),
            (credit, f"Integrated Gradients{error}"),
        ]:
            limits = {"xlim": axis.get_xlim(), "ylim": axis.get_ylim()}
            axis.contour(needed, [0.5], colors=VERMILION, extent=extent, origin="lower")
            axis.set(xlabel="input bit", ylabel="position $j$", **limits)
            axis.set_title(name)
        most = np.abs(self.stage_credit).max() or 1
        heatmap(stages, self.stage_credit, "logits towards the truth", cmap=DIVERGING, vmin=-most, vmax=most)
        label_rows(stages, self.stage)
        stages.set_xlabel("position $j$")
        stages.set_title("Direct credit of each block")
        return figure
