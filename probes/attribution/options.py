"""The options of the attribution probe."""

from dataclasses import dataclass

from pgmech.options import option, whole, word
from pgmech.probes.options import ProbeOptions, seed_option


@dataclass(frozen=True)
class AttributionOptions(ProbeOptions, kind="attribution"):
    """Which input bits each output uses: Integrated Gradients and exact bit flips."""

    quick = False

    samples: int = option(16, whole(1, 2048), "Inputs drawn for Integrated Gradients; flips use all.")
    steps: int = option(256, whole(2, 2048), "Points on each integration path.")
    baseline: str = option(
        "centre",
        word("centre", "random"),
        "Where paths start: the centre (every bit at 1/2, else the mean), or a random input.",
    )
    seed: int = seed_option("the draw of inputs and baselines")
