"""The studies of why networks retreat: their own measures against oracles, and each on a real store."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from common import RETREATING
from scipy import stats
from scipy.cluster import hierarchy
from stock import stock_loss, stock_model, without_key_bias

import pgmech
from pgmech.spec import Spec
from pgmech.store.client import open_store
from pgmech.studies.further import foresight, limits, optimizers, training_sets
from pgmech.studies.lab import Lab, Scale
from pgmech.training.batches import Batches
from pgmech.training.replica import advance
from pgmech.training.state import initial_state


def test_the_signals_are_those_of_stock_autograd():
    spec = Spec(length=5, depth=1, train_size=40, batch_size=10)
    state = advance(spec, initial_state(spec), 7)[0]
    model = stock_model(spec, state.weights, torch.float64)
    loss, weights = stock_loss(model, Batches(spec)[7].inputs), list(model.parameters())
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights, create_graph=True)])
    second = state.moments["exp_avg_sq"].astype(np.float64) / (1 - 0.999**7)
    moved = np.isin(np.arange(len(second)), without_key_bias(spec, np.arange(len(second))))
    step = gradient.detach() * torch.tensor(moved / (np.sqrt(second) + 1e-8))
    product = torch.cat([part.flatten() for part in torch.autograd.grad(gradient @ step, weights)])
    curvature, norm = (step @ product / (step @ gradient)).item(), gradient.norm().item()
    expected = [curvature * spec.lr / 38, norm**2 / second.sum(), norm, loss.item()]
    assert foresight.signals_at(spec, state) == pytest.approx(expected, rel=2e-3)


def test_a_score_sees_nothing_after_its_lead_and_its_mean_is_the_auc():
    signals = np.random.default_rng(0).lognormal(size=(30, 2, len(foresight.OFFSETS), len(foresight.SIGNALS)))
    signals[:, 0, np.array(foresight.OFFSETS) > -4] *= 1000
    found = foresight.RunUps(np.arange(30) // 2, signals)
    assert found.wins("error", 1, 4).mean() == 1
    falls, controls = np.log(signals[:, :, np.isin(foresight.OFFSETS, [-6, -5, -4]), -1]).mean(2).T
    auc = found.over_seeds(found.wins("error", 3, 5))
    assert auc.value == pytest.approx(stats.mannwhitneyu(falls, controls).statistic / 900)
    assert auc.ci[0] < 0.5 < auc.ci[1]


def test_variance_components_are_statsmodels():
    import pandas as pd
    from statsmodels.formula.api import ols
    from statsmodels.stats.anova import anova_lm

    rng = np.random.default_rng(0)
    grid = rng.normal(size=(8, 1)) + rng.normal(size=(1, 32)) + rng.normal(0, 2, (8, 32))
    long = pd.DataFrame(grid).stack().rename_axis(["data", "seed"]).reset_index(name="y")
    table = anova_lm(ols("y ~ C(data) + C(seed)", long).fit())
    of_set, of_seed, rest = table["mean_sq"]
    parts = np.array([(of_set - rest) / 32, (of_seed - rest) / 8, rest])
    found = training_sets.variance_components(grid)
    assert [one.share.value for one in found] == pytest.approx(parts[:2] / parts.sum())
    assert [one.p for one in found] == pytest.approx(table["PR(>F)"][:2])


def test_a_tree_of_the_cuts_correlates_with_them_and_another_does_not(monkeypatch):
    monkeypatch.setattr(limits, "PERMUTATIONS", 199)
    shares, others = np.random.default_rng(0).random((2, 16))
    linkage = hierarchy.linkage(shares[:, None], "average")
    correlation, p = limits.tree_correlation(linkage, shares)
    assert correlation > 0.7 and p < 0.02 and limits.tree_correlation(linkage, others)[1] > 0.05


class Small(Scale):
    """Each ensemble with the settings of the tests' own, whose runs it reuses."""

    def runs(self, ensemble):
        runs = ensemble.quick
        arms = dict(list(runs.arms.items())[:2])
        return replace(runs, seeds=8 if not arms and not runs.vary else 2, options=RETREATING, arms=arms)


@pytest.mark.parametrize(
    ("study", "table", "rows"),
    [(optimizers, "arms", 2), (limits, "cuts", 6), (foresight, "scores", 20), (training_sets, "by_set", 3)],
    ids=lambda value: getattr(value, "__name__", "").rpartition(".")[2],
)
def test_each_study_reads_a_real_store(trained_store, monkeypatch, study, table, rows):
    monkeypatch.setattr(limits, "PERMUTATIONS", 19)
    found = study.STUDY.read(Lab(open_store(trained_store), Small("quick"), 1, None))
    assert len(found.tables[table]) == rows and 2 <= len(found.sentences) <= 6
    assert found.figures and all(draw().axes for draw in found.figures.values())
    assert "nan" not in " ".join(found.sentences).split()


def test_the_trees_leaves_carry_their_own_replicas_cuts(trained_store, monkeypatch):
    monkeypatch.setattr(limits, "PERMUTATIONS", 19)
    monkeypatch.setattr(limits, "class_of", lambda *_: "retreat")  # Too few of the eight end there.
    every = pgmech.geometry("small", store=trained_store)
    readings = pgmech.probe("errors", "small", store=trained_store).readings
    marked = {one.seed: replace(one.result, cut=one.seed % 5) for one in readings}
    lab = Lab(open_store(trained_store), Small("quick"), 1, None)
    lab.geometry = lambda *_, **__: every
    fit = limits._tree(lab, limits.PLAIN, marked)
    [found] = every.sets
    seeds = found.seeds[found.tree.members][hierarchy.leaves_list(found.tree.linkage)]
    assert fit.cuts == (seeds % 5).tolist() and "rank correlation" in limits._of_trees(
        [limits.Limits(lab.cell(limits.PLAIN), {}, fit)]
    )
