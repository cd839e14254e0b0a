import numpy as np
import pandas as pd
import pytest
import torch
from common import RETREATING, flags, mlflow_runs
from scipy import optimize, stats

import pgmech
from pgmech.analyses.crossover.report import half_way, lag_findings
from pgmech.analyses.learning_curves import (
    ScanRun,
    fit_row,
    lag_of,
    learning_curve,
    learning_probability,
    probability_figure,
)
from pgmech.analyses.selection import select_cells
from pgmech.data import named_inputs
from pgmech.models.build import build_model
from pgmech.stats.estimate import Undefined
from pgmech.stats.logistic import fit_logistic
from pgmech.store.client import open_store
from pgmech.training.history import blank_history

SIZES = np.array([256, 512, 768, 1024, 1536, 2048, 4096])


def simulated(rng, seeds=20, *, shared=False):
    """Each run has a logistic threshold in ln N: its own, or with `shared` mostly its seed's."""
    sizes, labels = np.tile(SIZES, seeds), np.repeat(np.arange(seeds), len(SIZES))
    noise = rng.logistic(size=len(sizes))
    if shared:
        noise = np.where(rng.random(len(sizes)) < 0.9, rng.logistic(size=seeds)[labels], noise)
    return sizes, np.log(sizes / 1000) > 0.4 * noise, labels


def log_likelihood(sizes, success, n_c, w):
    return stats.bernoulli.logpmf(success, 1 / (1 + (sizes / n_c) ** (-1 / w))).sum()


def test_the_fit_maximizes_eq_16_and_its_intervals_end_on_the_profile():
    sizes, success, seeds = simulated(np.random.default_rng(0), shared=True)
    fit = fit_logistic(sizes, success, seeds)

    def unstretched(value, ends):
        return value * (np.array(ends) / value) ** fit.inflation**-0.5

    best = optimize.minimize(
        lambda p: -log_likelihood(sizes, success, *np.exp(p)), [7, -1], method="Nelder-Mead", tol=1e-9
    )
    np.testing.assert_allclose([fit.n_c, fit.w], np.exp(best.x), rtol=1e-5)
    assert fit.probability(fit.n_c) == 0.5
    for end in unstretched(fit.n_c, fit.n_c_ci):
        profile = max(log_likelihood(sizes, success, end, w) for w in np.geomspace(0.15, 0.9, 150))
        assert 2 * (-best.fun - profile) == pytest.approx(3.841, abs=0.01)
    for end in unstretched(fit.w, fit.w_ci):
        profile = max(log_likelihood(sizes, success, n_c, end) for n_c in np.geomspace(600, 1600, 150))
        assert 2 * (-best.fun - profile) == pytest.approx(3.841, abs=0.01)


def test_copies_of_a_seeds_runs_add_nothing_and_one_seed_gives_no_interval():
    sizes, success, seeds = simulated(np.random.default_rng(1), 6, shared=True)
    once, often = (fit_logistic(*np.tile([sizes, success, seeds], copies)) for copies in (1, 9))
    assert often.inflation == pytest.approx(9 * once.inflation)
    assert often.n_c_ci == pytest.approx(once.n_c_ci, rel=0.1)
    lone = fit_logistic(sizes, success, np.zeros(len(sizes)))
    assert (lone.n_c, lone.n_c_ci, lone.w_ci) == (once.n_c, (None, None), (None, None))


@pytest.mark.parametrize(
    ("successes", "seeds", "bounds", "words", "legend"),
    [
        ([0, 1, 1, 4], 10, (32, None), "N_c above 32,", "$N_c$ > 32"),
        ([6, 9, 9, 10], 10, (None, 16), "N_c below 16,", "$N_c$ < 16"),
        ([0, 0, 5, 5], 5, (16, 32), "N_c above 16 and below 32,", "16 < $N_c$ < 32"),
        ([0, 0, 0, 0], 4, (None, None), "can't tell", "$N_c$ not found"),  # 1 time in 16 at a chance of ½.
    ],
)
def test_a_size_that_the_scan_does_not_show_gives_way_to_bounds(successes, seeds, bounds, words, legend):
    outcomes = [(8 << size, seed, seed < successes[size]) for size, seed in np.ndindex(4, seeds)]
    curve = learning_probability("scan", outcomes, "test", 12)
    assert (curve.fit, curve.n_c_ci, fit_row(curve)["n_c"]) == (None, bounds, None)
    assert words in half_way(curve)
    assert probability_figure([curve]).axes[0].get_legend_handles_labels()[1] == [f"scan: {legend}"]


