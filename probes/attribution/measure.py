"""Which features of the input each output uses, and which blocks write it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pgmech.context import own_context
from pgmech.models.networks import Network
from pgmech.probes.attribution.integrals import Features, Paths, Values
from pgmech.probes.attribution.options import AttributionOptions
from pgmech.probes.attribution.result import Attribution
from pgmech.probes.layers import stage_names
from pgmech.probes.subject import Subject
from pgmech.stats.resampling import jackknife_se

# Above this completeness error, the result warns that the integrals are too coarse.
COMPLETENESS_LIMIT = 0.05
_STILL = "the logits do not change along the paths"


@own_context()
def attribution(subject: Subject, settings: AttributionOptions | None = None) -> Attribution:
    settings = settings or AttributionOptions()
    subject.require("gradient")
    features, generator = Features(subject), np.random.default_rng(settings.seed)
    count = min(settings.samples, len(subject.inputs))
    rows = generator.choice(len(subject.inputs), count, replace=False)
    if settings.baseline == "centre":
        starts = np.stack([features.centre()] * count)
    elif subject.parity:
        starts = generator.choice([0.0, 1.0], (count, subject.parity.n_bits))
    else:
        starts = features.points(subject.inputs[generator.choice(len(subject.inputs), count)])
    paths = [Paths(features, starts[part], rows[part], settings.steps) for part in subject.slices(count)]
    change = np.concatenate([path.change for path in paths])
    credit = np.concatenate([path.feature_credit() for path in paths])
    flippable = subject.bits is not None and subject.classes is not None

    error = _missed(credit.sum(2), change)
    result = Attribution(
        n_inputs=len(subject.inputs),
        n_samples=count,
        completeness_error=error,
        position=list(range(change.shape[1])),
        flip_influence=_flip_influence(subject).tolist() if flippable else None,
        ig=np.abs(credit).mean(0).tolist(),
        ig_completeness_error=_ratios(np.abs(credit.sum(2) - change).sum(0), np.abs(change).sum(0)),
        undefined={"completeness_error": _STILL} if error is None else {},
    )
    if subject.parity:
        result = _against_the_truth(result, np.abs(credit), subject.parity.dependence)
    else:
        result = _by_feature(result, np.abs(credit).mean(1), subject.inputs.shape[1:])
    if subject.parity and isinstance(subject.model, Network):
        by_stage = np.concatenate([path.stage_credit(subject.model) for path in paths])
        spins = subject.parity.truth(subject.inputs[rows])
        towards_truth = -(by_stage * spins[:, None]).mean(0)  # A positive logit favours spin −1.
        result = replace(
            result,
            stage_completeness_error=_missed(by_stage.sum(1), change),
            stage=stage_names(subject.model),
            stage_credit=towards_truth.tolist(),
            mean_stage_credit=towards_truth[:, subject.scored].mean(1).tolist(),
        )
    if max(error or 0, result.stage_completeness_error or 0) > COMPLETENESS_LIMIT:
        coarse = f"The integrals miss over {COMPLETENESS_LIMIT:.0%} of the logits' change. Raise --steps."
        result = replace(result, notes=[coarse])
    return result


def _by_feature(result: Attribution, credit: Values, shape: tuple[int, ...]) -> Attribution:
    """Add each feature's mean credit, from the absolute `credit` `[sample, feature]`."""
    unknown = ["mean_flip_needed", "mean_flip_spurious", "mean_ig_overlap"]
    undefined = result.undefined | dict.fromkeys(unknown, "it is not known which features each output needs")
    if result.flip_influence is None:
        undefined["flip_influence"] = "it needs inputs that are bits, and labels that are classes"
    if not (several := len(credit) > 1):
        undefined["mean_ig_se"] = "needs at least 2 samples"
    return replace(
        result,
        input_shape=list(shape),
        feature=list(range(credit.shape[1])),
        mean_ig=credit.mean(0).tolist(),
        mean_ig_se=(credit.std(0, ddof=1) / len(credit) ** 0.5).tolist() if several else None,
        undefined=undefined,
    )


def _against_the_truth(result: Attribution, credit: Values, needed: NDArray[np.bool_]) -> Attribution:
    """Score the flips and the absolute `credit` against the bits `[position, bit]` that outputs need."""
    flips, ig, n_needed = np.array(result.flip_influence), credit.mean(0), needed.sum(1)
    overlap = _overlap(ig, needed)
    deleted = [_mean(_overlap(len(credit) * ig - one, needed)) for one in credit]
    undefined = dict.fromkeys(["flip_needed", "ig_on_target", "ig_overlap"], "position 0 needs no bit")
    undefined["flip_spurious"] = "the last position needs every bit"
    if None in overlap[1:] or None in result.ig_completeness_error:
        still = "the position needs no bit, or its logit does not change along the paths"
        undefined |= dict.fromkeys(["ig_on_target", "ig_overlap", "ig_completeness_error"], still)
    if _mean(overlap) is None:
        undefined["mean_ig_overlap"] = _STILL
    if not (has_error := len(credit) > 1 and None not in deleted):
        undefined["mean_ig_overlap_se"] = "needs at least 2 samples that get credit"
    return replace(
        result,
        mean_flip_needed=float(flips[needed].mean()),
        mean_flip_spurious=float(flips[~needed].mean()),
        mean_ig_overlap=_mean(overlap),
        mean_ig_overlap_se=float(jackknife_se(np.array(deleted))) if has_error else None,
        dependence=needed.tolist(),
        flip_needed=_ratios((flips * needed).sum(1), n_needed),
        flip_spurious=_ratios((flips * ~needed).sum(1), needed.shape[1] - n_needed),
        ig_on_target=_ratios((ig * needed).sum(1), ig.sum(1) * (n_needed > 0)),
        ig_overlap=overlap,
        undefined=undefined | result.undefined,
    )


def _missed(total: Values, change: Values) -> float | None:
    """The completeness error of credits that add up to `total`."""
    return float(np.abs(total - change).sum() / np.abs(change).sum()) if change.any() else None


def _ratios(above: NDArray[Any], below: NDArray[Any]) -> list[float | None]:
    return [float(a / b) if b else None for a, b in zip(above, below, strict=True)]


def _mean(values: list[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def _overlap(credit: Values, needed: NDArray[np.bool_]) -> list[float | None]:
    """Σ min(share of the credit, equal share) over the bits that each position needs."""
    total = credit.sum(1) * needed.any(1)
    equal = needed * (total / np.maximum(needed.sum(1), 1))[:, None]
    return _ratios(np.minimum(credit, equal).sum(1), total)


@torch.no_grad()
def _flip_influence(subject: Subject) -> Values:
    """`[position, bit]`, counted exactly over all the inputs."""
    spins, n_bits = subject.inputs.min() < 0, subject.inputs[0:1].size
    flipped = np.zeros((subject.n_positions, n_bits))
    for inputs in subject.chunks():
        before = subject.answers(subject.outputs(subject.encode(inputs)))
        opposite = -inputs if spins else (inputs == 0).astype(inputs.dtype)
        for bit in range(n_bits):
            changed = np.where((np.arange(n_bits) == bit).reshape(inputs.shape[1:]), opposite, inputs)
            flipped[:, bit] += (subject.answers(subject.outputs(subject.encode(changed))) != before).sum(0)
    return flipped / len(subject.inputs)
