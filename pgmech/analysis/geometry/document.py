"""A geometry result as plain values, for JSON and for the store."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from pgmech.analysis.geometry.estimate import Estimate


def _flat(estimates: dict[str, Estimate]) -> tuple[dict[str, Any], dict[str, str]]:
    values: dict[str, Any] = {}
    reasons: dict[str, str] = {}
    for name, estimate in estimates.items():
        values |= {name: estimate.value, f"{name}_se": estimate.se}
        if estimate.ci:
            values[f"{name}_ci"] = list(estimate.ci)
        if estimate.reason:
            reasons |= {key: estimate.reason for key in (name, f"{name}_se") if values[key] is None}
    return values, reasons


def document(value: Any) -> Any:
    """An estimate becomes `KEY`, `KEY_se` and, if it has one, `KEY_ci`. `undefined` explains each null."""
    if is_dataclass(value):
        own = {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
        flat, reasons = _flat(own.pop("estimates", {}))
        reasons |= own.pop("undefined", {})
        return flat | document(own) | ({"undefined": reasons} if reasons or flat else {})
    if isinstance(value, dict):
        return {key: document(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [document(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
