"""A short text that stands for some arrays, and tells whether others are the same within rounding.

A digest changes with the last bit, and so with the processor. A sketch holds a digest only of what is exact,
the shapes and whole numbers. Of the floats it holds a few random projections, whose distance from those of
other arrays estimates the distance between the arrays (Johnson and Lindenstrauss).
"""

import base64
import hashlib
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

Sketch = str

ROUNDING = 5e-5  # The share of their norm by which a network's numbers may differ between processors.
JITTER = 1e-6  # Some units in the last place of a float32.

_PROJECTIONS = 3
_LAYOUT = struct.Struct(f"<8s{_PROJECTIONS}ff")  # The digest, the projections and the allowance.
_COLUMNS = 1021
_MARGIN = 20  # Over the change that a jitter makes.


def sketch(arrays: Iterable[Any], rounding: float = ROUNDING) -> Sketch:
    """Of NumPy arrays, whose floats may differ by the share `rounding` of their norm.

    >>> import numpy as np
    >>> x = np.linspace(0, 1, 10_000)
    >>> agree(sketch([x]), sketch([x.astype("f4")])), agree(sketch([x]), sketch([np.minimum(x, 0.99)]))
    (True, False)
    """
    import numpy as np  # Too slow an import for --help.

    rng = np.random.RandomState(0)  # Unlike a `Generator`'s, its stream is the same in every version.
    across = rng.standard_normal((_COLUMNS, _PROJECTIONS))
    exact, projections, squares = hashlib.sha256(), np.zeros(_PROJECTIONS), 0.0
    for array in map(np.asarray, arrays):
        exact.update(repr(array.shape).encode())
        if array.dtype.kind not in "fc":
            whole = array.dtype.kind in "biu"
            exact.update(np.ascontiguousarray(array, "<i8").data if whole else repr(array.tolist()).encode())
            continue
        parts = np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
        # Large values are squashed, or the −∞ of an attention mask would drown all others.
        values = np.arcsinh(np.nan_to_num(parts.astype(np.float64).ravel(), posinf=1e9, neginf=-1e9))
        table = np.pad(values, (0, -len(values) % _COLUMNS)).reshape(-1, _COLUMNS)
        projections += (table @ across * rng.standard_normal((len(table), _PROJECTIONS))).sum(0)
        squares += float(values @ values)
    return _packed(exact.digest(), projections.tolist(), rounding * math.sqrt(squares))


def _packed(exact: bytes, projections: Sequence[float], allowance: float) -> Sketch:
    return base64.b64encode(_LAYOUT.pack(exact, *projections, allowance)).decode()


def _unpacked(text: Sketch) -> tuple[bytes, list[float], float]:
    exact, *projections, allowance = _LAYOUT.unpack(base64.b64decode(text))
    return exact, projections, allowance


def _distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return math.dist(ours, theirs) / math.sqrt(_PROJECTIONS)


def widened(own: Sketch, jittered: Sketch) -> Sketch:
    """`own`, allowing for a computation that amplifies rounding as much as it did a `JITTER` of its input."""
    (exact, ours, allowance), (_, theirs, _) = _unpacked(own), _unpacked(jittered)
    return _packed(exact, ours, max(allowance, _MARGIN * _distance(ours, theirs)))


def agree(one: Sketch, other: Sketch) -> bool:
    """A text that is no sketch, as in a damaged file, agrees with none."""
    try:
        (exact, ours, allowance), (their_exact, theirs, their_allowance) = _unpacked(one), _unpacked(other)
    except (ValueError, struct.error):
        return False
    return exact == their_exact and _distance(ours, theirs) <= max(allowance, their_allowance)


def all_agree(ours: Sequence[Sketch], theirs: Sequence[Sketch]) -> bool:
    return len(ours) == len(theirs) and all(map(agree, ours, theirs))
