"""What a faulty plugin or a wrong option is told, before any run is made."""

import shutil
import sys
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import pgmech
from pgmech.data import labels_of, named_examples, unseen
from pgmech.plugins import registry
from pgmech.plugins.registry import SHORTHAND, Plugin
from pgmech.runner.request import make_request
from pgmech.settings import SpecSettings
from pgmech.spec import SETTINGS
from pgmech.tasks.modular_addition import ModularAddition
from pgmech.tasks.prefix_parity import PrefixParity
from pgmech.tasks.sparse_parity import SparseParity

MINE = Path(__file__).with_name("mine.py")
RETURN = "return inputs, np.searchsorted(boundaries(), inputs.sum(1))"
LAST = "nn.Linear(hidden, shape.outputs))"
BOUNDED = """
class Bounded(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)
def unused(shape, hidden):"""


def line_of(text):
    return next(number for number, line in enumerate(MINE.read_text().splitlines(), 1) if text in line)


def wrapped(expression):
    """The model with a last layer that computes this."""
    layer = f"type('Last', (nn.Module,), {{'calls': 1, 'forward': lambda self, x: {expression}}})()"
    return LAST, f"nn.Linear(hidden, shape.outputs), {layer})"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (RETURN, "return inputs", "a pair (inputs, labels), not a ndarray"),
        (RETURN, f"{RETURN}[1:]", "labels with 64 rows, not the shape (63,)"),
        (RETURN, f"{RETURN} + 1", "labels from 0 to 2, since `classes` is 3, not from 1 to 3"),
        (RETURN, f"{RETURN} / 2", "labels that are whole numbers, not 0.5"),
        (RETURN, RETURN.replace("inputs,", "inputs * np.nan,"), "finite inputs"),
        (RETURN, "return inputs, missing", f"mine.py, line {line_of(RETURN)}, in sample: NameError"),
        ("rng.standard", "np.random.default_rng().standard", "the same data from the same seed"),
        ("rng.standard", "np.random.default_rng(0).standard", "other data from another seed"),
        ("size: int = 4", "size: int", "`size` of the task thirds needs a default"),
        ("3, 0.7, 0.6", "3, 0.5, 0.6", "`reach` and `fall` don't fit"),
        ('"lr": 0.05', '"lrr": 0.05', "not 'lrr'. Did you mean lr?"),
        ("inputs[:, 0] > 0", "inputs > 0", "`groups` must give one value for each input"),
        ("(pgmech.Task)", "", "must be a subclass of pgmech.Task"),
        ('"thirds"', '"prefix-parity"', "pgmech's own"),
        ("DROPOUT = 0.2", "DROPOUT = (", "SyntaxError"),
        ("DROPOUT = 0.2", "DROPOUT = 1 / 0", f"mine.py, line {line_of('DROPOUT =')}"),
        (
            LAST,
            "nn.Linear(hidden, 2))",
            "`shape.outputs` = 3 logits for each input, such as the shape (8, 3)",
        ),
        (LAST, "nn.Linear(hidden + 1, 3))", "mine.py, line"),
        (*wrapped("x.detach()"), "must pass a gradient to its weights"),
        (*wrapped("x * (setattr(self, 'calls', self.calls + 1) or self.calls)"), "the same gradient"),
        ("hidden: int = 8):", "hidden: int = 8):\n    return Bounded(4, 3)\n" + BOUNDED, "leave its weights"),
        ('"train_size": 30', '"train_size": 33', "more than 1 value per channel"),
        ("power: float", "epoch: float", "Every probe has an option `epoch`"),
    ],
)
def test_a_fault_is_named(old, new, words, cli, tmp_path):
    assert old in MINE.read_text()
    (tmp_path / "mine.py").write_text(MINE.read_text().replace(old, new))
    result = cli("--plugin", "mine.py", "train", "--task", "thirds", "--store", "store")
    assert result.code == 2 and words in result.err, result.err
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--task third", "Unknown task 'third'. Did you mean thirds?"),
        ("--task thirds --set task.siez=3", "no option 'siez'. Did you mean size? It has size."),
        ("--task thirds --set task.size=big", "--set task.size must be a whole number, not 'big'"),
        ("--task thirds --set size=3", "Write --set as task.NAME=VALUE"),
        ("--task thirds --length 3", "--length applies only with a task that has this option"),
        ("--task thirds --eval-inputs all", "no `all()`"),
        ("--task thirds --engine simd", "for the Transformer only"),
        ("--model mlp --width 3 --set model.width=4", "are one option"),
        ("--set model.hidden=4", "It has depth, width, heads, ffn"),
        ("--task sparse-parity --set task.k=31", "k <= bits"),
        ("--plugin absent.py", "There is no file absent.py"),
    ],
)
def test_a_wrong_option_is_named(options, words, cli, tmp_path):
    result = cli("--plugin", shutil.copy(MINE, tmp_path), "train", *options.split(), "--store", "store")
    assert result.code == 2 and words in result.err, result.err


