"""The spec: everything that decides a replica's bits, as one frozen, validated value."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from pgmech.errors import UsageError
from pgmech.options import SWITCH, Option, Options, flag, option, option_name, pattern, real, whole, word
from pgmech.thresholds import PAPER_THRESHOLDS, Thresholds

if TYPE_CHECKING:
    from pgmech.tasks.prefix_parity import PrefixParity

MAX_SEED = 2**32 - 1
MAX_INPUTS = 10_000_000
MAX_UPDATES = 10**9

SEED = whole(0, MAX_SEED)
KEEP = pattern("all|every:K|events|last", r"all|events|last|every:[1-9]\d{0,8}")
_SHARE = real(least=0, below=1)

# The settings that have an effect only if another has this value.
_ONLY_WITH = {
    **dict.fromkeys(("heads", "ffn"), ("model", "transformer")),
    **dict.fromkeys(("beta1", "beta2", "eps", "amsgrad"), ("optimizer", "adamw")),
    "momentum": ("optimizer", "sgd"),
    **dict.fromkeys(("lr_floor", "horizon"), ("schedule", "cosine-after-reach")),
}
# The settings whose default may follow from another, each with the default that it has otherwise.
_IMPLIED = {"depth": 8, "eval_inputs": "draws:2048:777"}


@dataclass(frozen=True)
class Spec(Options):
    """Everything that decides a replica's weights, apart from how long it trains.

    The defaults are the paper's replica 0. Its `key` identifies it in a store.

    >>> Spec(length=16, train_size=2048).updates_per_epoch, Spec(model="cnn").depth
    (16, 16)
    """

    task: str = option("prefix-parity", word("prefix-parity"), "The rule to learn.")
    length: int = option(12, whole(2, 64), "Output positions L.")
    train_size: int = option(1280, whole(1, MAX_INPUTS), "Training draws N.")
    data_seed: int = option(12345, SEED, "Seed of the training set.")
    split: str = option(
        "draws",
        pattern("draws|disjoint:K", r"draws|disjoint:[1-9]\d{0,8}"),
        "Training set: independent draws, or distinct inputs beside a test set of K.",
    )

    model: str = option("transformer", word("transformer", "cnn"), "Architecture.")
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

    schedule: str = option(
        "constant",
        word("constant", "cosine-after-reach"),
        "Learning rate: constant, or Sec. 5.2's cosine decay from the first block accuracy of 0.8.",
    )
    lr_floor: float = option(0.02, _SHARE, "Where the decay ends, as a share of --lr.")
    horizon: int = option(0, whole(0, MAX_UPDATES), "The update at which the decay ends.")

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
        shown="epoch, or log above 1,000 epochs",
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

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _IMPLIED:
            if getattr(self, name) is None:
                object.__setattr__(self, name, self._implied(name))
        for name, (other, value) in _ONLY_WITH.items():
            if not self.uses(name) and getattr(self, name) != DEFAULTS[name]:
                raise UsageError(f"{flag(name)} applies only with {flag(other)} {value}.")
        if self.model == "transformer" and self.width % self.heads:
            raise UsageError(
                f"--heads {self.heads} does not divide --width {self.width}. Change one of them."
            )
        if self.schedule != "constant" and not self.horizon:
            raise UsageError(f"--schedule {self.schedule} needs a horizon: the budget in updates.")
        if self.eval_inputs == "test" and not self.test_size:
            raise UsageError("--eval-inputs test needs --split disjoint:K, which sets a test set aside.")
        if self.test_size and self.test_size + self.train_size > 2 ** (self.length - 1):
            raise UsageError(
                f"Length {self.length} has {2 ** (self.length - 1):,} inputs, too few for --split "
                f"{self.split} and --train-size {self.train_size}. Lower one of them."
            )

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
        other, value = _ONLY_WITH.get(name, (name, getattr(self, name)))
        return None if getattr(self, other) == value else f"{flag(other)} {getattr(self, other)}"

    def used(self) -> dict[str, Any]:
        """Every setting that has an effect."""
        return {name: getattr(self, name) for name in SETTINGS if self.uses(name)}

    def reseeded(self, **seeds: int) -> Spec:
        """The spec with other seeds. They bear on no other setting, so those are not checked again."""
        other = copy(self)
        vars(other).update({name: SEED.check(name, seed) for name, seed in seeds.items()})
        return other

    def at(self, update: int) -> Spec:
        """The spec that made the state at `update`: an ancestor's, up to and including a branch point."""
        return self.parent.at(update) if self.parent and update <= self.branch_at else self

    @property
    def problem(self) -> PrefixParity:
        """The task at this length."""
        from pgmech.tasks.prefix_parity import TASKS  # NumPy is too slow an import for --help.

        return TASKS[self.task](self.length)

    @property
    def thresholds(self) -> Thresholds:
        """By which its retreats and class are judged, unless others are asked for."""
        return PAPER_THRESHOLDS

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
        values = {name: getattr(self, name) for name in SETTINGS}
        return {**values, "parent": self.parent and self.parent.to_dict()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Spec:
        """The inverse of both `to_dict` and `changes`."""
        if "recorded" in values:
            return RecordedSpec(**values["recorded"])
        parent = values.get("parent")
        return cls(**{**DEFAULTS, **values, "parent": parent and cls.from_dict(parent)})

    def changes(self) -> dict[str, Any]:
        """The settings that differ from `DEFAULTS`."""
        return {name: value for name in DEFAULTS if (value := getattr(self, name)) != DEFAULTS[name]}

    def differences(self, other: Spec) -> list[str]:
        return [name for name, value in vars(self).items() if value != getattr(other, name, None)]

    @property
    def key(self) -> str:
        """A digest of the changes alone, so that adding a setting leaves stored keys valid."""
        identity = {**self.changes(), **({"parent": self.parent.key} if self.parent else {})}
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True, kw_only=True, repr=False)
class RecordedSpec(Spec):
    """What is known of a replica that the user's own loop trained. It can't be trained or replayed.

    Its updates are not seen, so each epoch counts as one. `length` is the number of positions of its labels,
    and `init_seed` its seed. The other settings of a `Spec` mean nothing here.
    """

    ensemble: str
    n_inputs: int
    labels_digest: str
    inputs_digest: str | None
    groups_digest: str | None
    params: tuple[tuple[str, Any], ...]
    reach: float
    fall: float

    def __post_init__(self) -> None:
        fixed = {"train_size": 1, "batch_size": 1, "track_train": True, "order_seed": self.init_seed + 1}
        named = dict.fromkeys(("task", "model", "engine", "eval_inputs"), "recorded")
        vars(self).update(fixed | named, params=tuple(map(tuple, self.params)))

    def __repr__(self) -> str:
        return f"RecordedSpec({self.ensemble!r}, seed={self.init_seed}, params={self.used()})"

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.reach, self.fall)

    @property
    def problem(self) -> PrefixParity:
        raise UsageError(
            f"{self.ensemble} was recorded from your own loop, so pgmech has neither its task nor its model, "
            "and can't replay it."
        )

    def used(self) -> dict[str, Any]:
        return dict(self.params)

    def changes(self) -> dict[str, Any]:
        own = [one.name for one in fields(self) if one.name not in (*SETTINGS, "parent")]
        return {"recorded": {name: getattr(self, name) for name in (*own, "length", "init_seed")}}

    def to_dict(self) -> dict[str, Any]:
        return self.changes()


