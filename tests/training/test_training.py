"""The loop and both engines against stock PyTorch; a replica is a function of its spec."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from stock import stock_batch, stock_loss, stock_model, without_key_bias

from pgmech.data import named_inputs, training_set
from pgmech.errors import DivergedError
from pgmech.models.flat import flat_weights
from pgmech.spec import Spec
from pgmech.training.batches import Batches
from pgmech.training.history import SCALARS
from pgmech.training.replica import advance, evaluate, logits_of
from pgmech.training.schedules import is_evaluated, learning_rate, next_evaluation
from pgmech.training.state import State, initial_state

SMALL = Spec(length=6, depth=2, train_size=50, batch_size=20, eval_inputs="draws:100:777")


def stock_updates(spec, weights, count, dtype):
    """The researcher's own loop, with a short last batch."""
    model, inputs = stock_model(spec, weights, dtype), training_set(spec)
    if spec.optimizer == "sgd":
        optimizer = torch.optim.SGD(
            model.parameters(), spec.lr, spec.momentum, weight_decay=spec.weight_decay
        )
    else:
        betas = spec.beta1, spec.beta2
        optimizer = torch.optim.AdamW(
            model.parameters(), spec.lr, betas, spec.eps, spec.weight_decay, amsgrad=spec.amsgrad
        )
    generator, batches = torch.Generator().manual_seed(spec.order_seed), []
    while len(batches) < count:
        if spec.sampling == "shuffle":
            batches += torch.randperm(spec.train_size, generator=generator).split(spec.batch_size)
        else:
            batches.append(torch.randint(spec.train_size, (spec.batch_size,), generator=generator))
    for batch in batches[:count]:
        optimizer.zero_grad()
        stock_loss(model, inputs[batch.numpy()]).backward()
        optimizer.step()
    return flat_weights(model)


def assert_ten_updates_match(spec, start):
    ours = advance(spec, State(0, start), 10)[0].weights
    exact, stock = (stock_updates(spec, start, 10, dtype) for dtype in (torch.float64, torch.float32))
    ours, exact, stock, start = (without_key_bias(spec, w) for w in (ours, exact, stock, start))
    # Relative to the distance moved, which is far stricter than relative to the weights.
    allowed = max(1e-5 * np.linalg.norm(exact - start), 3 * np.linalg.norm(stock - exact))
    assert np.linalg.norm(ours - exact) <= allowed


@pytest.fixture(scope="module")
def saturated():
    spec = Spec(train_size=32, eval_every="1000")
    state, _ = advance(spec, initial_state(spec), 1500)
    [record] = evaluate(spec, state, score_training_set=True)
    assert record["train_q_self"] > 0.99
    return state.weights


@pytest.mark.parametrize("engine", ["simd", "torch"])
def test_ten_updates_of_the_papers_model_match_stock(engine, saturated):
    spec = Spec(engine=engine, train_size=150, eval_every="1000")
    assert_ten_updates_match(spec, initial_state(spec).weights)
    assert_ten_updates_match(replace(spec, train_size=32), saturated)


