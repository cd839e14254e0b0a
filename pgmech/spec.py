"""The spec: everything that decides a replica's bits, as one frozen, validated value."""

from __future__ import annotations

import hashlib
import json
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

from pgmech.errors import MissingPluginError, UsageError
from pgmech.options import SWITCH, WORDS, Options, Rule, flag, frozen, option, pattern, real, whole, word
from pgmech.plugins.registry import Plugin, find
from pgmech.plugins.seal import Seal, Shape, change_text
from pgmech.thresholds import PAPER_THRESHOLDS, Thresholds

if TYPE_CHECKING:
    from pgmech.tasks.task import Task

MAX_SEED = 2**32 - 1
MAX_INPUTS = 10_000_000
MAX_UPDATES = 10**9

SEED = whole(0, MAX_SEED)
NESTED_SEED = r"'seed': |[(,] ?seed="  # What precedes a seed in a recorded dict's or dataclass's text.
KEEP = pattern("all|every:K|log|events|last", r"all|log|events|last|every:[1-9]\d{0,8}")
_SHARE = real(least=0, below=1)

_NAME = replace(WORDS, metavar="NAME")

Pairs = tuple[tuple[str, Any], ...]

# The first release's task and models, whose options are settings of the spec itself.
RELEASED: dict[str, dict[str, tuple[str, ...]]] = {
    "task": {"prefix-parity": ("length",)},
    "model": {"transformer": ("depth", "width", "heads", "ffn"), "cnn": ("depth", "width")},
}
TO_THE_BUDGET = ("cosine", "cosine-after-reach")  # The schedules that end at a horizon.
# The settings that have an effect only if another has one of these values.
ONLY_WITH = {
    "length": ("task", ("prefix-parity",)),
    **dict.fromkeys(("depth", "width"), ("model", ("transformer", "cnn"))),
    **dict.fromkeys(("heads", "ffn"), ("model", ("transformer",))),
    **dict.fromkeys(("beta1", "beta2", "eps", "amsgrad"), ("optimizer", ("adamw",))),
    "momentum": ("optimizer", ("sgd",)),
    **dict.fromkeys(("lr_floor", "horizon"), ("schedule", TO_THE_BUDGET)),
    "decay_from": ("schedule", ("cosine-after-reach",)),
    **dict.fromkeys(("step_every", "step_factor"), ("schedule", ("step",))),
}
PLUGIN_FIELDS = ("task_options", "model_options", "seal")
# The settings whose default may follow from another, each with the default that it has otherwise.
_IMPLIED = {"depth": 8, "eval_inputs": "draws:2048:777"}


def _added(default: Any, rule: Rule, help: str, **details: Any) -> Any:
    """A setting that the first release lacks. It is stored only where it is not at its default."""
    return option(default, rule, help, kw_only=True, **details)


