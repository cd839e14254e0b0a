"""A run's thresholds. They follow from its data and are no part of its key, so they have a tag."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from mlflow.entities import Run

from pgmech.errors import UsageError
from pgmech.observables.judging import usual_thresholds
from pgmech.recording import Recording
from pgmech.spec import Spec
from pgmech.store import formats
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store
from pgmech.thresholds import CURVES, PAPER_THRESHOLDS, Thresholds

THRESHOLDS_TAG, EVALUATION_SET = "pgmech.thresholds", "evaluation.npz"

_usual: dict[Any, Thresholds] = {}  # By the digests of the data, which spares reading each replica's copy.


def thresholds_tags(spec: Spec) -> dict[str, str]:
    return {} if spec.is_parity else {THRESHOLDS_TAG: json.dumps(asdict(spec.thresholds))}


def _tagged(tags: Mapping[str, str]) -> Thresholds | None:
    with suppress(KeyError, ValueError, TypeError, RecursionError, UsageError):
        found = Thresholds(**json.loads(tags[THRESHOLDS_TAG]))
        if found.curve in CURVES and 0 <= found.constant <= 1:
            return found
    return None


def logged_by(tags: Mapping[str, str], spec: Spec) -> Thresholds:
    """The thresholds behind what the UI shows of a replica with these tags."""
    return _tagged(tags) or spec.keyed_thresholds


def judged(store: Store, run: Run, spec: Spec) -> Spec:
    """A run's spec with its thresholds: those of its tag, or else those that its evaluation set gives."""
    if spec.is_parity:
        return spec
    if tagged := _tagged(run.data.tags):
        return spec.judged_by(tagged)
    data = spec.labels_digest if isinstance(spec, Recording) else (spec.task_options, spec.seal)
    if data not in _usual:
        try:
            arrays = formats.decode_arrays(Artifacts(store, run).read(EVALUATION_SET) or b"")
        except formats.DAMAGE:  # Nothing is saved yet; or else whatever needs the file reports its damage.
            return spec
        _usual[data] = usual_thresholds(arrays["labels"], arrays.get("unseen"), arrays.get("posterior"))
    # A key holds the paper's level for one that was not given.
    keyed, paper = spec.keyed_thresholds, PAPER_THRESHOLDS
    own = Thresholds.given(
        None if keyed.reach == paper.reach else keyed.reach, None if keyed.fall == paper.fall else keyed.fall
    )
    return spec.judged_by(own.over(_usual[data]))
