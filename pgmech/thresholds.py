"""The curve on which a run is judged, and the two thresholds by which it counts as high or low."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pgmech.errors import UsageError
from pgmech.options import Options, option, real

LEVEL = real(above=0, most=1)
EVALUATED, UNSEEN = "block_acc", "heldout_block_acc"
CURVES = (EVALUATED, UNSEEN)  # The columns of a history on which a run may be judged.
SAME_LEVEL = 0.025  # One task's levels differ by less, with the inputs that a constant answer is scored on.
_REACH, _FALL = 0.8, 0.5  # The paper's.


class HasThresholds(Protocol):
    @property
    def thresholds(self) -> Thresholds: ...


def _given(share: float, help: str) -> Any:
    shown = f"the run's own, or {share} of the way from a constant answer's score to 1"
    return option(None, LEVEL, help, shown=shown)


def _between(low: float, high: float, share: float) -> float:
    """The level at this share of the way, with two digits of its distance from 1."""
    error = 1 - (low + share * (high - low))
    return round(1 - float(f"{error:.2g}"), 12)


@dataclass(frozen=True)
class Levels(Options):
    """The thresholds that a user or a task gives. None leaves one to the run."""

    reach: float | None = _given(_REACH, "Block accuracy that counts as high.")
    fall: float | None = _given(_FALL, "Block accuracy below which it has fallen.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reach is not None and self.fall is not None and self.fall > self.reach:
            raise UsageError(f"Thresholds need 0 < --fall <= --reach <= 1, not {self.fall} and {self.reach}.")

    def of(self, spec: HasThresholds | None) -> Thresholds:
        """These, with the spec's own, or else the paper's, in place of those that were not given.

        >>> print(Levels(fall=0.6).of(None))
        --reach 0.8 --fall 0.6
        """
        return self.over(spec.thresholds if spec else PAPER_THRESHOLDS)

    def over(self, own: Thresholds) -> Thresholds:
        """`own`, with the thresholds that were given here.

        Where they follow a constant answer, one that was not given makes way, in the paper's proportion.

        >>> print(Levels(reach=0.66).over(Thresholds.above(0.5)))
        --reach 0.66 --fall 0.6
        """
        reach = own.reach if self.reach is None else self.reach
        fall = own.fall if self.fall is None else self.fall
        if own.constant and fall >= reach:
            if self.reach is not None and self.fall is None:
                floor = own.constant if own.constant < reach else 0
                fall = round(floor + (reach - floor) * _FALL / _REACH, 6)
            elif self.reach is None and self.fall is not None:
                reach = _between(fall, 1, (_REACH - _FALL) / (1 - _FALL))
        return replace(own, reach=reach, fall=fall)


@dataclass(frozen=True)
class Thresholds(Levels):
    """The column `curve` of a history is high at or above `reach`, and low below `fall`."""

    reach: float = option(_REACH, LEVEL, "Block accuracy that counts as high.")
    fall: float = option(_FALL, LEVEL, "Block accuracy below which it has fallen.")
    curve: str = EVALUATED
    constant: float = field(default=0.0, compare=False)  # The score from which the usual levels start.

    @classmethod
    def above(cls, constant: float, curve: str = EVALUATED) -> Thresholds:
        """The paper's thresholds, moved onto the range from a constant answer's score to 1.

        >>> print(Thresholds.above(0.5), Thresholds.above(0.1), sep="; ")
        --reach 0.9 --fall 0.75; --reach 0.82 --fall 0.55
        """
        return cls(_between(constant, 1, _REACH), _between(constant, 1, _FALL), curve, constant)

    def raised(self) -> Thresholds:
        """Both levels higher by a third of their distance, but at most half of the way from `reach` to 1.

        >>> print(PAPER_THRESHOLDS.raised())
        --reach 0.9 --fall 0.6
        """
        step = min((self.reach - self.fall) / 3, (1 - self.reach) / 2)
        return replace(self, reach=round(self.reach + step, 6), fall=round(self.fall + step, 6))

    @property
    def curve_name(self) -> str:
        """The curve in words, as in "reached a … of 0.9"."""
        return "held-out block accuracy" if self.curve == UNSEEN else "block accuracy"

    def __str__(self) -> str:
        return f"--reach {self.reach} --fall {self.fall}"


PAPER_THRESHOLDS = Thresholds()
OWN_LEVELS = Levels()  # Each run is judged by its own.
