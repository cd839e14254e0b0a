"""The options of the walsh probe."""

from dataclasses import dataclass

from pgmech.errors import UsageError
from pgmech.options import option, whole, word
from pgmech.probes.options import ProbeOptions, layer_option


@dataclass(frozen=True)
class WalshOptions(ProbeOptions, kind="walsh"):
    """Which parities an FFN mode, or the logits, compute (App. A.3)."""

    inputs = ("all", "draws:16384:777")
    version = 2

    signal: str = option("mode", word("mode", "logits"), "What to expand.")
    layer: int | str = layer_option()
    mode: int = option(1, whole(1, 16384), "The singular mode; 1 leads.")
    subsets: int = option(3, whole(1, 1000), "Strongest subsets to list at each position.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.signal == "logits" and (self.layer, self.mode) != (-1, 1):
            raise UsageError("--layer and --mode apply only with --signal mode.")
