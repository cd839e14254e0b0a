"""Finding a replica's run, and reading what it holds."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar

from mlflow.entities import Run
from numpy.typing import NDArray

from pgmech.errors import ReplayError, StoreError, UsageError
from pgmech.spec import Spec
from pgmech.store import formats
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store
from pgmech.text import counted, first_line, spans
from pgmech.training.history import History, blank_history, ending_with
from pgmech.training.keep import replayable
from pgmech.training.replay import Replay, Witness
from pgmech.training.schedules import is_evaluated
from pgmech.training.state import State, initial_state

T = TypeVar("T")

HISTORY, RESUME = "history.npz", "resume.safetensors"
KEY_TAG, SPEC_TAG, PROGRESS_TAG = "pgmech.key", "pgmech.spec", "pgmech.progress"


def moment_name(spec: Spec, update: int) -> str:
    """How files name a point in time."""
    epoch, rest = divmod(update, spec.updates_per_epoch)
    return f"update-{update:06}" if rest else f"epoch-{epoch:04}"


def checkpoint_path(spec: Spec, update: int) -> str:
    return f"checkpoints/{moment_name(spec, update)}.safetensors"


def endpoint_path(spec: Spec, update: int) -> str:
    return f"endpoints/{moment_name(spec, update)}.npz"


def metric_step(spec: Spec, update: int) -> int | None:
    """MLflow's step: the epoch, or the update where evaluation counts updates. None within an epoch."""
    if spec.eval_every.isdigit():
        return update
    epoch, rest = divmod(update, spec.updates_per_epoch)
    return None if rest else epoch


class Replica:
    """One replica's run. `done` is how far it is saved; `endpoints` are the budgets that it has completed."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store, self.run = store, run
        self.run_id: str = run.info.run_id
        self.name: str = run.info.run_name
        self.status: str = run.info.status
        self.tags: dict[str, str] = dict(run.data.tags)
        self.key = self.tags[KEY_TAG]
        self.seed = int(self.tags["pgmech.seed"])
        self.generation = int(self.tags["pgmech.generation"])  # Raised by each --new.
        self._logged: tuple[int, dict[int, str]] | None = None  # The digests, as read at some `done`.
        progress = json.loads(self.tags.get(PROGRESS_TAG, "{}"))
        self.done: int = progress.get("done", -1)
        self.endpoints: dict[int, str] = {
            int(k): digest for k, digest in progress.get("endpoints", {}).items()
        }

    @cached_property
    def spec(self) -> Spec:
        return Spec.from_dict(json.loads(self.tags[SPEC_TAG]))

    @cached_property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.store, self.run)

    def _load(self, path: str, decode: Callable[[bytes], T], remedy: str) -> T:
        content = self.artifacts.read(path)
        if content is None:
            raise StoreError(f"{self.artifacts.describe(path)} is missing. {remedy}")
        try:
            return decode(content)
        except formats.DAMAGE as error:
            raise StoreError(
                f"{self.artifacts.describe(path)} is damaged ({first_line(error)}). {remedy}"
            ) from error

    def _array(self, path: str, name: str) -> NDArray[Any]:
        remedy = f"Restore it from a copy, or delete the run {self.name} and train it again."
        return self._load(path, lambda content: formats.decode_array(content, name), remedy)

    def evaluations(self) -> History:
        """Every stored row on the evaluation grid, which after a crash may run ahead of `done`."""
        if self.done < 0 and HISTORY not in self.artifacts.names():
            return blank_history(self.spec.length)
        return self._array(HISTORY, "history")

    def history(self, update: int | None = None) -> History:
        """The evaluations up to `update`, by default all. A completed budget counts as one."""
        update = self.done if update is None else update
        history = self.evaluations()
        if update in self.endpoints and not is_evaluated(self.spec, update):
            return ending_with(history, self.endpoint(update))
        return history[history["update"] <= update]

    def endpoint(self, update: int) -> History:
        """The row at a completed budget, with the training set's scores."""
        return self._array(endpoint_path(self.spec, update), "record")

    def endpoint_logits(self, update: int) -> NDArray[Any]:
        """`[input, position]` on the evaluation set, at a completed budget."""
        return self._array(endpoint_path(self.spec, update), "logits")

    def stored_updates(self) -> list[int]:
        names = map(
            re.compile(r"(epoch|update)-(\d+)\.safetensors").fullmatch, self.artifacts.names("checkpoints")
        )
        units = {"epoch": self.spec.updates_per_epoch, "update": 1}
        return sorted(units[name[1]] * int(name[2]) for name in names if name)

    def _checkpoint(self, path: str) -> State:
        return self._load(path, formats.decode_state, "Delete it: it is then replayed from an earlier one.")

    def stored_state(self, update: int) -> State:
        path = checkpoint_path(self.spec, update)
        state = self._checkpoint(path)
        if state.update != update or state.digest != self._digests().get(update, state.digest):
            raise StoreError(
                f"{self.artifacts.describe(path)} holds other weights than the run logged there. "
                "Delete it: it is then replayed from an earlier one."
            )
        return state

    def resume_state(self) -> State | None:
        """Where an unfinished run had got to, if that is no checkpoint."""
        return self._checkpoint(RESUME) if RESUME in self.artifacts.names() else None

    def _digests(self) -> dict[int, str]:
        if self._logged is None or self._logged[0] != self.done:
            rows = self.evaluations()
            digests = zip(rows["update"].tolist(), rows["digest"].astype(str).tolist(), strict=True)
            self._logged = self.done, dict(digests)
        return self._logged[1] | self.endpoints

    def witness(self) -> Witness:
        return Witness(self._digests(), self.name, spans(map(self.spec.epoch, self.stored_updates())))

    def parent(self) -> "Replica | None":
        """The run that a branch left."""
        run_id = self.tags.get("parent_run_id")
        return Replica(self.store, self.store.get(run_id)) if run_id else None

    def _nearest_state(self, update: int, stored: list[int]) -> State:
        earlier = [candidate for candidate in stored if candidate <= update]
        if earlier:
            return self.stored_state(earlier[-1])
        parent = self.parent()
        if parent is None:
            state = initial_state(self.spec)
            self.witness().check(self.spec, 0, state.digest)
            return state
        return parent._nearest_state(min(update, self.spec.branch_at), parent.stored_updates())

    def replay(self, updates: Iterable[int]) -> Replay:
        """An order for the states at these updates, stored or not."""
        wanted, stored, epoch = tuple(sorted(set(updates))), self.stored_updates(), self.spec.epoch
        starts: dict[int, State] = {}
        for update in wanted:
            if not 0 <= update <= self.done:
                has = f"epochs 0 to {epoch(self.done):g}" if self.done >= 0 else "no epoch yet"
                raise UsageError(f"{self.name} has no epoch {epoch(update):g}: it has {has}.")
            if max((candidate for candidate in stored if candidate <= update), default=None) not in starts:
                state = self._nearest_state(update, stored)
                starts[state.update] = state
            if update not in starts and not replayable(self.spec):
                raise ReplayError(
                    f"{self.name} was trained on a GPU, so epoch {epoch(update):g} can't be replayed. "
                    f"Its stored epochs are {self.witness().stored}."
                )
        return Replay(self.spec, wanted, starts, self.witness())

    def state(self, update: int) -> State:
        return next(self.replay([update]).states())


