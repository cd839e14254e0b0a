"""What a user asks for: a spec, a budget, and which checkpoints to keep."""

import hashlib
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pgmech.data import evaluation_set, named_inputs
from pgmech.errors import PluginError, UsageError
from pgmech.observables.judging import usual_thresholds
from pgmech.options import checked_integer
from pgmech.runner.sealing import with_code, with_data
from pgmech.settings import completed, split_settings
from pgmech.spec import MAX_SEED, MAX_UPDATES, RELEASED, Spec
from pgmech.thresholds import Thresholds
from pgmech.training import simd
from pgmech.training.memory import check_memory

log = logging.getLogger("pgmech")

DEFAULT_EPOCHS = 150
LONG_RUN = 1000  # Epochs.


@dataclass(frozen=True)
class Request:
    spec: Spec
    budget: int  # In updates.
    seed: int  # Only a label. The seeds that training uses are in the spec.
    name: str
    keep: str = "all"
    generation: int = 1  # Each `--new` raises it by one. Runs of a lower generation are not reused.
    ensemble: str | None = None
    run_id: str | None = None  # The run that the ensemble already lists for this request.
    parent_run_id: str | None = None  # Set for a branch.


def make_request(seed: int = 0, **settings: Any) -> Request:
    """Build a request from `TRAINING_OPTIONS`, working out the seeds, budget, engine and run name."""
    return make_requests([seed], settings)[0]


def make_requests(
    seeds: Iterable[int], settings: Mapping[str, Any], own_data: bool = False, like: Spec | None = None
) -> list[Request]:
    """As `make_request`, for many seeds. With `own_data`, each is added to the data seed.

    `like` is a stored run's spec. Its cadence, and the start of its decay, stand unless they are given.
    """
    settings = completed(settings)
    asked, spec = split_settings(settings)
    budget = asked.updates
    if budget is None:
        most = MAX_UPDATES // spec.updates_per_epoch
        budget = checked_integer("epochs", asked.epochs or DEFAULT_EPOCHS, 1, most) * spec.updates_per_epoch
    is_long = spec.epoch(budget) > LONG_RUN
    spec = with_code(replace(spec, eval_every=_cadence(asked.eval_every, is_long, like)))
    keep = asked.keep or ("log" if is_long and spec.eval_every == "epoch" else "all")
    spec = replace(spec, horizon=budget if spec.horizon else 0, engine=_choose_engine(spec, asked.engine))
    plugins, plain = _usual(spec)
    plain = replace(plain, engine=spec.engine) if asked.engine == "auto" else plain

    @cache
    def sealed(data_seed: int) -> Spec:
        own = _with_thresholds(with_data(spec.reseeded(data_seed=data_seed)))
        by_its_key = like and like.uses("decay_from") and not like.decay_from
        return own if by_its_key else own.decaying_from_its_reach()

    def request(seed: int) -> Request:
        seed = checked_integer("seed", seed, 0, MAX_SEED - 1)
        data_seed = spec.data_seed + seed * own_data
        implied = {
            name: n for name, n in _seeds(seed, asked.seeding, data_seed).items() if name not in settings
        }
        own = sealed(data_seed).reseeded(**implied)
        name = f"seed-{seed}{plugins}{name_suffix(own, plain.reseeded(**_seeds(seed, 'standard', 0)))}"
        return Request(own, budget, seed, name, keep)

    return list(map(request, seeds))


def _with_thresholds(spec: Spec) -> Spec:
    """Its task's own levels, over the curve and the levels that its evaluation set gives."""
    if spec.is_parity:
        return spec
    task, arrays = spec.problem, evaluation_set(spec)
    keys = task.index(named_inputs(spec, "eval"))
    usual = usual_thresholds(arrays["labels"], arrays["unseen"], arrays.get("posterior"), keys)
    try:
        return spec.judged_by(Thresholds.given(task.reach, task.fall).over(usual))
    except UsageError as error:
        raise PluginError(f"In the task {spec.task}, `reach` and `fall` don't fit. {error}") from error