def test_each_spelling_of_an_option_gives_one_spec():
    def spec(**options):
        return make_request(0, **options).spec

    assert spec(task_options={"length": "6"}, model_options={"depth": 2}) == spec(length=6, depth=2)
    assert spec(model="mlp", width=8) == spec(model="mlp", model_options={"width": "8"})
    own = spec(task="modular-addition", task_options={"modulus": 5}, optimizer="sgd", updates=3)
    assert (own.train_size, own.eval_inputs, own.beta2) == (15, "test", pgmech.Spec.beta2)


def test_shorthand_is_the_option_of_that_name_of_any_task_or_model():
    pgmech.register_model("wide")(lambda shape, width=3, act="relu": None)
    spec = pgmech.Spec(length=7, model="wide", width=5)
    assert (spec.task_options, spec.model_options) == ({"length": 7}, {"act": "relu", "width": 5})
    assert spec == pgmech.Spec(task_options={"length": 7}, model="wide", model_options={"width": 5})
    assert spec.differences(replace(spec, width=6, length=8)) == {"length": (7, 8), "width": (5, 6)}
    assert spec.used()["model.act"] == "relu" and spec.uses("width") and not spec.uses("depth")
    assert (spec.length, spec.width) == (7, 5) and not hasattr(spec, "depth")
    assert pgmech.Spec(model="cnn", heads=4) == pgmech.Spec(model="cnn")  # At its default, it passes.
    assert {name: SETTINGS[name].default for name in SHORTHAND}.items() <= pgmech.Spec().settings().items()
    for wrong in ({"length": 1}, {"length": "7"}, {"depth": 0}, {"width": 15}, {"model": "cnn", "heads": 2}):
        with pytest.raises(pgmech.UsageError, match=f"--{list(wrong)[-1]} "):
            pgmech.Spec(**wrong)
    with pytest.raises(TypeError, match="lenght"):
        pgmech.Spec(lenght=7)


def test_the_typed_keywords_of_a_spec_are_its_fields_and_the_shorthand():
    assert SpecSettings.__annotations__.keys() == {*(one.name for one in fields(pgmech.Spec)), *SHORTHAND}


def test_a_models_check_sees_all_its_options():
    def check(rows, columns):
        if rows > columns:
            raise pgmech.UsageError("Too many rows.")

    pgmech.register_model("table", check=check)(lambda shape, rows=1, columns=2: None)
    assert pgmech.Spec(model="table", model_options={"rows": "2"}).model_options["rows"] == 2
    with pytest.raises(pgmech.UsageError, match="Too many rows"):
        pgmech.Spec(model="table", model_options={"rows": 3})


