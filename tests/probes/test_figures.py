"""Results with little or nothing in them still get a table and a figure."""

from dataclasses import replace

import numpy as np
import pytest
from probing import SMALL, rough_subject, rough_weights

from pgmech.analyses.probing.report import single_report, sweep_report
from pgmech.probes.gradient import gradient
from pgmech.probes.kinds import probe_named
from pgmech.probes.result import Reading, Result
from pgmech.probes.subject import Subject
from pgmech.results.tables import report_parts
from pgmech.spec import Spec
from pgmech.training.state import State

DEAD = State(0, np.zeros_like(rough_weights(SMALL)))
CASES = {
    "sharpness": ({}, lambda: Subject.of(SMALL, DEAD, "all")),
    "hessian": ({"restarts": 1, "tol": 1e-14}, rough_subject),
    "walsh": ({}, lambda: Subject.of(SMALL, DEAD, "all")),
    "attribution": ({"steps": 2, "samples": 1}, lambda: Subject.of(SMALL, DEAD, "all")),
    "lens": ({}, lambda: rough_subject(Spec(model="cnn", length=6, depth=1, width=2))),
    "ablation": ({"controls": 1}, lambda: rough_subject(replace(SMALL, length=2))),
}


@pytest.mark.parametrize("kind", CASES)
def test_undefined_values_are_shown_with_their_reason(kind):
    settings = probe_named(kind, CASES[kind][0])
    result = settings.measure(CASES[kind][1]())
    assert result.undefined
    assert all(value is not None or name in result.undefined for name, value in result.scalars().items())
    reading = Reading("a $run$", "all", "digest", result, reused=False, epoch=0)
    for report in (single_report(settings, reading, []), sweep_report(settings, "runs", [reading] * 2, [])):
        assert all(reason in report_parts(report, 1000, full=True)[2] for reason in result.undefined.values())
        assert 0 < len(report.findings) <= 6 and "None" not in str(report.findings)
        opening, tables, notes = report_parts(report, 80)
        assert max(map(len, "\n".join([*opening, *tables, notes]).splitlines())) <= 80
        report.figures[kind].draw_without_rendering()


def test_a_new_kind_gets_a_bar_for_each_number():
    result = gradient(rough_subject())
    (axis,) = Result.figure(result, "").axes
    assert [bar.get_width() for bar in axis.patches] == [result.loss, result.grad_norm]
    listed = f"loss = {result.loss:.4g}, grad_norm = {result.grad_norm:.4g}"
    assert Result.findings(result) == [f"Measured over 32 inputs: {listed}."]
