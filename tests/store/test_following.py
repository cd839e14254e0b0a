"""What the MLflow UI shows stays in step with the replicas, and its pages link to each other."""

import re

import pytest
from common import RETREATING, TINY, mlflow_runs

import pgmech
from pgmech.analyses.ui import tunnel_command
from pgmech.store.client import Store
from pgmech.store.ensembles import exact_tag

NOTE = "mlflow.note.content"


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch, trained_store):
    monkeypatch.setattr("pgmech.results.style.render", lambda *_, **__: b"")
    monkeypatch.setenv("PGMECH_STORE", str(trained_store))


@pytest.fixture
def event():
    return pgmech.events("small").events.iloc[0]


@pytest.fixture
def client(trained_store):
    return mlflow_runs(trained_store, "events")[0]


def shown(client, kind, ensemble=None):
    query = f"tags.`{exact_tag(ensemble)}` = 'yes'" if ensemble else ""
    found = client.search_runs([client.get_experiment_by_name(f"pgmech-{kind}").experiment_id], query)
    return {run.info.run_name: run for run in found}


def assert_in_step(client):
    listed = pgmech.events().events["event"]
    assert sorted(shown(client, "events")) == sorted(listed) and len(set(listed)) == len(listed)


def test_retreats_follow_a_replica_through_renaming_deleting_and_restoring(client, event):
    client.update_run(event["run_id"], name="favourite")
    assert_in_step(client)
    first = shown(client, "events")["favourite:1"].info.run_id
    client.delete_run(event["run_id"])
    assert_in_step(client)
    assert "7 replicas" in shown(client, "ensembles")["small"].data.tags[NOTE]
    client.restore_run(event["run_id"])
    assert_in_step(client)
    assert shown(client, "events")["favourite:1"].info.run_id == first


def test_retreats_of_a_replaced_run_leave_and_come_back_even_after_a_purge(client, event, trained_store):
    count = len(shown(client, "events", "small"))
    fresh = pgmech.train(int(event["seed"]), new=True, **RETREATING)
    assert event["event"] not in shown(client, "events") and len(shown(client, "events", "small")) == count
    assert_in_step(client)

    opened = Store(trained_store)
    for run in opened.search("events", deleted_too=True):
        if run.info.lifecycle_stage != "active":
            opened.purge(run.info.run_id)
    pgmech.delete(fresh, yes=True)
    assert event["event"] in shown(client, "events", "small")
    assert_in_step(client)


def test_one_filter_gives_an_ensembles_replicas_and_only_its_retreats(client, event):
    longer = pgmech.ensemble([event["seed"]], name="small-long", jobs=1, **RETREATING | {"epochs": 150})
    odd = pgmech.ensemble("0", name="it's `small`, 100%", jobs=1, **TINY)
    for name in ("small", longer.name, odd.name):
        assert sorted(shown(client, "events", name)) == sorted(pgmech.events(name).events["event"])
        assert sorted(shown(client, "replicas", name)) == sorted(pgmech.runs(ensemble=name)["name"])
    assert set(shown(client, "events", "small-long")) - set(shown(client, "events", "small"))

    pgmech.delete("small-long", yes=True)
    assert not shown(client, "events", "small-long") and not shown(client, "replicas", "small-long")
    views = [key for key in client.get_experiment_by_name("pgmech-replicas").tags if "-of-" in key]
    assert len(views) == 2


def test_probes_and_zoom_show_on_their_retreat_and_come_along_in_a_copy(client, event, store):
    readings = pgmech.probe("gradient", event, "last-high,retreat,0", inputs="all").readings
    zoomed = pgmech.zoom(event, before=0, after=0)
    assert zoomed.report.run_id in shown(client, "events")[event["event"]].data.tags[NOTE]
    page = client.get_run(zoomed.report.run_id).data.tags[NOTE]
    assert page.split("\n\n")[1].startswith(f"- {zoomed.report.findings[0]}")

    twin = pgmech.copy(event, store).copied["run_id"][0]
    for where, replica in [(client, event["run_id"]), (mlflow_runs(store, "events")[0], twin)]:
        run = shown(where, "events")[event["event"]]
        for moment, reading in zip(("last_high", "retreat"), readings, strict=False):
            assert run.data.metrics[f"gradient.inputs-all/grad_norm/{moment}"] == reading.result.grad_norm
        paths = re.findall(rf"runs/{replica}/artifacts/(\S+)\?", run.data.tags[NOTE])
        stored = [file.path for file in where.list_artifacts(replica, "probes/gradient.inputs-all")]
        assert len(paths) >= 2 and set(paths) <= set(stored)
        assert run.info.run_id in where.get_run(replica).data.tags[NOTE]
    client.set_tag(shown(client, "events")[event["event"]].info.run_id, "seen", "later")
    pgmech.copy(event, store)
    assert where.get_run(run.info.run_id).data.tags["seen"] == "later"


def test_what_a_user_wrote_or_deleted_stays_so(client, event):
    runs = list(shown(client, "events").values())
    around, within, named, deleted = (run.info.run_id for run in runs[:4])
    client.set_tag(around, NOTE, f"Mine.\n\n{runs[0].data.tags[NOTE]}\n\nAnd more.")
    edited = runs[1].data.tags[NOTE].replace("Retreat", "My retreat")
    client.set_tag(within, NOTE, edited)
    client.update_run(named, name="the odd one")
    client.delete_run(deleted)
    pgmech.contrast("small", "gradient", compare="events", inputs="all", jobs=1)
    for run in runs[:2]:
        pgmech.zoom(run.info.run_id, before=0, after=0)
    pgmech.events()

    note = client.get_run(around).data.tags[NOTE]
    assert note.startswith("Mine.") and note.endswith("And more.") and "[zoom]" in note
    assert client.get_run(within).data.tags[NOTE] == edited
    assert client.get_run(named).info.run_name == "the odd one"
    assert client.get_run(deleted).info.lifecycle_stage == "deleted"


def test_a_store_in_step_gets_no_write(trained_store):
    pgmech.events()
    before = (trained_store / "mlflow.db").read_bytes()
    pgmech.events()
    assert (trained_store / "mlflow.db").read_bytes() == before


@pytest.mark.parametrize(
    ("environment", "end"),
    [
        ({}, None),
        ({"SSH_CONNECTION": "192.0.2.1 50000 192.0.2.9 22"}, "me@192.0.2.9"),
        ({"SSH_CONNECTION": "192.0.2.1 50000 192.0.2.9 2222"}, "-p 2222 me@192.0.2.9"),
        (
            {"SSH_CONNECTION": "192.0.2.1 50000 192.0.2.9 22", "SLURM_SUBMIT_HOST": "login"},
            "-J me@login me@node",
        ),
    ],
)
def test_the_tunnel_to_a_remote_machine(environment, end, monkeypatch):
    monkeypatch.setattr("os.environ", {"LOGNAME": "me", **environment})
    monkeypatch.setattr("socket.gethostname", lambda: "node")
    assert tunnel_command(5001) == (end and f"ssh -N -L 5001:127.0.0.1:5001 {end}")
