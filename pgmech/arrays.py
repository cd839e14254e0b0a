"""From whatever a user gives as an array to a NumPy array, or to an error that names it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import UsageError

# How far a value may lie outside its range, to allow for rounding in single precision.
SLACK = 1e-6
MAX_GROUPS = 1000


def listed(values: Any, most: int = 6) -> str:
    """The first few values, and the last."""
    texts = list(map(str, values))
    return ", ".join(texts if len(texts) <= most else [*texts[: most - 2], "…", texts[-1]])


def _plain(key: str, value: Any) -> Any:
    """NumPy would drop a mask, and can't read a tensor that is on a GPU, has gradients, or is bfloat16."""
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        return [_plain(key, item) for item in value]
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise UsageError(
            f"`{key}` has masked entries. Leave out the inputs or replicas that have one, in every array."
        )
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def as_array(key: str, value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(_plain(key, value))
    except UsageError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"`{key}` is not a rectangular array of numbers: {error}") from error
    if array.dtype.name.startswith(("bfloat", "float8_")):  # As JAX and TensorFlow give them.
        return array.astype(np.float32)
    if array.dtype.kind == "O" and len({isinstance(item, str) for item in array.flat}) == 1:
        # As pandas gives text and its own types of number.
        return np.array(array.tolist()) if all(map(np.isscalar, array.flat)) else array
    return array


def numbers(key: str, value: Any, low: float = -np.inf, high: float = np.inf) -> NDArray[Any]:
    """`value` as an array of real numbers from `low` to `high`. An error names it as `key`."""
    array = as_array(key, value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise UsageError(
            f"`{key}` must hold real numbers; it has type {array.dtype} and shape {array.shape}."
        )
    least, most = float(array.min()), float(array.max())
    if np.isnan(least):
        where = [int(index) for index in np.unravel_index(np.isnan(array).argmax(), array.shape)]
        raise UsageError(
            f"`{key}` has a NaN at index {where}. Leave out the replicas or inputs that have one."
        )
    if least < low - SLACK or most > high + SLACK:
        hint = " Give raw scores as `logits`." if key.endswith(("spins", "probabilities")) else ""
        if key == "probabilities" and most <= SLACK:
            hint = " If these are log-probabilities, give them as `log_probabilities`."
        raise UsageError(
            f"`{key}` must lie from {low:g} to {high:g}, but runs from {least:g} to {most:g}.{hint}"
        )
    return array


def names(key: str, value: Any) -> NDArray[Any]:
    """`value` as an array of text or of integers, as classes are named."""
    array = as_array(key, value)
    if array.dtype.kind in "US" and array.size:
        return np.strings.decode(array, errors="replace") if array.dtype.kind == "S" else array
    if array.dtype.kind == "O":
        raise UsageError(f"`{key}` must be all text or all whole numbers, with no value missing.")
    array = numbers(key, array, -(2**62), 2**62)
    if array.dtype.kind == "f" and (array % 1).any():
        raise UsageError(
            f"`{key}` must be whole numbers or names, but holds {array[array % 1 != 0][0]:g}. Scores belong "
            "in `logits` or `probabilities`."
        )
    return array.astype(np.intp, copy=False)


def shaped(key: str, array: NDArray[Any], **axes: int | None) -> NDArray[Any]:
    """Return the array, after checking that its axes have these lengths. None allows any length."""
    sizes = zip(array.shape, axes.values(), strict=False)
    if array.ndim != len(axes) or any(wanted not in (None, size) for size, wanted in sizes):
        expected = ", ".join(name if size is None else f"{name}={size}" for name, size in axes.items())
        raise UsageError(f"`{key}` must have the axes [{expected}], but its shape is {array.shape}.")
    return array


def bits(key: str, value: Any, **axes: int | None) -> NDArray[np.uint8]:
    array = shaped(key, numbers(key, value), **axes)
    if not np.isin(array, (0, 1)).all():
        raise UsageError(f"`{key}` must hold only 0 and 1.")
    return array.astype(np.uint8)


def checked_groups(value: Any, n_inputs: int) -> NDArray[Any]:
    """A name or a number for each input."""
    groups = as_array("groups", value)
    fractions = groups.dtype.kind == "f" and (numbers("groups", groups, -(2**62), 2**62) % 1).any()
    if not fractions:
        groups = names("groups", groups)
    groups = shaped("groups", groups[:, 0] if groups.shape[1:] == (1,) else groups, input=n_inputs)
    count = len(np.unique(groups))
    if count > MAX_GROUPS:
        raise UsageError(f"{count:,} groups are past the limit of {MAX_GROUPS:,}. Put them into bins.")
    return groups
