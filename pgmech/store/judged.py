"""A run's thresholds. They follow from its data and are no part of its key, so they have a tag."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar

from mlflow.entities import Run

from pgmech.errors import UsageError
from pgmech.observables.judging import usual_thresholds
from pgmech.recording import Recording, Setup
from pgmech.spec import Spec
from pgmech.store import format1, formats
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store
from pgmech.thresholds import CURVES, Thresholds

S = TypeVar("S", Spec, Recording)

THRESHOLDS_TAG, EVALUATION_SET = "pgmech.thresholds", "evaluation.npz"

_usual: dict[Any, Thresholds] = {}  # By the digests of the data, which spares reading each replica's copy.


def _has_tag(spec: Setup) -> bool:
    return isinstance(spec, Recording) or format1.stores_thresholds(spec)


def thresholds_tags(spec: Setup) -> dict[str, str]:
    return {THRESHOLDS_TAG: json.dumps(asdict(spec.thresholds))} if _has_tag(spec) else {}


def _tagged(tags: Mapping[str, str]) -> Thresholds | None:
    with suppress(KeyError, ValueError, TypeError, RecursionError, UsageError):
        found = Thresholds(**json.loads(tags[THRESHOLDS_TAG]))
        if found.curve in CURVES and 0 <= found.constant <= 1:
            return found
    return None


def logged_by(tags: Mapping[str, str], spec: Setup) -> Thresholds:
    """The thresholds behind what the UI shows of a replica with these tags."""
    return _tagged(tags) or spec.keyed_thresholds


def judged(store: Store, run: Run, spec: S) -> S:
    """A run's spec with its thresholds: those of its tag, or else those that its evaluation set gives."""
    if not _has_tag(spec):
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
    return spec.judged_by(format1.given_levels(spec.keyed_thresholds).over(_usual[data]))
