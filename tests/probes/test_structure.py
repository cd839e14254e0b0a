"""Ablation, Walsh, attribution and lens against edited weights, definitions and planted networks."""

import json
from dataclasses import asdict, replace
from itertools import combinations

import numpy as np
import pytest
import torch
from probing import SMALL, ExactParity, exact_subject, rough_subject, rough_weights
from stock import stock_batch, stock_model
from torch.nn import functional as F

import pgmech
from pgmech.data import encode, named_examples
from pgmech.errors import UsageError
from pgmech.models.build import build_model
from pgmech.probes import subject
from pgmech.probes.ablation import ablation
from pgmech.probes.attribution import attribution
from pgmech.probes.gradient import gradient
from pgmech.probes.kinds import built_in_kinds, probe_named
from pgmech.probes.lens import lens
from pgmech.probes.subject import Subject
from pgmech.probes.walsh.measure import walsh
from pgmech.probes.walsh.power import walsh_coefficients
from pgmech.runner.request import make_request
from pgmech.spec import Spec
from pgmech.tasks.prefix_parity import PrefixParity
from pgmech.training.state import State, initial_state

CUBE = SMALL.problem.cube()
QUICK = {"attribution": {"samples": 3, "steps": 8}}


def stock_accuracy(layer, edit):
    model = stock_model(SMALL, rough_weights(SMALL), torch.float64)
    x, y = stock_batch(CUBE, torch.float64)
    with torch.no_grad():
        weight = model.blocks[layer].ffn[3].weight
        weight -= edit(*torch.linalg.svd(weight, full_matrices=False))
        return ((model(x) > 0) == y).double().mean(0).numpy()


@pytest.mark.parametrize(("layer", "modes"), [(-1, [0]), (0, [0]), (0, [1, 3]), (1, [0, 1, 2, 3])])
def test_ablation_equals_edited_weights(layer, modes):
    result = ablation(rough_subject(), layer=layer, modes=[mode + 1 for mode in modes])
    before = stock_accuracy(layer, lambda u, s, v: 0)
    after = stock_accuracy(layer, lambda u, s, v: u[:, modes] * s[modes] @ v[modes])
    assert (before != after).any()
    assert result.bit_acc == before.tolist()
    assert result.accuracy_drop == (before - after).tolist()


def test_controls_are_the_protocols_rank_one_edits():
    generator = np.random.default_rng(0)

    def control(u, s, v):
        a, b = (torch.tensor(generator.standard_normal(size)) for size in (4, 6))
        return s[0] * torch.outer(a / a.norm(), b / b.norm())

    drops = stock_accuracy(0, lambda u, s, v: 0) - [stock_accuracy(0, control) for _ in range(5)]
    result = ablation(rough_subject(), layer=0)
    assert drops.any()
    assert result.control_drop == pytest.approx(drops.mean(0))
    assert result.control_drop_se == pytest.approx(drops.std(0, ddof=1) / 5**0.5)


@pytest.mark.parametrize("n_bits", range(1, 8))
def test_fast_transform_equals_the_definition_and_obeys_parseval(n_bits):
    values = 3 + np.random.default_rng(n_bits).standard_normal(2**n_bits)
    cube = Spec(length=n_bits + 1).problem.cube().astype(int)
    coefficients = walsh_coefficients(values)
    np.testing.assert_allclose(
        coefficients, (values - values.mean()) @ (-1) ** (cube @ cube.T) / 2**n_bits, atol=1e-14
    )
    assert np.sum(coefficients**2) == pytest.approx(values.var())


@pytest.mark.parametrize(("layer", "mode"), [(-1, 1), (0, 3)])
def test_walsh_equals_brute_force_on_the_stock_model(layer, mode):
    model, seen = stock_model(SMALL, rough_weights(SMALL), torch.float64), []
    ffn = model.blocks[layer].ffn
    ffn[1].register_forward_hook(lambda _, __, output: seen.append(output))
    model(stock_batch(CUBE, torch.float64)[0])
    activation = (seen[0] @ torch.linalg.svd(ffn[3].weight).Vh[mode - 1]).detach().numpy()
    subsets = [s for size in range(1, 6) for s in combinations(range(1, 6), size)]
    power = {s: ((-1.0) ** CUBE[:, np.subtract(s, 1)].sum(1) @ activation / 32) ** 2 for s in subsets}
    total = sum(power.values())

    shuffled = Subject(SMALL, rough_subject().model, np.random.default_rng(0).permutation(CUBE))
    result = walsh(shuffled, layer=layer, mode=mode, subsets=2)
    assert result.exact and result.target_fraction[0] is None
    for j in range(1, 6):
        assert result.target_fraction[j] == pytest.approx(power[tuple(range(1, j + 1))][j] / total[j])
        by_degree = [sum(power[s][j] for s in subsets if len(s) == d) / total[j] for d in range(6)]
        assert result.degree_share[j] == pytest.approx(by_degree)
        assert result.subsets[j] == [list(s) for s in sorted(subsets, key=lambda s: -power[s][j])[:2]]


