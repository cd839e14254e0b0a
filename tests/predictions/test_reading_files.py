"""Prediction files, in the forms that people save them, and the paper's release."""

import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
from synthetic import CURVES, ensemble

from pgmech.data import named_inputs, training_set, unseen
from pgmech.errors import PgmechError, UsageError
from pgmech.predictions.read import from_file
from pgmech.spec import Spec
from pgmech.thresholds import Thresholds

SPINS, TRUTH = ensemble(4)
LOGITS, BITS = -2 * np.arctanh(SPINS), TRUTH < 0


def saved(path, save=np.savez, **arrays):
    with path.open("wb") as file:
        save(file, **arrays)
    return path


def truth_of(replicas):
    return 1 - 2 * replicas.labels


def all_spins(replicas):
    return replicas.outputs(np.arange(len(replicas.seeds))).alignment * truth_of(replicas)


@pytest.mark.parametrize(
    "arrays",
    [
        {"truth": TRUTH, "spins": SPINS},
        {"truth": TRUTH.astype(np.int8), "logits": LOGITS},
        {"truth": BITS, "probabilities": 1 / (1 + np.exp(-LOGITS))},
        {"truth": BITS.astype(np.uint8), "logits": LOGITS.astype(np.float16)},
        {"truth": BITS.astype(np.float32), "logits": LOGITS.astype(">f4")},
        {"truth": np.asfortranarray(BITS.astype(int)), "logits": np.asfortranarray(LOGITS)},
        {"truth": TRUTH, "spins": SPINS, "config": {"a": "pickled extra"}, "names": ["x"]},
        {"truth": TRUTH, "spins": SPINS, "labels": {"a": "pickled extra"}, "predictions": [1, 2]},
    ],
)
@pytest.mark.parametrize(("name", "save"), [("a.npz", np.savez), ("B C.NPZ", np.savez_compressed)])
def test_every_form_reads_the_same(tmp_path, arrays, name, save):
    replicas = from_file(saved(tmp_path / name, save, **arrays))
    np.testing.assert_array_equal(truth_of(replicas), TRUTH)
    np.testing.assert_allclose(all_spins(replicas), SPINS, atol=1e-3)
    assert (replicas.name, replicas.warnings) == (name, ())


def test_no_position_axis_and_infinite_logits(tmp_path):
    replicas = from_file(saved(tmp_path / "a.npz", truth=[0, 1, 1], logits=[[-np.inf, np.inf, 0]]))
    assert truth_of(replicas).tolist() == [[1], [-1], [-1]]
    assert all_spins(replicas).tolist() == [[[1], [-1], [0]]]


def test_thresholds_hold_in_single_precision(tmp_path):
    curves = np.array([[0.9, 0.9]] * 4, np.float32)
    history = from_file(saved(tmp_path / "a.npz", truth=TRUTH, spins=SPINS, block_acc=curves)).history
    assert history.in_class("stable", Thresholds(0.9, 0.6)).all()


