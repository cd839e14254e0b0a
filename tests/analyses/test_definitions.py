"""One question has one answer, in whichever command and spelling it is asked."""

import numpy as np
import pytest
import torch
from common import TINY, mlflow_runs

import pgmech
from pgmech.runner.request import make_request
from pgmech.store import format1

QUICK = {"bootstrap": 0, "permutations": 0, "subsets": 100}


def test_an_untrained_network_that_is_right_has_reached_nothing(mirrored, store):
    options = {"length": 2, "depth": 1, "train_size": 8, "epochs": 3, "lr": 0.05, "eval_inputs": "all"}
    seeds = range(10, 16)
    trained = pgmech.ensemble(seeds, name="lucky", jobs=1, store=store, **options)
    runs = [pgmech.show(run_id, store=store) for run_id in trained.replicas["run_id"]]
    assert any(run.history["block_acc"][0] >= 0.8 > run.history["block_acc"][1] for run in runs)

    def by_definition(accuracy):
        after = list(accuracy[accuracy.ge(0.8).cummax()])
        if not after or min(after) >= 0.5:
            return "stable" if after else "never"
        return "retreat" if after[-1] < 0.5 else "recovery" if after[-1] >= 0.8 else "neither"

    classes = [by_definition(run.history["block_acc"][1:]) for run in runs]
    counts = {name: classes.count(name) for name in trained.report.values["classes"]}
    assert [run.endpoint_class for run in runs] == classes == trained.replicas["endpoint_class"].tolist()
    assert pgmech.runs(store=store)["endpoint_class"].tolist() == classes
    assert [run.data.tags["endpoint_class"] for run in mlflow_runs(store, "replicas")[1]][::-1] == classes
    assert (
        pgmech.dynamics("lucky", replicas=0, store=store).tables["replicas"]["endpoint_class"].tolist()
        == classes
    )
    assert pgmech.events("lucky", store=store).summary["classes"][0] == counts
    assert pgmech.geometry("lucky", store=store, **QUICK).report.values["classes"] == counts
    assert pgmech.geometry("lucky", epoch=0, store=store, **QUICK).report.values["classes"]["never"] == 6


def test_a_retreat_is_the_same_one_in_every_command(trained_store, cli, tmp_path):
    store, thresholds = trained_store, {"reach": 0.6, "fall": 0.4}
    usual, other = (pgmech.events("small", store=store, **one).events for one in ({}, thresholds))
    both = other.merge(usual, on="event", suffixes=("", "_usual"))
    event = both[both["retreat_epoch"] != both["retreat_epoch_usual"]].iloc[0]
    epoch = f"retreat:{event.number}"

    flags = ["--reach", 0.6, "--fall", 0.4, "--store", store]
    hints = cli("events", "small", "--filter", f"event={event.event}", *flags).err.splitlines()[-2:]
    zoomed, probed = (cli(*hint.split()[1:], "--json").json for hint in hints)
    assert event.last_high_epoch < zoomed["break_epoch"] <= event.retreat_epoch
    assert [one["epoch"] for one in probed["results"]] == [event.last_high_epoch, event.retreat_epoch]
    exported = cli(
        "export", event.run_id, "--epoch", epoch, "--out", tmp_path / "m.pt", *flags, "--json"
    ).json
    assert exported["epoch"] == event.retreat_epoch
    named = pgmech.load_model(event.run_id, epoch, store=store, **thresholds).state_dict()
    assert all(value.equal(named[key]) for key, value in torch.load(tmp_path / "m.pt").items())


@pytest.mark.parametrize(
    "settings", [{"model": "cnn"}, {"model": "cnn", "depth": 8}, {"split": "disjoint:9"}]
)
def test_a_spec_has_the_defaults_of_train_and_survives_its_short_form(settings):
    spec = pgmech.Spec(engine="torch", **settings)
    assert (
        spec
        == make_request(engine="torch", **settings).spec
        == format1.spec_from_dict(format1.spec_changes(spec))
    )


def test_words_in_any_case_and_numpy_numbers(store, cli):
    plain = pgmech.ensemble("0-2", name="E", vary={"lr": [0.5, 0.25]}, jobs=1, store=store, **TINY)
    options = {
        name: np.int64(value) if isinstance(value, int) else value.upper() for name, value in TINY.items()
    }
    options |= {"vary": {"LR": np.float32([0.5, 0.25])}, "keep": "Events", "optimizer": "AdamW"}
    assert pgmech.ensemble(np.arange(3), name="E", store=store, **options).replicas.equals(plain.replicas)

    def answer(*words):
        return cli(*words, "--store", store, "--json").json

    quick = ["E", "--bootstrap", 0, "--permutations", 0]
    assert answer("geometry", *quick, "--class", "All", "--window", "Tail", "--where", "LR=0.5") == answer(
        "geometry", *quick, "--class", "all", "--window", "tail", "--where", "lr=0.5"
    )
    assert answer("events", "E", "--by", "LR", "--sort", "Depth", "--filter", "Open=No") == answer(
        "events", "E", "--by", "lr", "--sort", "depth", "--filter", "open=no"
    )
    run = pgmech.show(plain.replicas["run_id"][0], store=store)  # A result stands for its run or ensemble.
    first = pgmech.probe("Walsh", run, np.int64(1), inputs="ALL", signal="Logits", store=store)
    assert first.result == pgmech.probe("walsh", run, 1, inputs="all", signal="logits", store=store).result
    assert pgmech.events(plain, reach=np.float32(0.75), by="lr", store=store).report.files()


@pytest.mark.parametrize("wrong", [{"limit": -1}, {"subject": 7}, {"where": ["lr"]}, {"reach": "high"}])
def test_a_wrong_argument_is_named(store, wrong):
    with pytest.raises(pgmech.UsageError, match=next(iter(wrong))):
        pgmech.events(store=store, **wrong)


@pytest.mark.parametrize("convert", [torch.Tensor.bfloat16, torch.Tensor.requires_grad_, list])
def test_geometry_takes_tensors_as_a_network_gives_them(convert):
    logits = torch.randn(4, 30, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    truth = (logits[0] > 0).int()
    expected = pgmech.geometry(truth=truth.numpy(), logits=logits.numpy(), **QUICK).chi_sg
    assert pgmech.geometry(truth=truth, logits=convert(logits), **QUICK).chi_sg == expected
