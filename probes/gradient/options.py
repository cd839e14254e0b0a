"""The options of the gradient probe."""

from dataclasses import dataclass

from pgmech.probes.options import ProbeOptions


@dataclass(frozen=True)
class GradientOptions(ProbeOptions, kind="gradient"):
    """Loss and gradient norm, in all and by layer (App. A.1)."""
