"""A command that a message suggests runs as it is printed."""

import re
import shlex

import pytest
from common import TINY, flags
from recording import LABELS, recorded

import pgmech

NAME = '-it\'s; a "name" $HOME'


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    monkeypatch.setattr("pgmech.results.style.render", lambda *_, **__: b"")


def test_the_hint_to_delete_names_this_ensemble_in_this_store(store, cli):
    recorded(store, 0, name=NAME, project="ours")
    with pytest.raises(pgmech.UsageError) as refusal:
        recorded(store, 1, name=NAME, project="ours", labels=LABELS[::-1])
    [hint] = re.findall("`pgmech (.*)`", str(refusal.value))
    command, *words = shlex.split(hint)
    assert len(cli(command, "--yes", "--json", *words).json["deleted"]) == 1


def test_the_hint_to_choose_a_cell_chooses_it(store, cli):
    recorded(store, 0, params={"note": "long warmup", "version": "3.10", "sizes": [1, 2], "tag": ""})
    recorded(store, 0, params={"note": "none", "version": 3.1, "sizes": None, "tag": "a"})
    command = ["export", "mine", "--out", "p.npz", "--store", store, "--json"]
    hint = cli(*command).err.partition("Choose one:")[2]
    assert cli(*command, *shlex.split(hint)).json["n_replicas"] == 1


def test_the_next_commands_after_training(store, cli):
    done = cli("ensemble", "--seeds", 0, f"--name={NAME}", "--jobs", 1, "--store", store, *flags(TINY))
    *analyses, ui = (shlex.split(line)[1:] for line in done.err.partition("Next:\n")[2].splitlines())
    assert ui[0] == "ui" and {cli(*words).code for words in analyses} == {0}


def test_a_name_may_end_as_a_files_does(store, cli):
    for name in ("a.npz", "b.pt"):
        for seed in range(2):
            with pgmech.record(name, seed=seed, labels=[0, 1], store=store) as run:
                run.log(1, logits=[-2.0, 1.0 + seed])
    assert cli("geometry", "a.npz", "--store", store, "--json").json["n_replicas"] == 2
    assert "needs your module" in cli("probe", "gradient", "b.pt", "--store", store).err
    for words in (("geometry", "c.npz"), ("probe", "gradient", "c.pt")):
        assert "No such file" in cli(*words, "--store", store).err


def test_a_short_name_is_not_the_start_of_an_id(store):
    run_id = recorded(store, 0).run_id
    with pytest.raises(pgmech.UsageError, match="at least 8"):
        pgmech.show(run_id[:7], store=store)
    assert pgmech.show(run_id[:8].upper(), store=store).run_id == run_id