def all_replicas(store: Store, query: str = "") -> list[Replica]:
    """Oldest first. Runs that others put in the experiment are passed over."""
    return [Replica(store, run) for run in store.search("replicas", query) if KEY_TAG in run.data.tags]


def current_replicas(replicas: Iterable[Replica]) -> dict[str, Replica]:
    """The run that stands for each spec key: of the last --new, and the oldest of any duplicates."""
    chosen: dict[str, Replica] = {}
    for replica in replicas:
        if replica.key not in chosen or replica.generation > chosen[replica.key].generation:
            chosen[replica.key] = replica
    return chosen


def find_runs(store: Store, kind: str, text: str) -> list[Run]:
    """The runs with this name, or else those whose id begins so."""
    simple = re.fullmatch(r"[\w.=:-]+", text, re.ASCII)  # Anything else stays out of the query.
    candidates = store.search(kind, f"attributes.run_name = '{text}'" if simple else "")
    named = [run for run in candidates if run.info.run_name == text]
    if named or not re.fullmatch(r"[0-9a-fA-F]{1,32}", text):
        return named
    return store.search(kind, f"attributes.run_id LIKE '{text.lower()}%'")


def find_replica(store: Store, text: str) -> Replica:
    """By run id, a unique prefix of one, or name."""
    runs = [run for run in find_runs(store, "replicas", text) if KEY_TAG in run.data.tags]
    if not runs:
        raise UsageError(f"There is no run {text!r} in {store.location}. `pgmech runs` lists them.")
    if len(runs) > 1:
        some = ", ".join(f"{run.info.run_id[:8]} ({run.info.run_name})" for run in runs[:4])
        raise UsageError(
            f"{text!r} is ambiguous: it fits {counted(len(runs), 'run')}, such as {some}. Give an id."
        )
    return Replica(store, runs[0])
