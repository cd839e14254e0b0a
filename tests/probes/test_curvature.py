"""Gradient, Hessian and sharpness against stock PyTorch and dense float64 matrices."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from probing import SMALL, rough_subject, rough_weights
from stock import stock_loss, stock_model
from torch.nn import functional as F

import pgmech
from pgmech.data import encode, named_examples, named_inputs
from pgmech.errors import PgmechError, UsageError
from pgmech.models.build import build_model, weight_shapes
from pgmech.models.flat import flat_weights
from pgmech.probes import objective, subject, transformer_chunk
from pgmech.probes.gradient import gradient
from pgmech.probes.hessian import hessian
from pgmech.probes.objective import Objective
from pgmech.probes.sharpness import sharpness
from pgmech.probes.sites import layer_slices
from pgmech.probes.stepping import as_trained, stepping_of_state
from pgmech.probes.subject import Subject
from pgmech.runner.request import make_request
from pgmech.spec import Spec
from pgmech.training.optimizers import Factors, apply_update, factor_table, moment_names
from pgmech.training.state import State

TINY = replace(SMALL, depth=1)


def derivatives(loss, model):
    parameters = list(model.parameters())

    def flat(value, **options):
        return torch.cat([part.flatten() for part in torch.autograd.grad(value, parameters, **options)])

    first = flat(loss, create_graph=True)
    second = torch.stack([flat(entry, retain_graph=True) for entry in first])
    return loss.item(), first.detach().numpy(), second.numpy()


@cache
def dense(seed):
    """Stock PyTorch's loss, gradient and Hessian on the training set, repeats and all."""
    model = stock_model(TINY, rough_weights(TINY, seed), torch.float64)
    return derivatives(stock_loss(model, named_inputs(TINY, "train")), model)


def test_gradient_by_layer_equals_stock():
    stock = stock_model(SMALL, rough_weights(SMALL), torch.float64)
    loss = stock_loss(stock, named_inputs(SMALL, "train"))
    loss.backward()
    result = gradient(rough_subject(inputs="train"))

    def norm(*prefixes):
        parts = [p.grad.flatten() for name, p in stock.named_parameters() if name.startswith(prefixes)]
        return pytest.approx(torch.cat(parts).norm().item(), rel=1e-10)

    assert (result.n_inputs, result.loss, result.grad_norm) == (24, pytest.approx(loss.item()), norm(""))
    assert dict(zip(result.layer, result.layer_grad_norm, strict=True)) == {
        "embed": norm("pos_embed", "in_proj"),
        **{
            f"blocks.{k}.{part}": norm(f"blocks.{k}.{part}", f"blocks.{k}.norm_{part}")
            for k in (0, 1)
            for part in ("attn", "ffn")
        },
        "readout": norm("norm_out", "out_proj"),
    }


@pytest.mark.parametrize("top", [1, 2, 5])
def test_hessian_equals_dense(top):
    values, vectors = np.linalg.eigh(dense(0)[2])
    probed = rough_subject(TINY, "train")
    result = hessian(probed, top=top, tol=1e-8)
    assert result.converged
    assert result.lambda_min == pytest.approx(values[0], rel=1e-10)
    assert result.top_eigenvalues == pytest.approx(values[::-1][:top], rel=1e-10)
    for shares, vector in [(result.layer_share_min, vectors[:, 0]), (result.layer_share_max, vectors[:, -1])]:
        expected = [np.sum(vector[part] ** 2) for part in layer_slices(probed.model).values()]
        assert shares == pytest.approx(expected, abs=1e-6)


def test_a_negative_eigenvalue_of_the_largest_magnitude_is_not_taken_for_the_top():
    values = np.linalg.eigvalsh(dense(0)[2])
    assert -values[0] > values[-1] > 0
    spec = replace(TINY, dtype="float32")
    result = hessian(rough_subject(spec, "train"))
    assert result.converged
    assert (result.lambda_min, result.lambda_max) == pytest.approx((values[0], values[-1]), rel=1e-4)


def test_hessian_of_the_cnn():
    spec = Spec(model="cnn", length=5, depth=2, width=3, dtype="float64", engine="torch")
    probed = rough_subject(spec)
    logits, targets = probed.model(probed.encode(probed.inputs)), probed.tensor(probed.labels_at(slice(None)))
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets)
    values = np.linalg.eigvalsh(derivatives(loss, probed.model)[2])
    result = hessian(probed, tol=1e-8)
    assert (result.lambda_min, result.lambda_max) == pytest.approx((values[0], values[-1]), rel=1e-9)
    assert result.layer == ["embed", "blocks.0", "blocks.1", "readout"]