def test_a_planted_mode_has_all_its_power_on_the_target():
    # The last block gets each position's target spin and nothing else, and its attention is silenced.
    probed = rough_subject()
    blocks, lift = probed.model.blocks, torch.nn.Linear(1, SMALL.model_options["width"], dtype=torch.float64)
    probed.model.embed = ExactParity(0).embed
    probed.model.blocks = torch.nn.ModuleList([*ExactParity(3).blocks, lift, blocks[-1]])
    with torch.no_grad():
        lift.weight.copy_(torch.tensor([[1.0], [-2], [0], [3]]))
        lift.bias.zero_()
        blocks[-1].attn.out_proj.weight.zero_()
    result = walsh(probed, subsets=1)
    assert result.target_fraction == [None, *[pytest.approx(1)] * 5]
    assert result.subsets == [[], *([list(range(1, j + 1))] for j in range(1, 6))]


def test_walsh_shows_what_is_computed_in_place_of_the_target():
    result = walsh(exact_subject(length=8, depth=2), signal="logits")
    assert result.target_fraction == [None, 1, 1, 1, 1, 0, 0, 0]
    assert result.strongest[4:] == ["1-4 (1.00)", "2-5 (1.00)", "3-6 (1.00)", "4-7 (1.00)"]
    assert result.mean_degree == [None, 1, 2, 3, 4, 4, 4, 4]


def test_sampled_fractions_agree_with_exact_ones_within_honest_errors():
    exact = np.array(walsh(rough_subject()).target_fraction[1:3])
    runs = [walsh(rough_subject(inputs=f"draws:512:{seed}")) for seed in range(30)]
    values, errors = np.array(
        [[run.target_fraction[1:3], run.target_fraction_se[1:3]] for run in runs]
    ).swapaxes(0, 1)
    assert not runs[0].exact and "--inputs all" in runs[0].undefined["subsets"]
    assert (np.abs(values.mean(0) - exact) < 4 * errors.mean(0) / 30**0.5 + 1 / 512).all()
    assert errors.mean(0) == pytest.approx(values.std(0, ddof=1), rel=0.4)


def test_sampled_fractions_at_a_length_that_cannot_be_listed():
    result = walsh(exact_subject(40, 5, "draws:1024:1"), signal="logits")
    assert result.target_fraction[1:33] == pytest.approx([1] * 32)
    assert max(result.target_fraction[33:]) < 0.02


def test_a_constant_signal_has_no_fractions():
    for inputs in ("all", "draws:128:0"):
        probed = rough_subject(inputs=inputs)
        with torch.no_grad():
            probed.model.in_proj.weight.zero_()
        result = walsh(probed)
        assert result.target_fraction == [None] * 6
        assert result.mean_target_fraction is None and "mean_target_fraction" in result.undefined


def test_attribution_of_exact_parity():
    result = attribution(exact_subject(length=7, depth=3), samples=5, steps=8)
    needed = np.tri(7, 6, -1)
    np.testing.assert_array_equal(result.flip_influence, needed)
    # From the centre, a product of j spins shares its value, the gain of 4, equally among them.
    np.testing.assert_allclose(result.ig, 4 * needed / np.maximum(needed.sum(1), 1)[:, None], atol=1e-6)
    assert result.ig_overlap == [None, *[pytest.approx(1)] * 6]
    assert (result.mean_flip_needed, result.mean_flip_spurious) == (1, 0)
    assert max(result.completeness_error, result.stage_completeness_error) < 1e-6
    assert np.sum(result.stage_credit, 0) == pytest.approx([0, 4, 4, 4, 4, 4, 4])
    assert np.array(result.stage_credit)[:, 1] == pytest.approx([4, 0, 0, 0])  # The embedding has bit 1.