def _cadence(asked: str | None, is_long: bool, like: Spec | None) -> str:
    if asked in (None, "coarse") and like and not like.eval_every.isdigit():
        return like.eval_every
    if asked == "coarse":
        return "log" if is_long else "epoch"
    return asked or "epoch"


def _usual(spec: Spec) -> tuple[str, Spec]:
    """The task and model for a run's name, as in `-majority-tiny`, and their spec with nothing else given."""
    if spec.is_released:
        return "", Spec()
    names = [spec.task] * (spec.task != Spec.task)
    names += [spec.model] * (spec.model != split_settings({"task": spec.task})[1].model)
    asked, usual = split_settings({"task": spec.task, "model": spec.model})
    return "-" + "-".join(names), replace(usual, eval_every=_cadence(asked.eval_every, False, None))


def _seeds(seed: int, seeding: str, data_seed: int) -> dict[str, Any]:
    if seeding == "standard":
        return {"init_seed": seed, "order_seed": seed + 1}
    init, order = 100_000 + 1003 * data_seed + seed, 200_000 + 1009 * data_seed + seed
    # Torch's generator reads only the low 32 bits of a seed.
    return {"init_seed": init & MAX_SEED, "order_seed": order & MAX_SEED}


def _choose_engine(spec: Spec, asked: str) -> str:
    if asked == "torch":
        return asked
    obstacle = simd.unsupported(spec)
    if obstacle and asked == "simd":
        raise UsageError(f"The simd engine can't run this: {obstacle}. Use --engine torch.")
    if asked == "auto" and (obstacle := obstacle or simd.slow_here()):
        log.info("Using the torch engine: %s.", obstacle)
        return "torch"
    return "simd"


def changed_settings(spec: Spec, plain: Spec) -> dict[str, Any]:
    usual = plain.settings()
    return {name: value for name, value in spec.settings().items() if value != usual.get(name, ...)}


def name_suffix(spec: Spec, plain: Spec) -> str:
    """The end of a run's name, which lists its settings that are not `plain`'s: `-L16-N2048-lr=0.001`."""
    if spec.parent:
        return name_suffix(spec.parent, plain) + branch_suffix(spec)
    return _suffix(changed_settings(spec, plain))


def branch_suffix(spec: Spec) -> str:
    """The end of a branch's name: where it leaves its parent and what it changes, as `-at110-lr=0.001`."""
    assert spec.parent
    epoch = spec.epoch(spec.branch_at)
    changed = {k: value for k, value in changed_settings(spec, spec.parent).items() if k != "branch_at"}
    point = f"-at{epoch}" if isinstance(epoch, int) else f"-at-u{spec.branch_at}"
    return point + _suffix(changed)


def _suffix(changes: dict[str, Any]) -> str:
    changes.pop("decay_from", None)  # It follows from the data.
    suffix = "".join(
        f"-{k}{changes.pop(name)}" for k, name in [("L", "length"), ("N", "train_size")] if name in changes
    )
    if len(changes) > 2:
        return f"{suffix}-{hashlib.sha256(repr(changes).encode()).hexdigest()[:6]}"
    return suffix + "".join(
        re.sub(r"[^\w.=+-]", "_", f"-{name.rpartition('.')[2]}={value}") for name, value in changes.items()
    )


def check_device(name: str) -> None:
    """Raise if there is no such device. The CPU needs no asking, which spares the import of torch."""
    if name != "cpu":
        from pgmech.models import torch_device

        torch_device(name)


def check_feasible(spec: Spec) -> None:
    """Raise, before any run is created, if the spec needs too much memory, or its task or model fails."""
    check_memory(spec)
    evaluation_set(spec)
    if spec.model not in RELEASED["model"]:
        from pgmech.training.module_engine import check_model

        check_model(replace(spec, device="cpu"))