def test_every_optional_array_is_read(tmp_path):
    spec = Spec(length=6, train_size=9, eval_inputs="draws:24:1")
    inputs = named_inputs(spec, "eval")
    path = saved(
        tmp_path / "out.npz",
        truth=spec.problem.truth(inputs),
        logits=LOGITS,
        block_acc=[CURVES["retreat"]] * 4,
        heldout_block_acc=[CURVES["never"]] * 4,
        epochs=[1, 2, 4, 8, 16, 32],
        seeds=[5, 6, 7, 9],
        train_acc=[1, 1, 0.5, 1],
        train_inputs=training_set(spec),
        task=spec.task,
    )
    replicas = from_file(path)
    np.testing.assert_allclose(all_spins(replicas), SPINS)
    np.testing.assert_array_equal(replicas.unseen, unseen(spec, inputs))
    assert (replicas.seeds.tolist(), replicas.history.epochs[-1]) == ([5, 6, 7, 9], 32)
    assert replicas.members("memorization").tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"spins": np.where(np.arange(6) == 2, np.nan, SPINS)}, r"NaN at index \[0, 0, 2\]"),
        ({"spins": (1 - SPINS) / 2}, "name them `probabilities`"),
        ({"spins": LOGITS}, "must lie from -1 to 1"),
        ({"spins": None, "probabilities": SPINS}, "must lie from 0 to 1"),
        ({"spins": SPINS.transpose(0, 2, 1)}, r"\[replica, input=24, position=6\].*\(4, 6, 24\)"),
        ({"spins": SPINS[0]}, "must have the axes"),
        ({"spins": SPINS[:0]}, "must hold real numbers"),
        ({"spins": SPINS + 0j}, "must hold real numbers"),
        ({"spins": SPINS.astype(object)}, "`spins` .* is a pickled array"),
        ({"spins": None}, "exactly one of"),
        ({"logits": LOGITS}, "exactly one of"),
        ({"truth": None}, "has no `truth`"),
        ({"truth": TRUTH * np.arange(6).clip(0, 1)}, "all ±1 or all 0/1"),
        ({"truth": TRUTH[None]}, r"\[input, position\]"),
        ({"block_acc": np.full((4, 3), 95)}, "must lie from 0 to 1"),
        ({"block_acc": np.zeros((3, 4))}, "replica=4"),
        ({"block_acc": np.zeros((4, 2)), "epochs": [2, 1]}, "must increase"),
        ({"seeds": [0.5, 1, 2, 3]}, "whole numbers"),
        ({"unseen": np.arange(24)}, "only 0 and 1"),
    ],
)
def test_bad_arrays_are_named(tmp_path, changes, message):
    arrays = {
        key: value for key, value in ({"truth": TRUTH, "spins": SPINS} | changes).items() if value is not None
    }
    with pytest.raises(UsageError, match=message) as error:
        from_file(saved(tmp_path / "bad.npz", **arrays))
    assert "bad.npz" in str(error.value)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"seeds": [1, 1, 2, 3]}, "`seeds` has repeats"),
        ({"train_inputs": np.zeros((3, 5))}, "`train_inputs` is ignored"),
    ],
)
def test_doubtful_arrays_get_a_warning(tmp_path, changes, note):
    replicas = from_file(saved(tmp_path / "a.npz", **{"truth": TRUTH, "spins": SPINS} | changes))
    assert note in replicas.warnings[0]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_refused_or_read_right(tmp_path, save):
    path = saved(tmp_path / "a.npz", save, truth=TRUTH[:3], spins=SPINS[:2, :3])
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 5):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(all_spins(from_file(path)), SPINS[:2, :3])
            except UsageError:
                refused += 1
    assert refused > len(whole) / 5


def test_a_header_that_promises_too_much(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("truth.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (10**17,)}
        )
    with pytest.raises(UsageError, match="damaged"):
        from_file(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("numpy.lib.format.read_array", MemoryError("Unable to allocate 7.45 GiB")),
        ("numpy.lib.format.read_array", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        ("pgmech.predictions.files.containers.memory_limit", None),
    ],
)
def test_a_file_that_does_not_fit_in_memory_is_not_called_damaged(tmp_path, monkeypatch, target, error):
    path = saved(tmp_path / "a.npz", truth=TRUTH, spins=SPINS)
    monkeypatch.setattr(target, Mock(side_effect=error, return_value=100))
    with pytest.raises(PgmechError, match="more memory") as refusal:
        from_file(path)
    assert "damaged" not in str(refusal.value).replace(str(path), "")


def release_part(path, spins, truth, seeds):
    curves = np.array([CURVES["retreat"]] * len(seeds))
    return saved(
        path, final_xhat=-spins.astype("f4"), yspin=-truth.astype("f4"), seeds=seeds, block_acc=curves
    )


def test_the_release(tmp_path):
    spec, folder = Spec(), tmp_path / "L12_N1280"
    inputs = named_inputs(spec, "eval")
    spins, truth = ensemble(5, truth=spec.problem.truth(inputs))
    folder.mkdir()
    release_part(folder / "seeds0002-0003.npz", spins[[4, 3]], truth, [2, 3])
    part = release_part(folder / "seeds0000-0002.npz", spins[[1, 0, 2]], truth, [1, 0, 2])
    (folder / "._seeds0000-0002.npz").write_bytes(b"metadata")

    replicas = from_file(folder)
    assert replicas.seeds.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(all_spins(replicas), spins[:4], atol=1e-7)
    np.testing.assert_array_equal(truth_of(replicas), truth)
    np.testing.assert_array_equal(replicas.unseen, unseen(spec, inputs))
    assert "1 repeats of a seed" in replicas.notes[1]
    np.testing.assert_allclose(all_spins(from_file(part)), spins[:3], atol=1e-7)
    assert from_file(folder.rename(tmp_path / "L16_N2048")).unseen is None


def test_folders_that_are_not_one_ensemble(tmp_path):
    with pytest.raises(UsageError, match=r"no \.npz files"):
        from_file(tmp_path)
    release_part(tmp_path / "a.npz", SPINS, TRUTH, [0, 1, 2, 3])
    release_part(tmp_path / "b.npz", SPINS, -TRUTH, [4, 5, 6, 7])
    with pytest.raises(UsageError, match="differ in their inputs"):
        from_file(tmp_path)
    saved(tmp_path / "b.npz", truth=TRUTH, spins=SPINS)
    with pytest.raises(UsageError, match="not a part of the paper's release"):
        from_file(tmp_path)
