"""A run's files under MLflow's own tools, and in object storage."""

import shutil
import sqlite3
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner
from common import TINY, mlflow_runs
from recording import recorded

import pgmech


def gc(store):
    import mlflow
    from mlflow.cli import gc as command

    uri = f"sqlite:///{store}/mlflow.db"
    try:
        result = CliRunner().invoke(command, ["--backend-store-uri", uri, "--tracking-uri", uri])
    finally:
        mlflow.set_tracking_uri(None)
    assert "permanently deleted" in result.output, result.exception


def with_files(store):
    return {path.parts[-3] for path in store.glob("artifacts/replicas/*/artifacts/history.npz")}


def test_gc_frees_a_stores_own_files_and_never_those_of_its_original(store, tmp_path):
    before, after, kept = (recorded(store, seed, 1).run_id for seed in range(3))
    with closing(sqlite3.connect(store / "mlflow.db")) as database:  # A store without its triggers.
        database.execute("DROP TRIGGER pgmech_detach")
    client, _ = mlflow_runs(store, "replicas")
    client.delete_run(before)
    pgmech.runs(store=store)

    backup = shutil.copytree(store, tmp_path / "backup")
    mlflow_runs(backup, "replicas")[0].delete_run(after)
    gc(backup)
    pgmech.runs(store=backup)
    assert (with_files(store), with_files(backup)) == ({before, after, kept}, {kept})

    moved = shutil.move(store, tmp_path / "moved")
    pgmech.runs(store=moved)
    client, _ = mlflow_runs(moved, "replicas")
    client.restore_run(before)
    assert "history.npz" in [file.path for file in client.list_artifacts(before)]


def test_gc_treats_a_users_own_runs_in_the_database_as_ever(store):
    client, _ = mlflow_runs(store, "replicas")
    run = client.create_run(client.create_experiment("theirs", (store / "artifacts" / "7").as_uri())).info
    client.log_text(run.run_id, "text", "theirs.txt")
    client.delete_run(run.run_id)
    gc(store)
    assert not list(store.rglob("theirs.txt"))


def test_object_storage_without_its_driver(store, monkeypatch):
    for name in ("boto3", "botocore", "botocore.exceptions"):
        monkeypatch.setitem(sys.modules, name, None)
    with closing(sqlite3.connect(store / "mlflow.db")) as database, database:
        database.execute("UPDATE experiments SET artifact_location = 's3://bucket/runs'")
    with pytest.raises(pgmech.PgmechError, match=r"s3://bucket.*pip install boto3"):
        pgmech.train(0, store=store, **TINY)
