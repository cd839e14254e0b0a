"""Finding a replica's run, and reading what it holds."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from mlflow.entities import Run
from numpy.typing import NDArray

from pgmech.data import evaluation_set
from pgmech.errors import DamagedError, ReplayError, UsageError
from pgmech.recording import Recording, Setup, trained
from pgmech.spec import Spec
from pgmech.store import format1, formats
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store
from pgmech.store.replica_tags import (
    EVALUATION_SET,
    HISTORY,
    KEY_TAG,
    UNSHOWN_TAG,
    ReplicaTags,
    Unshown,
    described,
    is_replica,
)
from pgmech.store.unchanged import alike, require_unchanged
from pgmech.text import counted, first_line, spans
from pgmech.training.engines import replayable
from pgmech.training.history import History, blank_history, ending_with
from pgmech.training.replay import Replay, Witness
from pgmech.training.replica import logits_of
from pgmech.training.state import State, initial_state

if TYPE_CHECKING:
    from torch.nn import Module

log = logging.getLogger("pgmech")
T = TypeVar("T")

RESUME, TRAJECTORY = "resume.safetensors", "trajectory.png"
SHORTEST_ID = 8  # A shorter name, such as a seed's number, would fit the id of some other run.
LIST_ALL_FROM = 20  # From this many runs on, listing the whole store beats a query for each.


def moment_name(spec: Setup, update: int) -> str:
    """An update as file names spell it: `epoch-0150`, or `update-000025` within an epoch."""
    epoch, rest = divmod(update, spec.updates_per_epoch)
    return f"update-{update:06}" if rest else f"epoch-{epoch:04}"


def checkpoint_path(spec: Setup, update: int) -> str:
    return f"checkpoints/{moment_name(spec, update)}.safetensors"


def endpoint_path(spec: Setup, update: int) -> str:
    return f"endpoints/{moment_name(spec, update)}.npz"


def logits_path(spec: Setup, update: int) -> str:
    """Of a recorded run, as is `weights_path`."""
    return f"logits/{moment_name(spec, update)}.npz"


def weights_path(spec: Setup, update: int) -> str:
    return f"weights/{moment_name(spec, update)}.safetensors"


def metric_step(spec: Setup, update: int) -> int | None:
    """The MLflow step of an update: its epoch, or the update itself under `--eval-every K`.

    None if steps are epochs and the update lies within one.
    """
    if spec.eval_every.isdigit():
        return update
    epoch, rest = divmod(update, spec.updates_per_epoch)
    return None if rest else epoch


class Replica:
    """One replica's MLflow run, with access to its history and checkpoints.

    `done` is the last update saved, or -1. `endpoints` maps each budget that the run has completed, in
    updates, to the digest of its weights there.

    Raises `DamagedError` for a run whose tags make no sense and can't be recovered.
    """

    def __init__(self, store: Store, run: Run) -> None:
        self.store, self.run = store, run
        self.run_id: str = run.info.run_id
        self.name: str = run.info.run_name
        self.status: str = run.info.status
        read = ReplicaTags(store, run)
        self.spec = read.spec
        self.seed, self.parent_run_id = read.seed, read.parent_run_id
        self.generation = read.generation  # Raised by each --new.
        self.done, self.endpoints = read.done, read.endpoints
        self.unshown = read.unshown
        self.repairs = read.repairs  # Tags that the next command to claim this run writes back.
        self.tags: dict[str, str] = {"engine_version": "unknown", **run.data.tags, **self.repairs}
        self.key = self.tags[KEY_TAG]
        self._logged: tuple[int, dict[int, str]] | None = None  # The digests, as read at some `done`.
        if self.repairs:
            log.warning(
                "The tag %s of %s was edited or deleted, and is read from the rest of the run instead. "
                "Repeating its `train` or `ensemble` command puts it back.",
                " and ".join(self.repairs),
                described(run),
            )

    @property
    def is_recorded(self) -> bool:
        """Whether the user's own loop trained it."""
        return isinstance(self.spec, Recording)

    @property
    def trained(self) -> Spec:
        """Its spec. Raises `UsageError` if it was recorded, and so has none."""
        return trained(self.spec)

    @property
    def replays(self) -> bool:
        """Whether an epoch that is not stored can be trained again, to the same bits."""
        return not self.is_recorded and replayable(self.trained)

    @property
    def is_drawn(self) -> bool:
        """Whether the UI has its figures."""
        return bool(self.endpoints) and self.unshown.figures_after is None

    @property
    def awaits_figures(self) -> bool:
        """Whether the UI lacks its figures, and has the retreats' runs that they go into."""
        return self.unshown.figures_after is not None and not self.unshown.ends

    @cached_property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.store, self.run)

    def note(self, unshown: Unshown, tags: Mapping[str, str]) -> None:
        """Write these tags, and in the same call what the mirror has yet to show."""
        is_shown = unshown == Unshown(self.done)
        tags = dict(tags) if is_shown else {**tags, UNSHOWN_TAG: unshown.to_tag()}
        changed = dict(tags.items() - self.tags.items())
        if changed:
            self.store.log(self.run_id, tags=changed)
        if is_shown and UNSHOWN_TAG in self.tags:
            self.store.remove_tag(self.run, UNSHOWN_TAG)
            del self.tags[UNSHOWN_TAG]
        self.store.forget_listings()
        self.tags |= changed
        self.unshown = unshown

    def _decoded(self, path: str, content: bytes | None, decode: Callable[[bytes], T]) -> T:
        remedy = f"Restore it from a copy, or delete the run {self.name} and train it again."
        if self.is_recorded:
            remedy = "Restore it from a copy, or record that seed again."
        elif path.endswith(".safetensors"):
            remedy = "Delete it: it is then replayed from an earlier one."
        if content is None:
            raise DamagedError(f"{self.artifacts.describe(path)} is missing. {remedy}")
        try:
            return decode(content)
        except formats.DAMAGE as error:
            raise DamagedError(
                f"{self.artifacts.describe(path)} is damaged ({first_line(error)}). {remedy}"
            ) from error

    def _array(self, path: str, name: str) -> NDArray[Any]:
        return self._decoded(path, self.artifacts.read(path), partial(formats.decode_array, name=name))

    def _state(self, path: str, content: bytes | None) -> State:
        """A checkpoint, checked against its checksum, its name and the digest that the run logged."""

        def decode(content: bytes) -> State:
            state = formats.decode_state(content)
            misnamed = path != checkpoint_path(self.spec, state.update)
            if misnamed or state.digest != self._digests().get(state.update, state.digest):
                raise ValueError("it holds other weights than the run logged there")
            return state

        return self._decoded(path, content, decode)

    def check_file(self, path: str, content: bytes) -> None:
        """Raise `DamagedError` if `content` is not what training wrote at `path`.

        Figures and probe results can't be checked, and pass.
        """

        def check_endpoint(content: bytes) -> None:
            formats.decode_array(content, "logits")
            record = formats.decode_array(content, "record")[0]
            digest = record["digest"].decode()
            if self.endpoints.get(int(record["update"]), digest) != digest:
                raise ValueError("it is of other weights than the run logged there")

        if path.startswith("checkpoints/") and path.endswith(".safetensors"):
            self._state(path, content)
        elif path == RESUME:
            self._decoded(path, content, formats.decode_state)
        elif path == HISTORY:
            self._decoded(path, content, partial(formats.decode_array, name="history"))
        elif path.startswith("endpoints/"):
            self._decoded(path, content, check_endpoint)
        elif path.startswith("logits/") or path == EVALUATION_SET:
            self._decoded(path, content, formats.decode_arrays)
        elif path.startswith("weights/"):
            self._decoded(path, content, formats.check_weights)

    def require_files(self) -> None:
        """Raises `DamagedError` if a completed budget has lost its file."""
        stored = {f"endpoints/{name}" for name in self.artifacts.names("endpoints")}
        for update in self.endpoints:
            if endpoint_path(self.spec, update) not in stored:
                self.endpoint(update)

    def evaluations(self) -> History:
        """Every scheduled evaluation that is stored. After a crash, some may lie beyond `done`."""
        if self.done < 0 and HISTORY not in self.artifacts.names():
            return blank_history(self.spec.positions)
        return self._array(HISTORY, "history")

    def history(self, update: int | None = None) -> History:
        """The evaluations up to `update`, by default all. If a budget ended there, its row is the last."""
        update = self.done if update is None else update
        history = self.evaluations()
        if update in self.endpoints and update not in history["update"]:
            return ending_with(history, self.endpoint(update))
        return history[history["update"] <= update]

    def endpoint(self, update: int) -> History:
        """The row at a completed budget, with the training set's scores."""
        return self._array(endpoint_path(self.spec, update), "record")

    def evaluation_set(self) -> dict[str, NDArray[Any]]:
        """`labels` `[input, position]`, and what else is known of the evaluation set. It needs no plugin."""
        if isinstance(self.spec, Spec) and not format1.stores_evaluation_set(self.spec):
            return evaluation_set(self.spec)
        return self._decoded(EVALUATION_SET, self.artifacts.read(EVALUATION_SET), formats.decode_arrays)

    def labels(self) -> NDArray[Any]:
        """The evaluation set's classes, `[input, position]`."""
        return self.evaluation_set()["labels"]

    def stored_logits(self, update: int) -> NDArray[Any] | None:
        """As `logits`, but None where they would have to be computed."""
        if update in self.endpoints:
            return self._array(endpoint_path(self.spec, update), "logits")
        return self.recorded_logits(update) if self.is_recorded else None

    def logits(self, update: int) -> NDArray[Any]:
        """`[input, position]` on the evaluation set, with a class axis if there are more than two."""
        stored = self.stored_logits(update)
        return logits_of(self.trained, self.state(update)) if stored is None else stored

    def model(self, update: int, module: "Module | None" = None) -> "Module":
        """The network in evaluation mode. A recording's weights are loaded into a copy of `module`."""
        from pgmech.models.build import build_model
        from pgmech.models.private_copy import with_weights

        if self.is_recorded != (module is not None):
            raise UsageError(
                "`model` is needed for a run that was recorded from your own loop, and for no other."
            )
        if module is not None:
            return with_weights(module, self.recorded_weights(update))
        state = self.state(update)
        return build_model(self.trained, state.evaluated, state.buffers).eval()

    def logit_classes(self) -> int:
        """The length of its logits' class axis, or 0 if two classes share one logit."""
        if self.is_recorded:
            shape = self.recorded_logits(self.stored_updates()[-1]).shape[1:]
        else:
            shape = self.trained.shape.logits
        return shape[1] if len(shape) > 1 else 0

    def recorded_logits(self, update: int) -> NDArray[Any]:
        """A recorded run's `[input, position]` or `[input, position, class]`."""
        return self._recorded(logits_path, update, partial(formats.decode_array, name="logits"))

    def recorded_weights(self, update: int) -> dict[str, Any]:
        """A recorded run's state dict."""
        return self._recorded(weights_path, update, formats.decode_weights)

    def _recorded(self, path_of: Callable[[Setup, int], str], update: int, decode: Callable[[bytes], T]) -> T:
        path = path_of(self.spec, update)
        content = self.artifacts.read(path)
        if content is None:
            folder = path.partition("/")[0]
            raise ReplayError(
                f"{self.name} has no {folder} of epoch {update}, and a recorded run can't be replayed. The "
                f"epochs that have them: {spans(self.stored_updates(folder), 30)}."
            )
        return self._decoded(path, content, decode)

    def stored_updates(self, folder: str | None = None) -> list[int]:
        """Those that have a checkpoint or, in a recorded run, logits; or else a file in `folder`."""
        folder = folder or ("logits" if self.is_recorded else "checkpoints")
        names = map(
            re.compile(r"(epoch|update)-(\d+)\.(safetensors|npz)").fullmatch, self.artifacts.names(folder)
        )
        units = {"epoch": self.spec.updates_per_epoch, "update": 1}
        return sorted(units[name[1]] * int(name[2]) for name in names if name)

    def stored_state(self, update: int) -> State:
        path = checkpoint_path(self.spec, update)
        return self._state(path, self.artifacts.read(path))

    def resume_state(self) -> State | None:
        """The last saved state of an unfinished run, or None if that state is a checkpoint."""
        if RESUME not in self.artifacts.names():
            return None
        return self._decoded(RESUME, self.artifacts.read(RESUME), formats.decode_state)

    def _digests(self) -> dict[int, str]:
        if self._logged is None or self._logged[0] != self.done:
            rows = self.evaluations()
            digests = zip(rows["update"].tolist(), rows["digest"].astype(str).tolist(), strict=True)
            self._logged = self.done, dict(digests)
        return self._logged[1] | self.endpoints

    def witness(self) -> Witness:
        return Witness(self._digests(), self.name, spans(map(self.spec.epoch, self.stored_updates())))

    def parent(self) -> "Replica | None":
        """The run that this one branched from, or None if it is no branch."""
        if self.parent_run_id is None:
            return None
        run = run_by_id(self.store, self.parent_run_id, deleted_too=True)
        if run is None:
            raise DamagedError(f"{self.name} is a branch of the run {self.parent_run_id}, which is gone.")
        return Replica(self.store, run)

    def _nearest_state(self, update: int, stored: list[int]) -> State:
        earlier = [candidate for candidate in stored if candidate <= update]
        if earlier:
            return self.stored_state(earlier[-1])
        parent = self.parent()
        if parent is None:
            state = initial_state(self.trained)
            self.witness().check(self.trained, 0, state.digest)
            return state
        return parent._nearest_state(min(update, self.spec.branch_at), parent.stored_updates())

    def require_replayable(self) -> None:
        if self.is_recorded:
            raise ReplayError(
                f"{self.name} was recorded from your own loop, which pgmech can't replay. It has only the "
                "epochs that were logged."
            )

    def replay(self, updates: Iterable[int]) -> Replay:
        """A `Replay` that gives the states at these updates, whether or not they are stored."""
        self.require_replayable()
        if self.trained.has_own_model:  # A task's data is checked where it is drawn.
            require_unchanged(self)
        wanted, stored, epoch = tuple(sorted(set(updates))), self.stored_updates(), self.spec.epoch
        starts: dict[int, State] = {}
        for update in wanted:
            if not 0 <= update <= self.done:
                has = f"epochs 0 to {epoch(self.done):g}" if self.done >= 0 else "no epoch yet"
                raise UsageError(f"{self.name} has no epoch {epoch(update):g}: it has {has}.")
            if max((candidate for candidate in stored if candidate <= update), default=None) not in starts:
                state = self._nearest_state(update, stored)
                starts[state.update] = state
            if update not in starts and not self.replays:
                raise ReplayError(
                    f"{self.name} was trained on a GPU, so epoch {epoch(update):g} can't be replayed. "
                    f"Its stored epochs are {self.witness().stored}."
                )
        return Replay(self.trained, wanted, starts, self.witness())

    def state(self, update: int) -> State:
        return next(self.replay([update]).states())


