"""Paths as users give them, and writing files so that a failure leaves nothing half-made."""

import os
import reprlib
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pgmech.errors import PgmechError, UsageError

PathLike = str | os.PathLike[str]


def write_files(files: Mapping[Path, bytes], *, users: bool = False) -> None:
    """Write the files in order, each atomically. An existing file keeps its mode, and a symlink its target.

    Set `users` for paths that the user chose. A pipe or a file with several hard links is then written in
    place, since replacing it would cut off the pipe's reader or the other links.
    """
    targets = [Path(os.path.realpath(path)) for path in files]
    for folder in dict.fromkeys(target.parent for target in targets):
        folder.mkdir(parents=True, exist_ok=True)
    for target, content in zip(targets, files.values(), strict=True):
        if users and target.exists() and (not target.is_file() or target.stat().st_nlink > 1):
            target.write_bytes(content)
        else:
            _write(target, content)


def _write(path: Path, content: bytes) -> None:
    draft = path.with_name(f".pgmech-{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            with suppress(FileNotFoundError, PermissionError):
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write a user's output into a clear error."""
    try:
        yield
    except OSError as error:
        raise PgmechError(f"Can't write {path}: {error.strerror or error}. Choose another --out.") from error


def write_output(path: Path, content: bytes) -> None:
    """Write one file that the user asked for."""
    with writing(path):
        write_files({path: content}, users=True)


def user_path(path: str | os.PathLike[str], name: str = "`out`") -> Path:
    """The path with `~` expanded. As in a shell, `~name` stays as it is if there is no such user."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{name} must be a path, not {reprlib.repr(path)}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_folder(out: Path) -> None:
    """Raise if the `--out` folder can't be written, so that this is known before the work is done."""
    existing = next(path for path in [out, *out.absolute().parents] if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(
            f"Can't write into {out}: {existing} is not a writable folder. Choose another --out."
        )
