"""The shape of the package. Who may import whom is checked by `make lint`."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import pgmech

ROOT = Path(__file__).parents[1]
SOURCES = sorted(
    path for top in ("pgmech", "commands", "probes", "mlruns_template") for path in (ROOT / top).rglob("*.py")
)


def test_help_imports_nothing_heavy():
    script = """
import sys
from pgmech.commands.main import COMMANDS, run
for command in [[], ["probe", "hessian"], *([name] for name in COMMANDS)]:
    assert run([*command, "--help"]) == 0
sys.exit(str({"torch", "numpy", "mlflow", "pandas", "matplotlib", "tqdm"} & sys.modules.keys() or "light"))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == "light\n"


@pytest.mark.parametrize("name", pgmech.__all__)
def test_the_public_api_is_documented(name):
    assert getattr(pgmech, name).__doc__
    assert f"`pgmech.{name}" in (ROOT / "docs" / "reference.md").read_text()


def test_no_private_part_of_torch_is_used():
    of_a_module = r"(?<!self)\._(modules|parameters|buffers|\w+_hooks)\b"
    private = re.compile(rf'(?<!")torch(\.\w+)*\._[a-zA-Z]|{of_a_module}')
    assert [path.name for path in SOURCES if private.search(path.read_text())] == []


@pytest.mark.parametrize(
    "path",
    [
        "pgmech.data.named_inputs",
        "pgmech.probes.subject.Subject",
        "pgmech.probes.walsh.measure.walsh",
        "pgmech.analyses.dynamics.cell.cell_dynamics",
        "pgmech.analyses.dynamics.figures.TimeScale",
        "pgmech.analyses.dynamics.figures.gap_figure",
        "pgmech.analyses.dynamics.options.DynamicsOptions",
        "pgmech.analyses.selection.select_cell",
        "pgmech.store.client.open_store",
    ],
)
def test_the_inner_names_that_programs_use_are_at_home(path):
    module, _, name = path.rpartition(".")
    assert getattr(import_module(module), name).__module__ == module
