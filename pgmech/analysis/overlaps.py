"""The overlaps of Sec. 2.1 and their two gaps, with the standard errors of Fig. 6."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pgmech.errors import UsageError

Array = NDArray[np.float64]
T = TypeVar("T")

OBSERVABLES = ("m", "q_self", "q_cross", "delta_n", "chi_sg")


@dataclass(frozen=True)
class Observables(Generic[T]):
    """Pair quantities need two replicas, and a standard error needs one more than its quantity."""

    m: T
    m_se: T | None
    q_self: T
    q_self_se: T | None
    q_cross: T | None
    q_cross_se: T | None
    delta_n: T
    delta_n_se: T | None
    chi_sg: T | None
    chi_sg_se: T | None


@dataclass(frozen=True)
class Overlaps(Observables[float]):
    by_position: Observables[Array]
    n_replicas: int
    n_inputs: int
    undefined: dict[str, str]  # Why each field that is None is so.


def overlaps(spins: ArrayLike, truth: ArrayLike) -> Overlaps:
    """Eqs. 1, 2 and 10 to 12, for spins `[replica, input, position]` and truth `[input, position]`."""
    spins, truth = np.asarray(spins, np.float64), np.asarray(truth, np.float64)
    if spins.ndim != 3 or spins.shape[1:] != truth.shape or not spins.size:
        raise UsageError(
            "Overlaps need spins [replica, input, position] and truth [input, position], with no empty axis; "
            f"got {spins.shape} and {truth.shape}."
        )
    count, n_inputs, _ = spins.shape

    # Each is [replica, position]. Going through the sum over replicas avoids the R² pairs.
    m = np.einsum("rbj,bj->rj", spins, truth) / n_inputs
    q_self = np.einsum("rbj,rbj->rj", spins, spins) / n_inputs
    with_all = np.einsum("rbj,bj->rj", spins, spins.sum(0)) / n_inputs
    q_others = (with_all - q_self) / max(count - 1, 1)

    # Each observable's terms to average, the terms whose spread gives its error, and the replicas it needs.
    terms = {
        "m": (m, m, 1),
        "q_self": (q_self, q_self, 1),
        "q_cross": (q_others, 2 * q_others, 2),
        "delta_n": (q_self - m, q_self - m, 1),
        "chi_sg": (q_self - q_others, q_self - 2 * q_others, 2),
    }
    overall, by_position, undefined = {}, {}, {}
    for name, (values, spread, needed) in terms.items():
        if count >= needed:
            # χ_SG is a variance (Eq. 13), which rounding must not make negative.
            by_position[name] = np.maximum(values.mean(0), 0 if name == "chi_sg" else -np.inf)
            overall[name] = float(by_position[name].mean())
        else:
            undefined[name] = f"needs at least {needed} replicas"
        if count > needed:
            by_position[f"{name}_se"] = spread.std(0, ddof=1) / np.sqrt(count)
            overall[f"{name}_se"] = float(spread.mean(1).std(ddof=1) / np.sqrt(count))
        else:
            undefined[f"{name}_se"] = f"needs at least {needed + 1} replicas"

    missing = dict.fromkeys(undefined)
    return Overlaps(
        **(overall | missing),
        by_position=Observables(**(by_position | missing)),
        n_replicas=count,
        n_inputs=n_inputs,
        undefined=undefined,
    )
