"""Compile the kernel once, and keep it in Numba's cache in a folder that can be written."""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import config, event, types
from numba.core.registry import cpu_target

from pgmech.locks import Lock
from pgmech.training.simd import fused_adamw, network

_SOURCE = Path(__file__).parent
_lock = threading.Lock()


def _candidates() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
    yield _SOURCE / "__pycache__"
    yield platformdirs.user_cache_path("pgmech")
    # Cached code gets run, so in a shared place the folder must be ours alone.
    with contextlib.suppress(OSError):
        private = Path(tempfile.gettempdir(), f"pgmech-{os.getuid()}")
        private.mkdir(mode=0o700, exist_ok=True)
        status = private.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            yield private


def cache_folder() -> Path | None:
    """Named after the sources, because Numba notices an edit only to the file of the function it caches."""
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCE.glob("*.py")))
    name = f"kernel-{hashlib.sha256(sources).hexdigest()[:16]}-numba-{numba.__version__}"
    for parent in _candidates():
        with contextlib.suppress(OSError):
            (parent / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=parent / name).close()
            return parent / name
    return None


class _Announcer(event.Listener):
    """Numba reports a compilation only when its cache has nothing to offer."""

    announced = False

    def on_start(self, _: Any) -> None:
        if not self.announced:
            logging.getLogger("pgmech").info(
                "Compiling the simd engine for this processor. This happens once."
            )
        self.announced = True

    def on_end(self, _: Any) -> None:
        pass


def _signatures() -> dict[Any, tuple[Any, ...]]:
    def given(axes: int) -> Any:
        return types.Array(types.float32, axes, "C", readonly=True)

    integers, places, flat = types.int64[::1], types.uint32[::1], types.float32[::1]
    table = types.float32[:, ::1]
    data = given(3), given(2), table
    return {
        network.pack: (integers, given(1), places, flat, flat),
        network.run_tiles: (integers, flat, *data, flat, integers, flat),
        network.add_parts: (flat, types.int64, flat),
        network.pack_back: (integers, flat, places, flat, flat, types.int64),
        fused_adamw.update: (flat, given(2), table, table, table, given(2)),
    }


def _cache_in(folder: Path, function: Any) -> None:
    """Numba has one setting for the folder, which the user's own functions must find as it was."""
    settings: Any = config
    usual, settings.CACHE_DIR = settings.CACHE_DIR, str(folder)
    try:
        function.enable_caching()
    finally:
        settings.CACHE_DIR = usual


def _compile(folder: Path | None) -> None:
    with event.install_listener("numba:compile", _Announcer()):
        for function, signature in _signatures().items():
            if folder:
                _cache_in(folder, function)
            function.compile(signature)
    for function in _signatures():
        function.disable_compile()


@functools.cache
def _load() -> None:
    folder = cache_folder()
    if folder is None:
        _compile(None)
        return
    cpu_target.target_context.refresh()  # Most of a load's time, which workers need not spend in turn.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # On a disk without locks, several workers may compile at once.
            stack.enter_context(Lock(folder / "lock", "kernel"))
        try:
            _compile(folder)
        except Exception:  # A damaged cache fails in many ways. Any other fault will come up again.
            for cached in folder.glob("*/"):
                shutil.rmtree(cached, ignore_errors=True)
            _compile(folder)


def load() -> None:
    """Make the entries of `network` and `fused_adamw` ready to call."""
    with _lock:
        _load()
