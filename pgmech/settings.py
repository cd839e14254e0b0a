"""From the options of `train`, and the task's own defaults, to a spec."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from pgmech.errors import PluginError, UsageError
from pgmech.options import (
    ASSIGNMENTS,
    PLUGIN_PREFIXES,
    Option,
    Options,
    flag,
    literal,
    option,
    option_name,
    pattern,
    whole,
    word,
)
from pgmech.plugins.registry import find
from pgmech.spec import (
    DEFAULTS,
    DERIVED,
    KEEP,
    MAX_UPDATES,
    ONLY_WITH,
    RELEASED,
    SETTINGS,
    TO_THE_BUDGET,
    Spec,
)
from pgmech.text import did_you_mean


class _Optimizing(TypedDict, total=False):
    """How the weights are updated."""

    lr: float
    schedule: str
    warmup: int
    step_every: int
    step_factor: float
    lr_floor: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    amsgrad: bool
    momentum: float
    clip: float
    label_smoothing: float
    average: float
    sampling: str


class BranchSettings(_Optimizing, total=False):
    """The keywords that `branch` takes to say what changes."""

    order_seed: int


class ScanSettings(_Optimizing, total=False):
    """The keywords that `crossover` takes to say what to train."""

    epochs: int
    updates: int
    eval_every: str | int
    engine: str
    task: str
    length: int
    data_seed: int
    split: str
    model: str
    depth: int
    width: int
    heads: int
    ffn: int
    batch_size: int
    optimizer: str
    eval_inputs: str
    dtype: str
    device: str
    task_options: Mapping[str, Any]
    model_options: Mapping[str, Any]


class TrainingSettings(ScanSettings, total=False):
    """The keywords that `train` and `ensemble` take to say what to train."""

    keep: str
    track_train: bool
    seeding: str
    order_seed: int
    init_seed: int
    train_size: int


@dataclass(frozen=True)
class Training(Options):
    """The options of `train` that shape a spec or its run without being settings of the spec."""

    epochs: int | None = option(None, whole(1, MAX_UPDATES), "The budget in epochs.", shown="150")
    updates: int | None = option(None, whole(1, MAX_UPDATES), "The budget in updates, instead.")
    keep: str | None = option(None, KEEP, "Checkpoints to store.", shown="all; log above 1,000 epochs")
    eval_every: str | None = option(
        None,
        pattern("epoch|log|coarse|K", r"epoch|log|coarse|[1-9]\d{0,8}"),
        "Evaluate every epoch, at log-spaced epochs, or every K updates. coarse is log above 1,000 epochs.",
        shown="epoch",
    )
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


# Everything that `train` takes to say what to train.
TRAINING_OPTIONS: dict[str, Option] = Training.declared() | {
    name: one for name, one in SETTINGS.items() if name not in (*DERIVED, "engine", "eval_every")
}
# The same with the plugins' options, as Python takes them. The command line has --set for both.
TRAINING_KEYWORDS = TRAINING_OPTIONS | {
    f"{kind}_options": Option(f"{kind}_options", None, ASSIGNMENTS, f"The {kind}'s own options, as a dict.")
    for kind in RELEASED
}
_BUDGETS = {"epochs", "updates"}


def dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with `task_options` and `model_options` spread out, under names such as `task.bits`."""
    found = dict(settings)
    for kind in RELEASED:
        own = found.pop(f"{kind}_options", {})
        if not isinstance(own, Mapping):
            raise UsageError(f"`{kind}_options` must be a dict, not {type(own).__name__}.")
        found |= {f"{kind}.{name}": value for name, value in own.items()}
    return found


