"""What every probe's result offers to the store, the tables and `contrast`."""

from dataclasses import dataclass, field
from typing import ClassVar

from matplotlib.figure import Figure

from pgmech.results.panels import floats
from pgmech.results.style import panels


@dataclass(frozen=True, kw_only=True)
class Result:
    """The base of every probe's result. Fields hold only numbers, text and lists, which survive JSON."""

    # The single numbers that sum a result up: these are logged as metrics, and contrasted.
    SCALARS: ClassVar[tuple[str, ...]]
    # Lists by position that `contrast` averages at the peak and at the retreat.
    PROFILES: ClassVar[tuple[str, ...]] = ()
    # Lists to print side by side. The first of each group labels the rows.
    TABLES: ClassVar[tuple[tuple[str, ...], ...]] = ()

    n_inputs: int
    undefined: dict[str, str] = field(default_factory=dict)  # Why a field is None, or holds a None.
    notes: list[str] = field(default_factory=list)  # What a reader must know before using the numbers.

    def scalars(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in self.SCALARS}

    def figure(self, title: str) -> Figure:
        """A bar for each single number, for a probe that has no figure of its own."""
        figure, (axis,) = panels(height=2.2, title=title)
        axis.bar_label(axis.barh(self.SCALARS, floats(list(self.scalars().values()))), fmt="%.4g")
        return figure


def late_positions(length: int) -> slice:
    """The second half of the positions: Fig. A1's j ≥ 6 at L = 12."""
    return slice((length + 1) // 2, length)
