"""A user's task, model and probe, through the commands and against a real store."""

import json
import shutil
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from common import assert_tidy, mlflow_runs
from processes import result_of, started, wait_for
from torch.nn import functional as F

import pgmech
from pgmech.data import named_examples
from pgmech.plugins import registry
from pgmech.plugins.loading import load
from pgmech.runner.request import make_request
from pgmech.training.batches import Batches
from pgmech.training.replica import advance
from pgmech.training.state import initial_state
from pgmech.training.torch_engine import update_seed


@pytest.fixture
def mine(tmp_path):
    path = shutil.copy(Path(__file__).with_name("mine.py"), tmp_path)
    load(path)
    return Path(path)


@pytest.fixture
def other(tmp_path, empty_store_template):
    """A second store, to copy into."""
    return shutil.copytree(empty_store_template, tmp_path / "other")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    load(str(path))


def forget():
    for plugin in registry.users_plugins():
        del registry._registered[plugin.kind, plugin.name]


def undisturbed(seed, epochs):
    request = make_request(seed, task="thirds", epochs=epochs)
    return advance(request.spec, initial_state(request.spec), request.budget)[0]


def test_training_equals_a_stock_loop(mine):
    spec = make_request(3, task="thirds", dtype="float64", weight_decay=0.1).spec
    state, history = advance(spec, initial_state(spec), 12)

    torch.manual_seed(spec.init_seed)
    model = spec.plugin("model").code(spec.shape).double()
    free = [one for one in model.parameters() if one.requires_grad]
    optimizer, batches = torch.optim.AdamW(free, 0.05, weight_decay=0.1), Batches(spec)
    for update in range(12):
        torch.manual_seed(update_seed(spec, update))
        optimizer.zero_grad()
        batch = batches[update]
        F.cross_entropy(model(torch.tensor(batch.inputs)), torch.tensor(batch.labels[:, 0])).backward()
        optimizer.step()

    # The bias before BatchNorm has a gradient of rounding errors alone, which Adam blows up to about 1e-9.
    np.testing.assert_allclose(state.weights, torch.cat([one.detach().ravel() for one in free]), atol=1e-7)
    assert len(state.buffers) == 5
    for name, value in state.buffers.items():
        np.testing.assert_allclose(value, model.state_dict()[name], atol=1e-7)
    examples = named_examples(spec, "eval")
    logits, labels = model.eval()(torch.tensor(examples.inputs)), torch.tensor(examples.labels[:, 0])
    assert history["loss"][-1] == pytest.approx(F.cross_entropy(logits, labels).item())
    assert history["block_acc"][-1] == (logits.argmax(1) == labels).double().mean()


