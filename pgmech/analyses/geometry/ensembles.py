"""The cells of a stored ensemble as predictions."""

from typing import NamedTuple

from pgmech.analyses.options.predictions import GeometryOptions
from pgmech.analyses.selection import select_cells
from pgmech.predictions.predictions import Predictions
from pgmech.predictions.stored import from_cell
from pgmech.progress import Progress
from pgmech.store.client import Store


class Source(NamedTuple):
    replicas: Predictions


def cell_sources(
    store: Store, ensemble: str, options: GeometryOptions, progress: Progress
) -> tuple[list[Source], list[str]]:
    cells = select_cells(store, ensemble, where=options.reading.where, epoch=options.reading.epoch)
    inputs = options.reading.inputs
    return [Source(from_cell(cell, inputs, jobs=options.jobs, progress=progress)) for cell in cells], []