def test_trace_and_its_error():
    matrix, probed = dense(0)[2], rough_subject(TINY, "train")
    result = hessian(probed, trace=200, tol=1e-8)
    values, vectors = np.linalg.eigh(matrix)
    rest = (vectors[:, 1:-1] * values[1:-1]) @ vectors[:, 1:-1].T
    true_se = np.sqrt(2 * (np.sum(rest**2) - np.sum(rest.diagonal() ** 2)) / 200)
    assert result.trace_se == pytest.approx(true_se, rel=0.25)
    assert abs(result.trace - matrix.trace()) < 4 * true_se
    expected = [matrix.diagonal()[part].sum() for part in layer_slices(probed.model).values()]
    assert (np.abs(np.subtract(result.layer_trace, expected)) < 4 * np.array(result.layer_trace_se)).all()


@pytest.mark.parametrize("kept", [0, 1, 100])
@pytest.mark.parametrize("method", ["AutogradChunk", "TransformerChunk"])
def test_products_do_not_depend_on_chunks_or_on_what_is_kept(monkeypatch, kept, method):
    probed = rough_subject(TINY, "train")
    if method == "AutogradChunk":
        monkeypatch.setattr(transformer_chunk, "WIDEST_HEAD", 0)
    monkeypatch.setattr(subject, "CHUNK_BYTES", 5 * probed.bytes_per_input)
    graph = objective.GRAPH_FACTOR * (subject.CHUNK_BYTES + 8 * len(dense(0)[1]))
    monkeypatch.setattr(objective, "KEPT_BYTES", kept * graph)
    loss, passes = Objective(probed, keep_graphs=True), []
    build = getattr(objective, method)
    monkeypatch.setattr(objective, method, lambda *given, **more: passes.append(1) or build(*given, **more))
    vector = np.random.default_rng(1).standard_normal(loss.size)
    np.testing.assert_allclose(loss.product(vector), dense(0)[2] @ vector, atol=1e-11)
    np.testing.assert_allclose(loss.gradient, dense(0)[1], atol=1e-13)
    assert len(passes) == max(0, -(-len(np.unique(probed.inputs, axis=0)) // 5) - kept)


@pytest.mark.parametrize("changes", [{}, {"heads": 4, "depth": 3}, {"heads": 1, "length": 3, "ffn": 1}])
def test_products_by_hand_equal_autograds_on_any_number_of_threads(monkeypatch, changes):
    probed, usual = rough_subject(replace(SMALL, **changes), "train"), torch.get_num_threads()
    whole = Objective(probed, keep_graphs=True)
    vector, found = np.random.default_rng(1).standard_normal(whole.size), []
    monkeypatch.setattr(subject, "CHUNK_BYTES", 3 * probed.bytes_per_input)
    monkeypatch.setattr(objective, "AutogradChunk", None)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            by_hand = Objective(probed, keep_graphs=True)
            found.append(by_hand.product(vector))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(usual)
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], whole.product(vector), atol=1e-11)
    assert by_hand.loss == pytest.approx(whole.loss, rel=1e-13)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.blocks[0].register_forward_hook(lambda _, __, output: 2 * output),
        lambda model: model.blocks[0].ffn.__setitem__(1, torch.nn.ReLU()),
        lambda model: setattr(model.blocks[0].ffn[1], "approximate", "tanh"),
        lambda model: setattr(model, "readout", lambda hidden: hidden.sum(-1)),
        lambda model: setattr(model.blocks[0].attn, "heads", 1),
        lambda model: setattr(model.blocks[1].up, "weight", model.blocks[0].up.weight),
    ],
)
def test_an_edited_transformer_is_left_to_autograd(edit):
    probed = rough_subject()
    assert transformer_chunk.suits(probed)
    edit(probed.model)
    assert not transformer_chunk.suits(probed)


OTHER_TASKS = {
    "surface code": {"task": "surface-code", "task_options": {"distance": 3}},
    "five classes": {"task": "modular-addition", "task_options": {"modulus": 5}, "train_size": 15},
    "classes at each position, smoothed": {"task": "shifted", "label_smoothing": 0.2},
}


