"""The tables that several studies show."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pgmech.cells import Cell
from pgmech.observables.choices import CLASSES
from pgmech.observables.retreats import endpoint_class, first_reach, trained_accuracy
from pgmech.results.report import Report

if TYPE_CHECKING:
    from pgmech.analyses.compare.call import CompareResult


def everything(report: Report, prefix: str = "") -> dict[str, pd.DataFrame]:
    """All of a report's tables, printed or not."""
    return {prefix + name: table for name, table in {**report.tables, **report.data}.items()}


def among(tables: Mapping[str, pd.DataFrame], *names: str) -> dict[str, pd.DataFrame]:
    """Those of the named tables that exist. A report leaves out a table that would be empty."""
    return {name: tables[name] for name in names if name in tables}


def curves_table(cell: Cell) -> pd.DataFrame:
    """Each replica's accuracies and overlaps by epoch, as the figures of single runs draw them."""
    return pd.concat(
        pd.DataFrame(
            {"seed": member.seed, "epoch": member.history["update"] / cell.spec.updates_per_epoch}
            | {name: member.history[name] for name in ("block_acc", "bit_acc", "m", "q_self", "delta_n")}
        )
        for member in cell.members
    ).reset_index(drop=True)


def seen_and_unseen(cell: Cell) -> pd.DataFrame:
    """The classes and the median first crossing, on all evaluated inputs and on the unseen ones alone."""
    rows = []
    for inputs, column in (("all evaluated", "block_acc"), ("unseen only", "heldout_block_acc")):
        curves = [one.history for one in cell.members if np.isfinite(one.history[column]).all()]
        classes = [endpoint_class(trained_accuracy(one, column)) for one in curves]
        reaches = [(one["update"], first_reach(trained_accuracy(one, column))) for one in curves]
        crossings = [cell.spec.epoch(updates[row]) for updates, row in reaches if row is not None]
        counts = {name: classes.count(name) for name in CLASSES}
        rows.append(
            {"inputs": inputs, **counts, "median_crossing": np.median(crossings) if crossings else None}
        )
    return pd.DataFrame(rows)


def comparison_tables(found: CompareResult) -> dict[str, pd.DataFrame]:
    """The tests first, since a study prints its first table."""
    main, _ = found.report.printed()
    return {"rate_ratios": main["differences"], "arms": found.arms, "differences": found.differences}
