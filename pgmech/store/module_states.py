"""A module's state dict as dense tensors, which are all that safetensors holds, and back.

Sparse tensors, wide complex ones and extra state are taken apart, and one more tensor holds JSON that says
how to put them together. What is not plain data is left out, so nothing is pickled.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PLAN = "pgmech/plan"


def is_dense(value: Any) -> bool:
    """Whether safetensors holds it as it is."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not value.is_quantized
        and (value.dtype == torch.complex64 or not value.is_complex())
    )


def packed(state: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {name: value for name, value in state.items() if is_dense(value)}

    def plan(value: Any) -> Any:
        """A number, text or None stands for itself, and anything else is a list that starts with its kind."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str | int | float | None):
            return value
        if is_dense(value):
            name = f"pgmech/{len(tensors)}"
            tensors[name] = value.clone(memory_format=torch.contiguous_format)
            return ["tensor", name]
        if isinstance(value, Tensor) and value.layout != torch.strided:
            entries, layout = (
                value.to_sparse(layout=torch.sparse_coo).coalesce(),
                str(value.layout).removeprefix("torch."),
            )
            block = list(value.values().shape[1:3]) if layout in ("sparse_bsr", "sparse_bsc") else None
            return ["sparse", plan([entries.indices(), entries.values(), list(value.shape), layout, block])]
        if isinstance(value, Tensor) and value.is_complex():
            return ["complex", plan(torch.view_as_real(value))]
        if isinstance(value, np.ndarray):
            return ["array", plan(torch.from_numpy(value.copy()))]
        if isinstance(value, dict):
            return ["dict", plan(list(value.items()))]
        if type(value) in (list, tuple):
            return [type(value).__name__, *map(plan, value)]
        raise TypeError(type(value))

    plans = {}
    for name, value in state.items():
        if not is_dense(value):
            with suppress(TypeError):
                plans[name] = plan(value)
    if plans:
        tensors[_PLAN] = torch.frombuffer(bytearray(json.dumps(plans).encode()), dtype=torch.uint8)
    return tensors


def unpacked(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The inverse of `packed`."""

    def build(plan: Any) -> Any:
        if not isinstance(plan, list):
            return plan
        kind, *parts = plan
        parts = list(map(build, parts))
        if kind in ("list", "tuple"):
            return parts if kind == "list" else tuple(parts)
        builders: dict[str, Any] = {
            "tensor": tensors.__getitem__,
            "sparse": lambda described: _sparse(*described),
            "complex": torch.view_as_complex,
            "array": Tensor.numpy,
            "dict": dict,
        }
        return builders[kind](*parts)

    plans = json.loads(tensors[_PLAN].numpy().tobytes()) if _PLAN in tensors else {}
    dense = {name: value for name, value in tensors.items() if not name.startswith("pgmech/")}
    return dense | {name: build(plan) for name, plan in plans.items()}


def _sparse(
    indices: Tensor, values: Tensor, shape: list[int], layout: str, block: list[int] | None
) -> Tensor:
    entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    return entries.to_sparse(layout=getattr(torch, layout), blocksize=block)
