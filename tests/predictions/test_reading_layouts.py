"""A file for each seed, long tables, MATLAB's files, and the authors' histories and weights."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from pytest import approx
from scipy.io import savemat
from scipy.special import softmax
from synthetic import classifiers

import pgmech
from pgmech.data import named_inputs
from pgmech.errors import UsageError
from pgmech.models.build import build_model
from pgmech.spec import Spec

LOGITS, LABELS = classifiers(3, count=3)
P, ANSWERS = softmax(LOGITS, -1), LOGITS.argmax(-1)
SEEDS, WORDS, GROUPS = [2, 10, 11], np.array(["ant", "bee", "cat"]), np.repeat(["far away", "near"], 15)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()


def geometry(*subjects, **options):
    return pgmech.geometry(*subjects, bootstrap=0, permutations=0, **options)


def assert_reads_as(found, **arrays):
    expected = geometry(**{"labels": LABELS} | arrays)
    assert found.reading == expected.reading
    np.testing.assert_allclose(found.decomposition.raw, expected.decomposition.raw, rtol=0, atol=1e-12)
    assert (found.m, found.bit_acc) == approx((expected.m, expected.bit_acc), abs=1e-12)


def write_seeds(name, write, outputs):
    for seed, one in zip(SEEDS, outputs, strict=True):
        path = Path("runs", name.format(seed))
        path.parent.mkdir(exist_ok=True)
        write(path, one)


def as_csv(columns=None, **options):
    return lambda path, values: pd.DataFrame(values, columns=columns).to_csv(path, **options)


def with_title(path, values):
    body = pd.DataFrame(values, columns=["p0", "p1", "p2"]).to_csv(index=False)
    path.write_text(f"Résultats,,\nExported,2024,\n,,\n{body},,\n\n", "cp1252")


@pytest.mark.parametrize(
    ("name", "write", "outputs"),
    [
        ("seed{}.npy", np.save, "probabilities"),
        ("seed{}/test.npz", lambda path, p: np.savez(path, probabilities=p, labels=LABELS, loss=1), None),
        (
            "v2_run{}.pt",
            lambda path, p: torch.save(torch.tensor(p, requires_grad=True), path),
            "probabilities",
        ),
        (
            "{}.safetensors",
            lambda path, p: safetensors.torch.save_file({"x": torch.tensor(p)}, path),
            "probabilities",
        ),
        ("{}.mat", lambda path, p: savemat(path, {"probabilities": p}), None),
        ("{}.csv", np.savetxt, "probabilities"),
        ("{}.csv", as_csv(), "probabilities"),
        ("{}.csv", as_csv(index=False), "probabilities"),
        ("{}.csv", as_csv(header=False), "probabilities"),
        ("{}.csv", as_csv(["p0", "p1", "p2"], sep=";", decimal=",", encoding="utf-8-sig"), None),
        ("{}.csv", as_csv(["b", "a", "c"], decimal=",", index=False), "probabilities"),
        ("{}.csv", lambda path, p: as_csv(["Prob_10", "Prob_9", "Prob_8"])(path, p[:, ::-1]), None),
        ("{}.tsv", as_csv(sep="\t", encoding="utf-16", index=False, header=False), "probabilities"),
        ("{}.csv", with_title, None),
    ],
)
def test_a_folder_with_a_file_for_each_seed(name, write, outputs):
    write_seeds(name, write, P)
    pd.Series(LABELS).to_csv("runs/labels.csv", index=False)  # Its header is 0.
    found = geometry("runs", labels="runs/labels.csv", outputs=outputs)
    assert_reads_as(found, probabilities=P)
    assert (found.seeds.tolist(), found.warnings) == (SEEDS, [])


@pytest.mark.parametrize("options", [{}, {"index": False}, {"index": False, "header": False}])
@pytest.mark.parametrize("spelling", [WORDS, np.array([1, 2, 3])])
def test_predictions_labels_and_groups_as_text(options, spelling):
    write_seeds("{}.csv", as_csv(["answer"], **options), spelling[ANSWERS])
    as_csv(["gold"], **options)("labels.csv", spelling[LABELS])
    as_csv(["kind"], **options)("groups.csv", GROUPS)
    found = geometry("runs/*.csv", labels="labels.csv", groups="groups.csv", outputs="predictions")
    assert_reads_as(found, predictions=ANSWERS)
    assert [(row.group, row.n_inputs) for row in found.by_group] == [("far away", 15), ("near", 15)]


def test_columns_that_are_named_after_the_classes_keep_their_meaning():
    write_seeds("{}.csv", as_csv(["Cat", "Ant", "Bee"]), LOGITS[..., [2, 0, 1]])
    assert_reads_as(geometry("runs", labels=WORDS[LABELS], outputs="logits"), logits=LOGITS)


def test_the_command_takes_files_labels_and_groups(cli):
    write_seeds("seed{}.npy", np.save, np.log(P))
    np.savez("about.npz", labels=LABELS, groups=GROUPS)
    flags = ["--labels=about.npz", "--groups=about.npz", "--outputs=log-probabilities", "--json"]
    found = cli("geometry", *map(str, Path("runs").iterdir()), *flags).json
    assert found["reading"] == "3 replicas, 30 inputs, 3 classes, log-probabilities"
    assert (found["n_classes"], found["seeds"]) == (3, SEEDS)
    assert found["by_group"][1]["bit_acc"] == approx(np.mean((ANSWERS == LABELS)[:, 15:]))


def test_one_array_of_all_seeds():
    np.save("all.npy", LOGITS)
    as_csv(["animal"], index=False)("labels.csv", WORDS[LABELS])
    found = geometry("all.npy", labels="labels.csv", outputs="logits")
    assert_reads_as(found, logits=LOGITS)
    assert "The first row is read as a header in labels.csv." in found.notes


def test_a_first_row_that_may_be_a_header_is_refused_until_the_labels_have_a_name():
    write_seeds("{}.csv", as_csv(index=False), ANSWERS)
    as_csv(index=False)("labels.csv", LABELS)
    with pytest.raises(UsageError, match="Every file begins with 0"):
        geometry("runs", labels="labels.csv", outputs="predictions")
    as_csv(["label"], index=False)("labels.csv", LABELS)
    assert_reads_as(geometry("runs", labels="labels.csv", outputs="predictions"), predictions=ANSWERS)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("seed11.csv", lambda path: as_csv()(path, P[2, 1:]), "seed11.csv has 29 rows"),
        ("seed11.csv", lambda path: as_csv()(path, P[2, :, :2]), "Every seed needs the same"),
        ("seed11.csv", lambda path: pd.DataFrame(P[2])[::-1].to_csv(path), "their order"),
        ("seed11.csv", lambda path: pd.DataFrame(P[2]).assign(label=1).to_csv(path), "labels of its own"),
        ("seed11.csv", lambda path: path.write_text("a,b\n.5,.5\n.5,\n"), "line 3 has no value"),
        ("seed11.csv", lambda path: path.write_text("a,b\n.5,.5\n.5,50%\n.5,.5\n"), "line 3 has '50%'"),
        ("seed11.csv", lambda path: path.write_text("0,25\n0,75\n"), "decimal commas"),
        ("seed11.csv", lambda path: path.write_text("\n"), "is empty"),
        ("scores.csv", lambda path: path.write_text("1\n"), "several kinds of file"),
    ],
)
def test_a_seed_that_does_not_fit(name, write, message):
    write_seeds("seed{}.csv", as_csv(), P)
    write(Path("runs", name))
    with pytest.raises(UsageError, match=message):
        geometry("runs", labels=LABELS, outputs="probabilities")


def test_what_files_hold_is_not_guessed_and_no_pickle_runs():
    write_seeds("{}.npy", np.save, P)
    with pytest.raises(UsageError, match="--outputs"):
        geometry("runs", labels=LABELS)
    with pytest.raises(UsageError, match="add --labels"):
        geometry("runs/2.npy")
    with pytest.raises(UsageError, match="named twice"):
        geometry("runs", "runs/2.npy", labels=LABELS, outputs="probabilities")
    torch.save({"logits": Trap()}, "a.pt")
    np.save("a.npy", np.array([Trap()]))
    for name in ("a.pt", "a.npy"):
        with pytest.raises(UsageError, match="pickled"):
            geometry(name, labels=LABELS, outputs="logits")
    assert not Path("sprung").exists()


def long_table(labels=LABELS, **columns):
    index = pd.MultiIndex.from_product([SEEDS, range(len(labels))], names=["seed", "input"])
    values = {name: np.ravel(value) for name, value in columns.items()}
    return pd.DataFrame({"label": np.tile(labels, 3), **values}, index).reset_index()


@pytest.mark.parametrize("name", ["long.csv", "long.parquet"])
def test_a_long_table(name):
    logits, labels = classifiers(12, count=3)
    p, groups = softmax(logits, -1), np.tile(GROUPS, 3)
    columns = {f"p{k}": p[..., k] for k in sorted(range(12), key=str)}
    last = long_table(labels, **columns, prediction=p.argmax(-1), topic=groups).assign(epoch=20)
    table = pd.concat([last.assign(epoch=10, p0=0.0), last]).sample(frac=1, random_state=0)
    table.to_csv(name) if name.endswith(".csv") else table.to_parquet(name)
    found = geometry(name, where={"epoch": "2e1"}, group_by="topic")
    assert_reads_as(found, labels=labels, probabilities=p)
    assert found.seeds.tolist() == SEEDS
    assert found.by_group[0].bit_acc == approx(np.mean((p.argmax(-1) == labels)[:, :15]))
    hard = geometry(name, where={"epoch": 20}, outputs="predictions")
    assert_reads_as(hard, labels=labels, predictions=p.argmax(-1))
    with pytest.raises(UsageError, match="Choose one, as in --where epoch="):
        geometry(name)
    with pytest.raises(UsageError, match="no row has epoch=30"):
        geometry(name, where={"epoch": 30})


def test_a_long_table_with_positions():
    logits, labels = classifiers(3, count=3, shape=(10, 3))
    table = long_table(labels.ravel(), prediction=logits.argmax(-1))
    table.assign(input=table["input"] // 3, position=table["input"] % 3)[::-1].to_csv("long.csv", index=False)
    assert_reads_as(geometry("long.csv"), labels=labels, predictions=logits.argmax(-1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(index=34), "no row for seed 10, input 4"),
        (lambda table: table[:0], "has no rows of data"),
        (lambda table: table[:-1], "no row for seed 11, input 29"),
        (lambda table: table.assign(label=table.index % 4), "lines 2, 32 give input 0 different labels"),
        (lambda table: table.assign(prediction=table["prediction"].mask(table.index == 3)), "line 5 has no"),
        (lambda table: table.assign(probability=0.9), "can be read in several ways"),
        (lambda table: table.drop(columns="seed"), "needs the columns seed"),
    ],
)
def test_a_long_table_that_does_not_fit(change, message):
    change(long_table(prediction=ANSWERS)).to_csv("long.csv", index=False)
    with pytest.raises(UsageError, match=message):
        geometry("long.csv")


def test_a_matlab_file():
    savemat(
        "a.mat", {"labels": LABELS + 1.0, "logits": LOGITS, "seeds": SEEDS, "groups": GROUPS.astype(object)}
    )
    found = geometry("a.mat")
    assert_reads_as(found, logits=LOGITS)
    assert (found.seeds.tolist(), found.by_group[0].group) == (SEEDS, "far away")


def test_groups_that_do_not_fit_leave_a_file_readable():
    np.savez("a.npz", labels=LABELS, logits=LOGITS, predictions=ANSWERS, groups=[1, 2], topic=GROUPS)
    assert "`groups` is ignored" in geometry("a.npz").warnings[0]
    assert len(geometry("a.npz", group_by="topic").by_group) == 2
    pd.Series(GROUPS, name="group")[::-1].to_csv("groups.csv")
    with pytest.raises(UsageError, match="out of their order"):
        geometry("a.npz", groups="groups.csv")


def test_the_authors_output_history():
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(20, 4))
    logits = np.multiply.outer([[0, 9, 0], [0, 9, 9], [0, 0, 0]], 2 * bits - 1) + rng.normal(
        size=(3, 3, 20, 4)
    )
    np.savez("xhat_history.npz", xhat=np.tanh(logits / 2), yspin=2 * bits - 1, seeds=SEEDS)
    found = geometry("xhat_history.npz", epoch=2)
    assert found.m == approx(geometry(truth=bits, logits=logits[:, 1]).m)
    assert (found.epoch, found.classes["stable"]) == (2, 2)
    assert geometry("xhat_history.npz", endpoint_class="retreat").seeds.tolist() == [2]
    with pytest.raises(UsageError, match="from 1 to 3"):
        geometry("xhat_history.npz", epoch=4)


def test_the_authors_small_data_folder():
    specs = [Spec(length=6, train_size=9, depth=1, heads=2, init_seed=seed) for seed in SEEDS]
    models, task, inputs = list(map(build_model, specs)), specs[0].problem, named_inputs(specs[0], "heldout")
    write_seeds("seed{}/model.pt", lambda path, model: torch.save(model.state_dict(), path), models)
    metrics = json.dumps({"config": {"L": 6, "N": 9, "heads": 2}, "train_seed": 12345})
    write_seeds("seed{}/metrics.json", Path.write_text, [metrics] * 3)
    Path("runs/seed11/model.pt").unlink()
    found = geometry("runs", inputs="heldout", group_by="ones")
    logits = [model(torch.tensor(task.encode(inputs))) for model in models[:2]]
    assert_reads_as(found, labels=task.targets(inputs), logits=logits)
    assert "Left out (no model.pt): seeds 11." in found.notes
    assert (found.n_unseen_inputs, found.memorization.n_bits) == (len(inputs), 5)
    assert [row.n_inputs for row in found.by_group] == np.unique(inputs.sum(1), return_counts=True)[
        1
    ].tolist()
