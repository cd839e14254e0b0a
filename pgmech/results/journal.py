"""A matplotlib figure that is fit to publish wherever it is saved, and shows itself in a notebook."""

import io
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from pgmech.context import FIGURE_STYLE


class JournalFigure(Figure):
    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Ticks are made and fonts embedded only now, so the style must hold under a user's own call too."""
        style: Any = FIGURE_STYLE
        with matplotlib.rc_context(style):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=120)
        return buffer.getvalue()
