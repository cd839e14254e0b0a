import gc
import itertools
import json
import os
import shutil
import sqlite3
from contextlib import suppress
from dataclasses import dataclass
from unittest import mock

import pytest
import sqlalchemy
from filelock import FileLock

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The suite runs in two processes already.
os.environ["PGMECH_MIRROR"] = "off"  # It takes longer than training here. See `mirrored` and `drawn`.
os.environ.pop("PGMECH_STORE", None)
os.environ.pop("PGMECH_PLUGINS", None)
os.environ.pop("MLFLOW_TRACKING_URI", None)

from common import RETREATING

import pgmech
from pgmech.commands.main import run
from pgmech.plugins import registry


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def skip_waiting_for_the_disk(connection, _):
    """Scratch stores need not survive a power cut. Real processes that a test starts still wait."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


os.fsync = lambda _: None
gc.set_threshold(200_000, 20)  # As the command has it.


def made_once(tmp_path_factory, name, make):
    """A folder that every test process shares."""
    root = tmp_path_factory.getbasetemp()
    path = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    with FileLock(f"{path}.lock"):
        if not path.exists():
            draft = root / f"{name}-draft"
            make(draft)
            shutil.copytree(draft, path)
    return path


@pytest.fixture(scope="session")
def empty_store_template(tmp_path_factory):
    from pgmech.store.client import Store

    return made_once(tmp_path_factory, "empty-store", lambda path: Store(path, create=True))


@pytest.fixture(scope="session")
def trained_store_template(tmp_path_factory, empty_store_template):
    def make(path):
        shutil.copytree(empty_store_template, path)
        with mock.patch.dict(os.environ, PGMECH_MIRROR="no-figures"):
            pgmech.ensemble("0-7", name="small", jobs=1, store=path, **RETREATING)

    return made_once(tmp_path_factory, "trained-store", make)


@pytest.fixture
def store(tmp_path, empty_store_template):
    """An empty store of the test's own. Copying one is much faster than creating one."""
    return shutil.copytree(empty_store_template, tmp_path / "store")


@pytest.fixture
def trained_store(tmp_path, trained_store_template):
    """A store of the test's own with the ensemble `small`: eight replicas of `RETREATING`."""
    return shutil.copytree(trained_store_template, tmp_path / "trained")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, from a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return call


@pytest.fixture(autouse=True)
def own_plugins():
    """What a test registers goes with it."""
    yield
    for plugin in registry.users_plugins():
        del registry._registered[plugin.kind, plugin.name]


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """So that no phrase that a test looks for is broken across lines."""
    monkeypatch.setenv("COLUMNS", "1000")


@pytest.fixture
def mirrored(monkeypatch):
    """For a test that reads what the UI shows: curves, tags, pages and the runs of events."""
    monkeypatch.setenv("PGMECH_MIRROR", "no-figures")


@pytest.fixture
def drawn(monkeypatch):
    """As `mirrored`, and with the figures, as users have it."""
    monkeypatch.setenv("PGMECH_MIRROR", "all")


@pytest.fixture
def through_crashes(monkeypatch):
    """Repeats a call until it ends. Each attempt is cut off after one more write than the last.

    `check` runs after each crash. Gives the number of attempts.
    """
    from pgmech.store.artifacts import Artifacts
    from pgmech.store.client import Store

    class Crash(BaseException):
        pass

    def repeat(call, check=lambda: None):
        allowance = 0

        def crashing(write):
            def wrapped(*arguments, **keywords):
                nonlocal allowance
                result = write(*arguments, **keywords)
                if (allowance := allowance - 1) == 0:
                    raise Crash
                return result

            return wrapped

        for name in ("log", "create_run", "set_status", "delete", "purge"):
            monkeypatch.setattr(Store, name, crashing(getattr(Store, name)))
        for name in ("write", "remove_all"):
            monkeypatch.setattr(Artifacts, name, crashing(getattr(Artifacts, name)))
        for attempt in itertools.count(1):
            allowance = attempt
            with suppress(Crash):
                call()
                allowance = 0
                break
            check()
        return attempt

    return repeat