def test_attribution_scores_fall_where_bits_are_ignored():
    result = attribution(exact_subject(length=7, depth=1), samples=5, steps=8)
    expected = [None, *(pytest.approx(min(1, 2 / j)) for j in range(1, 7))]
    assert result.flip_needed == expected == result.ig_overlap


def test_too_few_steps_are_reported():
    coarse, fine = (attribution(rough_subject(), samples=4, steps=n, baseline="random") for n in (2, 128))
    assert fine.completeness_error < 1e-3 < 0.05 < coarse.completeness_error
    assert "Raise --steps" in coarse.notes[0] and not fine.notes


def test_lens_finds_the_planted_frontier():
    result = lens(exact_subject(length=12, depth=3))
    assert np.floor(result.frontier).tolist() == [1, 2, 4, 8]
    assert result.accuracy[-1][:9] == result.head_accuracy[-1][:9] == [1] * 9
    assert result.attention is None and "no attention" in result.undefined["attention"]


def test_lens_equals_least_squares_and_stock_attention_on_distinct_inputs():
    spec = replace(SMALL, length=8)
    result = lens(rough_subject(spec, "draws:3000:0"))
    assert (result.n_fitted, result.n_scored) == (64, 64)
    x, y = stock_batch(np.random.default_rng(0).permutation(spec.problem.cube()), torch.float64)
    model = stock_model(spec, rough_weights(spec), torch.float64).requires_grad_(False)
    hidden = model.blocks[0](model.in_proj(x) + model.pos_embed)
    features = np.concatenate([hidden, np.ones((128, 8, 1))], -1)
    for j in range(8):
        weights = np.linalg.lstsq(features[:64, j], y[:64, j].numpy())[0]
        assert result.accuracy[1][j] == np.mean((features[64:, j] @ weights > 0.5) == y[64:, j].numpy())
    normed = model.blocks[1].norm_attn(hidden[64:])
    _, maps = model.blocks[1].attn(normed, normed, normed, average_attn_weights=False)
    np.testing.assert_allclose(result.attention[1], maps.mean(0), atol=1e-12)


def approximately(value):
    if isinstance(value, dict):
        return {name: approximately(item) for name, item in value.items()}
    if isinstance(value, list):
        return [approximately(item) for item in value]
    return pytest.approx(value, rel=1e-6, abs=1e-9) if isinstance(value, float) else value


@pytest.mark.parametrize("kind", built_in_kinds())
def test_every_probe_is_plain_data_whatever_the_chunks_and_leaves_the_model_alone(kind, monkeypatch):
    settings, weights = probe_named(kind, QUICK.get(kind, {})), rough_weights(SMALL)
    model, state = (
        build_model(SMALL, weights).requires_grad_(False),
        State(9, weights, {"exp_avg_sq": weights**2}),
    )
    with torch.no_grad():
        result = settings.measure(Subject(SMALL, model, CUBE, state))
    assert type(result).from_dict(json.loads(json.dumps(result.to_dict(), allow_nan=False))) == result
    assert all(value is not None or name in result.undefined for name, value in result.scalars().items())
    np.testing.assert_array_equal(torch.nn.utils.parameters_to_vector(model.parameters()), weights)
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())
    assert not any(module._forward_pre_hooks for module in model.modules())

    probed = Subject(SMALL, model, CUBE, state)
    monkeypatch.setattr(subject, "CHUNK_BYTES", 11 * probed.bytes_per_input)
    assert asdict(settings.measure(probed)) == approximately(asdict(result))


