"""The options of the sharpness probe."""

from dataclasses import dataclass

from pgmech.probes.options import ProbeOptions, restarts_option, seed_option, tol_option


@dataclass(frozen=True)
class SharpnessOptions(ProbeOptions, kind="sharpness"):
    """The curvature that the optimizer feels, beside its stability threshold."""

    inputs = ("train", "train")
    needs_optimizer = True
    quick = False

    tol: float = tol_option()
    restarts: int = restarts_option(15)
    seed: int = seed_option("the start vector")
