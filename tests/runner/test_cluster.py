"""A real Dask scheduler and worker processes, on loopback."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from common import RETREATING, assert_tidy, expected_digest, flags
from processes import started, wait_for

import pgmech
from pgmech.plugins.loading import load
from pgmech.runner import pool
from pgmech.runner.request import make_request
from pgmech.store.server import HOST, free_port
from pgmech.training.replica import advance
from pgmech.training.state import initial_state

distributed = pytest.importorskip("distributed")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def worker(address, folder, *arguments):
    """In a folder of its own, with no sight of the store."""
    folder.mkdir()
    options = ("--nthreads", 2, "--no-nanny", "--no-dashboard", "--host", HOST, "--local-directory", folder)
    with started("dask", "worker", address, *options, *arguments, cwd=folder, **QUIET) as process:
        yield process


@pytest.mark.slow
def test_an_ensemble_on_a_cluster(mirrored, store, tmp_path, cli):
    port = free_port(0)
    address = f"tcp://{HOST}:{port}"
    scheduler = (
        "dask",
        "scheduler",
        "--host",
        HOST,
        "--port",
        port,
        "--no-dashboard",
        "--dashboard-address",
        f"{HOST}:0",
    )
    with (
        started(*scheduler, **QUIET),
        worker(address, tmp_path / "a") as doomed,
        worker(address, tmp_path / "b"),
        distributed.Client(address, timeout=60) as client,
    ):
        client.wait_for_workers(2, timeout=60)

        def kill_one(done, total, detail):
            if done:
                doomed.kill()

        result = pgmech.ensemble(
            "0-5", name="e", scheduler=address, store=store, progress=kill_one, **RETREATING | {"epochs": 30}
        )
        assert doomed.poll() is not None
        assert result.replicas["weights_digest"].tolist() == [
            expected_digest(seed, epochs=30) for seed in range(6)
        ]
        assert_tidy(store, 6)
        probed = cli("probe", "gradient", "e", "--epoch", 7, "--scheduler", address, "--store", store)
        assert probed.code == 0, probed.err

        load(str(Path(__file__).parents[1] / "plugins" / "mine.py"))
        own = {"task": "thirds", "epochs": 5}
        there = pgmech.ensemble("0-2", name="own", scheduler=address, store=store, **own).replicas
        for seed, digest in enumerate(there["weights_digest"]):
            request = make_request(seed, **own)
            assert digest == advance(request.spec, initial_state(request.spec), request.budget)[0].digest
        assert len(pgmech.probe("weight-norm", "own", 2, scheduler=address, store=store).table) == 3

        with worker(address, tmp_path / "c", "--preload", "import pgmech; pgmech.__version__ = '0.0.1'"):
            wait_for(lambda: len(client.nthreads()) == 2)
            refused = cli("ensemble", "--seeds", 9, "--scheduler", address, "--store", store, *flags())
        assert refused.code == 1
        assert "A worker has pgmech 0.0.1" in refused.err


def test_an_unreachable_scheduler(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_CONNECT_SECONDS", 0.3)
    result = cli("ensemble", "--seeds", 0, "--scheduler", f"tcp://{HOST}:{free_port(0)}", *flags())
    assert result.code == 1
    assert "No Dask scheduler answers" in result.err
    assert not list(tmp_path.iterdir())
