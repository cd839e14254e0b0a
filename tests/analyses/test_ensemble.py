"""`ensemble` and `events` against a real store."""

import numpy as np
import pandas as pd
import pytest
from common import RETREATING, assert_tidy, expected_digest, flags, mlflow_runs

import pgmech
from pgmech.analyses.retreats import find_event
from pgmech.analyses.selection import run_member, select_cell, select_cells
from pgmech.epochs import is_number
from pgmech.errors import UsageError
from pgmech.observables.retreats import endpoint_class, find_retreats
from pgmech.store import client as store_client
from pgmech.store.client import Store


@pytest.fixture
def ensemble(cli, store):
    def call(seeds, *extra, **changes):
        options = flags(**{"epochs": 3, "name": "e", "jobs": 1} | changes)
        return cli("ensemble", "--seeds", seeds, "--store", store, "--json", *options, *extra)

    return call


def test_an_ensemble_is_reused_and_counted(cli, trained_store, mirrored):
    result = cli(
        "ensemble", "--seeds", "0-7", "--name", "small", "--store", trained_store, "--json", *flags()
    )
    assert "Reused 8 finished replicas" in result.err
    replicas = result.json["replicas"]
    assert [row["weights_digest"] for row in replicas] == [expected_digest(seed) for seed in range(8)]
    for name, count in result.json["classes"].items():
        assert count == sum(row["endpoint_class"] == name for row in replicas)
    for row in result.json["shares"]:
        p, n, z = row["share"], row["of"], 1.959964
        half = z * np.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
        wilson = (p + z * z / (2 * n) + np.array([-half, half])) / (1 + z * z / n)
        np.testing.assert_allclose(row["share_ci"], wilson, atol=1e-6)
    assert_tidy(trained_store, 8)
    assert len(mlflow_runs(trained_store, "analyses")[1]) == 1


def test_extending_and_refusing(ensemble, store, mirrored):
    first = ensemble("0-1").json
    more = ensemble("2", epochs=None).json
    assert more["replicas"][:2] == first["replicas"]
    assert [row["epochs"] for row in more["replicas"]] == [3, 3, 3]
    other = ensemble("0", name="other", epochs=5).json
    assert other["replicas"][0]["run_id"] == first["replicas"][0]["run_id"]
    assert select_cell(Store(store), "e").members[0].history["update"][-1] == 18
    assert pgmech.runs(ensemble="e", store=store)["block_acc"].tolist() == [
        r["block_acc"] for r in more["replicas"]
    ]
    longer = ensemble("0", epochs=4).json
    assert [row["weights_digest"] for row in longer["replicas"]] == [
        expected_digest(s, epochs=4) for s in range(3)
    ]
    assert_tidy(store, 3)
    assert pgmech.runs(store=store)["ensembles"].tolist() == ["e, other", "e", "e"]

    for refused, words in [
        (ensemble("0-1", lr=0.001), "--lr 0.007, not 0.001"),
        (ensemble("0-1", epochs=2), "4 epochs, not 2"),
        (ensemble("0-1", "--own-data", epochs=4), "--data-seed"),
        (ensemble("0-1", "--vary", "ffn=8,16"), "varies nothing, not --ffn"),
    ]:
        assert refused.code == 2
        assert words in refused.err

    pgmech.train(0, new=True, store=store, **RETREATING | {"epochs": 4})
    assert ensemble("0", epochs=4).json["replicas"] == longer["replicas"]


def test_a_sweep_goes_on_past_a_failing_cell(ensemble, cli, store, tmp_path):
    result = ensemble(
        "0-1", "--vary", "lr=7e-3,1e9", "--vary", "epochs=1,2", "--out", "out", lr=None, epochs=None
    )
    assert result.code == 1
    assert "4 replicas failed" in result.err
    assert len(pd.read_csv("out/replicas.csv")) == 4
    assert (tmp_path / "out" / "classes.pdf").read_bytes().startswith(b"%PDF")
    cells = select_cells(Store(store), "e", by=["epochs"])
    assert [cell.label for cell in cells[:2]] == ["e lr=0.007 epochs=1", "e lr=1000000000.0 epochs=1"]
    assert cells[1].left_out == {0: "failed", 1: "failed"}
    assert "Choose one" in cli("export", "e", "--out", "x.npz", "--store", store).err
    assert "There are: 0.007" in cli("events", "e", "--where", "lr=1", "--store", store).err
    assert len(select_cell(Store(store), "e", where={"lr": "7e-3", "epochs": 2}).members) == 2


