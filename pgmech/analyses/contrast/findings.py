"""What `contrast` says first, and the one table of its differences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from pgmech.analyses.contrast.options import COMPARISONS
from pgmech.analyses.contrast.plan import CellContrast
from pgmech.results.wording import MOST_FINDINGS, side, stated
from pgmech.stats.estimate import Estimate
from pgmech.text import counted

# What several probes give beside their own numbers. It is spoken of last.
_INCIDENTAL = ("loss", "threshold")


@dataclass(frozen=True)
class Effect:
    """One difference: of a quantity, in one comparison, in one cell."""

    found: CellContrast
    quantity: str
    comparison: str
    offset: int
    difference: Estimate
    seeds: tuple[int, ...]  # Their count, in each class if classes are compared.

    @property
    def label(self) -> str:
        return f"offset {self.offset}" if self.offset else self.comparison


def effects(found: CellContrast) -> Iterator[Effect]:
    for name in found.measured:
        for offset, events in found.events[name].items():
            yield Effect(found, name, "events", offset, events.delta_delta, (events.n_seeds,))
        if classes := found.classes.get(name):
            seeds = classes.counts["retreat"], classes.counts["stable"]
            yield Effect(found, name, "classes", 0, classes.difference, seeds)
        if peak := found.peak.get(name):
            yield Effect(found, name, "peak", 0, peak.change, (peak.n_seeds,))


def effects_table(listed: Sequence[Effect]) -> pd.DataFrame:
    return pd.DataFrame(
        {**one.found.cell.values, "quantity": one.quantity, "comparison": one.label}
        | {"seeds": " + ".join(map(str, one.seeds)), **one.difference.columns("difference", se=False)}
        for one in listed
    )


def _sentence(effect: Effect, name_the_cell: bool) -> str:
    name, sign = effect.quantity, side(effect.difference)
    higher = {1: "is higher", -1: "is lower", 0: "differs"}[sign]
    if effect.comparison == "classes":
        claim = f"the median {name} {higher} in the class retreat, against the class stable"
    elif effect.comparison == "peak":
        claim = f"{name} {higher} at the first retreat, against the peak before it"
    else:
        when = f"before a fall (offset {effect.offset})" if effect.offset else "across a fall"
        claim = f"the change of {name} {when} {higher}, against a matched stable interval"
    if not sign:
        claim = f"the data can't tell whether {claim}"
    over = (
        " and ".join(map(str, effect.seeds)) + " seeds"
        if effect.seeds[1:]
        else counted(effect.seeds[0], "seed")
    )
    text = f"{claim}: {stated(effect.difference)} over {over}."
    if name_the_cell:
        return f"In {effect.found.cell.label}, {text}"
    return f"The value of {text}" if text.startswith(name) else text[0].upper() + text[1:]


def contrast_findings(listed: Sequence[Effect]) -> list[str]:
    """They come in a fixed order, whatever their outcome, so that none is picked for being striking."""
    defined = [one for one in listed if one.difference.value is not None]
    if not defined:
        return ["The data can't tell: there is no retreat to compare with anything."]
    has_own = any(one.quantity not in (*_INCIDENTAL, "grad_norm") for one in defined)
    last = (*_INCIDENTAL, "grad_norm") if has_own else _INCIDENTAL
    defined.sort(key=lambda one: (one.quantity in last, one.offset > 0, COMPARISONS.index(one.comparison)))
    several = len({id(one.found) for one in listed}) > 1
    sentences = [_sentence(one, several) for one in defined[: MOST_FINDINGS - 1]]
    if len(defined) > 1:
        sentences.append(
            f"In all there are {len(defined)} comparisons, and no interval is widened for their number."
        )
    return sentences
