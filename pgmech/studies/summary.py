"""What a study's folder holds beside its report, so that it can be scored or resumed without the store.

`summary.json` has a finished study's results, and `parts/` what a long study keeps of each finished cell.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pgmech.analyses.outlines import Outline
from pgmech.errors import UsageError
from pgmech.files import write_output
from pgmech.results.report import jsonable
from pgmech.spec import Spec
from pgmech.stats.estimate import Estimate
from pgmech.studies.values import Value
from pgmech.text import first_line

FILE, FORMAT = "summary.json", 1
# The table of why claims have no value, with the columns `key` and `reason`.
NOT_MEASURABLE = "not_measurable"
ANY_OTHER = "any without a value"  # The key there of a reason for all the claims that are not listed.


def file_name(label: str) -> str:
    """`fig-1a` for `Fig. 1a`."""
    return re.sub(r"\W+", "-", label).strip("-").lower()


@dataclass(frozen=True)
class Summary:
    study: str
    scale: str
    cap: int | None  # The most replicas of each size, if that is below the paper's count.
    version: str
    hardware: str
    ensembles: list[str]  # Their names in the store.
    values: dict[str, Value]  # Only those that are defined.
    figures: list[str]
    tables: dict[str, list[dict[str, Any]]]
    sets: list[Outline] = field(default_factory=list)
    format: int = FORMAT
    findings: list[str] = field(default_factory=list)  # Of a study that goes beyond the paper.

    @property
    def label(self) -> str:
        return self.scale if self.cap is None else f"{self.scale}, at most {self.cap} replicas"

    @property
    def caveat(self) -> str:
        """The warning that every figure carries if the runs are fewer or smaller than the paper's."""
        if self.scale == "quick":
            return "Quick scale: smaller runs, fewer replicas and other settings than at full scale."
        return "" if self.cap is None else f"Fewer replicas than at full scale, down to {self.cap} of a size."

    def why_not(self, key: str) -> str | None:
        """The reason that a claim has no value, if the study gave one."""
        reasons = {row["key"]: row["reason"] for row in self.tables.get(NOT_MEASURABLE, ())}
        return None if key in self.values else reasons.get(key, reasons.get(ANY_OTHER))

    def covers(self, scale: str, cap: int | None) -> bool:
        """Whether the study was run at this scale or a larger one, so that running it again adds nothing."""
        if self.scale != scale:
            return self.scale == "paper"
        return self.cap is None or (cap is not None and self.cap >= cap)

    def to_json(self) -> bytes:
        values = {
            key: {"value": one.value, "n": one.n, "se": one.se, "ci": one.ci, "units": one.units}
            for key, one in self.values.items()
        }
        return json.dumps(jsonable(asdict(self) | {"values": values}), allow_nan=False).encode() + b"\n"


def _with_interval(saved: dict[str, Any]) -> dict[str, Any]:
    """JSON gives the interval as a list, where an `Estimate` holds a tuple."""
    return {**saved, "ci": saved["ci"] and tuple(saved["ci"])}


def _outline(saved: dict[str, Any]) -> Outline:
    estimates = {name: Estimate(**_with_interval(one)) for name, one in saved["estimates"].items()}
    return Outline(**{**saved, "estimates": estimates})


def read_summary(folder: Path) -> Summary | None:
    path = folder / FILE
    if not path.is_file():
        return None
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"it has format {saved['format']}, not {FORMAT}")
        values = {key: Value(**_with_interval(one)) for key, one in saved["values"].items()}
        return Summary(**{**saved, "values": values, "sets": list(map(_outline, saved.get("sets", ())))})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"Can't read {path} ({first_line(error)}). Delete it, or choose another --out."
        ) from error


def read_summaries(out: Path, studies: Iterable[str]) -> dict[str, Summary]:
    """The summaries of those studies that a report's folder holds. Another command may be adding more."""
    return {name: summary for name in studies if (summary := read_summary(out / name))}


Rows = dict[int, dict[str, Any]]  # A few numbers of each replica, by its seed.


@dataclass(frozen=True)
class Parts:
    """A cell is known by the spec of its seed 0 and its budget, so one of another protocol is never taken."""

    study_folder: Path

    def _path(self, spec: Spec, budget: int) -> Path:
        return self.study_folder / "parts" / f"N{spec.train_size}-{spec.key[:12]}-{budget}.json"

    def read(self, spec: Spec, budget: int) -> Rows:
        path = self._path(spec, budget)
        try:
            return {int(seed): dict(row) for seed, row in json.loads(path.read_bytes()).items()}
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UsageError(
                f"Can't read {path} ({first_line(error)}). Delete it to run that part again."
            ) from error

    def write(self, spec: Spec, budget: int, rows: Rows) -> None:
        write_output(
            self._path(spec, budget), json.dumps(jsonable(dict(sorted(rows.items())))).encode() + b"\n"
        )