def test_a_built_in_task_is_found_by_the_name_of_its_file(tmp_path, monkeypatch):
    source = (
        Path(sys.modules[SparseParity.__module__].__file__).read_text().replace("sparse-parity", "one-file")
    )
    (tmp_path / "one_file.py").write_text(source)
    monkeypatch.setattr(pgmech.tasks, "__path__", [*pgmech.tasks.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    try:
        assert make_request(task="one-file", train_size=8).name == "seed-0-one-file-N8"
        assert "one-file" in registry.names("task") and registry.find("task", "one-file").is_built_in
    finally:
        sys.modules.pop("pgmech.tasks.one_file", None)


@pytest.mark.parametrize("task", ["prefix-parity", "sparse-parity", "modular-addition"])
def test_a_task_tells_the_labels_of_its_inputs(task):
    spec = pgmech.Spec(task=task)
    examples = named_examples(spec, "draws:50:3")
    np.testing.assert_array_equal(labels_of(spec, examples.inputs), examples.labels)


def test_labels_that_a_task_cannot_know_are_not_guessed():
    @pgmech.register_task("negated")
    class Negated(SparseParity):
        def sample(self, count, rng):
            inputs, labels = super().sample(count, rng)
            return inputs, 1 - labels

    with pytest.raises(pgmech.UsageError, match="the labels that `sample` gives"):
        labels_of(pgmech.Spec(task="negated"), np.ones((2, 30)))
    for task, inputs in [("surface-code", np.ones((2, 4))), ("modular-addition", np.array([[1, 47]]))]:
        with pytest.raises(pgmech.UsageError, match="Give `labels`"):
            labels_of(pgmech.Spec(task=task), inputs)


def test_an_option_takes_none_where_its_annotation_does():
    def model(shape, rate: float | None = 0.1, sizes=(4, 4), word: "str | None" = "a"):
        pass

    def optional(shape, sizes: tuple | None = (4, 4)):
        pass

    plugin = Plugin("model", "mine", model)
    assert plugin.settings({"rate": "None", "sizes": "2,3", "word": None}) == {
        "rate": None,
        "sizes": (2, 3),
        "word": None,
    }
    with pytest.raises(pgmech.UsageError, match="count must be a whole number, not None"):
        Plugin("model", "mine", lambda shape, count=1: None).settings({"count": None})
    assert Plugin("model", "mine", optional).settings({"sizes": None}) == {"sizes": None}
    assert plugin.settings({"rate": 1, "word": "007"}) == {"rate": 1.0, "sizes": (4, 4), "word": "007"}


def test_a_subclass_of_our_tasks_is_never_trained_on_our_labels():
    @pgmech.register_task("flipped")
    class Flipped(PrefixParity):
        def sample(self, count, rng):
            inputs, labels = super().sample(count, rng)
            return inputs, 1 - labels

    @pgmech.register_task("shifted")
    class Shifted(ModularAddition):
        def sample(self, count, rng):
            inputs, labels = super().sample(count, rng)
            return inputs, (labels + 1) % self.modulus

    assert make_request(task="flipped").spec.thresholds.curve == "heldout_block_acc"  # Not the paper's.
    for name in ("train", "heldout"):
        examples = named_examples(make_request(task="flipped").spec, name)
        assert (examples.labels != PrefixParity().targets(examples.inputs)).all()
    with pytest.raises(pgmech.UsageError, match="every input and label that `sample` gives"):
        make_request(task="shifted")


def test_large_inputs_stay_distinct_and_an_encodings_file_counts(tmp_path):
    file = str(tmp_path / "features.npy")

    @pgmech.register_task("rows")
    class Rows(pgmech.Task):
        def sample(self, count, rng):
            rows = rng.integers(0, 100, count)
            return 2**40 + rows, rows % 2

        def encode(self, inputs):
            return np.load(file)[inputs - 2**40]

    np.save(file, np.eye(100))
    spec = make_request(task="rows", train_size=20).spec
    train, inputs = (named_examples(spec, name).inputs for name in ("train", "eval"))
    assert unseen(spec, inputs).tolist() == [one not in train for one in inputs]
    np.save(file, 2 * np.eye(100))
    assert make_request(task="rows", train_size=20).spec.key != spec.key


SOURCE = """
import helpers
from functools import partial
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
import numpy as np, torch
SIZES, CALLS, UNUSED = {"wide": 4}, [], 1
@dataclass(slots=True)
class Config:
    deep: int = 3
    units: list = field(default_factory=lambda: [8])
OBJECTS = SimpleNamespace(rate=1), Path("a.pt"), torch.float16, Config(5), np.random.default_rng(6)
double = np.vectorize(lambda x: 2 * x)
class Block:
    scale, _cache, lazy = 2, {}, None
    @torch.no_grad()
    def __call__(self, x):
        type(self).lazy = double(OBJECTS[-1].random())
        SIZES["last"] = x
        self._cache[x] = x
        return self.scale * helpers.act(x)
def make(shape, act=partial(max, 0)):
    '''About.'''
    import late
    CALLS.append(shape)
    return Block()(SIZES["wide"]) + late.OFFSET
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ('"wide": 4', '"wide": 5', True),
        ("lazy = 2", "lazy = 3", True),
        ("self.scale *", "self.scale +", True),
        ("rate=1", "rate=2", True),
        ("a.pt", "b.pt", True),
        ("float16", "float32", True),
        ("Config(5)", "Config(4)", True),
        ("deep: int = 3", "deep: int = 2", True),
        ("[8]", "[9]", True),
        ("default_rng(6)", "default_rng(7)", True),
        ("2 * x", "3 * x", True),
        ("max, 0", "max, 1", True),
        ("return x", "return -x", True),
        ("OFFSET = 0", "OFFSET = 1", True),
        ("[], 1", "[], 2", False),
        ("About.", "Other words.", False),
        ("def other(): pass", "def other(): return 1", False),
    ],
)
def test_a_digest_covers_what_the_code_reaches_and_no_more(old, new, matters, tmp_path, monkeypatch):
    def digest(folder, *change):
        folder.mkdir()
        files = {"main": SOURCE, "helpers": "def act(x): return x\ndef other(): pass", "late": "OFFSET = 0"}
        assert any(old in text for text in files.values())
        for name, text in files.items():
            (folder / f"{name}.py").write_text(text.replace(*change))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            make = import_module("main").make
            plugin = Plugin("model", "mine", make)
            found = plugin.digest()
            make(1)
            assert plugin.digest() == found
        for name in files:
            del sys.modules[name]
        return found

    assert (digest(tmp_path / "a", "", "") != digest(tmp_path / "b", old, new)) == matters
