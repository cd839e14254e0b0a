"""`dynamics`, on histories and overlaps whose means over all replicas are known.

Its χ_SG has the interval of `crossover --tail`, and its epochs that of any mean.
"""

import numpy as np
import pytest
from scipy import special
from worlds import PROMISED, by_replicas, by_skew, generator, standard

from pgmech.analyses.dynamics.curves import Aligned, gap_pools
from pgmech.analyses.dynamics.findings import confidence_finding, memory_finding
from pgmech.analyses.dynamics.two_time import regime_memory
from pgmech.observables.overlaps import frontier
from pgmech.training.history import blank_history

LAGS = np.arange(13)


def histories_of(**columns):
    """One evaluation for each replica."""
    histories = blank_history(12, len(next(iter(columns.values()))))
    histories["update"] = 1
    for name, values in columns.items():
        histories[name] = values
    return tuple(histories[:, None])


def aligned(**columns):
    histories = histories_of(**columns)
    count = len(histories)
    return Aligned(np.zeros(1, int), dict.fromkeys(range(count), 1), histories, np.zeros((count, 1), int))


@by_skew
@by_replicas
def test_an_accuracy(measured, skew, replicas):
    trials = 0.8 - 0.03 * standard(skew, generator("dynamics accuracy", skew, replicas), (300, replicas))
    found = [aligned(bit_acc=one).mean("bit_acc")[0].estimate().ci for one in trials]
    measured.coverage("dynamics: accuracy", skew, replicas, found, 0.8, promised=skew in PROMISED)


@by_skew
@by_replicas
def test_the_frontier(measured, skew, replicas):
    """Each replica holds the rule up to a position of its own, and loses it within a position or two."""
    rng = generator("dynamics frontier", skew, replicas)

    def profiles(count):
        return special.expit(2 * (5 + 1.5 * standard(skew, rng, (count, 1)) - np.arange(12)))

    truth = float(frontier(profiles(50_000).mean(0)))
    found = [aligned(m_by_position=profiles(replicas)).frontier_at("m_by_position", 0).ci for _ in range(120)]
    measured.coverage("dynamics: frontier", skew, replicas, found, truth, promised=skew in PROMISED)


def spins_and_truth(rng, replicas, inputs, temper, skew, odds=2):
    """Replicas give the true log-odds, times a factor of their own about `temper`. All share the inputs."""
    logits = rng.normal(0, odds, inputs)
    truth = np.where(rng.random(inputs) < special.expit(logits), 1, -1)
    return np.tanh(temper * (1 + 0.05 * standard(skew, rng, (replicas, 1))) * logits / 2), truth


def pool(rng, replicas, inputs, temper, skew="normal", odds=2):
    spins, truth = spins_and_truth(rng, replicas, inputs, temper, skew, odds)
    q_self = (spins**2).mean(1)
    histories = histories_of(q_self=q_self, delta_n=q_self - spins @ truth / inputs, block_acc=q_self * 0)
    return gap_pools(histories, (0, 1))["span"]


@by_skew
@by_replicas
def test_the_nishimori_gap(measured, skew, replicas):
    rng = generator("dynamics gap", skew, replicas)
    logits = 2 * special.ndtri(np.linspace(0, 1, 402)[1:-1])
    spins = np.tanh(2 * (1 + 0.05 * standard(skew, rng, (2000, 1))) * logits / 2)
    truth = (spins * (spins - np.tanh(logits / 2))).mean()
    found = [pool(rng, replicas, 200, 2, skew).overconfidence(200).ci for _ in range(100)]
    measured.coverage("dynamics: Δ_N", skew, replicas, found, truth, promised=skew in PROMISED)


@by_replicas
def test_the_verdict_on_confidence(measured, replicas):
    rng, what = generator("dynamics confidence", replicas), "dynamics: over- or underconfident"

    def said(words, inputs, temper, trials, odds=2):
        pools = (pool(rng, replicas, inputs, temper, odds=odds) for _ in range(trials))
        return [words in confidence_finding(one, inputs, "at the end") for one in pools]

    measured.false_findings(what, "calibrated, 500 inputs", replicas, said("confident than", 500, 1, 150))
    plain = said("more confident", 500, 2, 25) + said("less confident", 500, 0.5, 25)
    measured.power(what, "logits doubled or halved, 500 inputs", replicas, plain)
    what = "dynamics: as confident as right"
    found, least = said("as confident", 10_000, 1, 20), 0.8 if replicas > 5 else 0  # Or it is only reported.
    measured.power(what, "calibrated, 10,000 inputs", replicas, found, least=least)
    measured.false_findings(
        what, "Δ_N = 0.021, 10,000 inputs", replicas, said("as confident", 10_000, 1.12, 40)
    )


def memory(rng, replicas, excess, skew="normal"):
    """`excess` is the true overlap with the past, less that with another replica, at each lag."""
    own, pairs = np.ones((2, replicas, len(LAGS), 2)), np.ones((replicas, replicas, 2))
    lasting, typical = 0.03 * standard(skew, rng, (2, replicas, 1))
    own[..., 0] = 0.2 + excess + lasting + 0.02 * rng.normal(size=(replicas, len(LAGS)))
    pairs[..., 0] = 0.2 + (typical + typical.T) / 2
    return regime_memory(LAGS, own, pairs * (1 - np.eye(replicas))[..., None])


@by_skew
@by_replicas
def test_the_decay_lag(measured, skew, replicas):
    rng = generator("dynamics decay", skew, replicas)
    found = [memory(rng, replicas, 0.01 * (6.5 - LAGS), skew).decay_lag_ci for _ in range(100)]
    intervals = [(np.inf if low is None else low, high) for low, high in found]
    measured.coverage("dynamics: decay lag", skew, replicas, intervals, 7, promised=skew in PROMISED)


@pytest.mark.parametrize(
    ("what", "words", "false_in", "false_excess", "true_in", "true_excess"),
    [
        (
            "forgets its past",
            "After",
            "levels off just above",
            0.002 + np.exp(-LAGS),
            "falls below",
            2 * np.exp(-LAGS / 4) - 0.4,
        ),
        ("keeps its past", "At a lag", "none from the first lag", 0.0 * LAGS, "persists", 0.3 + 0 * LAGS),
    ],
    ids=["forgets", "keeps"],
)
@by_replicas
def test_the_verdict_on_memory(measured, what, words, false_in, false_excess, true_in, true_excess, replicas):
    rng = generator("dynamics memory", what, replicas)

    def said(excess, trials):
        memories = (memory(rng, replicas, excess, "lognormal 0.5") for _ in range(trials))
        return [memory_finding(one, LAGS, float).startswith(words) for one in memories]

    measured.false_findings(f"dynamics: {what}", f"overlap: {false_in}", replicas, said(false_excess, 120))
    measured.power(f"dynamics: {what}", f"overlap: {true_in}", replicas, said(true_excess, 30))
