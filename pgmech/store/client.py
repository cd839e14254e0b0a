"""An open store: MLflow's runs, with paging, retries, locks and errors that name the cause."""

import hashlib
import logging
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from filelock import BaseFileLock, FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request
from sqlalchemy.exc import SQLAlchemyError

from pgmech.errors import StoreError, UsageError
from pgmech.store import folder, template
from pgmech.store.location import Location, locate
from pgmech.text import first_line

log = logging.getLogger("pgmech")
P = ParamSpec("P")
T = TypeVar("T")

# A metric's key, value and step, and when it was measured. MLflow ignores an exact repeat of all four.
Point = tuple[str, float, int, int]

_BUSY_TRIES = 6  # MLflow itself waits 20 s in each.
_PAGE = 5000


def now_ms() -> int:
    return time.time_ns() // 10**6


def fingerprint(text: str) -> str:
    """Stands for a user's text in a query or a file name."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


class Store:
    """Opening never creates a store unless `create` is set."""

    def __init__(self, where: str | os.PathLike[str] | None = None, *, create: bool = False) -> None:
        self.location: Location = locate(where)
        database = self.location.database
        with self.failures():
            if database and not database.exists():
                if not create:
                    raise self._absent()
                with self.lock("store"):  # MLflow creates its tables without one.
                    if not database.exists():
                        log.info("Creating a store in %s.", self.location)
                        folder.create_database(database)
            elif database and os.access(database, os.W_OK):
                folder.follow_move(self.location)
            if self.location.is_server:
                self._ping()
            self.client = MlflowClient(self.location.uri)
        self.experiments = {kind: self._experiment(kind, create) for kind in template.experiments()}

    def _absent(self) -> UsageError:
        return UsageError(f"There is no store at {self.location}. Run `pgmech train` first, or pass --store.")

    def _ping(self) -> None:
        """Fail at once on a wrong address. Later calls ride out an outage of some minutes."""
        credentials = get_default_host_creds(self.location.uri)  # type: ignore[no-untyped-call]
        try:
            http_request(credentials, "/health", "GET", max_retries=1, timeout=10)  # type: ignore[no-untyped-call]
        except MlflowException as error:
            raise StoreError(f"No MLflow server answers at {self.location}. Check --store.") from error

    def _experiment(self, kind: str, create: bool) -> str:
        name = template.experiment_name(kind)
        found: Experiment | None = self.call(self.client.get_experiment_by_name, name)
        if found is None:
            if not create:
                raise self._absent()
            artifacts = None if self.location.is_server else self.location.artifacts(kind).as_uri()
            with self.failures(), self.lock("store"):
                if self.client.get_experiment_by_name(name) is None:
                    self.client.create_experiment(name, artifacts, template.experiment_tags(kind))
            return self._experiment(kind, create=False)
        if found.lifecycle_stage != "active":
            raise StoreError(
                f"The experiment {name} was deleted from {self.location}. Restore it with `mlflow "
                f"experiments restore --experiment-id {found.experiment_id}`, or use another --store."
            )
        version = found.tags.get(template.FORMAT_TAG, "unknown")
        if version != str(template.FORMAT):
            raise StoreError(
                f"The store at {self.location} has format {version}, and this pgmech reads format "
                f"{template.FORMAT}. Upgrade pgmech."
            )
        return str(found.experiment_id)

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Whatever goes wrong with the disk, database or server becomes a `StoreError`."""
        try:
            yield
        except (OSError, sqlite3.Error, SQLAlchemyError, MlflowException) as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
            remedy = "Mend that or choose another --store; the same command then carries on."
            if "out-of-date database schema" in cause:
                cause = "another version of MLflow wrote it"
                remedy = "Install that version or, if it was older, run `mlflow db upgrade` on a copy."
            raise StoreError(f"Can't use the store at {self.location}: {cause}. {remedy}") from error

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the MLflow client, again if another process holds the database or a reply breaks off."""
        # MLflow retries only until a reply begins. The server has acted by then: don't create twice.
        creates = getattr(function, "__name__", "").startswith("create_")
        with self.failures():
            for _ in range(_BUSY_TRIES - 1):
                try:
                    return function(*args, **kwargs)
                except MlflowException as error:
                    broken = "Connection broken" in str(error) and not creates
                    if not broken and "database is locked" not in str(error):
                        raise
            return function(*args, **kwargs)

    def lock(self, name: str) -> BaseFileLock:
        """An OS lock, not yet taken. It dies with its process, so it tells a live run from a dead one."""
        locks = self.location.folder / "locks"
        with self.failures():
            locks.mkdir(parents=True, exist_ok=True)
        return FileLock(locks / name)

    def search(self, kind: str, query: str = "", *, deleted_too: bool = False) -> list[Run]:
        """Every matching run of an experiment, oldest first. `query` must hold no user's text."""
        view = ViewType.ALL if deleted_too else ViewType.ACTIVE_ONLY
        runs: list[Run] = []
        token = None
        while True:
            page = self.call(
                self.client.search_runs, [self.experiments[kind]], query, view, _PAGE, None, token
            )
            runs += page
            if not (token := page.token):
                return sorted(runs, key=lambda run: (run.info.start_time, run.info.run_id))

    def get(self, run_id: str) -> Run:
        return self.call(self.client.get_run, run_id)

    def create_run(self, kind: str, name: str, tags: Mapping[str, str]) -> Run:
        """The run and its tags appear together or not at all."""
        return self.call(self.client.create_run, self.experiments[kind], tags=dict(tags), run_name=name)

    def log(
        self,
        run_id: str,
        *,
        metrics: Iterable[Point] = (),
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """One batch. Values that are not finite are left out."""
        self.call(
            self.client.log_batch,
            run_id,
            [Metric(key, float(v), int(ms), int(step)) for key, v, step, ms in metrics if math.isfinite(v)],
            [Param(key, str(value)) for key, value in (params or {}).items()],
            [RunTag(key, value) for key, value in (tags or {}).items()],
            synchronous=True,
        )

    def set_status(self, run_id: str, status: str) -> None:
        """RUNNING, FINISHED, KILLED or FAILED."""
        if status == "RUNNING":
            self.call(self.client.update_run, run_id, status)
        else:
            self.call(self.client.set_terminated, run_id, status)

    def delete(self, run_id: str) -> None:
        self.call(self.client.delete_run, run_id)

    def link(self, kind: str, run_id: str) -> str:
        """A run's address within the UI, for descriptions."""
        return f"#/experiments/{self.experiments[kind]}/runs/{run_id}"


StoreLike = Store | str | os.PathLike[str] | None


def open_store(store: StoreLike, *, create: bool = False) -> Store:
    return store if isinstance(store, Store) else Store(store, create=create)
