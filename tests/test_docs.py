"""The documented examples work, and the pages link to what exists."""

import re
import shlex
from pathlib import Path

import click
import pytest
from common import flags

from pgmech.commands.main import cli as root

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def commands(page):
    lines = re.findall(
        r"^(?:    |\$ )?pgmech ([a-z-]+(?: .*)?)$", page.read_text().replace("\\\n", " "), re.M
    )
    return [words for line in lines if (words := shlex.split(line.replace("'s ", " "), comments=True))]


def test_the_readme_runs_at_a_small_size(cli, store, monkeypatch):
    monkeypatch.setenv("PGMECH_STORE", str(store))
    small = {
        "train": [*flags(epochs=150, batch_size=24), "--name", "seed-7"],
        "ensemble": [*flags(epochs=30), "--seeds", "0-3", "--jobs", 1],
        "dynamics": ["--jobs", 1],
        "geometry": ["--class", "all"],  # So few replicas may have none in retreat.
    }
    examples = [words for words in commands(ROOT / "README.md") if words[0] not in ("ui", "--plugin")]
    assert len(examples) >= 6
    for words in examples:
        result = cli(*words, *(["--epochs", 10] if "--task" in words else small.get(words[0], [])))
        assert result.code == 0, (words, result.err)


def test_the_python_page_runs(store, monkeypatch):
    monkeypatch.setenv("PGMECH_STORE", str(store))
    names = run_page("python.md")
    assert names["run"].epochs == 40
    assert len(names["group"].replicas) == 4


def run_page(name):
    """The variables that a page's Python leaves."""
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.S):
        exec(block, names)
    return names


def test_your_own_networks_goes_from_a_loop_to_findings_groups_and_a_hessian(cli, store, monkeypatch):
    monkeypatch.setenv("PGMECH_STORE", str(store))
    names = run_page("your-networks.md")
    result, last = names["result"], names["last"]
    assert result.n_classes == 10 and result.report.findings and result.bit_acc > 0.9
    assert len(result.report.values["by_group"]) == 10
    assert last.lambda_min < last.lambda_max and len(names["every_seed"].table) == 8
    for words in commands(ROOT / "docs" / "your-networks.md"):
        assert words[0] == "ui" or cli(*words).code == 0, words


def test_your_own_task_and_model_runs_as_written(cli, store, tmp_path, monkeypatch):
    monkeypatch.setenv("PGMECH_STORE", str(store))
    monkeypatch.setattr("pgmech.results.style.render", lambda *_, **__: b"")
    page = (ROOT / "docs" / "your-task.md").read_text()
    (tmp_path / "mine.py").write_text(re.findall(r"```python\n(.*?)```", page, re.S)[0])
    lines = re.findall(r"```sh\n(.*?)```", page, re.S)[0].replace("\\\n", "").splitlines()
    _, trained, geometry, probed = (cli(*shlex.split(line)[1:], "--json").json for line in lines)
    assert len(trained["replicas"]) == 10 and len(probed["results"]) == 20
    assert geometry["by_group"][0]["chi_sg"] > geometry["by_group"][-1]["chi_sg"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    for words in commands(page):
        if "--plugin" in words:  # Another test runs these.
            continue
        command, context = root, click.Context(root)
        while isinstance(command, click.Group) and (found := command.get_command(context, words[0])):
            command, words = found, words[1:]
        if command is not root and "--help" not in words:  # Otherwise it is prose.
            command.make_context("pgmech", words)

    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
