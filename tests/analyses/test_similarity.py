"""CKA and Procrustes similarity against their definitions, and the command against stock PyTorch."""

from itertools import combinations, permutations

import numpy as np
import pytest
import torch
from scipy import spatial, stats
from stock import stock_batch, stock_model

import pgmech
from pgmech.analyses.selection import select_cell
from pgmech.analyses.similarity.maths import Representation, Similarity, chosen_pairs, likeness, loaded_pairs
from pgmech.analyses.similarity.report import similarity_findings
from pgmech.data import named_inputs
from pgmech.errors import UsageError
from pgmech.store.client import Store


def hsic_by_brute_force(x, y):
    """The U-statistic itself: a mean over all ordered quadruples of distinct inputs."""
    k, m = x @ x.T, y @ y.T
    return np.mean(
        [k[a, b] * (m[a, b] + m[c, d] - 2 * m[a, c]) for a, b, c, d in permutations(range(len(x)), 4)]
    )


def hsic_of_grams(x, y):
    k, m, n = x @ x.T, y @ y.T, len(x)
    k, m = k - np.diag(k.diagonal()), m - np.diag(m.diagonal())
    return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)


def cka(x, y, hsic):
    return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))


@pytest.mark.parametrize("width", [1, 3, 20])
def test_the_measures_equal_their_definitions_and_ignore_rotation_scale_and_shift(width):
    rng = np.random.default_rng(width)
    x = rng.normal(2, 1, (8, width))
    y = x @ rng.normal(size=(width, width)) + rng.normal(size=x.shape)
    found = likeness(Representation(x), Representation(y))
    assert found == pytest.approx((cka(x, y, hsic_by_brute_force), np.sqrt(1 - spatial.procrustes(x, y)[2])))
    moved = 7 * x @ np.linalg.qr(rng.normal(size=(width, width)))[0] - 3
    assert likeness(Representation(moved), Representation(y)) == pytest.approx(found)
    assert likeness(Representation(moved), Representation(x)) == pytest.approx((1, 1))
    assert np.isnan(likeness(Representation(np.full_like(x, 0.1)), Representation(y))).all()


@pytest.mark.parametrize(("count", "most"), [(2, 1), (3, 1), (9, 36), (9, 35), (10, 44), (40, 100), (40, 5)])
def test_pairs_are_distinct_and_even_and_each_replica_is_loaded_once(count, most):
    pairs, loads = chosen_pairs(count, most), []
    assert len({frozenset(pair) for pair in pairs}) == len(pairs) <= max(most, count)
    assert np.ptp(np.bincount(np.ravel(pairs), minlength=count)) == 0
    assert list(loaded_pairs(pairs, lambda one: loads.append(one) or one)) == pairs
    assert sorted(loads) == list(range(count))


def test_the_verdict_allows_for_the_number_of_sets():
    pairs, rng = chosen_pairs(12, 300), np.random.default_rng(0)
    cka, other = rng.normal(size=(2, len(pairs), 1))
    sets = [
        Similarity("a set", "all", range(12), ["last"], pairs, cka, cka, (tie * cka + other)[:, 0])
        for tie in np.linspace(0, 2, 21)
    ]
    marginal = next(one for one in sets if one.with_agreement(cka[:, 0]).ci[0] > 0)
    assert similarity_findings([marginal])[1].startswith(
        "The pairs in a set that agree on more answers have more"
    )
    assert "may be chance among so many sets" in similarity_findings([marginal] * 20)[1]


@torch.no_grad()
def stock_states(member, update):
    spec = member.replica.spec
    model = stock_model(spec, member.replica.state(update).weights, torch.float64)
    states = [model.in_proj(stock_batch(named_inputs(spec, "all"), torch.float64)[0]) + model.pos_embed]
    for block in model.blocks:
        states.append(block(states[-1]))
    return [state.flatten(1).numpy() for state in states]


def test_the_command_gives_the_mean_over_pairs_of_stock_hidden_states(cli, trained_store, tmp_path):
    found = cli("similarity", "small", "--epoch", 7, "--store", trained_store, "--json", "--out", "out").json
    states = [stock_states(member, 42) for member in select_cell(Store(trained_store), "small").members]

    def mean(chosen):
        layers = [
            [cka(x, y, hsic_of_grams) for x, y in zip(a, b, strict=True)] for a, b in combinations(chosen, 2)
        ]
        return np.mean(layers, 0)

    assert found["layer"] == ["embed", "blocks.0", "blocks.1"] and found["n_pairs"] == 28
    np.testing.assert_allclose(found["cka"], mean(states), atol=1e-5)
    deleted = np.array([mean(states[:k] + states[k + 1 :]) for k in range(8)])
    t, skew = stats.t.ppf(0.975, 7), stats.skew(deleted, bias=False)
    longer = np.maximum(skew, 0) * (2 * t**2 + 1) / (6 * np.sqrt(8))
    low = mean(states) - (t + longer) * np.sqrt(7) * deleted.std(0)
    np.testing.assert_allclose(np.array(found["cka_ci"])[:, 0], low, atol=1e-5)
    assert (tmp_path / "out" / "similarity.pdf").exists()


def test_each_class_is_a_set_and_an_empty_one_is_named(trained_store):
    classes = pgmech.events("small", store=trained_store).summary["classes"][0]
    common = max(classes, key=classes.get)
    found = pgmech.similarity("small", endpoint_class=["all", common, "memorization"], store=trained_store)
    assert [one["n_replicas"] for one in found.report.values["sets"]] == [8, classes[common]]
    assert any("memorization is left out" in note for note in found.report.notes)
    with pytest.raises(UsageError, match="at least 4 inputs"):
        pgmech.similarity("small", inputs="draws:3:0", store=trained_store)
