"""Which of several plugins counts, what each imports, and what its digest passes over."""

import sys

import pytest

import pgmech
from pgmech.models.build import build_model
from pgmech.plugins.loading import load
from pgmech.plugins.registry import Plugin, find
from pgmech.plugins.shipping import pack, unpacked

MODEL = """
import logging, os
from pathlib import Path
from torch import nn
import pgmech
{above}
@pgmech.register_model("{name}")
def tiny(shape, hidden: int = {default}):
    {body}
    return nn.Sequential(nn.Flatten(), nn.Linear(shape.inputs[0], {width}), nn.LazyLinear(shape.outputs))
"""


@pytest.fixture(autouse=True)
def own_imports(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("helper", "kit", "parts")]:
        del sys.modules[name]


def written(folder, files=(), above="", name="tiny", default=1, body="pass", width="hidden"):
    text = MODEL.format(above=above, name=name, default=default, body=body, width=width)
    for path, content in {"mine.py": text, **dict(files)}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content)
    return str(folder / "mine.py")


def hidden_of(cli, *words):
    result = cli(*words, "models", "--json")
    return result.json["models"][-1]["options"]["hidden"], result.err


def test_the_plugin_that_was_named_last_wins_and_a_clash_is_told(cli, tmp_path, monkeypatch):
    a, b, c = (written(tmp_path / folder, default=n) for n, folder in enumerate("abc"))
    assert hidden_of(cli, "--plugin", a, "--plugin", a) == (0, "")
    hidden, said = hidden_of(cli, "--plugin", b)
    assert hidden == 1 and f"Two models are called tiny. Using `tiny` of {b}, not `tiny` of {a}" in said
    assert hidden_of(cli, "--plugin", a, "--plugin", b, "--plugin", a)[0] == 0
    monkeypatch.setenv("PGMECH_PLUGINS", c)
    hidden, said = hidden_of(cli, "--plugin", b)
    assert hidden == 1 and f"not `tiny` of {c}" in said


def test_a_scripts_own_plugin_outranks_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("PGMECH_PLUGINS", written(tmp_path))
    own = pgmech.register_model("tiny")(lambda shape: None)
    assert find("model", "tiny").code is own


@pytest.mark.parametrize(
    ("file", "above", "body"),
    [
        ("helper.py", "from helper import WIDTH", "pass"),
        ("helper.py", "", "from helper import WIDTH"),
        ("kit/sizes.py", "", "from kit.sizes import WIDTH"),
    ],
)
def test_each_plugin_imports_its_own_neighbours(file, above, body, tmp_path):
    for name, width in (("a", 3), ("b", 5)):
        load(written(tmp_path / name, {file: f"WIDTH = {width}"}, above, name, body=body, width="WIDTH"))

    def width_of(name):
        return build_model(pgmech.Spec(task="sparse-parity", model=name))[1].out_features

    assert [width_of(name) for name in "abab"] == [3, 5, 3, 5]
    with unpacked(pack()):
        assert [width_of(name) for name in "ba"] == [5, 3]


def digests(folder, *files, **parts):
    load(written(folder, *files, **parts))
    return find("model", "tiny").digests()


@pytest.mark.parametrize(
    "parts",
    [
        {"above": "log = logging.getLogger(__name__)", "body": "log.debug('building')"},
        {"above": "HERE = Path(__file__).parent", "body": "print(HERE)"},
        {"above": "FILE = os.path.join(os.path.dirname(__file__), 'w.npy')", "body": "print(FILE)"},
    ],
)
def test_a_moved_folder_is_no_edit(parts, tmp_path):
    assert digests(tmp_path / "here", **parts)[0] == digests(tmp_path / "there", **parts)[0]


def test_a_lazy_import_is_no_edit_and_what_it_imports_counts(tmp_path):
    found = []
    for width in (3, 5):
        files = {
            "kit/__init__.py": "",
            "kit/parts.py": "def width():\n global np\n import numpy as np\n from . import sizes\n"
            " return np.abs(sizes.WIDTH)",
            "kit/sizes.py": f"WIDTH = {width}",
        }
        found.append(digests(tmp_path / str(width), files, body="from kit import parts; parts.width()")[0])
        plugin = find("model", "tiny")
        with plugin.blamed():
            plugin.code(pgmech.Spec(length=4).shape)
        assert plugin.digest() == found[-1]
    assert found[0] != found[1]


@pytest.mark.parametrize("body", ["(lambda c: c.WIDTH)(helper)", "getattr(helper, 'WIDTH')"])
def test_of_a_module_that_is_passed_on_the_named_parts_count(body, tmp_path):
    first, other_width, other_rest = (
        digests(tmp_path / str(n), {"helper.py": text}, above="import helper", body=body)[0]
        for n, text in enumerate(["WIDTH, REST = 1, 1", "WIDTH, REST = 2, 1", "WIDTH, REST = 1, 2"])
    )
    assert first == other_rest != other_width


def test_runs_are_found_by_the_other_digest_of_their_source(tmp_path, store, monkeypatch):
    def trained():
        return pgmech.train(task="sparse-parity", model="tiny", train_size=8, epochs=1, store=store)

    inner = 'class Block:\n        """{}"""'
    ours, released = digests(tmp_path, body=inner.format("One."))
    assert ours != released == "498af2daec1ada5f"
    with monkeypatch.context() as patch:
        patch.setattr(Plugin, "digests", lambda self: ("built in" if self.is_built_in else released,) * 2)
        first = trained()
    assert trained().run_id == first.run_id and pgmech.load_model(first, store=store)
    assert digests(tmp_path, body=inner.format("Two."))[0] == ours