OPTIONS = [
    {"lr": 0.01, "beta1": 0.5, "beta2": 0.6, "eps": 1e-4, "weight_decay": 0.3},
    {"amsgrad": True, "beta2": 0.5, "sampling": "replacement"},
    {"optimizer": "sgd", "lr": 0.05, "momentum": 0.8, "weight_decay": 0.1},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_optimizer_settings_match_stock(options):
    spec = replace(SMALL, **options)
    assert_ten_updates_match(spec, initial_state(spec).weights)
    spec = replace(spec, engine="torch", dtype="float64")
    start = initial_state(spec)
    ours, stock = advance(spec, start, 10)[0].weights, stock_updates(spec, start.weights, 10, torch.float64)
    np.testing.assert_allclose(without_key_bias(spec, ours), without_key_bias(spec, stock), atol=1e-10)


def test_observables_equal_their_definitions():
    spec = replace(SMALL, engine="torch", dtype="float64", train_size=20, track_train=True, lr=0.01)
    state, history = advance(spec, initial_state(spec), 30)
    model = stock_model(spec, state.weights, torch.float64)
    inputs, seen = named_inputs(spec, "eval"), training_set(spec)
    x, y = stock_batch(inputs, torch.float64)
    z, y = model(x).detach().numpy(), y.numpy()
    spins, right = -np.tanh(z / 2), (z > 0) == y
    new = np.array([row not in seen.tolist() for row in inputs.tolist()])
    seen_x, seen_y = stock_batch(seen, torch.float64)
    seen_right = ((model(seen_x) > 0) == seen_y).numpy()
    before = stock_model(spec, advance(spec, initial_state(spec), 29)[0].weights, torch.float64)
    gradient = torch.autograd.grad(stock_loss(before, seen), list(before.parameters()))
    expected = {
        "loss": stock_loss(model, inputs).item(),
        "bit_acc": right.mean(),
        "block_acc": right.all(1).mean(),
        "heldout_block_acc": right[new].all(1).mean(),
        "heldout_bit_acc": right[new].mean(),
        "m": (spins * (1 - 2 * y)).mean(),
        "q_self": (spins**2).mean(),
        "delta_n": (spins**2 - spins * (1 - 2 * y)).mean(),
        "uncertain_0.2": (abs(spins) < 0.2).mean(),
        "uncertain_0.5": (abs(spins) < 0.5).mean(),
        "weight_norm": np.linalg.norm(state.weights),
        "grad_norm": math.sqrt(sum((part**2).sum() for part in gradient)),
        "lr": 0.01,
        "train_loss": stock_loss(model, seen).item(),
        "train_bit_acc": seen_right.mean(),
        "train_block_acc": seen_right.all(1).mean(),
        "train_q_self": (torch.tanh(model(seen_x) / 2) ** 2).mean().item(),
        "acc_by_position": right.mean(0),
        "m_by_position": (spins * (1 - 2 * y)).mean(0),
        "q_self_by_position": (spins**2).mean(0),
    }
    assert set(SCALARS) <= set(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(history[name][-1], value, rtol=1e-9, err_msg=name)
    np.testing.assert_allclose(logits_of(spec, state), z, atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"engine": "torch"}, {"sampling": "replacement", "eval_every": "4"}])
def test_stretches_and_threads_do_not_change_the_bits(options):
    spec = replace(SMALL, **options)
    whole, history = advance(spec, initial_state(spec), 20)
    state, digests = initial_state(spec), []
    for stop in (1, 7, 8, 20):
        state, records = advance(spec, state, stop, threads=1 + stop % 2)
        digests += records["digest"].tolist()
    assert state.digest == whole.digest
    assert digests == history["digest"].tolist()


@pytest.mark.parametrize("draws", [1, 60])
def test_the_length_of_a_leg_does_not_change_the_bits(draws, monkeypatch):
    spec = replace(SMALL, eval_every="100")
    expected, _ = advance(spec, initial_state(spec), 8)
    monkeypatch.setattr("pgmech.training.batches._DRAWS_A_LEG", draws)
    assert advance(spec, initial_state(spec), 8)[0].digest == expected.digest


def test_batches_can_be_read_in_any_order():
    forward, jumping = Batches(SMALL), Batches(SMALL)
    expected = [forward[update] for update in range(12)]
    for update in (11, 2, 7, 0, 8):
        assert jumping[update].equals(expected[update])


def test_the_decay_begins_at_the_first_reach():
    constant = replace(SMALL, length=3, lr=0.01, eval_every="5")
    decaying = replace(constant, schedule="cosine-after-reach", horizon=100)
    (_, flat), (state, history) = (advance(spec, initial_state(spec), 100) for spec in (constant, decaying))
    onset = state.reached_at
    assert onset == flat["update"][flat["block_acc"] >= 0.8][0] < 90
    np.testing.assert_array_equal(flat["digest"] == history["digest"], flat["update"] <= onset)
    phase = np.clip((history["update"] - onset) / (100 - onset), 0, 1)
    np.testing.assert_allclose(history["lr"], 2e-4 + (0.01 - 2e-4) * (1 + np.cos(np.pi * phase)) / 2)
    assert learning_rate(decaying, 100, reached_at=100) == 0.01

    branch = replace(decaying, parent=constant, branch_at=onset)
    assert advance(branch, initial_state(branch), 100)[0].digest == state.digest


def test_the_log_grid():
    spec, grid = Spec(eval_every="log"), [0]
    while grid[-1] < 40_000:
        grid.append(next_evaluation(spec, grid[-1]))
    assert {10, 200, 1500, 40_000} <= set(grid)
    assert len(grid) < 130
    assert all(b - a <= max(10, a / 10) for a, b in pairwise(grid))
    assert [update for update in range(40_001) if is_evaluated(spec, update)] == grid


@pytest.mark.parametrize("engine", ["simd", "torch"])
@pytest.mark.parametrize("lr", [1e6, 1e38, 1e300])
def test_divergence_is_reported(engine, lr):
    spec = replace(SMALL, engine=engine, lr=lr)
    with pytest.raises(DivergedError, match="smaller --lr"):
        advance(spec, initial_state(spec), 30)
