"""mypy sees the public functions' keywords and their results' fields from a user's script."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Each line that mypy must refuse ends with the kind of its error.
SCRIPT = """
import pgmech

run = pgmech.train(7, length=8, lr=1e-3, epochs=10)
trained = pgmech.ensemble("0-9", name="main", vary={"lr": [1e-3, 2e-3]}, task_options={"bits": 9})
found = pgmech.geometry(trained, endpoint_class="retreat", matched=6)
gap: float | None = found.gap_residual
first = pgmech.events(trained, reach=0.7).events.iloc[0]
update: int = pgmech.zoom(first, before=5).break_update
pgmech.branch(run, "last-high", lr=1e-4, out="branches")
pgmech.probe("hessian", run, 150, top=2)
with pgmech.record("mine", seed=1, labels=[0, 1]) as recorder:
    recorder.log(1, logits=[0.3, -0.2])

pgmech.train(seed="seven")  # arg-type
pgmech.train(lenght=8)  # call-arg
pgmech.train(lr="fast")  # arg-type
pgmech.zoom(run, befor=3)  # call-arg
pgmech.branch(run, width=32)  # call-arg
pgmech.geometry("main", bootstrp=10)  # call-arg
found.gap_residul  # attr-defined
text: str = run.epochs  # assignment
pgmech.trian()  # attr-defined
"""


@pytest.mark.slow
def test_mypy_refuses_just_the_wrong_lines_of_a_script(tmp_path):
    shutil.copytree(ROOT / "pgmech", tmp_path / "pgmech")
    for folder in ("commands", "probes", "mlruns_template"):  # As the wheel installs them.
        shutil.copytree(ROOT / folder, tmp_path / "pgmech" / folder)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "script.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    refused = re.findall(r"^script\.py:(\d+): error: .*\[([a-z-]+)\]$", printed, re.MULTILINE)
    lines = enumerate(SCRIPT.splitlines(), 1)
    assert refused == [(str(number), line.split("# ")[1]) for number, line in lines if "# " in line], printed