def test_a_stopped_extension_hides_nothing_and_new_renews_only_what_is_named(ensemble, store):
    def stop(done, total, detail):
        raise KeyboardInterrupt

    def stopped(seeds, **options):
        with pytest.raises(KeyboardInterrupt):
            pgmech.ensemble(seeds, name="e", jobs=1, store=store, progress=stop, **RETREATING | options)

    first = ensemble("0-2").json["replicas"]
    stopped("0-2", epochs=500)
    assert len(select_cell(Store(store), "e", epoch=3).members) == 3
    assert ensemble("0-2").json["replicas"] == first
    stopped("1-2", epochs=3, new=True)
    again = ensemble("1-2").json["replicas"]
    assert [a["run_id"] == b["run_id"] for a, b in zip(first, again, strict=True)] == [True, False, False]

    cells = ensemble("0", "--vary", "epochs=1,2", "--new", name="both", epochs=None).json["replicas"]
    assert cells[0]["run_id"] == cells[1]["run_id"] != first[0]["run_id"]


def test_a_swept_depth_is_not_a_retreats_depth(trained_store):
    options = {name: value for name, value in RETREATING.items() if name != "depth"}
    pgmech.ensemble("0-7", name="deep", vary={"depth": [2]}, jobs=1, store=trained_store, **options)
    swept, plain = (pgmech.events(name, store=trained_store).events for name in ("deep", "small"))
    assert swept["depth"].tolist() == plain["depth"].tolist()
    assert set(swept["model_depth"]) == {2}


def test_replicas_with_their_own_data_have_no_overlaps(ensemble, cli, store):
    replicas = ensemble("0-1", "--own-data", epochs=1).json["replicas"]
    assert replicas[1]["weights_digest"] == expected_digest(1, epochs=1, data_seed=12346)
    assert "training sets of their own" in cli("export", "e", "--out", "x.npz", "--store", store).err


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("--seeds 5-2", "Can't read --seeds"),
        ("--seeds 0-99999999999", "100,000"),
        ("--seeds 0 --vary seed=1,2", "Use --seeds"),
        ("--seeds 0 --vary lr=a", "not a value"),
        ("--seeds 0 --vary lr", "NAME=VALUE"),
        ("--seeds 0 --vary heads=4,5", "does not divide"),
        ("--seeds 0 --lr 1 --vary lr=1,2", "both given and varied"),
        ("--seeds 0-1 --init-seed 1 --order-seed 1", "the same one"),
        ("--seeds 0 --jobs 0", "--jobs"),
    ],
)
def test_an_impossible_ensemble_makes_nothing(cli, tmp_path, arguments, words):
    result = cli("ensemble", *arguments.split())
    assert result.code == 2
    assert words in result.err
    assert not list(tmp_path.iterdir())


def test_deleted_replicas_are_left_out_and_named(cli, trained_store):
    _, runs = mlflow_runs(trained_store, "replicas")
    Store(trained_store).delete(next(run.info.run_id for run in runs if run.data.params["seed"] == "2"))
    result = cli("export", "small", "--epoch", 7, "--out", "p.npz", "--jobs", 1, "--store", trained_store)
    assert "(deleted): seeds 2" in result.out
    saved = np.load("p.npz")
    assert saved["seeds"].tolist() == [0, 1, 3, 4, 5, 6, 7]
    assert saved["block_acc"].shape == (7, 7)
    right = (saved["logits"] > 0) == (saved["truth"] < 0)
    np.testing.assert_array_equal(right.all(2).mean(1), saved["block_acc"][:, -1])


def test_events_agree_with_the_curves_and_with_their_runs(cli, trained_store, monkeypatch):
    monkeypatch.setattr(store_client, "_PAGE", 3)  # So that every listing takes several pages.
    opened = Store(trained_store)
    listed = cli("events", "small", "--store", trained_store, "--json").json
    assert listed["events"] == cli("events", "--store", trained_store, "--json").json["events"]
    members = select_cell(opened, "small").members
    expected = [
        (m.seed, e.retreat, e.recovery) for m in members for e in find_retreats(m.history["block_acc"])
    ]
    assert [
        (row["seed"], row["retreat_epoch"], row["recovery_epoch"]) for row in listed["events"]
    ] == expected
    assert listed["summary"][0]["retreats"] == len(expected) > 0

    client, runs = mlflow_runs(trained_store, "events")
    for row in listed["events"]:
        [run] = [run for run in runs if run.info.run_name == row["event"]]
        for key in ("depth", "duration", "retreat_epoch", "delta_n_peak", "frontier_loss"):
            assert run.data.metrics[key] == row[key]
        assert row["run_id"] in run.data.tags["mlflow.note.content"]
        member, event = find_event(opened, run.info.run_id[:10])
        assert event == find_event(opened, row["event"])[1]
        curve = {
            point.step: point.value
            for point in client.get_metric_history(run.info.run_id, "aligned/block_acc")
        }
        assert curve == {t - event.retreat: member.history["block_acc"][t] for t in range(61)[event.window]}
        points = {event.peak, event.last_high, event.retreat, event.recovery or 0}
        assert {6 * epoch for epoch in points} <= set(member.replica.stored_updates())


