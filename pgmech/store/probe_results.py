"""Stores probe results in the probed run: a file for each checkpoint, and metrics against the epoch."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from mlflow.entities import Run

import pgmech
from pgmech.plugins.registry import find, names
from pgmech.plugins.sketch import Sketch, all_agree
from pgmech.recording import Setup
from pgmech.spec import Spec
from pgmech.store import format1
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store, fingerprint
from pgmech.store.replicas import metric_step, moment_name
from pgmech.training.state import State

log = logging.getLogger("pgmech")

_LONGEST_LABEL = 120
_TRIAL = "trial.txt"  # Beside the results of a user's probe: what that gave on a fixed network.


def result_label(kind: str, changes: Mapping[str, Any]) -> str:
    """A probe's kind and whatever differs from its defaults.

    >>> result_label("ablation", {"inputs": "train", "modes": (1, 3)})
    'ablation.inputs-train.modes-1_3'
    """
    label = kind
    for name, value in changes.items():
        label += f".{name}-{'_'.join(map(str, value)) if isinstance(value, tuple) else value}"
    is_plain = len(label) <= _LONGEST_LABEL and re.fullmatch(r"[\w-]+(\.[\w-]+)*", label, re.ASCII)
    return label if is_plain else f"{kind}.{fingerprint(label)}"


def _seal(question: object, witness: str, digest: str, result: object) -> str:
    """A hash over the settings, weights and result. It no longer matches if any of them changes."""
    return fingerprint(json.dumps([question, witness, digest, result]))


class Shelf:
    """Reads and writes one run's stored results for one probe, with fixed settings and inputs.

    A result is filed under `label` and the update. Its `witness` is the last digest that the run logged at or
    before that update, which ties the result to these weights without replaying them. `question` is
    all else that it must match: the probe's version, inputs and settings. `trial` is what a user's probe
    gives on a fixed network. It is None for a built-in one; if it is empty, nothing is reused.
    """

    def __init__(
        self,
        store: Store,
        run: Run,
        spec: Setup,
        label: str,
        question: Mapping[str, Any],
        trial: list[Sketch] | None,
    ) -> None:
        self.store, self._run, self._spec, self._artifacts = store, run, spec, Artifacts(store, run)
        self.label, self._question, self._trial = label, dict(question), trial
        self.run_id: str = run.info.run_id
        self._is_vouched = self._trial is None  # Whether the results under `label` are of this code.
        if self._trial:
            self._question["was tried"] = True  # No result from before the first trial counts.
            self._choose_label(self._trial)

    def _choose_label(self, trial: list[str]) -> None:
        """A user's probe that gives other numbers from the same source gets a label of its own."""
        first = self.label
        for edit in count(2):
            content = self._artifacts.read(f"probes/{self.label}/{_TRIAL}")
            with suppress(ValueError):  # It is damaged.
                if content is None or all_agree(content.decode().split(), trial):
                    self._is_vouched = content is not None
                    return
            self.label = f"{first}.edit-{edit}"

    def path(self, update: int, suffix: str) -> str:
        return f"probes/{self.label}/{moment_name(self._spec, update)}.{suffix}"

    def read(self, update: int, witness: str) -> tuple[str, dict[str, Any]] | None:
        """The weights' digest and the result, if one was written with these settings and this `witness`."""
        content = self._artifacts.read(self.path(update, "json"))
        if content is None or not self._is_vouched:
            return None
        try:
            saved = json.loads(content)
            digest, result = saved["weights_digest"], saved["result"]
            if saved["seal"] == _seal(self._question, witness, digest, result):
                return digest, result
        except (ValueError, KeyError, TypeError):
            pass
        log.info("A stored %s result is damaged or out of date, so it is computed again.", self.label)
        return None

    def write(
        self,
        update: int,
        witness: str,
        digest: str,
        result: Mapping[str, Any],
        scalars: Sequence[str],
        device: str,
    ) -> None:
        """Log the `scalars` as metrics, then the file, which marks it as done. No metric is added twice."""
        step = metric_step(self._spec, update)
        if step is not None:
            keys = [name + end for name in (*scalars, "converged") for end in ("", "_se")]
            # MLflow orders a curve by time, and checkpoints are probed in any order.
            time = self._run.info.start_time + update
            points = [
                (f"{self.label}/{key}", result[key], step, time)
                for key in keys
                if result.get(key) is not None
            ]
            self.store.log(self.run_id, metrics=points)
        if self._trial and not self._is_vouched:
            self._artifacts.write({f"probes/{self.label}/{_TRIAL}": " ".join(self._trial).encode()})
            self._is_vouched = True
        document = {
            "settings": self._question,
            "device": device,
            "pgmech_version": pgmech.__version__,
            "weights_digest": digest,
            "seal": _seal(self._question, witness, digest, result),
            "result": result,
        }
        self._artifacts.write({self.path(update, "json"): json.dumps(document, allow_nan=False).encode()})

    def has_figure(self, update: int) -> bool:
        folder, _, name = self.path(update, "png").rpartition("/")
        return name in self._artifacts.names(folder)

    def write_figure(self, update: int, png: bytes) -> None:
        self._artifacts.write({self.path(update, "png"): png})


def sealed_numbers(content: bytes | None, label: str) -> dict[str, float]:
    """The single numbers of a stored result at an evaluation, or none if it is damaged or out of date."""
    kind = label.partition(".")[0]
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        saved = json.loads(content or b"")
        question, digest, result = saved["settings"], saved["weights_digest"], saved["result"]
        if saved["seal"] != _seal(question, digest, digest, result):
            return {}
        plugin = find("probe", kind) if kind in names("probe") else None
        if plugin is None or not plugin.is_built_in:  # A user's code need not be at hand.
            return {name: value for name, value in result.items() if isinstance(value, float)}
        traits = plugin.code.traits
        if question["version"] == traits.version:
            return {name: result[name] for name in traits.result.SCALARS if result[name] is not None}
    return {}


def file_run(store: Store, name: str, spec: Spec, state: State) -> Run:
    """The run that holds a weights file's results. It is found by the content, whatever the file's name."""
    moments = hashlib.sha256(b"".join(state.moments[key].tobytes() for key in sorted(state.moments)))
    key = fingerprint(json.dumps(["probe", spec.key, state.digest, state.update, moments.hexdigest()]))
    with store.failures(), store.lock(f"analysis-{key}"):
        found = store.search("analyses", f"tags.`pgmech.key` = '{key}'")
        tags = {"pgmech.key": key, "analysis": "probe", "subject": name, "weights_digest": state.digest}
        run = found[0] if found else store.create_run("analyses", f"probe {name}"[:200], tags)
        if run.info.status != "FINISHED":
            store.log(run.info.run_id, params=format1.spec_changes(spec))
            store.set_status(run.info.run_id, "FINISHED")
    return run
