"""What the network loses without a linear layer's singular modes (Eq. 38 and Fig. A1c)."""

import numpy as np
import torch
from numpy.typing import NDArray

from pgmech.context import own_context
from pgmech.probes.ablation.options import AblationOptions
from pgmech.probes.ablation.result import Ablation
from pgmech.probes.modes import Modes
from pgmech.probes.result import late_positions
from pgmech.probes.subject import Subject


@own_context()
@torch.no_grad()
def ablation(subject: Subject, settings: AblationOptions | None = None) -> Ablation:
    """The accuracy lost by removing the chosen modes, and by random edits of the same size."""
    settings = settings or AblationOptions()
    subject.require_classes("ablation")
    subject.require("weights")
    modes, length = Modes(subject, settings.layer, settings.modes), subject.n_positions
    chosen = np.array(settings.modes) - 1
    edits = [(modes.left[:, chosen] * modes.values[chosen], modes.right[chosen])]
    generator = np.random.default_rng(settings.seed)
    edits += [_random_edit(modes, modes.values[chosen], generator) for _ in range(settings.controls)]
    factors = [(subject.tensor(left), subject.tensor(right)) for left, right in edits]

    correct = np.zeros((1 + len(edits), length))
    for rows in subject.slices():
        labels = subject.labels_at(rows)
        for edit, outputs in enumerate(modes.outputs_without(subject.encode(subject.inputs[rows]), factors)):
            correct[edit] += (subject.answers(outputs) == labels).sum(0)

    drops = (correct[0] - correct[1:]) / len(subject.inputs)
    drop, controls = drops[0], drops[1:]
    several = len(controls) > 1
    undefined = {} if several else {"control_drop_se": "needs at least 2 controls"}
    if length == 1:
        undefined["late_accuracy_drop"] = "there is one position"
    return Ablation(
        n_inputs=len(subject.inputs),
        block=modes.block,
        linear_layer=modes.layer if modes.block is None else None,
        leading_singular_value=float(modes.values[0]),
        mean_accuracy_drop=float(drop[subject.scored].mean()),
        late_accuracy_drop=float(drop[late_positions(length)].mean()) if length > 1 else None,
        mean_control_drop=float(controls[:, subject.scored].mean()),
        mode=list(range(1, len(modes.values) + 1)),
        singular_values=modes.values.tolist(),
        position=list(range(length)),
        bit_acc=(correct[0] / len(subject.inputs)).tolist(),
        accuracy_drop=drop.tolist(),
        control_drop=controls.mean(0).tolist(),
        control_drop_se=(controls.std(0, ddof=1) / len(controls) ** 0.5).tolist() if several else None,
        undefined=undefined,
        notes=modes.notes,
    )


def _random_edit(
    modes: Modes, values: NDArray[np.float64], generator: np.random.Generator
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The factors of a matrix with these singular values and random directions; for one value, σ·a·bᵀ."""

    def frame(size: int) -> NDArray[np.float64]:
        basis, triangle = np.linalg.qr(generator.standard_normal((size, len(values))))
        return np.asarray(basis * np.sign(triangle.diagonal()), np.float64)  # QR's own signs are not random.

    return frame(len(modes.left)) * values, frame(modes.right.shape[1]).T
