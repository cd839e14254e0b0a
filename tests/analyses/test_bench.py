"""That `bench` compares like with like and reports what it measured. No test depends on a speed."""

import itertools
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pgmech.analyses.bench import races
from pgmech.analyses.bench.stock import StockLoop
from pgmech.models.build import build_model, weight_shapes
from pgmech.models.flat import flat_weights
from pgmech.spec import Spec
from pgmech.training.replica import advance

TINY = Spec(length=5, depth=1, train_size=12, batch_size=4, eval_inputs="draws:40:1")


@pytest.fixture
def tiny_work(monkeypatch):
    module, untested = import_module("pgmech.analyses.bench.call"), replace(TINY, eval_every=races.NEVER)
    work = races.Workload(TINY), races.Workload(untested), races.Workload(untested, start=3)
    monkeypatch.setattr(module, "WORKLOADS", dict(zip(module.WORKLOADS, work, strict=True)))
    monkeypatch.setattr(module, "HESSIAN", races.Workload(TINY, start=20))
    monkeypatch.setattr(module.simd, "slow_here", lambda: None)


def test_the_stock_loop_does_the_work_that_ours_does():
    spec = replace(TINY, batch_size=12)  # Whole-set batches make the order irrelevant.
    state = races.trained(spec, 6, "simd")
    loop = StockLoop(spec, state)
    loop.train(4)
    state, history = advance(spec, state, 10)
    # The key bias has no true gradient, and Adam amplifies its rounding.
    compared = [np.ones(shape, bool).ravel() for shape in weight_shapes(spec).values()]
    compared[list(weight_shapes(spec)).index("blocks.0.attn.in_proj_bias")][16:32] = False
    compared = np.concatenate(compared)
    np.testing.assert_allclose(flat_weights(loop.model)[compared], state.weights[compared], atol=1e-5)
    assert loop.evaluate() == pytest.approx((history["loss"][-1], history["block_acc"][-1]), rel=1e-5)


def test_flops_are_torchs_own_count_for_the_blocks():
    spec = Spec(length=7, depth=2, ffn=24, batch_size=5, eval_every=races.NEVER)
    model, hidden = build_model(spec), torch.ones(5, 7, 16, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        torch.nn.Sequential(*model.blocks)(hidden).sum().backward()
    assert races.Workload(spec).flops(0) == counter.get_total_flops()


def test_contenders_take_turns_and_the_first_round_is_dropped():
    order, costs = [], {"a": iter([100, 8, 4, 6]), "b": iter([100, 4, 4, 2])}
    field = [
        races.Contender(name, lambda name=name: order.append((name, next(costs[name]))), units, 0)
        for name, units in (("a", 1), ("b", 2))
    ]
    seconds = races.race(field, 3, lambda: sum(cost for _, cost in order), lambda: None)
    assert "".join(name for name, _ in order) == "abababab"
    assert seconds == [[8, 4, 6], [2, 2, 1]]
    assert races.speedup(*seconds) == {"speedup": 4, "speedup_range": (2, 6)}


def test_reports_every_engine_on_every_kind_of_work(cli, tiny_work, monkeypatch, tmp_path):
    monkeypatch.setattr(races, "clock_for", lambda device: itertools.count().__next__)  # A turn takes 1 s.
    found = cli("bench", "--repeats", 2, "--stack", 3, "--threads", 2, "--json").json
    labels = ["epoch (5,12)", "update (5,12)", "update (5,12) after 3"]
    speedups = {"stock": 1, "torch": 1, "torch, stack of 3": 3, "simd": 1}
    assert [(row["work"], row["engine"]) for row in found["engines"]] == list(
        itertools.product(labels, speedups)
    )
    for row in found["engines"]:
        assert row["speedup"] == pytest.approx(speedups[row["engine"]])
        assert row["ms"] == pytest.approx((1000 if "epoch" in row["work"] else 200) / row["speedup"])
    assert [(row["work"], row["threads"]) for row in found["threads"]] == [(label, 2) for label in labels]
    assert found["hessian"] == []
    assert not list(tmp_path.iterdir())


def test_the_hessian_methods_find_the_same_spectrum_and_products(cli, tiny_work, monkeypatch):
    def layer_norm(norm, x):
        centred = x - x.mean(-1, keepdim=True)
        return (
            centred * (centred.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight + norm.bias
        )

    pytest.importorskip("curvlinops")
    # Through torch's own LayerNorm, the products of curvlinops are off by more than rounding.
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", layer_norm)
    found = cli("bench", "--work", "hessian", "--repeats", 1, "--json").json
    plain, probe = found["hessian"]
    for end in ("lambda_min", "lambda_max"):
        assert probe[end] == pytest.approx(plain[end], rel=4e-3)
    assert probe["n_products"] < plain["n_products"]
    assert [row["method"] for row in found["products"]] == ["plain", "curvlinops", "probe"]
    assert all(0 < row["relative_error"] < 1e-5 for row in found["products"])


def test_says_how_to_get_curvlinops(cli, tiny_work, monkeypatch):
    monkeypatch.setattr("pgmech.analyses.bench.stock.find_spec", lambda name: None)
    found = cli("bench", "--work", "hessian", "--repeats", 1, "--json").json
    assert [row["method"] for row in found["products"]] == ["plain", "probe"]
    assert "pip install curvlinops-for-pytorch" in found["notes"][-1]


def test_says_why_simd_is_left_out(cli, tiny_work, monkeypatch):
    monkeypatch.setattr("pgmech.training.simd.slow_here", lambda: "no FMA")
    result = cli("bench", "--work", "long", "--repeats", 1, "--stack", 1)
    assert result.code == 0
    assert result.out.count("update (5,12)") == 2
    assert "The simd engine was left out: no FMA." in result.out


@pytest.mark.parametrize(
    "arguments", [("--repeats", 0), ("--stack", 65), ("--threads", 0), ("--device", "cuda")]
)
def test_refuses_impossible_options(cli, monkeypatch, arguments):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = cli("bench", *arguments)
    assert result.code == 2
    assert arguments[0] in result.err