def test_events_are_filtered_sorted_and_exported(cli, trained_store):
    everything = pgmech.events("small", reach=0.7, fall=0.65, store=trained_store).events
    assert len(everything) > len(pgmech.events("small", store=trained_store).events)
    options = [
        "--reach",
        0.7,
        "--fall",
        0.65,
        "--filter",
        "retreat>=20",
        "--filter",
        "open=no",
        "--sort",
        "depth",
    ]
    cli("events", "small", *options, "--descending", "--limit", 2, "--out", "e.csv", "--store", trained_store)
    chosen = everything[(everything["retreat_epoch"] >= 20) & ~everything["open"]]
    assert pd.read_csv("e.csv")["depth"].tolist() == sorted(chosen["depth"], reverse=True)[:2] != []

    early = pgmech.events("small", epoch=30, store=trained_store)
    assert (early.events["retreat_epoch"] <= 30).all()
    members = select_cell(Store(trained_store), "small").members
    classes = [endpoint_class(member.history["block_acc"][:31]) for member in members]
    assert all(classes.count(name) == count for name, count in early.summary["classes"][0].items())
    assert pgmech.events("small", epoch="retreat", store=trained_store).events["open"].all()
    assert "0 retreats" in cli("events", "--epoch", 1, "--sort", "depth", "--store", trained_store).out
    for wrong in (["--filter", "__import__('os')"], ["--sort", "size"], ["--epoch", 61], ["--fall", 0.9]):
        assert cli("events", "small", *wrong, "--store", trained_store).code == 2


def test_an_ensemble_draws_its_retreats_and_its_classes(store, trained_store, drawn):
    event = pgmech.events("small", sort="retreat_epoch", store=trained_store).events.iloc[0]
    pgmech.ensemble(event["seed"], jobs=1, store=store, **RETREATING | {"epochs": event["retreat_epoch"]})
    client, [run] = mlflow_runs(store, "events")
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["heatmap.png", "images"]
    _, [listed] = mlflow_runs(store, "ensembles")
    assert any(file.path.endswith(".png") for file in client.list_artifacts(listed.info.run_id))


def test_a_name_stays_text_in_csv(ensemble, cli, store):
    name = "=1+1 'é' $x$"
    assert ensemble("0", name=name, epochs=1).json["name"] == name
    assert cli("events", name, "--out", "out", "--store", store).code == 0
    assert pd.read_csv("out/summary.csv")["set"].tolist() == ["'" + name]


def test_extending_through_a_retreat_duplicates_nothing(store, trained_store, mirrored):
    event = pgmech.events("small", filters=["open=no", "number=1"], store=trained_store).events.iloc[0]
    for epochs in (event["last_high_epoch"], event["retreat_epoch"], 60):
        result = pgmech.train(event["seed"], store=store, keep="events", **RETREATING | {"epochs": epochs})
        assert_tidy(store, 1)
    [run] = [run for run in mlflow_runs(store, "events")[1] if run.info.run_name.endswith(":1")]
    assert (run.data.tags["open"], run.data.metrics["duration"]) == ("no", event["duration"])
    assert event["peak_epoch"] in result.stored_epochs


def test_epoch_expressions(trained_store):
    opened = Store(trained_store)
    row = pgmech.events("small", store=opened).events.iloc[0]
    member = run_member(opened, row["run_id"])

    def epochs(text):
        return [update / 6 for update in member.updates_at(text)]

    assert epochs("10-21:5, last,0.5,u9") == [10, 15, 20, 60, 0.5, 1.5]
    assert epochs(["last-high", "Retreat:1"]) == [row["last_high_epoch"], row["retreat_epoch"]]
    assert member.updates_at("60,last,u360") == {360: "last"}
    assert [is_number(text) for text in (3, "u9,1-5", "last", "3,peak", None)] == [True, True, *[False] * 3]
    for wrong in ("", "-1", "61", "50-70", "9-3", "0.1", "retreat:9", "soon", "1-5:0", "nan"):
        with pytest.raises(UsageError):
            epochs(wrong)
