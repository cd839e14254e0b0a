"""Puts pgmech's settings of torch, NumPy, matplotlib and warnings in place of the caller's during a call.

The caller's settings therefore can't change a result. Only libraries that are already imported are touched,
since listings and `--help` must stay quick. So code that may have just imported one (the torch engine, a new
figure) enters the context again, and so do a pool's tasks.
"""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any

# Figures are drawn at the size at which a journal prints them, so no type may be under 7 points.
FIGURE_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 9,
    "figure.labelsize": 8,
    "legend.fontsize": 7,
    "legend.title_fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # TrueType. Journals refuse the default, Type 3.
    "ps.fonttype": 42,
}


@contextmanager
def own_context() -> Iterator[None]:
    """Use pgmech's settings, and put the caller's back at the end. It nests, and is also a decorator.

    Settings of the whole process are made by the first thread to enter, and undone by the last to leave.
    """
    with _process.entered(), ExitStack() as undo:
        for library, apply in _THREAD_SETTINGS.items():
            if _in_use(library):
                apply(undo)
        yield


def _numpy_modes(undo: ExitStack) -> None:
    import numpy as np

    undo.enter_context(np.errstate(all="warn", under="ignore"))
    undo.enter_context(np.printoptions(legacy=False))  # A legacy mode would cut the digits in CSV files.


def _torch_modes(undo: ExitStack) -> None:
    import torch

    undo.enter_context(torch.inference_mode(False))  # This also ends `no_grad`.
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            undo.enter_context(torch.autocast(device, enabled=False))
    if torch.get_default_device().type != "cpu":  # Only then, since a device's context slows every call.
        undo.enter_context(torch.device("cpu"))
    if sys.float_info.min / 2 == 0:  # Torch has no getter for this flag of the processor.
        undo.callback(torch.set_flush_denormal, True)
        torch.set_flush_denormal(False)


def _torch_globals(undo: ExitStack) -> None:
    import torch

    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    _set(undo, torch.backends.mkldnn, "enabled", True)
    undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    torch.set_deterministic_debug_mode("default")
    undo.enter_context(torch.autograd.set_detect_anomaly(False))
    # Torch has an older flag for products beside those below, and can't read it once they disagree.
    with suppress(RuntimeError):
        precision = torch.get_float32_matmul_precision()
        if precision != "highest":
            undo.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    backends: Any = torch.backends
    _full_precision(
        undo, backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    )


def _set(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _full_precision(undo: ExitStack, *operations: Any) -> None:
    """Keep TF32 and bfloat16 out of these float32 operations."""
    for operation in operations:
        if operation.fp32_precision in ("tf32", "bf16"):
            _set(undo, operation, "fp32_precision", "ieee")


def _cuda_globals(undo: ExitStack) -> None:
    import torch

    cudnn: Any = torch.backends.cudnn
    _full_precision(undo, cudnn.conv, cudnn.rnn)  # Both use TF32 by default.
    # Torch compiles some operators on first use, which fails on a node without a C compiler.
    # TORCH_DISABLE_NATIVE_JIT prevents that too, but only if it is set before torch is imported.
    native = getattr(torch.backends, "python_native", None)  # Older versions have no such operators.
    for language in native.available_dsls if native else ():
        undo.enter_context(getattr(native, language).disabled())


def _matplotlib_defaults(undo: ExitStack) -> None:
    import matplotlib

    defaults = matplotlib.rcParamsDefault
    style: Any = {key: defaults[key] for key in defaults if key != "backend"} | FIGURE_STYLE
    undo.enter_context(matplotlib.rc_context(style))


def _hide_backend(undo: ExitStack) -> None:
    """Our figures need no backend, and importing matplotlib fails if MPLBACKEND names an absent one."""
    if not (backend := os.environ.get("MPLBACKEND")):
        return
    imported_before = "matplotlib" in sys.modules
    del os.environ["MPLBACKEND"]

    @undo.callback
    def restore() -> None:
        os.environ["MPLBACKEND"] = backend
        if not imported_before and "matplotlib" in sys.modules:  # Do what its import would have done.
            with suppress(ValueError):
                sys.modules["matplotlib"].rcParams["backend"] = backend


def _warnings_are_not_errors(undo: ExitStack) -> None:
    harmless = [rule for rule in warnings.filters if rule[0] != "error"]
    if len(harmless) < len(warnings.filters):  # Otherwise keep the filters that libraries add on import.
        undo.enter_context(warnings.catch_warnings())
        warnings.filters = harmless


# Each function makes its settings and records how to undo them. Its key is the library that it waits for.
_THREAD_SETTINGS = {"numpy": _numpy_modes, "torch": _torch_modes}
_PROCESS_SETTINGS: dict[str, Callable[[ExitStack], None]] = {
    "warnings": _warnings_are_not_errors,
    "os": _hide_backend,
    "torch": _torch_globals,
    "cuda": _cuda_globals,
    "matplotlib": _matplotlib_defaults,
}


def _in_use(library: str) -> bool:
    if library == "cuda":
        return _in_use("torch") and import_module("torch").cuda.is_initialized()
    return library in sys.modules


class _Process:
    """Applies the process-wide settings while any thread is inside the context, and undoes them after."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._inside = 0
        self._applied: set[str] = set()
        self._undo = ExitStack()

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self._lock:
            self._inside += 1
        try:
            with self._lock:
                for library, apply in _PROCESS_SETTINGS.items():
                    if library not in self._applied and _in_use(library):
                        self._applied.add(library)
                        apply(self._undo)
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if not self._inside:
                    self._applied.clear()
                    self._undo.close()


_process = _Process()
