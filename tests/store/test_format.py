"""A store that format 1 wrote must open, whole, in every later version. Never write the samples again."""

import hashlib
import json
import tarfile
from pathlib import Path

import pytest
from common import flags, mlflow_runs

import pgmech
from pgmech.plugins import registry
from pgmech.plugins.loading import load
from pgmech.runner.branches import branch_spec
from pgmech.runner.request import make_requests
from pgmech.settings import completed
from pgmech.store import format1

DATA = Path(__file__).parent / "data"
RUN = "b6023b4aef0e4e9280e5a4cdd4b8f6f0"
DIGEST = "fa12f6f1035e0177cf3d45e702a7b5cf"
SPEC = {"length": 5, "depth": 2, "train_size": 24, "batch_size": 4, "eval_inputs": "all"}
SPEC |= {"lr": 0.007, "beta1": 0.5, "beta2": 0.9, "weight_decay": 0.5}


def test_a_store_of_format_1(tmp_path, cli):
    with tarfile.open(DATA / "store-format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    store = tmp_path / "store"

    run = pgmech.show(RUN, store=store)
    assert (run.epochs, run.endpoint_class, run.weights_digest) == (40, "recovery", DIGEST)
    [event] = pgmech.events("sample", store=store).events.itertuples()
    assert (event.retreat_epoch, event.recovery_epoch, event.depth) == (33, 37, 0.5)
    assert len(mlflow_runs(store, "events")[1]) == 1
    assert pgmech.probe("gradient", RUN, 40, store=store).result.grad_norm == pytest.approx(7.651181)
    assert pgmech.export("sample", tmp_path / "p.npz", store=store).values["n_replicas"] == 1

    # Its spec still finds it, and an epoch that it did not store still replays.
    assert (
        cli("train", *flags(SPEC, epochs=40, keep="last"), "--store", store, "--json").json["run_id"] == RUN
    )
    assert pgmech.export(RUN, tmp_path / "m.pt", epoch="retreat", store=store).values["epoch"] == 33


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def without_sketches(stored):
    """As JSON, without what depends on the processor's rounding."""
    if stored.get("seal"):
        stored["seal"] = {k: v for k, v in stored["seal"].items() if k not in ("behaviour", "sketches")}
    return json.dumps(stored)


def test_specs_keep_their_keys_stored_forms_and_names():
    load(str(DATA / "plugins_format_1.py"))
    specs = []
    for line in (DATA / "specs-format-1.jsonl").read_text().splitlines():
        case = json.loads(line)
        settings, vary, own_data = case["settings"], case["vary"], case["own_data"]
        [request] = make_requests([case["seed"]], settings, own_data)
        [first] = make_requests([0], settings | {name: values[0] for name, values in vary.items()}, own_data)
        spec, branch = request.spec, branch_spec(request.spec, 10, 50, case["branch"])
        assert case["expected"] == {
            "name": request.name,
            "key": spec.key,
            "stored": digest(without_sketches(format1.spec_to_dict(spec))),
            "listed": digest(without_sketches(format1.spec_changes(spec))),
            "parameters": digest(repr(format1.parameters(spec))),
            "ensemble": format1.ensemble_name(
                first.spec, varied=vary, own_data=own_data, given=completed(settings)
            ),
            "branch_name": format1.branch_suffix(branch),
            "branch_key": branch.key,
        }, settings
        specs += [(spec, format1.spec_changes(spec)), (branch, format1.spec_to_dict(branch))]

    for plugin in registry.users_plugins():  # A store opens without them.
        del registry._registered[plugin.kind, plugin.name]
    for spec, stored in specs:
        read = format1.spec_from_dict(json.loads(json.dumps(stored)))
        assert (read, hash(read), read.key) == (spec, hash(spec), spec.key)
