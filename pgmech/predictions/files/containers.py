"""Files as arrays by name: `.npz`, `.npy`, `.mat`, `.pt` and `.safetensors`. No pickled code is run."""

import errno
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import PgmechError, UsageError
from pgmech.text import first_line
from pgmech.training.memory import memory_limit

MAX_BYTES = 16 * 2**30
UNNAMED = "array"  # The name of the one array in a file that has no names.
LESS = "Take fewer replicas or inputs, or use a machine with more memory."
# How torch, the system and pandas say so, none of them with a MemoryError.
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", os.strerror(errno.ENOMEM), "out of memory")
_MATRICES = ("block_acc", "heldout_block_acc", "train_inputs", "spins", "logits", "predictions")


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Put the file's name in front of any usage error."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


@contextmanager
def opening(path: Path, kind: str, what: str = "") -> Iterator[None]:
    """Turn a library's failure to read the file, or the part `what` of it, into an error with the cause."""
    try:
        yield
    except PgmechError:
        raise
    except Exception as error:  # Readers of damaged files fail in many ways.
        if isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
            raise PgmechError(f"{what}{path} does not fit in memory ({first_line(error)}). {LESS}") from error
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
        if "allow_pickle" in str(error) or "Weights only load failed" in str(error):
            raise UsageError(
                f"{what}{path} is a pickled array or object, which is never loaded because it could run "
                "code. Save a plain tensor, or a rectangular array of numbers or of text (`.astype(str)`)."
            ) from error
        raise UsageError(
            f"{path} is truncated, damaged or not {kind} file ({first_line(error)}). Copy or save it again."
        ) from error


def check_size(path: Path, size: int, most: int = MAX_BYTES) -> None:
    if size > most:
        raise UsageError(f"{path} unpacks to over {most >> 30} GiB. Save fewer replicas or inputs.")
    if size > (limit := memory_limit()):  # Linux may grant it all the same, and then kill the process.
        raise PgmechError(
            f"{path} unpacks to {size / 1e9:.3g} GB, but memory holds {limit / 1e9:.3g} GB. {LESS}"
        )


def _read_array(file: IO[bytes], size: int) -> NDArray[Any]:
    """An `.npy` of `size` bytes. A header that promises more is damage, and no lack of memory."""
    npy = np.lib.format
    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = header(file)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"an array of the shape {shape} can't lie in {size:,} bytes")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


class _Archive(Mapping[str, Any]):
    """An `.npz` file, each of whose arrays is read only if it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path, self._unpacked = path, 0
        with zipfile.ZipFile(path) as archive:
            self._members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

    def __getitem__(self, key: str) -> NDArray[Any]:
        member = self._members[key]
        self._unpacked += member.file_size
        check_size(self._path, self._unpacked)
        with (
            opening(self._path, "an .npz", f"`{key}` in "),
            zipfile.ZipFile(self._path) as archive,
            archive.open(member) as file,
        ):
            return _read_array(file, member.file_size)

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def _npy(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {UNNAMED: _read_array(file, path.stat().st_size)}


def _from_matlab(key: str, array: Any) -> Any:
    """MATLAB has no vectors, only matrices of one row, and keeps text in cells or padded with spaces."""
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.kind == "O" and all(np.shape(cell) == (1,) for cell in array.flat):
        array = np.array([cell[0] for cell in array.flat]).reshape(array.shape)
    if array.dtype.kind == "U":
        array = np.strings.rstrip(array)
    if key == "task":
        return array.squeeze()
    by_replica = key in _MATRICES or key.endswith("probabilities")
    return array.ravel() if array.ndim == 2 and 1 in array.shape and not by_replica else array


def _mat(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat

    try:
        with path.open("rb") as file:
            loaded = loadmat(file)
    except NotImplementedError as error:
        raise UsageError(f"{path} is in MATLAB's format 7.3. Save it with the option '-v7'.") from error
    return {key: _from_matlab(key, value) for key, value in loaded.items() if not key.startswith("__")}


def _pt(path: Path) -> dict[str, Any]:
    import torch

    loaded = torch.load(path, map_location="cpu", weights_only=True)
    return {str(key): item for key, item in loaded.items()} if isinstance(loaded, dict) else {UNNAMED: loaded}


def _safetensors(path: Path) -> dict[str, Any]:
    from safetensors.torch import load_file  # NumPy has no bfloat16.

    return dict(load_file(path))


READERS: dict[str, Callable[[Path], Mapping[str, Any]]] = {
    ".npz": _Archive,
    ".npy": _npy,
    ".mat": _mat,
    ".pt": _pt,
    ".pth": _pt,
    ".safetensors": _safetensors,
}


def named_arrays(path: Path) -> Mapping[str, Any]:
    """A file's arrays by name. One with an unknown suffix is taken for an `.npz`."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise UsageError(f"{path} is a workbook, which is not read. Save its sheet as CSV.")
    suffix = suffix if suffix in READERS else ".npz"
    with opening(path, f"an {suffix}" if suffix.startswith(".np") else f"a {suffix}"):
        if suffix != ".npz":
            check_size(path, path.stat().st_size)
        return READERS[suffix](path)
