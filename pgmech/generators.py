"""The global random generators of Python, NumPy and torch, from which users' code draws."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

_global_streams = threading.RLock()


@contextmanager
def random_streams_kept() -> Iterator[None]:
    """Put back the global generators of Python, NumPy and, if it is in use, torch."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


@contextmanager
def seeded_streams(seed: int) -> Iterator[None]:
    """Seed the global generators for a block. Threads take turns, since they share those."""
    import torch

    with _global_streams, random_streams_kept():
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.manual_seed_all(seed)
        yield
