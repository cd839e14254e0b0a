"""AdamW and SGD, as torch defines them, on stacks `[replica, parameter]`.

Only operators are used, so that one code serves NumPy arrays and torch tensors on any device. Each is a
single correctly rounded operation in NumPy, which keeps the bits the same on every processor.
`simd.adamw` is a compiled copy of `adamw`, and must change with it.
"""

import math
from typing import Any

from pgmech.spec import Spec

Array = Any  # A NumPy array or a torch tensor.


def moment_names(spec: Spec) -> tuple[str, ...]:
    if spec.optimizer == "sgd":
        return ("momentum",)
    return ("exp_avg", "exp_avg_sq", *(("max_exp_avg_sq",) if spec.amsgrad else ()))


def adamw(
    spec: Spec, count: int, rate: Array, weights: Array, moments: dict[str, Array], grad: Array
) -> None:
    """Apply update number `count`, from 1, in place. `rate` is `[replica, 1]`."""
    mean, square = moments["exp_avg"], moments["exp_avg_sq"]
    weights *= 1 - rate * spec.weight_decay
    mean += (grad - mean) * (1 - spec.beta1)
    square *= spec.beta2
    square += grad * grad * (1 - spec.beta2)
    if spec.amsgrad:
        square = moments["max_exp_avg_sq"] = square.clip(min=moments["max_exp_avg_sq"])
    denominator = square**0.5 / math.sqrt(1 - spec.beta2**count) + spec.eps
    weights -= mean / denominator * (rate / (1 - spec.beta1**count))


def sgd(spec: Spec, count: int, rate: Array, weights: Array, moments: dict[str, Array], grad: Array) -> None:
    velocity = moments["momentum"]
    velocity *= spec.momentum
    velocity += grad + weights * spec.weight_decay
    weights -= velocity * rate


OPTIMIZERS = {"adamw": adamw, "sgd": sgd}