def test_a_lag_that_is_sure_but_tiny_is_called_negligible():
    crossings = [(seed, 101 + seed / 10, 100) for seed in range(5)]
    assert "nearly together" in next(lag_findings(lag_of(crossings)))
    assert "after the training set" in next(lag_findings(lag_of(np.subtract(crossings, (0, 95, 95)))))


@pytest.mark.parametrize(
    ("sizes", "success", "reason"),
    [
        ([], [], "no run to fit"),
        ([8, 16], [1, 1], "every run succeeds, even at N = 8"),
        ([8, 16], [0, 0], "no run succeeds, even at N = 16"),
        ([8, 8], [0, 1], "two sizes"),
        ([8, 16, 32, 64], [0, 0, 1, 1], "above N = 16 and none succeeds below 32"),
        ([8, 16, 16, 64], [0, 0, 1, 1], "no maximum"),
        ([8, 16, 32, 64], [1, 0, 1, 0], "does not become more likely"),
        ([8, 8, 16, 16], [1, 0, 1, 0], "does not become more likely"),
    ],
)
def test_data_without_a_crossover_give_a_reason(sizes, success, reason):
    with pytest.raises(Undefined, match=reason):
        fit_logistic(sizes, success, range(len(sizes)))


def test_a_weak_trend_leaves_the_interval_open():
    fit = fit_logistic([8, 8, 8, 16, 16, 16], [0, 0, 1, 0, 1, 1], range(6))
    assert fit.n_c == pytest.approx(128**0.5)
    assert (fit.n_c_ci, fit.w_ci[1]) == ((None, None), None)


def test_the_lag_and_appendix_b_by_brute_force():
    rng, runs = np.random.default_rng(2), []
    for size, seed in np.ndindex(3, 5):
        history = blank_history(4, 12)
        history["update"], history["bit_acc"] = np.arange(1, 13), rng.uniform(0.5, 1, 12)
        history["block_acc"], history["train_block_acc"] = rng.uniform(0, 0.9, (2, 12))
        runs.append(ScanRun(8 << size, seed, history, history["update"] / 1))
    curve = learning_curve("made up", runs, "test", 4, 0.8)
    table = pd.concat(
        pd.DataFrame({"n": r.size, "seed": r.seed, "t": r.epochs, "x": r.history["bit_acc"] ** 4}).assign(
            y=r.history["block_acc"], train=r.history["train_block_acc"]
        )
        for r in runs
    ).reset_index()
    test, train = (table[table[name] >= 0.8].groupby(["n", "seed"])["t"].min() for name in ("y", "train"))
    assert [point.successes for point in curve.points] == test.groupby("n").size().tolist()
    assert (curve.lag.runs, curve.lag.mean.value) == pytest.approx(
        ((test - train).count(), (test - train).mean())
    )

    def statistics(rows):
        centred = rows[["x", "y"]] - rows.groupby(["n", "t"])[["x", "y"]].transform("mean")
        gap = rows["y"] - rows["x"]
        return rows["x"].corr(rows["y"]), centred["x"].corr(centred["y"]), gap.mean(), gap.abs().mean()

    errors = 2 * np.std([statistics(table[table["seed"] != seed]) for seed in range(5)], 0)
    found = curve.bit_block.estimates.values()
    np.testing.assert_allclose(
        [(one.value, one.se) for one in found], np.transpose([statistics(table), errors])
    )
    assert learning_curve("made up", runs, "unseen", 4, 0.8).no_fit == "there is no run to fit"


