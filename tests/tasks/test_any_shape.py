"""The paper's models on inputs and labels of any shape."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from stock import StockTransformer
from torch import nn
from torch.nn import functional as F

import pgmech
from pgmech.data import named_examples
from pgmech.probes.kinds import built_in_kinds, probe_named
from pgmech.probes.subject import Subject
from pgmech.runner.request import make_request
from pgmech.training.engines import make_engine
from pgmech.training.evaluation import InputSet, scores
from pgmech.training.replica import advance
from pgmech.training.stack import Stack
from pgmech.training.state import initial_state


@dataclass(frozen=True)
class Noise(pgmech.Task):
    inputs: tuple = (3,)
    positions: int = 1
    classes: int = 2

    def sample(self, count, rng):
        return rng.integers(0, 2, (count, *self.inputs)), rng.integers(
            0, self.classes, (count, self.positions)
        )


def spec_of(inputs, positions, classes=2, **settings):
    pgmech.register_task("noise")(Noise)
    options = {"inputs": inputs, "positions": positions, "classes": classes}
    small = {"depth": 2, "train_size": 37, "eval_inputs": "draws:200:1"}
    return make_request(1, task="noise", task_options=options, **small, **settings).spec


@pytest.mark.parametrize(
    ("inputs", "positions", "classes"),
    [
        ((1,), 1, 2),
        ((7,), 1, 2),
        ((5,), 5, 2),
        ((4, 3), 4, 2),
        ((2, 19), 3, 2),
        ((2, 3, 5), 2, 2),
        ((4, 3), 2, 5),
    ],
)
def test_the_engines_equal_stock_torch(inputs, positions, classes):
    spec = spec_of(inputs, positions, classes)
    assert spec.engine == ("simd" if classes == 2 else "torch")
    state, batch = advance(spec, initial_state(spec), 5)[0], named_examples(spec, "train")

    x = torch.tensor(batch.inputs, dtype=torch.float64).reshape(37, -1, inputs[-1] if len(inputs) > 1 else 1)
    x = x if x.shape[1] == positions else F.pad(x, (0, 0, 0, positions))
    model = StockTransformer(x.shape[1], depth=2)
    model.in_proj, model.out_proj = nn.Linear(x.shape[2], 16), nn.Linear(16, 1 if classes == 2 else classes)
    nn.utils.vector_to_parameters(torch.tensor(state.weights).double(), model.double().parameters())
    logits, labels = model(x)[:, -positions:], torch.tensor(batch.labels)
    loss = (
        F.cross_entropy(logits.mT, labels)
        if classes > 2
        else F.binary_cross_entropy_with_logits(logits, labels.double())
    )
    gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()))).numpy()

    encoded = batch.inputs.astype(np.float32)
    for name in {spec.engine, "torch"}:
        engine = make_engine([replace(spec, engine=name)])
        ours, slope = engine.gradient(state, encoded, batch.labels)
        assert ours == pytest.approx(loss.item(), rel=1e-5)
        assert np.linalg.norm(slope - gradient) < 1e-5 * np.linalg.norm(gradient)
        np.testing.assert_allclose(engine.logits(Stack.of([state]), encoded)[0], logits.detach(), atol=1e-5)


def test_an_input_that_comes_with_several_labels_counts_with_each():
    spec = spec_of((3,), 2, 3)
    examples, distinct = named_examples(spec, "eval"), InputSet(spec, "eval")
    table = np.random.default_rng(0).standard_normal((8, 2, 3))
    found = distinct.scores(table[(distinct.encoded @ [1, 2, 4]).astype(int)])
    for name, value in scores(table[examples.inputs @ [1, 2, 4]], examples.labels).items():
        np.testing.assert_allclose(found[name], value)


@pytest.mark.parametrize("model", ["transformer", "cnn", "mlp"])
@pytest.mark.parametrize("kind", built_in_kinds())
def test_every_probe_takes_them(kind, model):
    spec = spec_of((6,), 2, model=model, width=4)
    subject = Subject.of(spec, advance(spec, initial_state(spec), 3)[0], "eval")
    options = probe_named(kind, {"modes": 1} if kind == "ablation" else {})
    if model == "cnn" and kind in ("ablation", "walsh"):
        with pytest.raises(pgmech.UsageError, match="no FFN"):
            options.measure(subject)
    else:
        assert any(value is not None for value in options.measure(subject).scalars().values())


def test_modular_addition_splits_the_pairs_and_sparse_parity_ignores_the_other_bits():
    spec = make_request(task="modular-addition", task_options={"modulus": 7}).spec
    train, test = (named_examples(spec, name) for name in ("train", "eval"))
    pairs = np.concatenate([train.inputs, test.inputs])
    assert len(train) == 29 and sorted(map(tuple, pairs)) == [(a, b) for a in range(7) for b in range(7)]
    assert test.labels[:, 0].tolist() == [(a + b) % 7 for a, b in test.inputs]
    assert spec.problem.encode(pairs).argmax(2).tolist() == pairs.tolist()

    examples = named_examples(make_request(task="sparse-parity").spec, "train")
    assert (1 - 2 * examples.labels[:, 0].astype(int)).tolist() == examples.inputs[:, :3].prod(1).tolist()


def test_dynamics_shows_that_the_rule_comes_after_the_fit(store):
    pgmech.ensemble("0-1", task="sparse-parity", epochs=60, name="e", jobs=1, store=store)
    result = pgmech.dynamics("e", replicas=0, store=store)
    for row in result.tables["replicas"].itertuples():
        history = pgmech.show(row.run_id, store=store).history
        assert row.fit_epoch == history.query("train_block_acc >= 0.99")["epoch"].min() < row.crossing_epoch
    assert "2 replicas fitted 99% of the training set" in result.report.findings[1]


def test_an_adapter_that_folds_in_eval_trains_and_scores_as_one_that_does_not():
    @pgmech.register_model("adapted")
    class Adapted(nn.Module):
        def __init__(self, shape, folds: bool = False):
            super().__init__()
            self.base, self.adapter = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))
            self.folds, self.is_folded = folds, False

        def train(self, mode=True):
            if self.folds and self.is_folded == mode:
                self.base.data += -self.adapter.data if mode else self.adapter.data
                self.is_folded = not mode
            return super().train(mode)

        def forward(self, x):
            return {"logits": x @ (self.base if self.is_folded else self.base + self.adapter)}

    pgmech.register_task("noise")(Noise)
    settings = {"task": "noise", "model": "adapted", "train_size": 16, "lr": 0.1}
    specs = [make_request(model_options={"folds": folds}, **settings).spec for folds in (False, True)]
    plain, folding = (advance(spec, initial_state(spec), 3)[1] for spec in specs)
    np.testing.assert_allclose(folding["loss"], plain["loss"], rtol=1e-5)