@pytest.mark.slow
@pytest.mark.usefixtures("mirrored")
def test_a_killed_run_resumes_extends_and_replays(mine, store):
    command = ["train", "--plugin", mine, "--task", "thirds", "--keep", "last", "--store", store, "--json"]
    with started("pgmech", *command, "--epochs", 900) as process:
        wait_for(lambda: list(store.rglob("resume.safetensors")) or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
    [(run_id, done)] = pgmech.runs(store=store)[["run_id", "epochs"]].to_numpy()
    epochs = int(done) + 20

    for more in (0, 5):
        run = pgmech.train(task="thirds", keep="last", epochs=epochs + more, eval_every="epoch", store=store)
        assert run.run_id == run_id
    request = make_request(0, task="thirds", epochs=epochs + 5)
    assert run.weights_digest == advance(request.spec, initial_state(request.spec), request.budget)[0].digest
    assert 3 not in run.stored_epochs
    replayed = pgmech.load_model(run, 3, store=store).state_dict()
    np.testing.assert_array_equal(replayed["3.running_var"], undisturbed(0, 3).buffers["3.running_var"])
    assert_tidy(store, 1)


@pytest.mark.usefixtures("mirrored")
def test_a_sweep_goes_through_every_analysis(mine, cli, store, other, monkeypatch):
    monkeypatch.setenv("PGMECH_STORE", str(store))
    sweep = (
        "--task thirds --set task.size=3 --vary model.hidden=4,6 --seeds 0-2 --name s --epochs 30 --jobs 1"
    )
    result = cli("--plugin", mine, "ensemble", *sweep.split(), "--json")
    assert [row["model.hidden"] for row in result.json["replicas"]] == [4, 4, 4, 6, 6, 6]
    assert "torch engine, because the simd engine is for the Transformer only" in " ".join(
        result.json["notes"]
    )
    client, runs = mlflow_runs(store, "replicas")
    assert {(run.data.params["task.size"], "length" in run.data.params) for run in runs} == {("3", False)}
    assert "pgmech_plugin" not in json.dumps([run.data.tags for run in runs])

    events = cli("events", "s", "--json").json["events"]
    event, run = events[0]["event"], events[0]["run_id"]
    assert len(events) == len(mlflow_runs(store, "events")[1])
    for command in (
        f"zoom {event}",
        f"branch {run} --epoch last-high --horizon 2 --reshuffles 2 --jobs 1",
        *(f"probe {kind} {run}" for kind in ("gradient", "hessian", "ablation", "attribution", "lens")),
        "contrast s --probe weight-norm --set power=1 --jobs 1",
        "dynamics s --where model.hidden=4 --jobs 1",
        f"export {run} --out w.safetensors",
        "probe gradient w.safetensors",
        "export s --where model.hidden=4 --out p.npz",
        "geometry p.npz --group-by side --bootstrap 0",
        f"copy s --to {other.name}",
    ):
        result = cli(*command.split())
        assert result.code == 0, (command, result.err)
    assert cli("branch", run, "--epoch", 3, "--no-control", "--json").json["branches"][0]["equals_parent"]
    assert "needs inputs that are bits" in cli("probe", "walsh", run).err
    assert "BatchNorm" in cli("probe", "sharpness", run).err

    model = pgmech.load_model(run, 7)
    probed = cli("probe", "weight-norm", run, "--epoch", 7, "--power", 1, "--plugin", mine, "--json").json
    assert probed["norm"] == pytest.approx(sum(one.abs().sum().item() for one in model.parameters()))
    assert any(key.startswith("weight-norm.") for key in client.get_run(run).data.metrics)


def test_a_store_opens_without_its_plugin(mine, cli, store, other, monkeypatch):
    monkeypatch.setenv("PGMECH_STORE", str(store))
    run = pgmech.ensemble("0-2", task="thirds", name="e", epochs=30, jobs=1).replicas["run_id"][0]
    asked = [["runs"], ["show", run], ["events", "e"], ["events"]]
    asked.append(["geometry", "e", "--group-by", "side", "--bootstrap", 0])
    before = [cli(*words, "--json").json for words in asked]
    assert [row["group"] for row in before[-1]["by_group"]] == ["left", "right"]
    forget()
    mine.write_text("raise SystemExit('it ran')")

    assert [cli(*words, "--json").json for words in asked] == before
    dynamics = cli("dynamics", "e", "--jobs", 1, "--json")
    assert dynamics.json["cells"][0]["overlaps"] is None and "--plugin" in dynamics.err
    assert cli("copy", "e", "--to", other).code == cli("export", "e", "--out", "p.npz").code == 0
    for words in (["probe", "gradient", run], ["geometry", "e", "--epoch", 7], ["branch", run, "--epoch", 3]):
        result = cli(*words)
        assert result.code == 2 and "--plugin" in result.err, (words, result.err)
    assert len(pgmech.runs()) == 3
    exported = pgmech.geometry("p.npz", bootstrap=0).settings.thresholds
    assert (exported.reach, exported.fall) == (0.7, 0.6)


def test_a_sweep_over_a_tuple_and_scans_with_levels_of_their_own(store):

    @pgmech.register_model("layers")
    def layers(shape, sizes=(4, 4)):
        return torch.nn.Sequential(torch.nn.Linear(*shape.inputs, sum(sizes)), torch.nn.Linear(sum(sizes), 1))

    small = {"task": "surface-code", "model": "layers", "eval_inputs": "draws:64:1", "updates": 2, "jobs": 1}
    vary = {"model.sizes": [(4, 4), (4, 6)], "task.noise": [0.02, 0.15]}
    pgmech.ensemble(0, vary=vary, train_size=8, name="v", store=store, **small)
    assert len(pgmech.events("v", store=store).summary) == 4
    probed = pgmech.probe("gradient", "v", where={"model.sizes": "4,6"}, store=store)
    assert set(probed.report.data["by_layer"]["model.sizes"]) == {(4, 6)}
    scans = {"train_size": [8], "task.noise": [0.02, 0.15]}
    pgmech.ensemble(0, vary=scans, name="s", store=store, **small)
    with pytest.raises(pgmech.UsageError, match="different thresholds"):
        pgmech.crossover("s", store=store)


def test_an_edit_retrains_only_what_it_touches(mine, store):
    def trained():
        return pgmech.train(task="thirds", epochs=1, store=store)

    def norm():
        return pgmech.probe("weight-norm", first, store=store).readings[0]

    first = trained()
    assert first.name == "seed-0-thirds" and (norm().reused, norm().reused) == (False, True)
    was = norm().result.norm
    edit(mine, '"norm": float(', '"norm": 2 * float(')
    edit(mine, "        inputs = rng", "        # A comment.\n\n        inputs = rng")
    assert trained().run_id == first.run_id and norm().result.norm == 2 * was

    runs = {first.run_id: first.name}
    pgmech.ensemble(0, task="thirds", epochs=1, name="e", store=store)
    for old, new in [
        ("DROPOUT = 0.2", "DROPOUT = 0.3"),
        ("nn.ReLU()", "nn.Tanh()"),
        ("-0.5, 0.5", "-0.4, 0.5"),
    ]:
        edit(mine, old, new)
        run = trained()
        assert run.run_id not in runs and run.name not in runs.values()
        runs[run.run_id] = run.name
        with pytest.raises(pgmech.UsageError, match="was edited since"):
            pgmech.load_model(first, 1, store=store)
    with pytest.raises(pgmech.UsageError, match="other code of its task; other code of its model"):
        pgmech.ensemble("0-1", task="thirds", epochs=1, name="e", store=store)


def test_a_changed_file_of_data_is_noticed(store, tmp_path):
    table = tmp_path / "table.npy"

    @pgmech.register_task("table")
    class Table(pgmech.Task):
        def sample(self, count, rng):
            rows = rng.integers(0, 50, count)
            return np.eye(50)[rows], np.load(table)[rows]

    labels, options = np.arange(50) % 2, {"task": "table", "model": "mlp", "epochs": 1, "store": store}
    np.save(table, labels)
    first = pgmech.train(**options)
    labels[17] ^= 1
    np.save(table, labels)
    assert pgmech.train(**options).run_id != first.run_id
    with pytest.raises(pgmech.UsageError, match="gives other data"):
        pgmech.probe("gradient", first, store=store)


@pytest.mark.slow
def test_a_notebooks_task_trains_in_workers_and_an_edited_cell_anew(mine, store, tmp_path):
    cell = mine.read_text()
    train = f"pgmech.ensemble('0-1', task='thirds', epochs=2, jobs=2, store={str(store)!r}).replicas"
    cells = [cell, f"first = {train}", cell.replace("sum(1))", "sum(1) * 2)"), f"second = {train}"]
    cells.append("print(*first['weights_digest'], *second['weights_digest'])")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=tmp_path)
    digests = notebook.cells[-1].outputs[0].text.split()
    assert digests[:2] == [undisturbed(seed, 2).digest for seed in (0, 1)] and len(set(digests)) == 4
    # The same source in a file is the same task.
    pgmech.ensemble("0-1", task="thirds", epochs=2, jobs=1, store=store)
    assert len(pgmech.runs(store=store)) == 4


@pytest.mark.slow
def test_plugins_come_from_the_environment_and_from_installed_packages(mine, tmp_path, monkeypatch):
    package = tmp_path / "site" / "theirs-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[pgmech.plugins]\ntheirs = theirs\n")
    (package.parent / "theirs.py").write_text(mine.read_text().replace('"thirds"', '"installed"'))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    monkeypatch.setenv("PGMECH_PLUGINS", str(mine))
    with started("pgmech", "tasks", "--json") as process:
        tasks = {row["name"]: row for row in result_of(process)["tasks"]}
    assert list(tasks) == [
        "prefix-parity",
        "modular-addition",
        "sparse-parity",
        "surface-code",
        "installed",
        "thirds",
    ]
    assert tasks["thirds"]["options"] == {"size": 4} and tasks["thirds"]["about"].startswith("Which third")
