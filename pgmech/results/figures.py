"""A report's figures, each drawn when it is first asked for: most calls print their numbers and no more."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pgmech.context import own_context

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Drawing = Callable[[], "Figure"]


class Figures(Mapping[str, "Figure"]):
    """Figures by name, from the functions that draw them. The first is the report's main one."""

    def __init__(self, drawings: Mapping[str, Drawing]) -> None:
        self._drawings = dict(drawings)
        self._drawn: dict[str, Figure] = {}

    def __getitem__(self, name: str) -> Figure:
        if name not in self._drawn:
            with own_context():
                self._drawn[name] = self._drawings[name]()
        return self._drawn[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._drawings)

    def __len__(self) -> int:
        return len(self._drawings)

    def __contains__(self, name: object) -> bool:
        return name in self._drawings

    def __repr__(self) -> str:
        return f"Figures({list(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
