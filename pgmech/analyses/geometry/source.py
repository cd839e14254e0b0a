"""A set of replicas together with where it came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgmech.analyses.geometry.maths.replicas import Replicas

if TYPE_CHECKING:
    from pgmech.cells import Cell


@dataclass(frozen=True)
class Source:
    """A set of replicas, as it came from files, arrays or one cell of an ensemble."""

    replicas: Replicas
    unseen_only: bool
    family: str | None = None  # Shared by the cells of a sweep that differ only in their training set.
    cell: Cell | None = None