@dataclass(frozen=True)
class Training(Options):
    """The options of `train` that shape a spec or its run without being settings of the spec."""

    epochs: int | None = option(None, whole(1, MAX_UPDATES), "The budget in epochs.", shown="150")
    updates: int | None = option(None, whole(1, MAX_UPDATES), "The budget in updates, instead.")
    keep: str = option("all", KEEP, "Checkpoints to store.")
    seeding: str = option(
        "standard", word("standard", "formula"), "How a seed gives the initialization and order seeds."
    )
    engine: str = option(
        "auto", word("auto", "simd", "torch"), "Engine.", shown="auto, which is simd where it applies"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs is not None and self.updates is not None:
            raise UsageError("Give the budget as --epochs or as --updates, not both.")


SETTINGS = Spec.declared()
DEFAULTS: dict[str, Any] = {name: _IMPLIED.get(name, one.default) for name, one in SETTINGS.items()}
for _name, _default in _IMPLIED.items():  # So that `Spec.depth` reads as its other defaults do.
    setattr(Spec, _name, _default)
_OF_THE_RUN = tuple(Training.declared())
DERIVED = ("horizon", "branch_at")
# Everything that `train` takes to say what to train.
TRAINING_OPTIONS: dict[str, Option] = Training.declared() | {
    name: one for name, one in SETTINGS.items() if name not in (*DERIVED, "engine")
}
# What a branch may change. Any other setting would alter the meaning of the parent's state or history.
BRANCH_SETTINGS = (
    *("lr", "schedule", "lr_floor"),
    *("weight_decay", "beta1", "beta2", "eps", "amsgrad", "momentum"),
    *("sampling", "order_seed"),
)


def split_settings(settings: Mapping[str, Any]) -> tuple[Training, Spec]:
    """Options of `train`, checked together. The spec still lacks its engine, horizon and seeds."""
    for name in settings.keys() - TRAINING_OPTIONS.keys():
        hints = [f" Did you mean {flag(one)}?" for one in get_close_matches(name, TRAINING_OPTIONS, 1)]
        raise UsageError(f"There is no option {flag(name)}.{''.join(hints)}")
    rest = dict(settings)
    asked = Training(**{name: rest.pop(name) for name in _OF_THE_RUN if name in rest})
    scheduled = SETTINGS["schedule"].check(rest.get("schedule", "constant")) != "constant"
    return asked, Spec(**rest, horizon=int(scheduled))


def parse_option(name: str, value: Any) -> tuple[str, Any]:
    """An option of `train` and its value, as `--vary` and `--where` spell them, in canonical form."""
    name = option_name(name)
    if name not in TRAINING_OPTIONS or name == "keep":
        hint = "Use --seeds." if name == "seed" else "`pgmech train --help` lists the options."
        raise UsageError(f"{name!r} is not an option that can be varied. {hint}")
    return name, TRAINING_OPTIONS[name].parse(value)
