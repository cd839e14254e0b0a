"""The shape of the package: who may import whom, and what is installed."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import pgmech

ROOT = Path(__file__).parents[1]
LAYERS = ["commands", "api", "studies", "runner", "store", "plots", "probes", "training", "analysis"]
SOURCES = sorted(
    path for top in ("pgmech", "commands", "probes", "mlruns_template") for path in (ROOT / top).rglob("*.py")
)
ONLY_IN = {
    "mlflow": "store",
    "click": "commands",
    "rich": "commands",
    "numba": "training",
    "distributed": "runner",
}


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return parts if parts[0] == "pgmech" else ("pgmech", *parts)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def rank(module):
    return LAYERS.index(module[1]) if len(module) > 1 and module[1] in LAYERS else len(LAYERS)


def test_imports_point_down():
    for path in SOURCES:
        here = module_of(path)
        for target in imports(path):
            assert ONLY_IN.get(target[0], here[1]) == here[1], (path, target)
            if target[0] == "pgmech":
                assert rank(target) >= rank(here), (path, target)
            elif here[1] == "analysis":
                assert target[0] in {"numpy", "scipy", *sys.stdlib_module_names}, (path, target)


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(module_of(path)[:-1]) for path in SOURCES}


def test_help_imports_nothing_heavy():
    script = """
import sys
from pgmech.commands.main import COMMANDS, run
for command in [[], ["probe", "hessian"], *([name] for name in COMMANDS)]:
    assert run([*command, "--help"]) == 0
sys.exit(str({"torch", "numpy", "mlflow", "pandas", "matplotlib", "rich"} & sys.modules.keys() or "light"))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == "light\n"


@pytest.mark.parametrize("name", pgmech.__all__)
def test_the_public_api_is_documented(name):
    assert getattr(pgmech, name).__doc__
    assert f"`pgmech.{name}" in (ROOT / "docs" / "python.md").read_text()
