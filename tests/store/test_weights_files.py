"""Weights as people save them give the clean file's result; anything else gives a clear error."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from stock import stock_model

import pgmech
from pgmech.data import named_examples
from pgmech.errors import PgmechError, UsageError
from pgmech.models.build import build_model
from pgmech.models.flat import flat_weights
from pgmech.runner.request import make_request
from pgmech.spec import Spec
from pgmech.store.weights_files import read_weights, read_weights_as, write_weights

SPEC = Spec(length=5, width=8, ffn=12, depth=2)
MODEL = stock_model(SPEC)
STATE = MODEL.state_dict()
MOMENTS = {"state": {0: {"exp_avg": torch.ones(2)}}}
BESIDE = {
    "best": np.float64(0.5),
    "epoch": np.int64(3),
    "curve": np.ones(3, np.float32),
    "random": np.random.RandomState(0).get_state(),
    "args": argparse.Namespace(lr=0.1, out=Path("runs")),
    "loss": torch.tensor(0.1),
}


def prefixed(prefix):
    return {prefix + name: value for name, value in STATE.items()}


ORDINARY = {
    "plain.pt": lambda path: torch.save(STATE, path),
    "MODÈLE 1.PT": lambda path: torch.save(STATE, path),
    "legacy.pth": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "wrapped.pt": lambda path: torch.save({"epoch": 3, "model_state_dict": STATE}, path),
    "parallel.pt": lambda path: torch.save(prefixed("module._orig_mod."), path),
    "lightning.ckpt": lambda path: torch.save({"state_dict": prefixed("model.")}, path),
    "net.ckpt": lambda path: torch.save(
        {"state_dict": prefixed("net.") | {"criterion.weight": torch.ones(2)}, "optimizer_states": [MOMENTS]},
        path,
    ),
    "averaged.pt": lambda path: torch.save(torch.optim.swa_utils.AveragedModel(MODEL).state_dict(), path),
    "numpy.pt": lambda path: torch.save({"model": STATE, **BESIDE}, path),
    "parameters.pt": lambda path: torch.save(dict(MODEL.named_parameters()), path),
    "reversed.safetensors": lambda path: safetensors.torch.save_file(dict(reversed(STATE.items())), path),
}
WRONG = {
    "pickled objects": lambda path: torch.save(torch.nn.Linear(2, 2), path),
    "protocol 4": lambda path: torch.save(STATE, path, pickle_protocol=4),
    "damaged": lambda path: path.write_bytes(safetensors.torch.save(STATE)[:-7]),
    "of another kind": lambda path: path.write_text("version 1"),
    "not a state dict": lambda path: torch.save(torch.ones(3), path),
    "not a model that pgmech knows": lambda path: torch.save(torch.nn.Linear(2, 2).state_dict(), path),
    "norm_out.bias should be": lambda path: torch.save(STATE | {"norm_out.bias": torch.ones(3)}, path),
    "NaN": lambda path: torch.save(STATE | {"out_proj.bias": torch.tensor([torch.nan])}, path),
    "No such file": lambda path: None,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files(name, tmp_path):
    ORDINARY[name](tmp_path / name)
    spec, state = read_weights(tmp_path / name, heads=4)
    assert spec == SPEC
    assert state.weights.tolist() == flat_weights(MODEL).tolist()


@pytest.mark.parametrize("words", WRONG)
def test_wrong_files(words, tmp_path):
    WRONG[words](tmp_path / "model.pt")
    with pytest.raises(PgmechError, match=words):
        read_weights(tmp_path / "model.pt")


@pytest.mark.parametrize("layout", ["dicts", "prefixes"])
def test_a_key_picks_one_of_several_sets(layout, tmp_path):
    halved, path = {name: value / 2 for name, value in STATE.items()}, tmp_path / "both.pt"
    together = prefixed("model.") | {f"EMA.module.{name}": value for name, value in halved.items()}
    torch.save({"model": STATE, "EMA": halved} if layout == "dicts" else {"state_dict": together}, path)
    assert read_weights(path, "model", heads=4)[1].weights.tolist() == flat_weights(MODEL).tolist()
    assert read_weights(path, "EMA", heads=4)[1].weights.tolist() == (flat_weights(MODEL) / 2).tolist()
    for key in (None, "best"):
        with pytest.raises(UsageError, match=r"model', '.*EMA.*--key"):
            read_weights(path, key)


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_an_export_tells_its_heads_and_a_bare_file_is_asked_for_them(name, tmp_path):
    spec, path = Spec(length=5, width=6, ffn=12, depth=2, heads=3, train_size=9), tmp_path / name
    write_weights(path, build_model(spec).state_dict(), spec)
    assert read_weights(path)[0] == spec
    with pytest.raises(UsageError, match="has heads 3, but --heads is 2"):
        read_weights(path, heads=2)
    stock = stock_model(spec)
    stock.load_state_dict(torch.load(path) if name == "model.pt" else safetensors.torch.load_file(path))
    write_weights(path, stock.state_dict())
    with pytest.raises(UsageError, match="Give --heads"):
        read_weights(path)
    assert read_weights(path, heads=3, train_size=9)[0] == spec


def test_the_authors_names_for_the_cnn(tmp_path):
    spec = Spec(model="cnn", length=5, depth=11, width=3)
    model = build_model(spec)
    layers = {"in_proj": model.stem, "out_proj": model.head}
    layers["blocks"] = torch.nn.ModuleList(block.conv for block in model.blocks)
    layers["norms"] = torch.nn.ModuleList(block.norm for block in model.blocks)
    torch.save(torch.nn.ModuleDict(layers).state_dict(), tmp_path / "cnn.pt")
    found, state = read_weights(tmp_path / "cnn.pt", length=5)
    assert (found, state.weights.tolist()) == (spec, flat_weights(model).tolist())


def test_any_model_whose_options_are_given(cli, tmp_path):
    spec = make_request(task="sparse-parity", task_options={"bits": 6}, width=5, train_size=20).spec
    model = build_model(spec.reseeded(init_seed=3))
    torch.save({"state_dict": {f"net.{k}": v for k, v in model.state_dict().items()}, **BESIDE}, "mlp.ckpt")
    assert read_weights_as(tmp_path / "mlp.ckpt", spec).weights.tolist() == flat_weights(model).tolist()

    command = "probe", "gradient", "mlp.ckpt", "--inputs", "train", "--store", "none"
    named = "--task", "sparse-parity", "--set", "task.bits=6", "--train-size", 20
    examples = named_examples(spec, "train")
    logits, labels = model(torch.tensor(examples.inputs).float()), torch.tensor(examples.labels).float()
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).item()
    assert cli(*command, *named, "--set", "model.width=5", "--json").json["loss"] == pytest.approx(expected)
    assert "--model mlp --train-size 20" in cli(*command, *named, "--set", "model.width=5").out
    assert "1.weight should be (256, 6), and is (5, 6)" in cli(*command, *named).err
    assert "with --model, --task and --set" in cli(*command).err

    torch.save(STATE, "plain.pt")
    sizes = {"length": 5, "model_options": {"width": 8, "ffn": 12, "depth": 2}, "store": "none"}
    with pytest.raises(UsageError, match="Give --heads"):
        pgmech.probe("gradient", "plain.pt", model="transformer", **sizes)
    write_weights(tmp_path / "own.pt", STATE, SPEC)
    with pytest.raises(UsageError, match="records its own task and model"):
        pgmech.probe("gradient", "own.pt", model="transformer", heads=4, **sizes)


class Marker:
    """Unpickling it would make a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_is_not_run_and_the_callers_allowed_types_stay(tmp_path):
    torch.save({"model": STATE, "extra": Marker(tmp_path / "ran")}, tmp_path / "model.pt")
    with torch.serialization.safe_globals([np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        with pytest.raises(PgmechError, match="pickled objects"):
            read_weights(tmp_path / "model.pt")
        assert set(torch.serialization.get_safe_globals()) == before
    assert not (tmp_path / "ran").exists()
