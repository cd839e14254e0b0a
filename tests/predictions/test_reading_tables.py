"""Tables and data frames: names stay names, rows go by their ids, and columns by their names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from synthetic import classifiers

from pgmech.analyses.geometry.subjects import gather
from pgmech.analyses.options.predictions import GeometryOptions
from pgmech.errors import UsageError

LOGITS, LABELS = classifiers(3, count=2)
P, ANSWERS = softmax(LOGITS, -1), LOGITS.argmax(-1)
WORDS, PHOTOS = np.array(["ant", "bee", "fly"]), np.array([f"photo_{place}.png" for place in range(30)])
SHUFFLES = [np.random.default_rng(seed).permutation(30) for seed in range(2)]
FINDINGS, SCORES = ["fever", "cough", "rash"], np.random.default_rng(0).random((2, 30, 3))
PRESENT = np.random.default_rng(1).integers(2, size=(30, 3))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PGMECH_STORE", str(tmp_path / "no store"))


def read(*subjects, labels=None, groups=None, **options):
    options = GeometryOptions.from_keywords(**options)
    [found] = gather(subjects, None, None, options, lambda *_: None, labels=labels, groups=groups)[1]
    return found


def right(replicas):
    return replicas.outputs(np.arange(len(replicas.seeds))).right.squeeze()


def assert_as_given(replicas):
    """Each seed is right on the very inputs on which it was."""
    np.testing.assert_array_equal(right(replicas), ANSWERS == LABELS)
    assert replicas.n_classes == 3 and not replicas.warnings


def table(name, rows=slice(None), **columns):
    frame = pd.DataFrame(columns).iloc[rows]
    frame.to_csv(name, index=False) if name.endswith(".csv") else frame.to_parquet(name, index=False)
    return name


def seeds(columns, rows=(slice(None),) * 2, suffix="csv"):
    return [table(f"seed{seed}.{suffix}", rows[seed], **columns(seed)) for seed in range(2)]


def long_table(**columns):
    columns = {"input": np.arange(30), "label": LABELS, "prediction": ANSWERS} | columns
    flat = {name: np.broadcast_to(values, (2, 30)).ravel() for name, values in columns.items()}
    return table("long.csv", seed=np.repeat([0, 1], 30), **flat)


@pytest.mark.parametrize(
    "spelling",
    [
        ["None", "NA", "null"],
        ["nan", "N/A", "mild"],
        ["3.1", "3.10", "3.9"],
        ["389", "0389", "4"],
        ["1", "2", "None"],
        ["кошка", "a, b", 'say "x"'],
        [str(2**60 + step) for step in range(3)],
    ],
)
def test_names_stay_as_they_are_written(spelling):
    spelt = np.array(spelling)
    labels, groups = table("labels.csv", label=spelt[LABELS]), table("groups.csv", group=spelt[LABELS])
    by_seed = read(*seeds(lambda seed: {"prediction": spelt[ANSWERS[seed]]}), labels=labels, groups=groups)
    long = read(long_table(label=spelt[LABELS], prediction=spelt[ANSWERS], group=spelt[LABELS]))
    for found in (by_seed, long):
        assert_as_given(found)
        assert found.groups.tolist() == spelt[LABELS].tolist()


@pytest.mark.parametrize("written", ["{:.1f}", "{:02}", "{:.18e}", "{:+}"])
def test_one_number_in_two_spellings_is_one_class(written):
    files = seeds(lambda seed: {"prediction": list(map(written.format, ANSWERS[seed]))})
    assert_as_given(read(*files, labels=table("labels.csv", label=LABELS)))


def test_where_tells_apart_what_is_equal_only_as_numbers():
    frame = pd.read_csv(long_table())
    pd.concat([frame.assign(version="3.10"), frame.assign(version="3.1", prediction=0)]).to_csv("long.csv")
    assert_as_given(read("long.csv", where=["version=3.10"]))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("ours", "theirs", "ids"),
    [
        ("image_id", "image_id", PHOTOS),
        ("id", "ImageId", np.arange(30)),
        ("photo", "photo", PHOTOS),
        ("example", "example", np.arange(30)),
        ("photo", "picture", PHOTOS),
    ],
)
def test_rows_are_matched_by_their_ids(ours, theirs, ids, suffix):
    files = seeds(lambda seed: {theirs: ids, "prediction": ANSWERS[seed], "label": LABELS}, SHUFFLES, suffix)
    groups = table("groups.csv", SHUFFLES[0], **{ours: ids}, kind=WORDS[LABELS])
    found = read(*files, labels=table("labels.csv", **{ours: ids}, gold=LABELS), groups=groups)
    assert_as_given(found)
    assert found.groups.tolist() == WORDS[LABELS].tolist()


def test_ids_win_over_columns_that_only_number_the_rows():
    for seed, rows in enumerate(SHUFFLES):
        frame = pd.DataFrame({"file": PHOTOS, "rank": SHUFFLES[0], "prediction": ANSWERS[seed]}).iloc[rows]
        frame.reset_index(drop=True).assign(id=range(30)).to_csv(f"seed{seed}.csv")
    pd.DataFrame({"id": range(30), "file": PHOTOS, "label": LABELS}).to_csv("labels.csv")
    assert_as_given(read("seed*.csv", labels="labels.csv"))


def test_ids_in_arrays_and_in_a_long_table():
    for seed, rows in enumerate(SHUFFLES):
        np.savez(f"seed{seed}.npz", logits=LOGITS[seed, rows], ids=PHOTOS[rows], labels=LABELS[rows])
    assert_as_given(read("seed*.npz", labels=table("labels.csv", image_id=PHOTOS, label=LABELS)))
    pd.read_csv(long_table(input=PHOTOS)).rename(columns={"input": "image_id"})[::-1].to_csv("long.csv")
    found = read("long.csv", groups=table("groups.csv", SHUFFLES[0], image_id=PHOTOS, group=LABELS))
    assert_as_given(found)
    assert found.groups.tolist() == LABELS.tolist()
    with pytest.raises(UsageError, match="has no ids"):
        read("long.csv", groups=LABELS)


@pytest.mark.parametrize(
    ("ours", "theirs", "rows", "message"),
    [
        ({}, {"photo": PHOTOS}, SHUFFLES, "different orders"),
        ({}, {"id": range(30)}, [SHUFFLES[0]] * 2, "out of their order"),
        ({"photo": PHOTOS}, {"photo": np.strings.add("test/", PHOTOS)}, SHUFFLES, "differ in their inputs"),
        ({"path": PHOTOS}, {"id": range(100, 130)}, SHUFFLES, "differ in their inputs"),
        ({"case_id": np.arange(30) // 2}, {"case_id": np.arange(30) // 2}, SHUFFLES, "each once"),
    ],
)
def test_rows_that_can_not_be_matched(ours, theirs, rows, message):
    files = seeds(lambda seed: theirs | {"prediction": ANSWERS[seed]}, rows)
    with pytest.raises(UsageError, match=message):
        read(*files, labels=table("labels.csv", **ours, label=LABELS))


@pytest.mark.parametrize("pattern", ["prob_{}", "{}", "score_{}", "{}_prob", "P({})"])
@pytest.mark.parametrize("classes", [WORDS, np.array([7, 8, 10]), np.array(["en", "id", "step"])])
def test_columns_are_matched_by_name_in_each_file_or_frame(pattern, classes):
    orders = [[2, 0, 1], [1, 2, 0]]
    frames = [
        pd.DataFrame({pattern.format(classes[k]): P[seed, :, k] for k in order})
        for seed, order in enumerate(orders)
    ]
    files = seeds(lambda seed: frames[seed])
    assert_as_given(read(*files, labels=classes[LABELS], outputs="probabilities"))
    assert_as_given(read({"labels": classes[LABELS], "probabilities": frames}))


def test_data_frames_are_matched_by_their_index():
    labels = pd.Series(LABELS, PHOTOS)
    frames = [pd.DataFrame(LOGITS[seed], PHOTOS).iloc[rows] for seed, rows in enumerate(SHUFFLES)]
    found = read({"labels": labels, "logits": frames}, groups=labels.iloc[SHUFFLES[0]])
    assert_as_given(found)
    assert found.groups.tolist() == LABELS.tolist()
    # After `train_test_split` the labels keep their index, and the predictions have pandas' own.
    split = pd.Series(LABELS, 3 * SHUFFLES[0])
    assert_as_given(read({"labels": split, "predictions": list(map(pd.Series, ANSWERS))}))
    shuffled = pd.Series(LABELS, SHUFFLES[0])
    assert_as_given(read({"labels": LABELS, "logits": LOGITS}, groups=shuffled))
    with pytest.raises(UsageError, match="out of their order"):
        read({"labels": shuffled, "predictions": list(map(pd.Series, ANSWERS))})


@pytest.mark.parametrize(
    ("name", "scored"), [("prob_ant", 0), ("ant_score", 0), ("p_bee", 1), ("p", 1), ("not_ant", 1)]
)
def test_one_column_is_for_the_class_that_it_names(name, scored):
    files = seeds(lambda _: {name: np.where(scored == LABELS % 2, 0.9, 0.1)})
    assert right(read(*files, labels=WORDS[LABELS % 2], outputs="probabilities")).all()


def test_a_class_without_inputs_keeps_its_column():
    labels, files = WORDS[LABELS % 2], seeds(lambda seed: dict(zip(WORDS, P[seed].T, strict=True)))
    assert read(*files, labels=labels, outputs="probabilities").n_classes == 3
    files = seeds(lambda seed: dict(zip(WORDS, LOGITS[seed].T, strict=True)))
    with pytest.raises(UsageError, match=r"--classes 2 if .* --classes 3 if"):
        read(*files, labels=labels, outputs="logits")
    assert [read(*files, labels=labels, outputs="logits", classes=k).n_classes for k in (2, 3)] == [2, 3]


@pytest.mark.parametrize(
    ("columns", "labels", "message"),
    [
        (["ant", "bee", "gnat"], WORDS[LABELS], "not all in the same way"),
        (["z", "x", "y"], WORDS[LABELS], "nothing says which"),
        (["logit_0"], LABELS % 2, "may be for class 0"),
    ],
)
def test_columns_that_can_not_be_matched(columns, labels, message):
    files = seeds(lambda seed: dict(zip(columns, LOGITS[seed].T, strict=False)))
    with pytest.raises(UsageError, match=message):
        read(*files, labels=labels, outputs="logits")


def test_with_outputs_the_only_candidate_is_the_one():
    for name in ("label", "group", "answer"):
        files = seeds(lambda seed, name=name: {"id": np.arange(30) + 100, name: ANSWERS[seed]})
        assert_as_given(read(*files, labels=LABELS, outputs="predictions"))
    files = seeds(
        lambda seed: {"photo": PHOTOS, "gold": LABELS} | dict(zip("abc", LOGITS[seed].T, strict=True))
    )
    assert_as_given(read(*files, labels=LABELS, outputs="logits"))
    for seed in range(2):
        np.savez(f"hard{seed}.npz", labels=ANSWERS[seed], ids=PHOTOS)
        np.savez(f"soft{seed}.npz", predictions=LOGITS[seed], label_ids=LABELS)
    assert_as_given(read("hard*.npz", labels=LABELS, outputs="predictions"))
    assert_as_given(read("soft*.npz", labels=LABELS, outputs="logits"))
    np.savez("all.npz", labels=LABELS, y_prob=P, seeds=[3, 4])
    assert_as_given(read("all.npz", outputs="probabilities"))
    with pytest.raises(UsageError, match="has no `probabilities`"):
        read({"labels": LABELS, "first": P, "second": P}, outputs="probabilities")


def test_a_folder_of_seeds_beside_several_labels_and_attributes():
    Path("study").mkdir()
    for seed, scores in zip((10, 1), SCORES[::-1], strict=True):
        np.save(f"study/model_{seed}.npy", scores)
    labels = table("study/gold.csv", **dict(zip(FINDINGS, PRESENT.T, strict=True)))
    attributes = table("study/attributes.csv", age=20 + LABELS, sex=np.array(["F", "M"])[LABELS % 2])
    given = {"labels": labels, "outputs": "probabilities"}
    found = read("study", **given)
    np.testing.assert_array_equal(right(found), (SCORES > 0.5) == PRESENT)
    assert found.seeds.tolist() == [1, 10]
    assert read("study", **given, groups=attributes, group_by="age").groups.tolist() == list(20 + LABELS)
    with pytest.raises(UsageError, match="--group-by sex"):
        read("study", **given, groups=attributes)


@pytest.mark.parametrize(("label", "output"), [("{}", "prob_{}"), ("has_{}", "{}"), ("{}_true", "{}_pred")])
def test_several_labels_find_their_columns_by_name(label, output):
    truth = pd.DataFrame(PRESENT, columns=list(map(label.format, FINDINGS)))
    frames = [pd.DataFrame(one, columns=list(map(output.format, FINDINGS))).iloc[:, ::-1] for one in SCORES]
    files = seeds(lambda seed: {"id": PHOTOS, **frames[seed]}, SHUFFLES)
    from_files = read(*files, labels=table("labels.csv", id=PHOTOS, **truth), outputs="probabilities")
    from_frames = [read({key: truth, "probabilities": frames}) for key in ("labels", "truth")]
    for found in (from_files, *from_frames):
        np.testing.assert_array_equal(right(found), (SCORES > 0.5) == PRESENT)


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le"])
def test_another_encoding_is_named_as_the_cause(encoding):
    Path("long.csv").write_text("seed,input,label,prediction\n" + "0,0,кошка,собака\n" * 30, encoding)
    with pytest.raises(UsageError, match=r"encoding.*Save it as UTF-8"):
        read("long.csv")


def test_a_cell_that_is_no_number_does_not_turn_scores_into_ids():
    frame = pd.DataFrame(LOGITS[0]).astype(object)
    frame.iloc[0, 0] = "NaN"
    for header in (False, ["a", "b", "c"]):
        frame.to_csv("seed0.csv", header=header, index=False)
        with pytest.raises(UsageError, match="has 'NaN'"):
            read("seed0.csv", labels=LABELS % 2, outputs="logits")


def test_what_only_looks_like_ids_or_groups():
    files = seeds(lambda seed: {"class_id": ANSWERS[seed], "run_id": seed, "prediction": ANSWERS[seed]})
    assert_as_given(read(*files, labels=LABELS))
    with pytest.raises(UsageError, match="only names the inputs"):
        read(*files, labels=LABELS, groups=table("groups.csv", image_id=PHOTOS))


def test_a_missing_number_is_no_class():
    with pytest.raises(UsageError, match="NA"):
        read(long_table(label=np.where(np.arange(30) == 3, "NA", LABELS.astype(str))))


BITS = LABELS % 2
CHANCES = np.where(BITS == ANSWERS % 2, 0.7, 0.4) + SCORES[..., 0] / 20  # Of the true class.
OF_ONE = np.where(BITS, CHANCES, 1 - CHANCES)


@pytest.mark.parametrize(
    ("labels", "one", "zero"),
    [
        (BITS == 1, "True", "False"),
        (BITS == 1, "prob_True", "prob_False"),
        (BITS == 1, None, "prob_False"),
        (2 * BITS - 1, "p_+1", "p_-1"),
        (BITS * 1.0, "1.0", "0.0"),
        (np.array(["n", "p"])[BITS], "p", "n"),
    ],
)
def test_columns_spell_their_classes_in_many_ways(labels, one, zero):
    files = seeds(lambda seed: ({one: OF_ONE[seed]} if one else {}) | {zero: 1 - OF_ONE[seed]})
    found = read(*files, labels=table("labels.csv", label=labels), outputs="probabilities")
    np.testing.assert_array_equal(right(found), CHANCES > 0.5)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"positive": 0.1 + 0.8 * BITS, "negative": 0.9 - 0.8 * BITS}, "for the classes 1, 0"),
        ({"prob_healthy": 0.9 - 0.8 * BITS}, "for the classes 1, 0"),
        ({"prediction": BITS, "confidence": 0.6 + SCORES[0, :, 0] / 3}, "the confidence in that"),
    ],
)
def test_a_column_that_is_not_for_the_class_of_its_place_is_refused(columns, words):
    with pytest.raises(UsageError, match=words):
        read(*seeds(lambda _: columns), labels=BITS, outputs="probabilities")


def test_a_predicted_class_may_be_named_as_the_scores_are():
    def columns(seed):
        scores = {f".pred_{word}": P[seed, :, place] for place, word in enumerate(WORDS)}
        return {".pred_class": WORDS[ANSWERS[seed]]} | scores

    assert_as_given(read(*seeds(columns), labels=WORDS[LABELS], outputs="probabilities"))


def test_numbered_columns_may_stand_before_the_ids():
    files = seeds(lambda seed: {str(k): P[seed, :, k] for k in range(3)} | {"image": PHOTOS}, SHUFFLES)
    labels = table("labels.csv", image=PHOTOS, label=LABELS)
    assert_as_given(read(*files, labels=labels, outputs="probabilities"))


def test_the_same_files_in_another_order_are_not_matched_by_place():
    def files(rows):
        return seeds(lambda seed: {"pic": np.char.add("test/", PHOTOS), "prediction": ANSWERS[seed]}, rows)

    labels = table("labels.csv", photo=PHOTOS, label=LABELS)
    assert_as_given(read(*files([slice(None)] * 2), labels=labels))
    with pytest.raises(UsageError, match="differ in their inputs or their order"):
        read(*files(SHUFFLES[:1] * 2), labels=labels)


def test_255_is_a_class_among_its_neighbours():
    labels = np.arange(300)
    found = read({"labels": labels, "predictions": np.tile(np.where(labels == 255, 0, labels), (2, 1))})
    assert found.n_classes == 300


def test_rounded_probabilities_are_no_logits():
    rounded = np.round(softmax(np.random.default_rng(0).normal(size=(2, 200, 12)), -1), 2)
    assert np.abs(rounded.sum(-1) - 1).max() > 0.025
    with pytest.raises(UsageError, match="sums to 1"):
        read({"labels": np.arange(200) % 12, "logits": rounded})
