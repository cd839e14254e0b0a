"""The calibration suite's verdicts, and the tables of docs/methods.md, which it prints.

A test simulates worlds whose truth it knows, and hands the outcome of each trial to the fixture `measured`.
A share from a few hundred trials is itself uncertain, so a test fails where the trials rule out the promised
share, by an exact one-sided binomial test.
"""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

LEAST_COVERAGE, MOST_FALSE, LEAST_POWER = 0.93, 0.05, 0.8
_LEVEL = 0.005  # Small, since the suite makes hundreds of such tests.


class Measured:
    def __init__(self, note):
        self._note = note

    def _row(self, kind, what, world, replicas, outcomes):
        outcomes = np.asarray(list(outcomes), bool)
        assert len(outcomes), "no trial"
        self._note("calibration", (kind, what, world, replicas, float(outcomes.mean()), len(outcomes)))
        return int(outcomes.sum()), len(outcomes)

    def coverage(self, what, world, replicas, intervals, truth, *, promised=True):
        """An end that is None is open. A trial without an interval is left out, and at most a fifth may be.

        Beyond the skew that is `promised`, the coverage is only reported.
        """
        intervals = list(intervals)
        given = [one for one in intervals if one is not None]
        assert len(given) >= 0.8 * len(intervals), f"{what}: only {len(given)} of {len(intervals)} intervals"
        held = [
            (-math.inf if low is None else low) <= truth <= (math.inf if high is None else high)
            for low, high in given
        ]
        count, trials = self._row("coverage" if promised else "unpromised", what, world, replicas, held)
        if promised:
            assert stats.binom.cdf(count, trials, LEAST_COVERAGE) > _LEVEL, f"{what}: {count} of {trials}"

    def false_findings(self, what, world, replicas, said):
        """Whether each trial made a finding that is false in this world."""
        count, trials = self._row("false findings", what, world, replicas, said)
        assert stats.binom.sf(count - 1, trials, MOST_FALSE) > _LEVEL, f"{what}: {count} of {trials}"

    def power(self, what, world, replicas, said, *, least=LEAST_POWER):
        """Whether each trial made a finding that is plainly true in this world."""
        count, trials = self._row("power", what, world, replicas, said)
        assert count >= least * trials, f"{what}: {count} of {trials}"


@pytest.fixture
def measured(record_property):
    return Measured(record_property)


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("calibration")


def _percent(shares):
    return ", ".join(f"{100 * share:.0f}" for share in shares)


def _worst(rows, kind):
    """Over the worlds, at each size."""
    shares = rows[rows["kind"] == kind].groupby("size")["share"]
    return shares.max() if kind == "false findings" else shares.min()


def _coverage_table(found):
    yield "| Interval | Sizes | Lowest coverage, % | Highest | At σ = 1 | Trials |"
    yield "|---|---|---|---|---|---|"
    for what, rows in found[found["kind"].isin(["coverage", "unpromised"])].groupby("what"):
        promised, lowest = rows[rows["kind"] == "coverage"], _worst(rows, "coverage")
        sizes, highest = ", ".join(map(str, lowest.index)), _percent([promised["share"].max()])
        cells = (
            what,
            sizes,
            _percent(lowest),
            highest,
            _percent(_worst(rows, "unpromised")),
            rows["trials"].min(),
        )
        yield f"| {' | '.join(map(str, cells))} |"


def _findings_table(found):
    yield "| Finding | Sizes | Most false findings, % | Sizes | Least power, % |"
    yield "|---|---|---|---|---|"
    for what, rows in found[found["kind"].isin(["false findings", "power"])].groupby("what"):
        cells = [what]
        for shares in (_worst(rows, "false findings"), _worst(rows, "power")):
            cells += [", ".join(map(str, shares.index)), _percent(shares)]
        yield f"| {' | '.join(cells)} |"


def pytest_terminal_summary(terminalreporter):
    """With -v, every world has a line of its own as well."""
    reports = [one for outcome in ("passed", "failed") for one in terminalreporter.getreports(outcome)]
    rows = [value for report in reports for name, value in report.user_properties if name == "calibration"]
    if not rows:
        return
    found = pd.DataFrame(
        sorted(map(tuple, rows)), columns=["kind", "what", "world", "size", "share", "trials"]
    )
    terminalreporter.section("calibration")
    if terminalreporter.verbosity > 0:
        terminalreporter.line(found.to_csv(index=False, float_format="%.3f"))
    for table in (_coverage_table, _findings_table):
        terminalreporter.line("\n".join(table(found)) + "\n")
