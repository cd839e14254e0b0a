"""Creating an SQLite store, and repairing one that was moved."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from mlflow.store.db.utils import _initialize_tables
from sqlalchemy import create_engine

from pgmech.store import template
from pgmech.store.location import Location

_DRAFT = ".pgmech-draft-"


def create_database(database: Path) -> None:
    """MLflow's schema, built aside and moved into place, since an interrupted migration is beyond repair."""
    for abandoned in database.parent.glob(f"{_DRAFT}*"):  # The caller holds the lock.
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=database.parent) as drafts:
        draft = Path(drafts) / database.name
        engine = create_engine(f"sqlite:///{draft}")
        try:
            _initialize_tables(engine)  # type: ignore[no-untyped-call]
        finally:
            engine.dispose()
        draft.replace(database)


def follow_move(location: Location) -> None:
    """Point the artifact locations, which MLflow keeps absolute, at where the folder is now."""
    assert location.database
    with closing(sqlite3.connect(location.database, timeout=60)) as database, database:
        query = "SELECT experiment_id, artifact_location FROM experiments WHERE name = ?"
        for kind in template.experiments():
            new = location.artifacts(kind).as_uri()
            for experiment, old in database.execute(query, [template.experiment_name(kind)]).fetchall():
                # A database that was seeded through a server keeps that server's locations.
                if old == new or not (old.startswith("file:") and old.endswith(f"/artifacts/{kind}")):
                    continue
                database.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", [new, experiment]
                )
                database.execute(
                    "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' "
                    "WHERE experiment_id = ?",
                    [new, experiment],
                )