def run_by_id(store: Store, run_id: str, *, deleted_too: bool = False) -> Run | None:
    found = store.search("replicas", f"attributes.run_id = '{run_id}'", deleted_too=deleted_too)
    return found[0] if found else None


@contextmanager
def held(replica: Replica) -> Iterator[Replica | None]:
    """The run as it is now, under its lock. None if it was deleted, or another command is at work on it."""
    store, lock = replica.store, replica.store.lock(replica.key)
    with store.failures():
        is_free = lock.try_acquire()
    try:
        run = run_by_id(store, replica.run_id) if is_free else None
        # Only a folder's locks are seen from other machines.
        may_run_elsewhere = run and run.info.status == "RUNNING" and not store.location.database
        yield Replica(store, run) if run and not may_run_elsewhere else None
    finally:
        lock.release()


def readable(store: Store, runs: Iterable[Run]) -> list[Replica]:
    """The replicas among some runs. One that can't be read is skipped with a warning."""
    replicas = []
    for run in filter(is_replica, runs):
        try:
            replicas.append(Replica(store, run))
        except DamagedError as error:
            log.warning("Passing over a run. %s", error)
    return replicas


def all_replicas(store: Store) -> list[Replica]:
    """Every readable replica in the store, oldest first."""
    return readable(store, store.search("replicas"))