@dataclass(frozen=True)
class Spec(Options):
    """Everything that decides a replica's weights, apart from how long it trains.

    The defaults are the paper's replica 0. Its `key` identifies it in a store.

    >>> Spec(length=16, train_size=2048).updates_per_epoch, Spec(model="cnn").depth
    (16, 16)
    """

    task: str = option("prefix-parity", _NAME, "The rule to learn; `pgmech tasks` lists them.")
    length: int = option(12, whole(2, 64), "Prefix parity's output positions L.")
    train_size: int = option(1280, whole(1, MAX_INPUTS), "Training draws N.")
    data_seed: int = option(12345, SEED, "Seed of the training set.")
    split: str = option(
        "draws",
        pattern("draws|balanced|disjoint:K", r"draws|balanced|disjoint:[1-9]\d{0,8}"),
        "Training set: independent draws; draws in which each of the task's groups is as likely; or distinct "
        "inputs beside a test set of K.",
    )

    model: str = option("transformer", _NAME, "Architecture; `pgmech models` lists them.")
    depth: int = option(None, whole(1, 256), "Blocks.", shown="8; 16 for the CNN")
    width: int = option(16, whole(1, 16384), "Channels at each position.")
    heads: int = option(4, whole(1, 16384), "Attention heads.")
    ffn: int = option(64, whole(1, 65536), "Width of the feed-forward layer.")
    init_seed: int = option(0, SEED, "Seed of the initial weights.", shown="from --seed")

    batch_size: int = option(128, whole(1, MAX_INPUTS), "Inputs in a minibatch.")
    sampling: str = option(
        "shuffle",
        word("shuffle", "replacement"),
        "Minibatches: a fresh shuffle each epoch, or draws with replacement.",
    )
    order_seed: int = option(1, SEED, "Seed of the minibatch order.", shown="from --seed")

    optimizer: str = option("adamw", word("adamw", "sgd"), "Optimizer.")
    lr: float = option(2e-3, real(least=0), "Learning rate.")
    weight_decay: float = option(1e-4, real(least=0), "Decoupled for AdamW, an L2 term for SGD.")
    beta1: float = option(0.9, _SHARE, "AdamW's first-moment decay.")
    beta2: float = option(0.999, _SHARE, "AdamW's second-moment decay.")
    eps: float = option(1e-8, real(least=1e-30), "AdamW's denominator offset.")
    amsgrad: bool = option(False, SWITCH, "Divide by the largest second moment so far.")
    momentum: float = option(0.9, _SHARE, "SGD's momentum.")
    clip: float = _added(0.0, real(least=0), "Scale a longer gradient down to this norm.", shown="0, for off")
    label_smoothing: float = _added(0.0, _SHARE, "The share of each label that is spread over all classes.")
    average: float = _added(
        0.0,
        _SHARE,
        "Evaluate a moving average of the weights, with this decay an update.",
        shown="0, for off",
    )

    schedule: str = option(
        "constant",
        word("constant", "cosine", "step", "cosine-after-reach"),
        "Learning rate: constant; a cosine decay over the budget; a fall in steps; or Sec. 5.2's cosine "
        "decay from the first reach.",
    )
    warmup: int = _added(0, whole(0, MAX_UPDATES), "The updates over which the learning rate first rises.")
    step_every: int = _added(500, whole(1, MAX_UPDATES), "The updates between two steps of --schedule step.")
    step_factor: float = _added(0.1, real(above=0, most=1), "What each step multiplies the learning rate by.")
    lr_floor: float = option(0.02, _SHARE, "Where a cosine decay ends, as a share of --lr.")
    horizon: int = option(0, whole(0, MAX_UPDATES), "The update at which the decay ends.")
    decay_from: str = _added(
        "",
        pattern("CURVE:LEVEL", r"((heldout_)?block_acc:\d(\.\d+)?(e-\d+)?)?"),
        "The first reach that starts the decay, if it is not that of `keyed_thresholds`.",
    )

    eval_inputs: str = option(
        None,
        pattern("draws:N:SEED|all|heldout|test", r"draws:[1-9]\d{0,8}:(0|[1-9]\d{0,9})|all|heldout|test"),
        "Evaluation set.",
        shown="draws:2048:777; test with --split disjoint:K",
    )
    eval_every: str = option(
        "epoch",
        pattern("epoch|log|K", r"epoch|log|[1-9]\d{0,8}"),
        "Evaluate every epoch, at log-spaced epochs, or every K updates.",
    )
    track_train: bool = option(
        False, SWITCH, "Score the training set at every evaluation, not only at the end."
    )

    engine: str = option("simd", word("simd", "torch"), "Engine.")
    dtype: str = option("float32", word("float32", "float64"), "Precision; float64 needs torch.")
    device: str = option("cpu", word("cpu", "cuda"), "Where the torch engine runs.")

    # A branch follows `parent` for `branch_at` updates, and its own settings from there on.
    parent: Spec | None = None
    branch_at: int = option(0, whole(0, MAX_UPDATES), "The update at which a branch leaves its parent.")

    # Of any task or model that is not in `RELEASED`: every option. A dict serves too.
    task_options: Pairs = ()
    model_options: Pairs = ()
    seal: Seal | None = None  # Set once they have been run, unless both are released.
    judged: Thresholds | None = field(default=None, compare=False, repr=False)  # See `judged_by`.

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _IMPLIED:
            if getattr(self, name) is None:
                object.__setattr__(self, name, self._implied(name))
        for kind in RELEASED:
            own = dict(getattr(self, f"{kind}_options"))
            if getattr(self, kind) not in RELEASED[kind]:
                own = own if self.seal else self.plugin(kind).settings(own)
            elif own:
                raise UsageError(f"The options of {getattr(self, kind)} are keywords of the spec itself.")
            object.__setattr__(self, f"{kind}_options", frozen(sorted(own.items())))
        for name, (other, values) in ONLY_WITH.items():
            if not self.uses(name) and getattr(self, name) != DEFAULTS[name]:
                raise UsageError(f"{flag(name)} applies only with {flag(other)} {' or '.join(values)}.")
        if self.model == "transformer" and self.width % self.heads:
            raise UsageError(
                f"--heads {self.heads} does not divide --width {self.width}. Change one of them."
            )
        if self.uses("horizon") and not self.horizon:
            raise UsageError(f"--schedule {self.schedule} needs a horizon: the budget in updates.")
        if self.eval_inputs == "test" and not self.test_size:
            raise UsageError("--eval-inputs test needs --split disjoint:K, which sets a test set aside.")

    def _implied(self, name: str) -> Any:
        if name == "depth" and self.model == "cnn":
            return 16
        if name == "eval_inputs" and self.test_size:
            return "test"
        return DEFAULTS[name]

    def uses(self, name: str) -> bool:
        """Whether a setting has any effect, given the model, optimizer and schedule."""
        return self.why_unused(name) is None

    def why_unused(self, name: str) -> str | None:
        """The other setting that takes a setting's effect away, as in `--optimizer sgd`."""
        other, values = ONLY_WITH.get(name, (name, ()))
        return (
            None if not values or getattr(self, other) in values else f"{flag(other)} {getattr(self, other)}"
        )

    def used(self) -> dict[str, Any]:
        """Every setting that has an effect."""
        return {name: value for name, value in self.settings().items() if self.uses(name)}

    def settings(self) -> dict[str, Any]:
        """Every setting, with the plugins' options under names such as `task.bits`."""
        dotted = {f"{kind}.{k}": value for kind in RELEASED for k, value in getattr(self, f"{kind}_options")}
        return {name: getattr(self, name) for name in SETTINGS} | dotted

    def reseeded(self, **seeds: int) -> Spec:
        """The spec with other seeds. They bear on no other setting, so those are not checked again."""
        other = copy(self)
        vars(other).update({name: SEED.check(name, seed) for name, seed in seeds.items()})
        return other

    def at(self, update: int) -> Spec:
        """The spec that made the state at `update`: an ancestor's, up to and including a branch point."""
        return self.parent.at(update) if self.parent and update <= self.branch_at else self

    @property
    def is_released(self) -> bool:
        return all(getattr(self, kind) in names for kind, names in RELEASED.items())

    def plugin(self, kind: str) -> Plugin:
        """The code of its `task` or `model`, as it is now."""
        name = getattr(self, kind)
        try:
            return find(kind, name)
        except MissingPluginError:
            if not self.seal:
                raise
            raise MissingPluginError(
                f"This needs the code of the {kind} {name}, which a store does not hold. Give its file with "
                "--plugin FILE or, in Python, import it."
            ) from None

    def require_plugins(self) -> None:
        """Raise unless its task and model are at hand, as they were when it was sealed."""
        if self.seal:
            self.plugin("task").require_digest(self.seal.task_code)
            self.plugin("model").require_digest(self.seal.model_code)

    def options_of(self, kind: str) -> dict[str, Any]:
        flat = RELEASED[kind].get(getattr(self, kind), ())
        return {name: getattr(self, name) for name in flat} | dict(getattr(self, f"{kind}_options"))

    @property
    def problem(self) -> Task:
        """The task, with its options."""
        digest = self.seal.task_code if self.seal else None
        return _task(self.plugin("task"), tuple(self.options_of("task").items()), digest)

    @property
    def shape(self) -> Shape:
        return (
            self.seal.shape
            if self.seal
            else _shape(self.plugin("task"), tuple(self.options_of("task").items()))
        )

    @property
    def positions(self) -> int:
        """The labels of each input, which is the paper's L."""
        return self.shape.positions

    @property
    def thresholds(self) -> Thresholds:
        """By which its retreats and class are judged, unless others are asked for."""
        return self.judged or self.keyed_thresholds

    @property
    def keyed_thresholds(self) -> Thresholds:
        """The levels in its key: its task's own, with the paper's for those that the task leaves open."""
        return Thresholds(self.seal.reach, self.seal.fall) if self.seal else PAPER_THRESHOLDS

    @property
    def is_parity(self) -> bool:
        """Whether its task is the paper's, which keeps the paper's definitions."""
        return self.task in RELEASED["task"]

    def judged_by(self, thresholds: Thresholds) -> Self:
        """The same spec and key, with the thresholds that its data gives."""
        return replace(self, judged=thresholds, parent=self.parent and self.parent.judged_by(thresholds))

    def decaying_from_its_reach(self) -> Spec:
        """Under `cosine-after-reach` the thresholds decide the weights, so there they enter the key."""
        own, keyed = self.thresholds, self.keyed_thresholds
        if not self.uses("decay_from") or (own.curve, own.reach) == (keyed.curve, keyed.reach):
            return self
        return replace(self, decay_from=f"{own.curve}:{own.reach}")

    @property
    def first_reach(self) -> tuple[str, float]:
        """The curve and the level by which its training notes the first reach, for a schedule to start at."""
        if self.decay_from:
            curve, _, level = self.decay_from.partition(":")
            return curve, float(level)
        own = self.keyed_thresholds if self.uses("decay_from") else self.thresholds
        return own.curve, own.reach

    @property
    def test_size(self) -> int:
        return int(self.split.partition(":")[2] or 0)

    @property
    def updates_per_epoch(self) -> int:
        return -(-self.train_size // self.batch_size)

    def epoch(self, update: int) -> float:
        """The epoch that ends at `update`: an int where it is whole."""
        whole, rest = divmod(int(update), self.updates_per_epoch)
        return int(update) / self.updates_per_epoch if rest else whole

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in SETTINGS if self.is_released or self.uses(name)}
        values = {name: one for name, one in values.items() if name not in _ADDED or one != DEFAULTS[name]}
        return {**values, **self._of_plugins(), "parent": self.parent and self.parent.to_dict()}

    def _of_plugins(self) -> dict[str, Any]:
        found = {"task_options": dict(self.task_options), "model_options": dict(self.model_options)}
        return {} if self.is_released else found | {"seal": self.seal and self.seal.to_dict()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Spec:
        """The inverse of both `to_dict` and `changes`."""
        parent, seal = values.get("parent"), values.get("seal")
        nested = {"parent": parent and cls.from_dict(parent), "seal": seal and Seal.from_dict(seal)}
        if seal is None and not all(values.get(k, DEFAULTS[k]) in names for k, names in RELEASED.items()):
            raise ValueError("it names a task or a model without its digests")
        return cls(**{**DEFAULTS, **values, **nested})

    def changes(self) -> dict[str, Any]:
        """The settings that differ from `DEFAULTS`."""
        changed = {name: value for name in DEFAULTS if (value := getattr(self, name)) != DEFAULTS[name]}
        return changed | self._of_plugins()

    def _compared(self) -> dict[str, Any]:
        return self.settings()

    def differences(self, other: Spec) -> dict[str, tuple[Any, Any]]:
        """This spec's and the other's value of each setting or digest that both have, if they differ."""
        theirs = other._compared()
        found = {k: (ours, theirs[k]) for k, ours in self._compared().items() if ours != theirs.get(k, ours)}
        if self.seal and other.seal:
            found |= self.seal.differences(other.seal, found.keys())
        return found

    @property
    def key(self) -> str:
        """A digest of the changes alone, so that adding a setting leaves stored keys valid."""
        identity = {**self.changes(), **({"parent": self.parent.key} if self.parent else {})}
        if self.seal:
            identity["seal"] = self.seal.keyed()
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]