def test_on_the_cnn_only_the_ffn_probes_refuse():
    probed = rough_subject(Spec(model="cnn", length=6, depth=2, width=3))
    for probe in (ablation, walsh):
        with pytest.raises(UsageError, match="does not apply to a cnn"):
            probe(probed)
    assert sum(walsh(probed, signal="logits").degree_share[3]) == pytest.approx(1)
    assert attribution(probed, samples=2, steps=8).stage_completeness_error < 1e-5
    assert lens(probed).stage == ["embed", "blocks.0", "blocks.1"]


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("hesian", {}, "Unknown probe"),
        ("gradient", {"top": 2}, "no option --top"),
        ("hessian", {"tol": float("nan")}, "--tol must be"),
        ("hessian", {"top": 0}, "--top must be"),
        ("hessian", {"trace": 1}, "at least 2"),
        ("ablation", {"modes": "3-1"}, "Can't read --modes"),
        ("ablation", {"modes": "1-99999999999"}, "--modes must name"),
        ("ablation", {"modes": "2,5"}, "no mode 5"),
        ("ablation", {"layer": 2}, "from -2 to 1"),
        ("walsh", {"signal": "logits", "mode": 2}, "only with --signal mode"),
        ("attribution", {"baseline": "zero"}, "centre or random"),
    ],
)
def test_bad_settings_are_refused(kind, values, message):
    with pytest.raises(UsageError, match=message):
        probe_named(kind, values).measure(rough_subject())


def test_too_few_inputs_are_refused():
    for probe in (lens, walsh):
        with pytest.raises(UsageError, match="--inputs"):
            probe(rough_subject(inputs="draws:9:0"))


@pytest.mark.parametrize("task", ["prefix-parity", "sparse-parity", "modular-addition"])
def test_a_subject_takes_the_inputs_of_any_task_and_asks_it_for_their_labels(task):
    spec = make_request(task=task, model="mlp", width=4).spec
    state, examples = initial_state(spec), named_examples(spec, "draws:20:1")
    model = build_model(spec, state.weights)
    probed = Subject(spec, model, examples.inputs)
    assert probed.labels_at(slice(None)).tolist() == examples.labels.tolist()
    assert probed.encode(probed.inputs).tolist() == encode(spec, examples.inputs).tolist()
    assert gradient(probed) == gradient(Subject.of(spec, state, "draws:20:1"))
    assert probed.model is not model and probed.changed(smoothing=0.1).model is probed.model
    with pytest.raises(UsageError, match="must be rows of the shape"):
        Subject(spec, model, examples.inputs[:, 1:])


def test_an_encoding_that_depends_on_its_batch_gets_the_whole_set_once(monkeypatch):
    @pgmech.register_task("centred")
    class Centred(pgmech.Task):
        def sample(self, count, rng):
            inputs = rng.integers(0, 4, (count, 3), np.uint8)
            return inputs, inputs[:, 0] % 2

        def encode(self, inputs):
            return inputs - inputs.mean(0)

        def groups(self, inputs, labels):
            return {"first": inputs[:, 0]}

    spec = make_request(task="centred", model="mlp", width=4, dtype="float64").spec
    state, examples = initial_state(spec), named_examples(spec, "draws:40:1")
    encoded = examples.inputs - examples.inputs.mean(0)
    logits = build_model(spec, state.weights)(torch.tensor(encoded)).flatten()
    loss = F.binary_cross_entropy_with_logits(logits, torch.tensor(examples.labels[:, 0]).double())

    monkeypatch.setattr(Subject, "chunk_size", 4)
    probed = Subject.of(spec, state, "draws:40:1")
    assert gradient(probed).loss == pytest.approx(loss.item(), rel=1e-12)
    assert probed.encode(-probed.inputs[:2]).tolist() == (-encoded[:2]).tolist()
    assert probed.groups["first"].tolist() == examples.inputs[:, 0].tolist()


def test_attribution_follows_bits_that_are_encoded_as_spins():
    @pgmech.register_task("spin-walls")
    class SpinWalls(PrefixParity):
        def encode(self, inputs):
            return 1 - 2 * super().encode(inputs)

    class Unspun(ExactParity):
        def embed(self, encoded):
            return super().embed((1 - encoded) / 2)

    spec = make_request(task="spin-walls", length=4, model="mlp", train_size=1, batch_size=1).spec
    found = attribution(Subject(spec, Unspun(2), spec.problem.cube()), samples=3, steps=8)
    wanted = attribution(exact_subject(4, 2), samples=3, steps=8)
    assert (found.mean_flip_needed, found.mean_flip_spurious) == (1, 0)
    np.testing.assert_allclose(found.ig, wanted.ig, atol=1e-12)


@pytest.mark.parametrize("options", [{"signal": "logit"}, {"mode": 0}, {"subsets": 0}])
def test_a_direct_call_of_walsh_checks_its_options(options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        walsh(rough_subject(), **options)
