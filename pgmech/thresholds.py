"""The two levels of block accuracy by which a run counts as high or low."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Protocol

from pgmech.errors import UsageError
from pgmech.options import Options, option, real

LEVEL = real(above=0, most=1)


class _Usual(float):
    """A level that the user did not give, and for which a run's own therefore stands."""


class HasThresholds(Protocol):
    @property
    def thresholds(self) -> Thresholds: ...


def _level(default: float, help: str) -> Any:
    rule = replace(LEVEL, check=lambda name, x: x if isinstance(x, _Usual) else LEVEL.check(name, x))
    return option(default, rule, help, shown=f"{default}, or a recorded run's own")


@dataclass(frozen=True)
class Thresholds(Options):
    """A curve is high at or above `reach`, and low below `fall`."""

    reach: float = _level(0.8, "Block accuracy that counts as high.")
    fall: float = _level(0.5, "Block accuracy below which it has fallen.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fall > self.reach and _Usual not in (type(self.reach), type(self.fall)):
            raise UsageError(f"Thresholds need 0 < --fall <= --reach <= 1, not {self.fall} and {self.reach}.")

    def of(self, spec: HasThresholds | None) -> Thresholds:
        """These, with the spec's own levels, or else the paper's, in place of those that were not given.

        >>> print(replace(USUAL_THRESHOLDS, fall=0.6).of(None))
        --reach 0.8 --fall 0.6
        """
        own = spec.thresholds if spec else PAPER_THRESHOLDS
        return Thresholds(
            own.reach if isinstance(self.reach, _Usual) else self.reach,
            own.fall if isinstance(self.fall, _Usual) else self.fall,
        )

    def __str__(self) -> str:
        return f"--reach {self.reach} --fall {self.fall}"


PAPER_THRESHOLDS = Thresholds()
USUAL_THRESHOLDS = Thresholds(_Usual(PAPER_THRESHOLDS.reach), _Usual(PAPER_THRESHOLDS.fall))