@lru_cache(maxsize=32)
def _task(plugin: Plugin, options: Pairs, digest: str | None) -> Task:
    plugin.require_digest(digest)
    with plugin.blamed():
        task: Task = plugin.code(**dict(options))
    return task


def forget_tasks() -> None:
    """Have each task made anew, since one may hold a file or a setting that has changed."""
    _task.cache_clear()
    _shape.cache_clear()


@lru_cache(maxsize=32)
def _shape(plugin: Plugin, options: Pairs) -> Shape:
    from pgmech.tasks.examples import CheckedTask  # NumPy is too slow an import for --help.

    return CheckedTask(plugin, _task(plugin, options, None)).shape()


def difference_text(name: str, ours: Any, theirs: Any) -> str:
    """One of `Spec.differences` in words, as in `--lr 0.001, not 0.002`."""
    return change_text(name, ours) or f"{flag(name)} {ours}, not {theirs}"


SETTINGS = Spec.declared()
DEFAULTS: dict[str, Any] = {name: _IMPLIED.get(name, one.default) for name, one in SETTINGS.items()}
for _name, _default in _IMPLIED.items():  # So that `Spec.depth` reads as its other defaults do.
    setattr(Spec, _name, _default)
_ADDED = {one.name for one in fields(Spec) if one.kw_only}
DERIVED = ("horizon", "decay_from", "branch_at")
# What a branch may change. Any other setting would alter the meaning of the parent's state or history.
BRANCH_SETTINGS = (
    *("lr", "schedule", "warmup", "step_every", "step_factor", "lr_floor"),
    *("weight_decay", "beta1", "beta2", "eps", "amsgrad", "momentum", "clip", "label_smoothing", "average"),
    *("sampling", "order_seed"),
)
