"""The `>>>` examples in the docstrings."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest

import pgmech

FUNCTIONS = [name for name in pgmech.__all__ if name.islower()]
PACKAGE = Path(pgmech.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.stem != "__init__" and ">>> " in path.read_text()
]


@pytest.mark.parametrize("name", [*FUNCTIONS, "pgmech"])
def test_the_example_runs(name, trained_store, tmp_path, monkeypatch):
    monkeypatch.setenv("PGMECH_STORE", str(trained_store))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pgmech.results.style.render", lambda *_, **__: b"")  # Other tests draw.
    if name == "bench":
        bench = import_module("pgmech.analyses.bench.call")
        monkeypatch.setitem(
            bench.WORKLOADS, "epoch", bench.Workload(pgmech.Spec(length=5, depth=2, train_size=8))
        )
    subject = getattr(pgmech, name, pgmech)
    example = doctest.DocTestParser().get_doctest(subject.__doc__, {"pgmech": pgmech}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_other_examples_run(name):
    """These need no store."""
    public = {f"{getattr(pgmech, function).__module__}.{function}" for function in FUNCTIONS}
    examples = doctest.DocTestFinder().find(import_module(name))
    assert any(example.examples for example in examples)
    for example in examples:
        if example.name not in public:
            assert not doctest.DocTestRunner(verbose=False).run(example).failed, example.name
