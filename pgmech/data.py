"""The named sets of examples of a spec, such as `train` and `heldout`."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import MissingPluginError, NoInputsError, UsageError
from pgmech.spec import MAX_INPUTS, MAX_SEED, Spec
from pgmech.streams import Stream
from pgmech.tasks.examples import ENCODED_AT_ONCE, CheckedTask, Examples, sketch_of_data
from pgmech.tasks.parities import Parities
from pgmech.tasks.task import Task

# Where not every input can be listed, `heldout` is the unseen part of these draws.
HELDOUT_DRAWS, HELDOUT_SEED = 4096, 777
GROUPS = "groups."  # Before the name of each of a task's groupings, in an evaluation set.


def task_of(spec: Spec) -> CheckedTask:
    return CheckedTask(spec.plugin("task"), spec.problem)


def parities_of(spec: Spec) -> Parities | None:
    """The task, if it is at hand and its outputs are known parities."""
    with suppress(MissingPluginError):
        task = spec.problem
        return task if isinstance(task, Parities) and task.is_exact else None
    return None


def encode(spec: Spec, inputs: NDArray[Any]) -> NDArray[Any]:
    """The inputs as the model gets them."""
    return np.asarray(task_of(spec).encode(inputs), spec.dtype)


def labels_of(spec: Spec, inputs: NDArray[Any]) -> NDArray[Any]:
    """`[input, position]`: the right answers to some inputs of the spec's task."""
    labels = task_of(spec).labels_of(inputs)
    if labels is None:
        raise UsageError(
            f"The task {spec.task} can't tell the labels of these inputs: it has no `labels_of`, and `all()` "
            "does not list each of them once. Give `labels`."
        )
    return labels


def is_listed(spec: Spec) -> bool:
    task = parities_of(spec)
    return task.enumerable if task else task_of(spec).all() is not None


def _listed(spec: Spec) -> Examples:
    if (examples := task_of(spec).all()) is None:
        raise UsageError(
            f"The task {spec.task} has too many inputs to list, or no `all()`. Use draws:N:SEED or heldout, "
            "which sample them."
        )
    return examples


def _split(spec: Spec) -> tuple[Examples, Examples]:
    """The test set and the training set, under --split disjoint:K."""
    every = _listed(spec)
    if spec.test_size + spec.train_size > len(every):
        raise UsageError(
            f"The task has {len(every):,} inputs, too few for --split {spec.split} and --train-size "
            f"{spec.train_size}. Lower one of them."
        )
    order = Stream(spec.data_seed).permutation(len(every))
    return every[order[: spec.test_size]], every[order[spec.test_size :][: spec.train_size]]


def _balanced(spec: Spec) -> Examples:
    """Each draw takes one of the groups of the task's first grouping, and then one of its inputs."""
    task = task_of(spec)
    every = task.all()
    groups = next(iter(task.groups(every).values()), None) if every else None
    if every is None or groups is None:
        raise UsageError(
            "--split balanced needs a task that has `groups`, and whose inputs can be listed. With these "
            f"options, {spec.task} is no such task."
        )
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    stream, rows, starts = Stream(spec.data_seed), np.argsort(group_of, kind="stable"), sizes.cumsum() - sizes
    chosen = stream.integers(len(sizes), spec.train_size)
    return every[rows[starts[chosen] + stream.integers(MAX_SEED, spec.train_size) % sizes[chosen]]]


def _heldout(spec: Spec) -> Examples:
    task = task_of(spec)
    candidates = task.all() or task.drawn(HELDOUT_DRAWS, HELDOUT_SEED)
    examples = candidates[unseen(spec, candidates.inputs)]
    if not len(examples):
        raise NoInputsError(
            f"No input is held out: the training set holds all {len(candidates):,}. Use the inputs `all` or "
            "`eval`."
        )
    return examples


def _made(spec: Spec, name: str) -> Examples:
    if name == "train" and spec.split == "balanced":
        return _balanced(spec)
    if name == "train":
        return _split(spec)[1] if spec.test_size else task_of(spec).drawn(spec.train_size, spec.data_seed)
    if name == "all":
        return _listed(spec)
    if name == "heldout":
        return _heldout(spec)
    if name == "test" and spec.test_size:
        return _split(spec)[0]
    if match := re.fullmatch(r"draws:(\d{1,12}):(\d{1,12})", name):
        count, seed = map(int, match.groups())
        if not 1 <= count <= MAX_INPUTS or seed > MAX_SEED:
            raise UsageError(f"In {name}, N must be from 1 to {MAX_INPUTS:,} and SEED at most {MAX_SEED:,}.")
        return task_of(spec).drawn(count, seed)
    raise UsageError(
        f"Unknown inputs {name!r}. Use heldout, train, eval, all, draws:N:SEED or, with a disjoint split, "
        "test."
    )


def digest_of(spec: Spec, examples: Examples) -> str:
    """Of the inputs, the labels and any encoding, which may read a file of its own."""
    digest = hashlib.sha256(repr(examples.inputs.shape).encode())
    for array in (examples.inputs, examples.labels):
        digest.update(np.ascontiguousarray(array, "<f8").data)
    if type(spec.problem).encode is not Task.encode:
        for inputs in np.array_split(examples.inputs, -(-len(examples) // ENCODED_AT_ONCE)):
            digest.update(np.ascontiguousarray(task_of(spec).encode(inputs), "<f8").data)
    return digest.hexdigest()[:16]


def _is_as_sealed(spec: Spec, name: str, examples: Examples) -> bool:
    """Whether a set is the one that the spec was sealed with, exactly or within rounding."""
    place = {"train": 0, spec.eval_inputs: 1}.get(name)
    if place is None or not spec.seal or not spec.seal.data:
        return True
    exact = spec.seal.data[place] == digest_of(spec, examples)
    return exact or spec.seal.has_data(place, sketch_of_data(task_of(spec), examples))


def named_examples(spec: Spec, name: str) -> Examples:
    """The set called `heldout`, `train`, `eval`, `all`, `test` or `draws:N:SEED`."""
    name = spec.eval_inputs if name == "eval" else name
    examples = _made(spec, name)
    if not _is_as_sealed(spec, name, examples):
        raise MissingPluginError(
            f"The task {spec.task} gives other data here than this run was made with. If it reads a file, "
            "that has changed; or NumPy's version has. Put it back, or train anew."
        )
    return examples


def named_inputs(spec: Spec, name: str) -> NDArray[Any]:
    return named_examples(spec, name).inputs


def training_set(spec: Spec) -> NDArray[Any]:
    return named_inputs(spec, "train")


def unseen(spec: Spec, inputs: NDArray[Any]) -> NDArray[np.bool_]:
    """Which of the inputs are absent from the training set."""
    task = spec.problem
    return ~np.isin(task.index(inputs), task.index(training_set(spec)))


def evaluation_set(spec: Spec, name: str = "eval") -> dict[str, NDArray[Any]]:
    """All that an analysis of outputs needs of a set, so that a store can keep it in place of the task."""
    task, examples = task_of(spec), named_examples(spec, name)
    arrays = {"labels": examples.labels, "unseen": unseen(spec, examples.inputs)}
    arrays |= {GROUPS + key: groups for key, groups in task.groups(examples).items()}
    if (posterior := task.posterior(examples)) is not None:
        arrays |= {"posterior": posterior, "optimum": np.array(json.dumps(task.optimum()))}
    return arrays
