"""Which replicas the runner stacks, and what becomes of the rest when one of them fails."""

import math

import pytest
from common import RETREATING, expected_digest

import pgmech
from pgmech.analyses.selection import select_cell
from pgmech.errors import ReplayError
from pgmech.runner import claim, coordinator, worker
from pgmech.store import replicas
from pgmech.store.client import Store
from pgmech.training import keep

SHORT = RETREATING | {"epochs": 3}


@pytest.fixture
def stacks(monkeypatch):
    """The sizes of the stacks that were trained. However slow the machine is, they count as short."""
    sizes = []

    def run_stretch(jobs, *rest):
        sizes.append(len(jobs))
        return worker.run_stretch(jobs, *rest)

    monkeypatch.setattr(coordinator, "_STACK_SECONDS", 1e9)
    monkeypatch.setattr(coordinator, "SAVE_TOGETHER", math.inf)
    monkeypatch.setattr(coordinator, "run_stretch", run_stretch)
    return sizes


def test_a_sweep_is_one_stack_in_which_a_replica_diverges_alone(store, stacks):
    settings = {name: value for name, value in SHORT.items() if name != "lr"}
    vary = {"lr": [RETREATING["lr"], 1e6]}
    result = pgmech.ensemble("0-2", name="e", vary=vary, jobs=1, store=store, **settings)
    assert stacks == [1, 5]
    assert result.failures["lr"].tolist() == [1e6] * 3
    assert all("diverged" in error for error in result.failures["error"])
    digests = result.replicas.dropna(subset="weights_digest")["weights_digest"]
    assert digests.tolist() == [expected_digest(seed, epochs=3) for seed in range(3)]


def test_long_or_large_replicas_and_those_of_torch_go_singly(store, stacks, monkeypatch):
    pgmech.ensemble("0-2", name="torch", engine="torch", jobs=1, store=store, **SHORT)
    with monkeypatch.context() as patch:
        patch.setitem(coordinator._STACK_BYTES, "cpu", 1)
        pgmech.ensemble("3-5", name="large", jobs=1, store=store, **SHORT)
    monkeypatch.setattr(coordinator, "_STACK_SECONDS", 0)
    pgmech.ensemble("0-2", name="long", jobs=1, store=store, **SHORT)
    assert stacks == [1] * 9


def test_stacked_replicas_that_cannot_be_replayed(store, stacks, monkeypatch):
    """The GPU's path through the runner, on the CPU."""
    for module in (keep, claim, worker, replicas):
        monkeypatch.setattr(module, "replayable", lambda spec: False)
    result = pgmech.ensemble("0-3", name="e", jobs=1, store=store, **RETREATING | {"epochs": 30})
    assert stacks == [1, 3]
    assert result.replicas["weights_digest"].tolist() == [
        expected_digest(seed, epochs=30) for seed in range(4)
    ]
    for member in select_cell(Store(store), "e").members:
        wanted = keep.wanted("events", member.replica.spec, member.history, 180)
        assert wanted <= set(member.replica.stored_updates())
    with pytest.raises(ReplayError, match="GPU"):
        member.replica.state(1)


def test_a_replay_that_differs_fails_alone(store, stacks, monkeypatch):
    pgmech.ensemble("0-3", name="e", keep="last", jobs=1, store=store, **SHORT)
    witness = replicas.Replica.witness

    def damaged(replica):
        own = witness(replica)
        if replica.seed == 2:
            own.digests[6] = "another"
        return own

    monkeypatch.setattr(replicas.Replica, "witness", damaged)
    stacks.clear()
    result = pgmech.ensemble("0-3", name="e", keep="all", jobs=1, store=store, **SHORT)
    assert stacks == [1, 3]
    assert result.failures["seed"].tolist() == [2]
    stored = [len(member.replica.stored_updates()) for member in select_cell(Store(store), "e").members]
    assert stored == [4, 4, 2, 4]
