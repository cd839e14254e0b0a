"""A probe of the user's: a function from a subject to a dict of numbers."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pgmech.errors import PluginError
from pgmech.options import plain
from pgmech.plugins.registry import Plugin, find
from pgmech.probes.options import ProbeOptions

if TYPE_CHECKING:
    from pgmech.probes.result import OwnResult, Result
    from pgmech.probes.subject import Subject

# What a result is listed beside.
_TAKEN = [
    "probe",
    "settings",
    "name",
    "inputs",
    "weights_digest",
    "reused",
    "run_id",
    "seed",
    "epoch",
    "moment",
    "cell",
    "eval_block_acc",
    "n_inputs",
    "undefined",
    "notes",
    "findings",
    "converged",
    "values",
    "scalars",
    "figure",
]


@dataclass(frozen=True)
class OwnOptions(ProbeOptions):
    name: str
    digest: str  # Of its source, so that an edited probe neither reuses results nor logs beside them.
    values: tuple[tuple[str, Any], ...]
    changed: tuple[str, ...]

    @classmethod
    def of(cls, plugin: Plugin, given: Mapping[str, Any]) -> OwnOptions:
        values = plugin.settings(given)
        changed = tuple(name for name, one in plugin.options.items() if values[name] != one.default)
        return cls(plugin.name, plugin.digest(), tuple(values.items()), changed)

    def __post_init__(self) -> None:
        vars(self)["kind"] = self.name

    def keywords(self) -> dict[str, Any]:
        return dict(self.values)

    def changes(self) -> dict[str, Any]:
        return {"code": self.digest[:8]} | {name: self.keywords()[name] for name in self.changed}

    def measure(self, subject: Subject) -> Result:
        from pgmech.generators import seeded_streams

        plugin = find("probe", self.name)
        with seeded_streams(0), plugin.blamed():
            given = plugin.code(subject, **self.keywords())
        if not isinstance(given, Mapping) or not given:
            raise PluginError(
                f"The probe {self.name} must give a dict of numbers, not {reprlib.repr(given)}."
            )
        values = {self._key(key): self._numbers(key, plain(value)) for key, value in given.items()}
        undefined = {key: "the probe gave no finite number" for key, value in values.items() if value is None}
        return self.restored({"n_inputs": len(subject.inputs), "undefined": undefined, "notes": [], **values})

    def _key(self, key: Any) -> str:
        if not isinstance(key, str) or not re.fullmatch(r"\w[\w.-]{0,59}", key, re.ASCII) or key in _TAKEN:
            raise PluginError(
                f"The probe {self.name} can't call a number {key!r}. Use letters, digits, _, . and -, and "
                "none "
                f"of {', '.join(_TAKEN)}."
            )
        return key

    def _numbers(self, key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._numbers(key, plain(item)) for item in value]
        if not isinstance(value, int | float | None):
            raise PluginError(
                f"In the probe {self.name}, `{key}` must be a number or a list of them, not "
                f"{reprlib.repr(value)}."
            )
        return float(value) if value is not None and math.isfinite(value) else None

    def result_type(self) -> type[OwnResult]:
        from pgmech.probes.result import OwnResult

        return OwnResult

    def restored(self, saved: Mapping[str, Any]) -> Result:
        values = {key: value for key, value in saved.items() if key not in _TAKEN}
        return self.result_type()(**{key: saved[key] for key in saved.keys() - values.keys()}, values=values)
