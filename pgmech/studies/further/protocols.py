"""The ensembles of the studies of why networks retreat. They share the runs of the paper's own settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from pgmech.analyses.compare.call import CompareResult
from pgmech.studies.lab import Ensemble
from pgmech.studies.paper.protocols import LARGE, MAIN

BEYOND = "Beyond the paper"
SEEDS, QUICK_SEEDS = 100, 8
PLAIN = MAIN.first(SEEDS, QUICK_SEEDS)  # At (L, N) = (12, 1280), for 150 epochs.
LONGER = LARGE[16, 2048].first(50, QUICK_SEEDS // 2)


def with_arms(name: str, arms: Mapping[str, dict[str, Any]]) -> Ensemble:
    """`PLAIN` in each of these arms."""
    return Ensemble(*(replace(runs, name=name, arms=arms) for runs in (PLAIN.paper, PLAIN.quick)))


def comparison_tables(found: CompareResult) -> dict[str, pd.DataFrame]:
    """The tests first, since a study prints its first table."""
    assert found.report.brief
    main = found.report.brief.tables
    return {"rate_ratios": main["differences"], "arms": found.arms, "differences": found.differences}
