"""Clipping, warm-up, schedules, label smoothing and weight averaging, against stock PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from stock import stock_batch, stock_model, without_key_bias
from torch.nn import functional as F
from torch.optim import lr_scheduler, swa_utils

from pgmech.data import encode, named_examples, training_set
from pgmech.errors import UsageError
from pgmech.models.build import build_model
from pgmech.models.flat import flat_weights
from pgmech.runner.branches import branch_spec
from pgmech.runner.request import make_request
from pgmech.spec import Spec
from pgmech.store import format1
from pgmech.training.replica import advance
from pgmech.training.schedules import learning_rate
from pgmech.training.state import initial_state

SMALL = Spec(length=6, depth=2, train_size=60, batch_size=20, lr=0.01, eval_inputs="all")
UPDATES = 12
INTERVENTIONS = [
    {"clip": 0.2},
    {"clip": 0.2, "optimizer": "sgd", "lr": 0.1},
    {"warmup": 5},
    {"schedule": "cosine", "horizon": UPDATES, "lr_floor": 0.1},
    {"schedule": "step", "step_every": 4, "step_factor": 0.5},
    {"label_smoothing": 0.2},
    {"average": 0.8},
    {"clip": 0.2, "warmup": 5, "schedule": "step", "step_every": 4, "label_smoothing": 0.1, "average": 0.5},
]


def stock_run(spec, model, inputs, labels):
    """The evaluated model after a researcher's own loop, with torch's own tools."""
    if spec.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), spec.lr, 0.9, weight_decay=spec.weight_decay)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), spec.lr, weight_decay=spec.weight_decay)
    schedulers = []
    if spec.warmup:
        schedulers.append(lr_scheduler.LinearLR(optimizer, 1 / spec.warmup, total_iters=spec.warmup - 1))
    if spec.schedule == "cosine":
        schedulers.append(lr_scheduler.CosineAnnealingLR(optimizer, UPDATES, spec.lr_floor * spec.lr))
    if spec.schedule == "step":
        schedulers.append(lr_scheduler.StepLR(optimizer, spec.step_every, spec.step_factor))
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(spec.average))
    averaged.update_parameters(model)
    generator = torch.Generator().manual_seed(spec.order_seed)
    orders = [torch.randperm(spec.train_size, generator=generator) for _ in range(UPDATES)]
    for batch in torch.cat(orders).split(spec.batch_size)[:UPDATES]:
        logits = model(inputs[batch])
        classes = torch.stack([0 * logits, logits], -1) if logits.shape == labels[batch].shape else logits
        optimizer.zero_grad()
        flat = classes.reshape(-1, classes.shape[-1]), labels[batch].long().flatten()
        F.cross_entropy(*flat, label_smoothing=spec.label_smoothing).backward()
        if spec.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), spec.clip)
        optimizer.step()
        averaged.update_parameters(model)
        for scheduler in schedulers:
            scheduler.step()
    return averaged.module


@pytest.mark.parametrize("options", INTERVENTIONS, ids=lambda options: "+".join(options))
def test_both_engines_match_stock_pytorch(options):
    spec = replace(SMALL, **options)
    start = initial_state(spec).weights
    model = stock_model(spec, start, torch.float64)
    stock = stock_run(spec, model, *stock_batch(training_set(spec), torch.float64))
    exact = without_key_bias(spec, flat_weights(stock))
    moved = np.linalg.norm(exact - without_key_bias(spec, start))
    inputs, labels = stock_batch(named_examples(spec, "eval").inputs, torch.float64)
    loss = F.binary_cross_entropy_with_logits(stock(inputs), labels).item()

    for own, allowed in [(spec, 1e-4), (replace(spec, engine="torch", dtype="float64"), 1e-9)]:
        state, history = advance(own, initial_state(own), UPDATES)
        assert np.linalg.norm(without_key_bias(spec, state.evaluated) - exact) < allowed * moved
        assert history["loss"][-1] == pytest.approx(loss, rel=allowed)

    plain = replace(SMALL, optimizer=spec.optimizer, lr=spec.lr)
    untouched = without_key_bias(spec, advance(plain, initial_state(plain), UPDATES)[0].weights)
    assert np.linalg.norm(untouched - exact) > 0.02 * moved


def test_any_module_with_many_classes_matches_stock_pytorch():
    options = {"task": "modular-addition", "task_options": {"modulus": 7}, "train_size": 24, "batch_size": 8}
    spec = make_request(0, **options, dtype="float64", beta2=0.999, split="draws", **INTERVENTIONS[-1]).spec
    examples = named_examples(spec, "train")
    inputs, labels = torch.tensor(encode(spec, examples.inputs)), torch.tensor(examples.labels)
    stock = stock_run(spec, build_model(spec), inputs, labels)
    ours = advance(spec, initial_state(spec), UPDATES)[0].evaluated
    np.testing.assert_allclose(ours, flat_weights(stock), atol=1e-10)


@pytest.mark.parametrize("engine", ["simd", "torch"])
def test_the_bits_do_not_depend_on_stops(engine):
    spec = replace(SMALL, engine=engine, **INTERVENTIONS[-1])
    state = initial_state(spec)
    whole = advance(spec, state, 11)[0]
    for stop in (1, 5, 11):
        state = advance(spec, state, stop)[0]
    assert state.digest == whole.digest != replace(whole, moments={}).digest


def test_averaging_leaves_the_training_alone():
    plain, averaged = (advance(s, initial_state(s), 9)[0] for s in (SMALL, replace(SMALL, average=0.9)))
    assert np.array_equal(plain.weights, averaged.weights)


def test_what_a_branch_turns_on_starts_at_the_branch():
    changes = {"warmup": 4, "schedule": "step", "step_every": 3, "step_factor": 0.5, "average": 0.5}
    branch = branch_spec(SMALL, 6, 15, changes)
    rates = [learning_rate(branch, update, None) / SMALL.lr for update in range(5, 13)]
    assert rates == pytest.approx([1, 0.25, 0.5, 0.75, 0.5, 0.5, 0.5, 0.25])
    before = advance(branch, initial_state(SMALL), 6)[0]
    after = advance(branch, before, 7)[0]
    np.testing.assert_allclose(after.evaluated, (before.weights + after.weights) / 2, atol=1e-7)

    with pytest.raises(UsageError, match="the rate would jump"):
        branch_spec(branch, 12, 15, {"step_factor": 0.9})
    undone = branch_spec(branch, 7, 15, {"schedule": "cosine", "average": 0})
    assert (undone.horizon, undone.step_every) == (15, Spec.step_every)
    last = advance(undone, after, 8)[0]
    assert last.evaluated is last.weights


def test_when_off_they_leave_a_released_spec_as_it_was():
    off = Spec(clip=0, warmup=0, label_smoothing=0, average=0)
    assert format1.spec_changes(off) == {}
    assert (
        not {"clip", "warmup", "average", "label_smoothing", "step_every"} & format1.spec_to_dict(off).keys()
    )
    on = replace(off, clip=1, schedule="step", step_every=7)
    assert format1.spec_from_dict(format1.spec_to_dict(on)) == on and on.key != off.key
    with pytest.raises(UsageError, match="--step-every applies only with --schedule step"):
        Spec(step_every=3)


def test_a_balanced_split_draws_each_number_of_ones_equally_and_each_such_input_too():
    inputs = training_set(Spec(length=5, train_size=50_000, split="balanced"))
    ones = inputs.sum(1)
    np.testing.assert_allclose(np.bincount(ones) / len(ones), 1 / 5, atol=0.01)
    _, counts = np.unique(inputs[ones == 2], axis=0, return_counts=True)
    np.testing.assert_allclose(counts / counts.sum(), np.full(6, 1 / 6), atol=0.02)
    with pytest.raises(UsageError, match="can be listed"):
        training_set(Spec(length=40, split="balanced"))
