"""The surface code against brute force, Stim and PyMatching."""

import numpy as np
import pymatching
import pytest
import stim

import pgmech
from pgmech.tasks.surface_code import SurfaceCode


def every_error(task):
    qubits = task.distance**2
    flips = (np.arange(2**qubits)[:, None] >> np.arange(qubits) & 1).astype(np.uint8)
    return flips.sum(1), flips @ task.checks.T % 2, flips[:, : task.distance].sum(1) % 2


def test_the_posterior_and_groups_at_distance_3_equal_a_sum_over_all_errors():
    task = SurfaceCode(3, 0.13)
    weight, syndromes, labels = every_error(task)
    chance = 0.13**weight * 0.87 ** (9 - weight)
    same = (syndromes[:, None] == syndromes).all(2)
    np.testing.assert_allclose(task.posterior(syndromes)[:, 1], same @ (chance * labels) / (same @ chance))
    groups = task.groups(syndromes, labels)
    assert groups["correction"].tolist() == np.where(same, weight, 99).min(1).tolist()
    assert groups["lit"].tolist() == syndromes.sum(1).tolist()


@pytest.mark.parametrize(
    ("distance", "noise", "failure", "overlap"),
    [
        (3, 0.05, 0.03686, 0.86850),
        (3, 0.1, 0.11969, 0.61792),
        (5, 0.05, 0.02453, 0.91544),
        (5, 0.1, 0.12390, 0.62662),
    ],
)
def test_the_exact_optimum(distance, noise, failure, overlap):
    found = SurfaceCode(distance, noise).optimum()
    assert found == pytest.approx({"block_acc": 1 - failure, "m": overlap, "q_self": overlap}, abs=5e-6)


def stims_matching(distance, noise):
    """Stim's own rotated code, with one round of bit flips on the data and perfect measurements."""
    circuit = stim.Circuit.generated(
        "surface_code:rotated_memory_z",
        distance=distance,
        rounds=1,
        before_round_data_depolarization=1.5 * noise,
    )
    return circuit, pymatching.Matching.from_detector_error_model(
        circuit.detector_error_model(decompose_errors=True)
    )


@pytest.mark.parametrize("distance", [3, 5, 7])
def test_it_is_stims_code_and_matching_decodes_it_alike(distance):
    task, count = SurfaceCode(distance, 0.08), 100_000
    syndromes, labels = task.sample(count, np.random.default_rng(0))
    logical = (np.arange(distance**2) < distance)[None].astype(np.uint8)
    matching = pymatching.Matching(task.checks, faults_matrix=logical)
    guesses, weights = matching.decode_batch(syndromes, return_weights=True)
    assert task.groups(syndromes[:3000], labels)["correction"].tolist() == weights[:3000].round().tolist()

    circuit, theirs = stims_matching(distance, 0.08)
    assert len(circuit.shortest_graphlike_error()) == distance
    lit, flipped = circuit.compile_detector_sampler(seed=0).sample(count, separate_observables=True)
    assert lit.any(0).sum() == syndromes.shape[1]
    # Two means of 100,000 draws each differ by 4σ less than once in 10,000 times.
    for ours, stims in [
        (syndromes.sum(1), lit.sum(1)),
        (syndromes.any(1), lit.any(1)),
        (labels, flipped[:, 0]),
    ]:
        assert abs(ours.mean() - stims.mean()) < 4 * np.sqrt((ours.var() + stims.var()) / count)
    wrong = guesses[:, 0] != labels
    assert wrong.mean() == pytest.approx(
        (theirs.decode_batch(lit) != flipped).mean(), abs=4 * np.sqrt(2 * wrong.var() / count)
    )

    best = task.posterior(syndromes[:20_000])
    assert abs(best[:, 1].mean() - labels[:20_000].mean()) < 4 * np.sqrt(0.25 / 20_000)
    assert best.min(1).mean() <= best[np.arange(20_000), 1 - guesses[:20_000, 0]].mean()


def test_a_trained_decoder_comes_near_the_optimum_and_is_shown_beside_it(cli, store):
    run = cli("train", "--task", "surface-code", "--keep", "last", "--store", store, "--json").json
    assert run["engine"] == "simd" and run["optimum"]["exact"]["block_acc"] == pytest.approx(
        1 - 0.11969, abs=5e-6
    )
    assert run["final"]["block_acc"] > run["optimum"]["block_acc"] - 0.015
    assert run["final"]["loss"] > run["optimum"]["loss"] - 0.002
    assert "best possible" in cli("show", run["run_id"], "--store", store).out
    assert pgmech.probe("gradient", run["run_id"], store=store).readings[0].inputs == "eval"
