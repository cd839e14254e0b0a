"""What the attribution probe gives, and its figure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pgmech.probes.result import Result, with_error
from pgmech.results.panels import floats, heatmap, label_rows, profile
from pgmech.results.style import DIVERGING, VERMILION, panels
from pgmech.stats.intervals import student
from pgmech.text import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Attribution(Result):
    """Maps are `[position, feature]`. A completeness error is Σ|credits' sum − change| / Σ|change|."""

    SCALARS = ("mean_flip_needed", "mean_flip_spurious", "mean_ig_overlap", "completeness_error")
    PROFILES = ("flip_needed", "flip_spurious", "ig_overlap")
    TABLES = (
        ("position", "flip_needed", "flip_spurious", "ig_on_target", "ig_overlap", "ig_completeness_error"),
        ("stage", "mean_stage_credit"),
        ("feature", "mean_ig", "mean_ig_se"),
    )
    BRIEF = ("position", "flip_needed", "flip_spurious", "ig_on_target", "ig_overlap")

    n_samples: int  # The inputs behind the integrals.
    mean_flip_needed: float | None = None
    mean_flip_spurious: float | None = None
    mean_ig_overlap: float | None = None
    mean_ig_overlap_se: float | None = None  # By jackknife over the samples.
    completeness_error: float | None
    stage_completeness_error: float | None = None
    position: list[int]
    dependence: list[list[bool]] | None = None  # The truth, where it is known.
    flip_influence: list[list[float]] | None  # How often flipping the bit changes the prediction.
    flip_needed: list[float | None] | None = None  # Its mean over the bits that the output needs: ideally 1.
    flip_spurious: list[float | None] | None = None  # And over the others: ideally 0.
    ig: list[list[float]]  # Mean absolute Integrated Gradients, in logits.
    ig_on_target: list[float | None] | None = None  # Its share on the needed bits.
    ig_overlap: list[float | None] | None = (
        None  # Its overlap with equal shares on them: 1 only if it is that.
    )
    ig_completeness_error: list[float | None]
    stage: list[str] | None = None
    stage_credit: list[list[float]] | None = None  # `[stage, position]`, in logits towards the right answer.
    mean_stage_credit: list[float] | None = None
    # Without that truth: an input's shape, its flattened features, and `ig` averaged over positions.
    input_shape: list[int] | None = None
    feature: list[int] | None = None
    mean_ig: list[float] | None = None
    mean_ig_se: list[float] | None = None  # Over the samples.

    def findings(self) -> list[str]:
        found, samples = [], counted(self.n_samples, "input")
        if self.mean_flip_needed is not None:
            found.append(
                f"Flipping a bit that an output needs flips it {self.mean_flip_needed:.1%} of the time, and "
                f"flipping another bit {self.mean_flip_spurious:.1%}, {self.over_inputs}. An exact parity "
                "has 100% and 0%."
            )
        if self.mean_ig_overlap is not None:
            overlap = with_error(self.mean_ig_overlap, self.mean_ig_overlap_se)
            found.append(f"Integrated Gradients overlap an exact parity's by {overlap}, over {samples}.")
        if self.mean_ig and self.input_shape is not None and any(self.mean_ig):
            errors = dict(enumerate(self.mean_ig_se or []))
            most = [
                f"{[int(i) for i in np.unravel_index(k, self.input_shape or [1])]} with "
                f"{with_error(self.mean_ig[k], errors.get(k))}"
                for k in np.argsort(np.negative(self.mean_ig), kind="stable")[:3]
            ]
            found.append(
                f"The features with the most absolute credit, over {samples}, are {', '.join(most)}."
            )
            if len(self.mean_ig) > 1 and not self.has_clear_leader():
                found.append(
                    "These inputs don't show that the first has more than every other. More --samples may."
                )
        if self.completeness_error is None:
            return [*found, "The outputs do not change along the paths, so there is nothing to credit."]
        return [
            *found,
            f"The credits miss {100 * self.completeness_error:.2g}% of the outputs' change along the paths.",
        ]

    def has_clear_leader(self) -> bool:
        """Whether the feature with the most credit has more than each other, however they are correlated."""
        if self.mean_ig is None or self.mean_ig_se is None:
            return False
        credit, errors, first = np.array(self.mean_ig), np.array(self.mean_ig_se), np.argmax(self.mean_ig)
        _, t = student(0, 1, self.n_samples - 1)
        return bool(np.delete(credit[first] - credit > t * (errors[first] + errors), first).all())

    def figure(self, title: str) -> Figure:
        if self.dependence is None:
            return self._feature_figure(title)
        figure, axes = panels(1, 3 if self.stage else 2, height=2.3, title=title)
        heatmap(axes[0], self.flip_influence, "chance of flipping the output", first_column=1, vmin=0, vmax=1)
        heatmap(axes[1], self.ig, "mean |credit|, in logits", first_column=1, vmin=0)
        needed = np.pad(self.dependence, ((0, 0), (1, 1))).repeat(8, 0).repeat(8, 1)
        extent = (-0.5, needed.shape[1] / 8 - 0.5, -0.5, needed.shape[0] / 8 - 0.5)
        error = "" if self.completeness_error is None else f"\n(error {self.completeness_error:.1%})"
        for axis, name in [
            (axes[0], "Bit flips\n(needed bits outlined)"),
            (axes[1], f"Integrated Gradients{error}"),
        ]:
            limits = {"xlim": axis.get_xlim(), "ylim": axis.get_ylim()}
            axis.contour(needed, [0.5], colors=VERMILION, extent=extent, origin="lower")
            axis.set(xlabel="input bit", ylabel="position $j$", title=name, **limits)
        if self.stage and self.stage_credit:
            most = np.abs(self.stage_credit).max() or 1
            heatmap(
                axes[2], self.stage_credit, "logits towards the truth", cmap=DIVERGING, vmin=-most, vmax=most
            )
            label_rows(axes[2], self.stage)
            axes[2].set(xlabel="position $j$", title="Direct credit\nof each block")
        return figure

    def _feature_figure(self, title: str) -> Figure:
        """An image for inputs that are images, with the channels summed; else a point for each feature."""
        figure, (axis,) = panels(narrow=True, height=2.8, title=title)
        shape, label = self.input_shape or [], "mean |credit|, in logits"
        if len(shape) in (2, 3):
            heatmap(axis, floats(self.mean_ig).reshape(-1, *shape[-2:]).sum(0), label, vmin=0)
            axis.invert_yaxis()
            axis.set(xlabel="column", ylabel="row")
        else:
            profile(axis, self.mean_ig, self.mean_ig_se, linestyle="", markersize=3)
            axis.set(xlabel="feature", ylabel=f"{label} ± SE")
        return figure