def test_the_command_trains_a_scan_and_counts_both_kinds_of_success(cli, store, tmp_path):
    words = ["scan", "--sizes", "6,24", "--seeds", "0-2", "--jobs", 1, *flags(train_size=None, epochs=25)]
    found = cli("crossover", *words, "--store", store, "--json", "--out", "out").json
    cells = select_cells(open_store(store), "scan")
    assert [member.replica.spec.data_seed for member in cells[0].members] == [12345, 12346, 12347]
    for curve, column in zip(found["curves"], ("block_acc", "heldout_block_acc"), strict=True):
        counts = [sum(one.history[column][1:].max() >= 0.8 for one in cell.members) for cell in cells]
        assert [point["successes"] for point in curve["points"]] == counts
        assert (curve["n_c"] is None) == ("fit" in curve["undefined"])
    distinct = [len(np.unique(named_inputs(one.replica.spec, "train"), axis=0)) for one in cells[1].members]
    assert found["curves"][0]["points"][1]["seen"] == pytest.approx(np.mean(distinct) / 16)
    assert {"fit.csv", "learning_probability.pdf", "bit_block.png"} <= {
        p.name for p in (tmp_path / "out").iterdir()
    }
    assert found["analysis_run_id"] in [run.info.run_id for run in mlflow_runs(store, "analyses")[1]]

    early = cli("crossover", "scan", "--epoch", 1, "--store", store)
    assert "no run succeeds, even at N = 24" in " ".join(early.out.split())
    assert "training sets of their own" in cli("crossover", "scan", "--tail", "--store", store).err


class RandomLabels(pgmech.Task):
    """256 inputs with no rule to learn."""

    def sample(self, count, rng):
        table, rows = np.random.default_rng(0).normal(size=(256, 33)), rng.integers(256, size=count)
        return table[rows, 1:], (table[rows, 0] > 0).astype(int)


def test_recalling_the_training_set_is_not_taken_for_learning(store):
    pgmech.register_task("random-labels")(RandomLabels)
    settings = {"task": "random-labels", "model": "mlp", "lr": 0.02, "batch_size": 100, "epochs": 15}
    found = pgmech.crossover("x", sizes=[300], seeds=0, reach=0.75, jobs=1, store=store, **settings)
    assert [curve.points[0].successes for curve in found.curves] == [1, 0]
    assert "on unseen inputs" in found.report.findings[0] and "no run succeeds" in found.report.findings[0]
    said = pgmech.dynamics("x", replicas=0, reach=0.75, store=store).report.findings
    assert said[0].startswith("0 of 1 replica reached a held-out block accuracy of 0.75")


def test_the_tail_crossover_matches_the_stock_model(store):
    options = {
        name: value
        for name, value in RETREATING.items()
        if name not in ("train_size", "epochs", "eval_inputs")
    }
    result = pgmech.crossover(
        "tail", sizes=[10], seeds="0-2", tail=True, updates=30, jobs=1, store=store, **options
    )
    [row], [cell] = result.report.values["tail"], select_cells(open_store(store), "tail")

    def aligned(name):
        inputs, task = named_inputs(cell.spec, name), cell.spec.problem
        models = [build_model(cell.spec, one.replica.state(30).weights) for one in cell.members]
        logits = np.stack([model(torch.from_numpy(task.encode(inputs))).detach() for model in models])
        return (-np.tanh(logits / 2) * task.truth(inputs))[:, :, 4:]

    held, seen = aligned("heldout"), aligned("train")
    pairs = [(held[a] * held[b]).mean() for a, b in ((1, 2), (0, 2), (0, 1))]
    expected = {
        "m": held.mean(),
        "q_cross": np.mean(pairs),
        "q_cross_se": 2**0.5 * np.std(pairs),
        "bit_acc": (held > 0).mean(),
        "train_bit_acc": (seen > 0).mean(),
        "train_q_self": (seen**2).mean(),
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert result.tail[0].unseen["q_cross"].se == row["q_cross_se"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name an ensemble"),
        (["a", "b", "--sizes", "8"], "at most one name"),
        (["small", "--lr", "0.1"], "--lr is for training a scan"),
        (["small", "--reach", "2"], "--reach must be"),
        (["small", "--reach", "0.9", "--tail"], "no effect"),
        (["small", "--epoch", "peak"], "select the runs by their success"),
        (["small"], "does not vary --train-size"),
        (["--sizes", "8,x"], "not a value for --train-size"),
    ],
)
def test_wrong_calls(cli, trained_store_template, arguments, message):
    result = cli("crossover", *arguments, "--store", trained_store_template)
    assert (result.code, message in result.err) == (2, True), result.err