def replicas_of(store: Store, spec: Setup) -> list[Replica]:
    """The runs of one spec, oldest first. Raises if one is unreadable, so that no duplicate is trained."""
    keyed = [Replica(store, run) for run in store.search("replicas", f"tags.`{KEY_TAG}` = '{spec.key}'")]
    # Parameters can't be edited, so they still find a run whose key was.
    # A recording has no checkpoint from which to recover its key.
    similar = []
    if isinstance(spec, Spec):
        seeds = ("init_seed", "order_seed", "data_seed", "train_size")
        similar = store.search("replicas", " AND ".join(f"params.{n} = '{getattr(spec, n)}'" for n in seeds))
    others = readable(store, (run for run in similar if run.data.tags.get(KEY_TAG) != spec.key))
    found = [replica for replica in keyed + others if replica.key == spec.key]
    return sorted(found, key=lambda replica: (replica.run.info.start_time, replica.run_id))


def standing(replica: Replica) -> tuple[bool, int]:
    """Orders the runs of one spec: a repeat outranks a finished run only once it has finished too.

    Recordings go by their start, since those that `copy` brings together have no generations in common.
    """
    return bool(replica.endpoints), replica.run.info.start_time if replica.is_recorded else replica.generation


def current_replicas(replicas: Iterable[Replica]) -> dict[str, Replica]:
    """The current run for each spec key: that of the highest `standing`, and the oldest of duplicates."""
    chosen: dict[str, Replica] = {}
    for replica in replicas:
        if replica.key not in chosen or standing(replica) > standing(chosen[replica.key]):
            chosen[replica.key] = replica
    return chosen