def overridden(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with these changes. A budget in epochs replaces one in updates, and the reverse."""
    dropped = _BUDGETS if _BUDGETS & changes.keys() else ()
    return {name: value for name, value in settings.items() if name not in dropped} | dict(changes)


def _chosen(kind: str, settings: Mapping[str, Any]) -> str:
    return str(SETTINGS[kind].check(settings.get(kind, DEFAULTS[kind])))


def _one_spelling(settings: Mapping[str, Any], kind: str, name: str) -> dict[str, Any]:
    """`--width` and `--set model.width` are one option, for any model that has it. So is `--length`."""
    flat, found = RELEASED[kind].get(name), {}
    for key, value in settings.items():
        own = key.removeprefix(f"{kind}.")
        if flat is not None and own != key:
            if own not in flat:
                find(kind, name).settings({own: value})  # It raises, and lists the options.
            key, value = own, SETTINGS[own].parse(value)
        elif flat is None and ONLY_WITH.get(key, [None])[0] == kind and key in find(kind, name).options:
            key = f"{kind}.{key}"
        if key in found:
            raise UsageError(f"{flag(own)} and {flag(f'{kind}.{own}')} are one option. Give it once.")
        found[key] = value
    return found


def _own(kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key.removeprefix(f"{kind}."): value for key, value in settings.items() if key.startswith(f"{kind}.")
    }


def _task_defaults(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the user's settings leave room for."""
    plugin = find("task", name)
    options = plugin.settings(_own("task", given))
    with plugin.blamed():
        defaults = dotted(plugin.code(**options).defaults)
    for key in defaults:
        if key == "task" or not (key in TRAINING_OPTIONS or key.startswith("model.")):
            raise PluginError(
                f"In the task {name}, `defaults` must hold options of `train`, not {key!r}."
                + did_you_mean(key, TRAINING_OPTIONS.keys() - {"task"})
            )
    model, merged = _chosen("model", defaults), DEFAULTS | defaults | dict(given)

    def applies(key: str) -> bool:
        other, values = ONLY_WITH.get(key, ("", ()))
        if key.startswith("model.") or other == "model":
            return _chosen("model", merged) == model
        if key in _BUDGETS:
            return not _BUDGETS & given.keys()
        if key == "eval_inputs":
            return bool(merged["split"] == defaults.get("split", DEFAULTS["split"]))
        return not values or merged[other] in values

    return _one_spelling({key: value for key, value in defaults.items() if applies(key)}, "model", model)


def completed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The user's settings over their task's defaults, each under one name."""
    given = dotted(settings)
    for name in given.keys() - TRAINING_OPTIONS.keys():
        if not name.startswith(PLUGIN_PREFIXES):
            raise UsageError(f"There is no option {flag(name)}.{did_you_mean(name, TRAINING_OPTIONS, flag)}")
    task = _chosen("task", given)
    given = _one_spelling(given, "task", task)
    defaults = {} if task in RELEASED["task"] else _task_defaults(task, given)
    return defaults | _one_spelling(given, "model", _chosen("model", defaults | given))


def split_settings(settings: Mapping[str, Any]) -> tuple[Training, Spec]:
    """Options of `train`, checked together. The spec lacks its engine, cadence, horizon, seeds and seal."""
    settings = completed(settings)
    rest = {name: value for name, value in settings.items() if name in TRAINING_OPTIONS}
    asked = Training(**{name: rest.pop(name) for name in Training.declared() if name in rest})
    scheduled = SETTINGS["schedule"].check(rest.get("schedule", "constant")) in TO_THE_BUDGET
    rest |= {f"{kind}_options": _own(kind, settings) for kind in RELEASED}
    return asked, Spec(**rest, horizon=int(scheduled))


def parse_option(name: str, value: Any) -> tuple[str, Any]:
    """An option of `train` and its value, as `--vary` and `--where` spell them, in canonical form."""
    name = option_name(name)
    if name.startswith(PLUGIN_PREFIXES):
        return name, literal(value)
    if name not in TRAINING_OPTIONS or name == "keep":
        hint = "Use --seeds." if name == "seed" else "`pgmech train --help` lists the options."
        raise UsageError(f"{name!r} is not an option that can be varied. {hint}")
    return name, TRAINING_OPTIONS[name].parse(value)
