"""The options of the ablation probe."""

from dataclasses import dataclass

from pgmech.options import option, whole, whole_numbers
from pgmech.probes.options import ProbeOptions, layer_option, seed_option


@dataclass(frozen=True)
class AblationOptions(ProbeOptions, kind="ablation"):
    """Bit accuracy lost when singular modes of an FFN are removed (App. A.3)."""

    inputs = ("all", "heldout")

    layer: int | str = layer_option()
    modes: tuple[int, ...] = option(
        (1,), whole_numbers(1, 16384), "Modes to remove together, as in 1 or 1,3-5."
    )
    controls: int = option(5, whole(1, 1000), "Random edits of the same rank and norm.")
    seed: int = seed_option("the random edits")
