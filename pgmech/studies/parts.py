"""What a long study keeps of each finished cell, so that it can go on from its folder without the store."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgmech.errors import UsageError
from pgmech.files import write_output
from pgmech.results.report import jsonable
from pgmech.spec import Spec
from pgmech.text import first_line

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
