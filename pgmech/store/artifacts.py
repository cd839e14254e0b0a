"""A run's files. Those on this machine are read and written directly, the others through MLflow."""

import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mlflow.entities import Run
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from pgmech.store.client import Store
from pgmech.store.files import write_atomically


class Artifacts:
    """Paths are relative, with forward slashes."""

    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._uri = store, str(run.info.artifact_uri)
        self._folder = None
        if self._uri.startswith(("file:", "/")):
            self._folder = Path(url2pathname(urlsplit(self._uri).path))
            # A moved store that is read-only still names its old place.
            if store.location.database and self._folder.parts[-4:-3] == ("artifacts",):
                self._folder = store.location.folder.joinpath(*self._folder.parts[-4:])

    @cached_property
    def _remote(self) -> ArtifactRepository:
        return get_artifact_repository(self._uri, self._store.location.uri)

    def describe(self, path: str) -> str:
        return f"{self._folder or self._uri}/{path}"

    def write(self, files: Mapping[str, bytes]) -> None:
        """One after another, each whole or not at all."""
        with self._store.failures():
            for path, content in files.items():
                if self._folder:
                    write_atomically(self._folder / path, content)
                    continue
                folder, _, name = path.rpartition("/")
                with tempfile.TemporaryDirectory() as drafts:
                    (Path(drafts) / name).write_bytes(content)
                    self._remote.log_artifact(str(Path(drafts) / name), folder or None)  # type: ignore[no-untyped-call]

    def names(self, folder: str = "") -> list[str]:
        """The names in a folder; none if it is absent."""
        with self._store.failures():
            if self._folder:
                return sorted(path.name for path in (self._folder / folder).glob("[!.]*"))
            return sorted(
                info.path.rpartition("/")[2] for info in self._remote.list_artifacts(folder or None)
            )

    def read(self, path: str) -> bytes | None:
        """None if there is no such file."""
        folder, _, name = path.rpartition("/")
        with self._store.failures():
            if self._folder:
                return (self._folder / path).read_bytes() if (self._folder / path).exists() else None
            if name not in self.names(folder):
                return None
            with tempfile.TemporaryDirectory() as drafts:
                return Path(self._remote.download_artifacts(path, drafts)).read_bytes()  # type: ignore[no-untyped-call]

    def remove(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        with self._store.failures():
            if self._folder:
                (self._folder / path).unlink(missing_ok=True)
            elif name in self.names(folder):
                self._remote.delete_artifacts(path)  # type: ignore[no-untyped-call]
