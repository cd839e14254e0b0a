"""What `contrast` says first, and the one table of its differences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from pgmech.analyses.contrast.maths import Change
from pgmech.analyses.contrast.plan import CellContrast
from pgmech.analyses.options.probing import COMPARISONS
from pgmech.results.wording import MOST_FINDINGS, negligible, side, stated
from pgmech.stats.intervals import holm
from pgmech.text import counted

# What several probes give beside their own numbers. It is spoken of last.
_INCIDENTAL = ("loss", "threshold")
_NEGLIGIBLE = 0.01  # Of the quantity's own size.
# Among several comparisons a p-value lies far out in Student's tail, where skewed values make it too small by
# half. So the adjusted one is held to half of the usual 0.05.
_LEVEL, _LEVEL_AMONG_SEVERAL = 0.05, 0.025


@dataclass(frozen=True)
class Effect:
    """One difference: of a quantity, in one comparison, in one cell."""

    found: CellContrast
    quantity: str
    comparison: str
    offset: int
    difference: Change
    seeds: tuple[int, ...]  # Their count, in each class if classes are compared.
    p_adjusted: float | None = None  # For the number of comparisons in all cells.
    is_shown: bool = False

    @property
    def label(self) -> str:
        return f"offset {self.offset}" if self.offset else self.comparison

    @property
    def is_negligible(self) -> bool:
        return negligible(self.difference, _NEGLIGIBLE * self.difference.size)


def _effects_in(found: CellContrast) -> Iterator[Effect]:
    for name in found.measured:
        for offset, events in found.events[name].items():
            yield Effect(found, name, "events", offset, events.delta_delta, (events.n_seeds,))
        if classes := found.classes.get(name):
            seeds = classes.counts["retreat"], classes.counts["stable"]
            yield Effect(found, name, "classes", 0, classes.difference, seeds)
        if peak := found.peak.get(name):
            yield Effect(found, name, "peak", 0, peak.change, (peak.n_seeds,))


def effects(cells: Sequence[CellContrast]) -> list[Effect]:
    listed = [effect for found in cells for effect in _effects_in(found)]
    adjusted = holm([effect.difference.p for effect in listed])
    level = _LEVEL_AMONG_SEVERAL if sum(p is not None for p in adjusted) > 1 else _LEVEL
    return [
        replace(effect, p_adjusted=p, is_shown=p is not None and p < level)
        for effect, p in zip(listed, adjusted, strict=True)
    ]


def effects_table(listed: Sequence[Effect]) -> pd.DataFrame:
    return pd.DataFrame(
        {**one.found.cell.values, "quantity": one.quantity, "comparison": one.label}
        | {"seeds": " + ".join(map(str, one.seeds)), **one.difference.columns("difference", se=False)}
        | {"p_adjusted": one.p_adjusted}
        for one in listed
    )


def _sentence(effect: Effect, name_the_cell: bool) -> str:
    name, sign = effect.quantity, side(effect.difference)
    if effect.is_negligible:
        verb = "hardly differs"
    elif effect.is_shown:
        verb = "is higher" if sign > 0 else "is lower"
    else:
        verb = "differs"
    if effect.comparison == "classes":
        claim = f"the median {name} {verb} in the class retreat, against the class stable"
    elif effect.comparison == "peak":
        claim = f"{name} {verb} at the first retreat, against the peak before it"
    else:
        when = f"before a fall (offset {effect.offset})" if effect.offset else "across a fall"
        claim = f"the change of {name} {when} {verb}, against a matched stable interval"
    over = (
        " and ".join(map(str, effect.seeds)) + " seeds"
        if effect.seeds[1:]
        else counted(effect.seeds[0], "seed")
    )
    text = f"{claim}: {stated(effect.difference)} over {over}"
    if effect.is_negligible:
        text += f", which is under {_NEGLIGIBLE:.0%} of its typical size, {effect.difference.size:.3g}"
    elif not effect.is_shown:
        text = f"the data can't tell whether {text}"
        if sign:
            text += f", which may be chance among so many comparisons (adjusted p = {effect.p_adjusted:.2g})"
    if name_the_cell:
        return f"In {effect.found.cell.label}, {text}."
    return f"The value of {text}." if text.startswith(f"{name} {verb}") else f"{text[0].upper()}{text[1:]}."


def contrast_findings(listed: Sequence[Effect]) -> list[str]:
    """Differences that are shown come first. Their p-values allow for their being picked from all."""
    defined = [one for one in listed if one.difference.value is not None]
    if not defined:
        return ["The data can't tell: there is no retreat to compare with anything."]
    has_own = any(one.quantity not in (*_INCIDENTAL, "grad_norm") for one in defined)
    last = (*_INCIDENTAL, "grad_norm") if has_own else _INCIDENTAL

    def matters(one: Effect) -> bool:
        return one.is_shown and not one.is_negligible

    def place(one: Effect) -> tuple[bool, bool, bool, int]:
        return one.quantity in last, not matters(one), one.offset > 0, COMPARISONS.index(one.comparison)

    several = len({id(one.found) for one in listed}) > 1
    sentences = [_sentence(one, several) for one in sorted(defined, key=place)[: MOST_FINDINGS - 1]]
    tested = sum(one.p_adjusted is not None for one in defined)
    if tested > 1:
        sentences.append(
            f"Allowing for their number, the data show a difference that is not negligible in "
            f"{sum(map(matters, defined))} of {tested} comparisons."
        )
    return sentences