def current_runs(replicas: Iterable[Replica]) -> set[Replica]:
    """As `current_replicas`, but a run does not replace one whose plugins did something else."""
    by_key: dict[str, list[Replica]] = {}
    for replica in replicas:
        by_key.setdefault(replica.key, []).append(replica)
    return {max(alike(one.spec, runs), key=standing) for runs in by_key.values() for one in runs}


def find_runs(store: Store, kind: str, text: str, *, deleted_too: bool = False) -> list[Run]:
    """The runs named `text`, or else those whose id begins with it, if it is long enough."""
    simple = re.fullmatch(r"[\w.=:-]+", text, re.ASCII)  # Anything else stays out of the query.
    candidates = store.search(
        kind, f"attributes.run_name = '{text}'" if simple else "", deleted_too=deleted_too
    )
    named = [run for run in candidates if run.info.run_name == text]
    if named or not re.fullmatch(rf"[0-9a-fA-F]{{{SHORTEST_ID},32}}", text):
        return named
    return store.search(kind, f"attributes.run_id LIKE '{text.lower()}%'", deleted_too=deleted_too)


def unused_name(store: Store, name: str, spec: Setup) -> str:
    """The name, with the start of the spec's key if another spec's run has it, as after a task's edit."""
    taken = any(run.data.tags.get(KEY_TAG) != spec.key for run in find_runs(store, "replicas", name))
    return f"{name}-{spec.key[:6]}" if taken else name


def find_replica(store: Store, text: str) -> Replica:
    """The one replica with this name, run id, or unique prefix of an id."""
    runs = list(filter(is_replica, find_runs(store, "replicas", text)))
    if not runs:
        raise unknown_name(store, text)
    return Replica(store, only_run(runs, text))


def unknown_name(store: Store, text: str, *, or_ensemble: bool = False) -> UsageError:
    command = store.location.command_line
    what, hint = "run", f"`{command('runs')}` lists them."
    if or_ensemble:
        what, hint = "run or ensemble", f"`{command('runs')}` and `{command('ensembles')}` list them."
    if re.fullmatch(rf"[0-9a-fA-F]{{1,{SHORTEST_ID - 1}}}", text):
        hint += f" To name a run by its id, give at least {SHORTEST_ID} characters."
    return UsageError(f"There is no {what} {text!r} in {store.location}. {hint}")


def only_run(runs: list[Run], text: str) -> Run:
    if len(runs) > 1:
        some = ", ".join(f"{run.info.run_id[:8]} ({run.info.run_name})" for run in runs[:4])
        raise UsageError(
            f"{text!r} is ambiguous: it fits {counted(len(runs), 'run')}, such as {some}. Give an id."
        )
    return runs[0]
