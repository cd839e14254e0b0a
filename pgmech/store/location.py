"""Where a store is: a folder, a database or a tracking server, and a project within it."""

import hashlib
import os
import re
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import platformdirs

from pgmech.errors import UsageError
from pgmech.files import user_path
from pgmech.text import CREDENTIALS, command_line, without_passwords

DEFAULT_FOLDER = "pgmech-store"

_SQLITE = re.compile(r"sqlite(?:\+pysqlite)?:///([^?]*)(.*)", re.IGNORECASE)
_HOST = r"(\[[\da-fA-F:]+\]|[\w.-]+)"
# What MLflow or a browser would take for an address, though it has no "://".
_ADDRESS = re.compile(
    rf"(.+@)?{_HOST}:\d{{1,5}}(/.*)?|[^/:]+:.+@{_HOST}(/.*)?|(https?|postgres(ql)?|mysql|mssql)(\+\w+)?:.*",
    re.IGNORECASE,
)
_MANAGED = re.compile(r"databricks(-uc)?(:.*)?|(arn|uc):.*", re.IGNORECASE)


@dataclass(frozen=True)
class Location:
    uri: str = field(repr=False)  # It may hold a password. `str(location)` never does.
    database: Path | None  # Set for SQLite, whose artifacts and locks lie beside it and move with it.
    project: str = ""

    def __str__(self) -> str:
        return self.address + (f" (project {self.project})" if self.project else "")

    @property
    def address(self) -> str:
        """The folder, or the URI without a user or password."""
        if self.database:
            return str(self.database.parent if self.database.name == "mlflow.db" else self.database)
        return self.public_uri

    @property
    def public_uri(self) -> str:
        return self.uri if self.database else without_passwords(self.uri)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def is_database(self) -> bool:
        return self.uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))

    @property
    def folder(self) -> Path:
        """The local folder that holds the locks, and also the artifacts unless a server does."""
        if self.database:
            return self.database.parent
        return platformdirs.user_data_path("pgmech") / hashlib.sha256(self.address.encode()).hexdigest()[:16]

    def prefixed(self, name: str) -> str:
        """The name of an experiment, folder or lock, with the project's name in front if there is one."""
        return f"{self.project}-{name}" if self.project else name

    def artifacts(self, kind: str) -> Path:
        return self.folder / "artifacts" / self.prefixed(kind)

    def command_line(self, command: str, *names: str, options: Iterable[str] = ()) -> str:
        """A command to suggest, which names this store and project unless they are the default ones."""
        is_folder = self.database and self.database.name == "mlflow.db"
        flags = {"--store": self.address if is_folder else self.public_uri, "--project": self.project}
        with suppress(UsageError):  # The environment may name no usable store.
            default = locate()
            if default.uri == self.uri:
                del flags["--store"]
            if default.project == self.project:
                del flags["--project"]
        return command_line(command, *names, options=[*options, *chain(*flags.items())])


def locate(store: str | os.PathLike[str] | None = None, project: str | None = None) -> Location:
    """Find the store: `store`, else $PGMECH_STORE, else $MLFLOW_TRACKING_URI, else ./pgmech-store.

    The project is `project`, else $PGMECH_PROJECT. An empty name stands for the default project.
    """
    project = os.environ.get("PGMECH_PROJECT", "") if project is None else project
    if not isinstance(project, str) or not re.fullmatch(r"(\w[\w.-]{0,63})?", project):
        raise UsageError(f"--project must be up to 64 letters, digits, _, . or -; not {project!r}.")
    if not isinstance(store, str | os.PathLike | None):
        raise UsageError(f"`store` must be a folder or a URI, not {reprlib.repr(store)}.")
    text = os.fspath(
        store or os.environ.get("PGMECH_STORE") or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_FOLDER
    )
    if "://" in text and not text.lower().startswith(("sqlite", "file:")) and not _MANAGED.fullmatch(text):
        scheme, _, rest = text.strip().rstrip("/").partition("://")
        scheme = "postgresql" if scheme.lower() == "postgres" else scheme.lower()
        return Location(_encode_credentials(f"{scheme}://{rest}"), None, project)
    database = Path(os.path.realpath(_database(text)))
    if re.search(r"[?#]|%[0-9A-Fa-f]{2}", str(database)):
        raise UsageError(
            f"MLflow can't use a path with ?, # or %XX in it: {database}. Choose another --store."
        )
    return Location(f"sqlite:///{database}", database, project)


def _encode_credentials(uri: str) -> str:
    """Percent-encode the user and password, or the libraries would take a part of them for the host."""
    match = CREDENTIALS.search(uri)
    if not match:
        return uri
    if re.match(rf"([^/?#]*@)?{_HOST}(:\d+)?[/?#]", match[1]):
        raise UsageError(
            "Can't tell where the password in the store's URI ends. Write @ as %40, / as %2F, ? as %3F and "
            "# as %23 in a password, and write an @ after the host as %40."
        )
    parts = (quote(unquote_to_bytes(os.fsencode(part)), safe="") for part in match[1].split(":", 1))
    return uri[: match.start(1)] + ":".join(parts) + uri[match.end(1) :]


def _shown(text: str) -> str:
    """An address without its password, to quote in an error. The address need not have a "://"."""
    return without_passwords(text if "://" in text else text.rpartition("@")[2])


def _database(text: str) -> Path:
    """The SQLite file that a folder, a `.db` file or a URI names."""
    if re.match(r"sqlite(\+\w+)?:", text, re.IGNORECASE):
        match = _SQLITE.fullmatch(text)
        if not match or not match[1] or ":memory:" in match[1] or "mode=memory" in match[2]:
            raise UsageError(
                f"{_shown(text)} names no file, and a store needs one: sqlite:///FILE, or a folder."
            )
        return user_path(match[1])
    if text.lower().startswith("file:"):
        return user_path(url2pathname(urlsplit(text).path)) / "mlflow.db"
    path = user_path(text)
    if not os.path.exists(path / "mlflow.db"):  # noqa: PTH110
        _refuse_address(text)
    return path if path.suffix == ".db" and not path.is_dir() else path / "mlflow.db"


def _refuse_address(text: str) -> None:
    if _MANAGED.fullmatch(text):
        raise UsageError(
            f"pgmech can't keep its store in the managed service {_shown(text)}. Give --store a folder, "
            "a database or an http(s):// server."
        )
    if _ADDRESS.fullmatch(text.strip()):
        raise UsageError(
            f"The store {_shown(text)} looks like an address. Write a server as http://HOST:PORT, "
            "or begin a folder's name with ./"
        )
