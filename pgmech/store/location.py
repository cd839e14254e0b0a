"""Where a store is: a folder, an SQLite file, or any other MLflow tracking URI."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import platformdirs

from pgmech.errors import UsageError

DEFAULT_FOLDER = "pgmech-store"
_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Location:
    uri: str
    database: Path | None  # Set for SQLite, whose artifacts and locks lie beside it and move with it.

    def __str__(self) -> str:
        if self.database:
            return str(self.database.parent if self.database.name == "mlflow.db" else self.database)
        return re.sub(r"//[^/]*@", "//", self.uri)  # Without a password.

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def folder(self) -> Path:
        """Holds the locks, and the artifacts unless a server does."""
        if self.database:
            return self.database.parent
        return platformdirs.user_data_path("pgmech") / hashlib.sha256(str(self).encode()).hexdigest()[:16]

    def artifacts(self, experiment: str) -> Path:
        return self.folder / "artifacts" / experiment


def locate(store: str | os.PathLike[str] | None = None) -> Location:
    """`store`, else $PGMECH_STORE, else $MLFLOW_TRACKING_URI, else ./pgmech-store."""
    text = os.fspath(
        store or os.environ.get("PGMECH_STORE") or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_FOLDER
    )
    if text.startswith(_SQLITE):
        database = Path(text.removeprefix(_SQLITE).partition("?")[0]).expanduser()
    elif text.startswith("file:"):
        database = Path(url2pathname(urlsplit(text).path)) / "mlflow.db"
    elif "://" in text:
        return Location(text.rstrip("/"), None)
    else:
        path = Path(text).expanduser()
        database = path if path.suffix == ".db" and not path.is_dir() else path / "mlflow.db"
    database = Path(os.path.realpath(database))
    if re.search(r"[?#]|%[0-9A-Fa-f]{2}", str(database)):
        raise UsageError(
            f"MLflow can't use a path with ?, # or %XX in it: {database}. Choose another --store."
        )
    return Location(_SQLITE + str(database), database)