@pytest.mark.parametrize("name", OTHER_TASKS)
def test_the_hessian_by_hand_equals_the_dense_one_on_any_task(name, monkeypatch):
    @pgmech.register_task("shifted")
    class Shifted(pgmech.Task):
        """Inputs repeat with other labels."""

        classes = 3

        def sample(self, count, rng):
            inputs = rng.integers(0, 2, (count, 2, 1))
            return inputs, inputs[..., 0] + rng.integers(0, 2, (count, 2))

    sizes = {"model": "transformer", "depth": 1, "width": 4, "heads": 2, "ffn": 3, "train_size": 40}
    spec = make_request(**sizes | OTHER_TASKS[name], dtype="float64", engine="torch").spec
    state, examples = State(0, rough_weights(spec)), named_examples(spec, "train")
    model = build_model(spec, state.weights)
    logits = model(torch.tensor(encode(spec, examples.inputs))).reshape(examples.labels.size, -1)
    logits = F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    labels = torch.tensor(examples.labels).flatten().long()
    loss, slope, matrix = derivatives(
        F.cross_entropy(logits, labels, label_smoothing=spec.label_smoothing), model
    )

    probed = as_trained(Subject.of(spec, state, "train"))
    monkeypatch.setattr(Subject, "chunk_size", 4)
    monkeypatch.setattr(objective, "AutogradChunk", None)
    by_hand, vector = (
        Objective(probed, keep_graphs=True),
        np.random.default_rng(1).standard_normal(len(slope)),
    )
    assert by_hand.loss == pytest.approx(loss, rel=1e-12)
    np.testing.assert_allclose(by_hand.gradient, slope, atol=1e-12)
    np.testing.assert_allclose(by_hand.product(vector), matrix @ vector, atol=1e-10)
    found = hessian(probed, tol=1e-8)
    assert [found.lambda_min, found.lambda_max] == pytest.approx(
        np.linalg.eigvalsh(matrix)[[0, -1]], rel=1e-9
    )


def test_a_confident_answer_among_several_classes_keeps_its_small_curvature(monkeypatch):
    spec = make_request(
        task="modular-addition", task_options={"modulus": 3}, model="transformer", depth=1
    ).spec
    model, inputs = build_model(spec), named_inputs(spec, "all")
    with torch.no_grad():
        model.out_proj.weight.zero_()
        model.out_proj.bias.copy_(torch.tensor([25.0, 0, 0]))
    monkeypatch.setattr(Subject, "chunk_size", 4)
    monkeypatch.setattr(objective, "AutogradChunk", None)
    by_hand = Objective(Subject(spec, model, inputs, labels=np.zeros(9, int)), keep_graphs=True)
    along_the_first_bias = np.eye(1, by_hand.size, by_hand.size - 3)[0]
    assert by_hand.product(along_the_first_bias)[-3] == pytest.approx(2 * np.exp(-25), rel=1e-5, abs=0)


def test_chunks_shrink_as_inputs_grow():
    short, long = (rough_subject(Spec(length=length), "draws:2:0") for length in (12, 64))
    assert long.bytes_per_input > 64 / 12 * short.bytes_per_input
    assert long.chunk_size * long.bytes_per_input <= subject.CHUNK_BYTES


def test_an_unconverged_end_is_undefined_and_the_other_is_kept():
    model = build_model(TINY, rough_weights(TINY))
    probed = Subject(TINY, model, named_inputs(TINY, "train"))
    with pytest.MonkeyPatch.context() as patch:
        spectrum = np.append(np.linspace(0.01, 1, len(dense(0)[1]) - 1) ** 4, 50)
        patch.setattr(Objective, "product", lambda self, vector: spectrum * vector)
        result = hessian(probed, restarts=2)
    assert not result.converged
    assert (result.lambda_min, result.lambda_max) == (None, pytest.approx(50))
    assert "did not converge" in result.undefined["lambda_min"]


def test_residuals_are_measured_not_taken_from_arpack():
    probed = rough_subject(replace(TINY, dtype="float32"), "train")
    single, double = hessian(probed, tol=1e-11), hessian(probed, tol=1e-11, precision="float64")
    assert (single.converged, double.converged) == (False, True)
    rounding = 10 * np.finfo(np.float32).eps * double.lambda_max  # Of the products, which no residual sees.
    assert 1e-11 * single.lambda_max < single.lambda_max_residual < 10 * rounding
    assert abs(single.lambda_max - double.lambda_max) <= single.lambda_max_residual + rounding
    assert flat_weights(probed.model).dtype == np.float32


def test_a_confident_right_model_keeps_its_small_gradient():
    spec = replace(TINY, dtype="float32")
    model = build_model(spec)
    with torch.no_grad():
        model.out_proj.weight.zero_()
        model.out_proj.bias.fill_(25.0)
    # One wall at the start makes every target 1 but the first; the loss there has the slope 1/L.
    probed = Subject(spec, model, np.eye(5, dtype=np.uint8)[:1])
    probed.model.register_forward_hook(lambda _, __, z: z * torch.tensor([0.0, 1, 1, 1, 1, 1]))
    assert Objective(probed).gradient[-1] == pytest.approx(-5 / 6 * np.exp(-25), rel=1e-5, abs=0)


