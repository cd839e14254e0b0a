"""The options of the lens probe."""

from dataclasses import dataclass

from pgmech.probes.options import ProbeOptions, seed_option


@dataclass(frozen=True)
class LensOptions(ProbeOptions, kind="lens"):
    """How far the target can be read out after each block, and the attention maps."""

    version = 2

    seed: int = seed_option("the split into inputs to fit and inputs to score")
