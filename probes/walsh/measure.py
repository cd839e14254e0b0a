"""Which parities of the input bits an FFN mode's activation, or the logits, compute (Eqs. 39 to 41)."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pgmech.context import own_context
from pgmech.errors import UsageError
from pgmech.options import option, whole, word
from pgmech.probes.kinds import layer_option, probe_named, register_probe
from pgmech.probes.walsh.result import Walsh

if TYPE_CHECKING:
    from pgmech.probes.subject import Subject


@register_probe("walsh", result=Walsh, inputs="all", unlisted_inputs="draws:16384:777", version=2)
@own_context()
def walsh(
    subject: Subject,
    signal: str = option(
        "mode", word("mode", "logits"), "What to expand: a mode's activation, or the logits."
    ),
    layer: int | str = layer_option(),
    mode: int = option(1, whole(1, 16384), "The singular mode; 1 is the leading one."),
    subsets: int = option(3, whole(1, 1000), "How many of the strongest subsets to list at each position."),
) -> Walsh:
    """Which parities an FFN mode, or the logits, compute (App. A.3)."""
    from pgmech.probes.modes import Modes
    from pgmech.probes.walsh.power import expanded, logit_signal

    # Users call this function directly too, so it checks its own options.
    given = {"signal": signal, "layer": layer, "mode": mode, "subsets": subsets}
    signal, layer, mode, subsets = probe_named("walsh", given).settings.values()
    if signal == "logits" and (layer, mode) != (-1, 1):
        raise UsageError("--layer and --mode apply only with --signal mode.")
    if subject.bits is None or subject.classes != 2:
        came = "other inputs" if subject.bits is None else "other labels"
        raise UsageError(
            f"A Walsh spectrum needs inputs that are bits (0 and 1, or ±1) and labels of two classes, "
            f"not {came}."
        )
    if signal == "logits":
        return expanded(subject, partial(logit_signal, subject), subsets)
    modes = Modes(subject, layer, [mode])
    return replace(expanded(subject, modes.activation, subsets), block=modes.block, notes=modes.notes)
