"""Refusing a spec that would not fit in memory, before anything is allocated."""

import math
from contextlib import suppress
from pathlib import Path

import psutil

from pgmech.data import HELDOUT_DRAWS
from pgmech.errors import UsageError
from pgmech.spec import Spec

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    """Bytes of memory on this machine, or in this container."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def memory_needs(spec: Spec) -> dict[str, int]:
    """A rough count of the bytes that training one replica holds, by the options that set them."""
    from pgmech.models import weight_shapes

    length, itemsize = spec.length, 8 if spec.dtype == "float64" else 4
    if spec.eval_inputs.startswith("draws"):
        evaluated = int(spec.eval_inputs.split(":")[1])
    else:
        evaluated = 2 ** (length - 1) if spec.problem.enumerable else HELDOUT_DRAWS
    batch = spec.batch_size if spec.sampling == "replacement" else min(spec.batch_size, spec.train_size)
    taped = batch if spec.engine == "torch" else min(batch, 128)
    tape = length * spec.depth * (12 * spec.width + 3 * spec.ffn + 3 * spec.heads * length)
    return {
        "--width, --ffn or --depth": 24 * itemsize * sum(map(math.prod, weight_shapes(spec).values())),
        "--batch-size": itemsize * taped * tape + 24 * batch * length,
        "--train-size": spec.train_size * (64 * length + 100),
        "--eval-inputs": evaluated * 64 * length,
    }


def check_memory(spec: Spec) -> None:
    needs, limit = memory_needs(spec), memory_limit()
    if sum(needs.values()) > limit:
        raise UsageError(
            f"This replica needs about {sum(needs.values()) / 1e9:,.0f} GB of memory, and there are "
            f"{limit / 1e9:,.0f} GB. Lower {max(needs, key=needs.__getitem__)}."
        )