def test_overflow_is_an_error_not_a_number():
    weights = np.full(len(dense(0)[1]), 1e200)
    with pytest.raises(PgmechError, match="not finite"):
        gradient(Subject(TINY, build_model(TINY, weights), named_inputs(TINY, "all")))


@pytest.mark.parametrize("amsgrad", [False, True])
def test_sharpness_equals_the_dense_matrix_under_stock_adamw(amsgrad):
    spec, inputs = replace(TINY, amsgrad=amsgrad, beta2=0.9, lr=0.03), named_inputs(TINY, "train")
    model = stock_model(spec, rough_weights(spec), torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), spec.lr, (0.9, 0.9), amsgrad=amsgrad)
    for _ in range(8):
        optimizer.zero_grad()
        stock_loss(model, inputs).backward()
        optimizer.step()
    moments = {
        name: torch.cat([optimizer.state[p][name].flatten() for p in model.parameters()]).numpy()
        for name in moment_names(spec)
    }
    divisor = np.sqrt(moments[moment_names(spec)[-1]] / (1 - 0.9**8)) + 1e-8
    expected = np.linalg.eigvals(derivatives(stock_loss(model, inputs), model)[2] / divisor[:, None])
    probed = Subject.of(spec, State(8, flat_weights(model), moments), "train")
    result = sharpness(probed, tol=1e-8)
    assert result.converged
    assert result.sharpness == pytest.approx(expected.real.max(), rel=1e-7)
    assert result.ratio == pytest.approx(result.sharpness * 0.03 / 38)


def test_the_key_bias_does_not_turn_rounding_into_sharpness():
    spec = replace(TINY, dtype="float32", eps=1e-20)
    square = {name: np.ones(shape) for name, shape in weight_shapes(spec).items()}
    square["blocks.0.attn.in_proj_bias"][4:8] = 0
    moments = {"exp_avg_sq": np.concatenate([part.ravel() for part in square.values()])}
    result = sharpness(Subject.of(spec, State(10**6, rough_weights(spec), moments), "train"))
    assert result.sharpness == pytest.approx(np.linalg.eigvalsh(dense(0)[2])[-1], rel=1e-4)


def test_sharpness_under_sgd_is_the_plain_curvature_with_its_l2_term():
    spec = replace(TINY, optimizer="sgd", weight_decay=0.25)
    result = sharpness(Subject.of(spec, State(0, rough_weights(spec)), "train"), tol=1e-8)
    assert result.sharpness == pytest.approx(np.linalg.eigvalsh(dense(0)[2])[-1] + 0.25, rel=1e-9)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("ratio", [0.97, 1.03])
def test_the_threshold_is_where_the_optimizer_starts_to_diverge(optimizer, ratio):
    # With eps = 1 and tiny gradients, AdamW's preconditioner is frozen at 1.
    spec = Spec(optimizer=optimizer, weight_decay=0, **({"eps": 1.0} if optimizer == "adamw" else {}))
    weights = np.array([1e-60])
    curvature = ratio * stepping_of_state(spec, State(0, weights), None).threshold
    moments = {name: np.zeros(1) for name in moment_names(spec)}
    for row in factor_table(replace(spec, dtype="float64"), range(10**5, 10**5 + 200), None):
        apply_update(spec, Factors(*row), weights, moments, curvature * weights)
    assert (abs(weights[0]) > 1e-60) == (ratio > 1)


def test_sharpness_without_moments_or_a_rate():
    weights = rough_weights(TINY)
    start = sharpness(Subject.of(replace(TINY, lr=0), State(0, weights), "train"))
    assert start.scalars() == {"sharpness": None, "threshold": None, "ratio": None}
    assert set(start.undefined) == set(start.scalars())
    with pytest.raises(UsageError, match="optimizer's state"):
        sharpness(rough_subject())


def test_the_threshold_follows_the_schedule():
    spec = replace(TINY, schedule="cosine-after-reach", horizon=100, lr_floor=0.5)
    weights = rough_weights(spec)
    state = State(100, weights, {"exp_avg_sq": np.ones_like(weights)}, reached_at=10)
    assert sharpness(Subject.of(spec, state, "train")).threshold == pytest.approx(38 / 1e-3)
