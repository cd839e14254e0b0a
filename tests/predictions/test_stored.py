"""The predictions of a stored cell."""

from unittest.mock import Mock

import numpy as np
import pytest
from synthetic import QUICK

import pgmech
from pgmech.analyses.selection import select_cell
from pgmech.cells import outputs
from pgmech.predictions.predictions import EmptyClass
from pgmech.predictions.stored import from_cell
from pgmech.store.client import Store


def test_each_replica_is_replayed_once_and_only_when_it_is_needed(trained_store, monkeypatch):
    fetch = Mock(side_effect=outputs)
    monkeypatch.setattr("pgmech.predictions.stored.outputs", fetch)
    cell = select_cell(Store(trained_store), "small", epoch=1)
    found = from_cell(cell, jobs=1)
    assert len(found.members("never")) == 8 and not fetch.called

    found.outputs(np.array([1, 3]))
    with pytest.raises(EmptyClass, match="0 fit the training set"):
        found.members("memorization")
    m = found.outputs().alignment.mean((1, 2))
    assert [[member.seed for member in call.args[0]] for call in fetch.call_args_list] == [
        [1, 3],
        [0, 2, 4, 5, 6, 7],
    ]
    assert m == pytest.approx([member.history["m"][-1] for member in cell.members])


def test_geometry_takes_them_as_a_subject_and_logs_nothing(trained_store, monkeypatch):
    monkeypatch.setenv("PGMECH_STORE", str(trained_store))
    direct = pgmech.geometry(from_cell(select_cell(Store(trained_store), "small")), **QUICK)
    named = pgmech.geometry("small", **QUICK)
    assert direct.estimates == named.estimates
    assert direct.report.run_id is None and named.report.run_id
