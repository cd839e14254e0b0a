"""What a user asks for: a spec, a budget, and which checkpoints to keep."""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pgmech.data import named_inputs
from pgmech.errors import UsageError
from pgmech.options import checked_integer
from pgmech.spec import MAX_SEED, MAX_UPDATES, Spec, split_settings
from pgmech.training import simd
from pgmech.training.memory import check_memory

log = logging.getLogger("pgmech")

DEFAULT_EPOCHS = 150
LOG_SPACED_ABOVE = 1000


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


def make_requests(seeds: Iterable[int], settings: Mapping[str, Any], own_data: bool = False) -> list[Request]:
    """As `make_request`, for many seeds. With `own_data`, each is added to the data seed."""
    asked, spec = split_settings(settings)
    budget = asked.updates
    if budget is None:
        most = MAX_UPDATES // spec.updates_per_epoch
        budget = checked_integer("epochs", asked.epochs or DEFAULT_EPOCHS, 1, most) * spec.updates_per_epoch
    if "eval_every" not in settings and spec.epoch(budget) > LOG_SPACED_ABOVE:
        spec = replace(spec, eval_every="log")
    spec = replace(spec, horizon=budget if spec.horizon else 0, engine=_choose_engine(spec, asked.engine))
    plain = Spec(engine=spec.engine) if asked.engine == "auto" else Spec()

    def request(seed: int) -> Request:
        seed = checked_integer("seed", seed, 0, MAX_SEED - 1)
        data_seed = spec.data_seed + seed * own_data
        implied = {
            name: n for name, n in _seeds(seed, asked.seeding, data_seed).items() if name not in settings
        }
        own = spec.reseeded(data_seed=data_seed, **implied)
        name = f"seed-{seed}{name_suffix(own, plain.reseeded(**_seeds(seed, 'standard', 0)))}"
        return Request(own, budget, seed, name, asked.keep)

    return list(map(request, seeds))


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


def name_suffix(spec: Spec, plain: Spec) -> str:
    """The end of a run's name, which lists its settings that are not `plain`'s: `-L16-N2048-lr=0.001`."""
    if spec.parent:
        return name_suffix(spec.parent, plain) + branch_suffix(spec)
    return _suffix({name: getattr(spec, name) for name in spec.differences(plain)})


def branch_suffix(spec: Spec) -> str:
    """The end of a branch's name: where it leaves its parent and what it changes, as `-at110-lr=0.001`."""
    assert spec.parent
    epoch = spec.epoch(spec.branch_at)
    changed = [name for name in spec.differences(spec.parent) if name not in ("parent", "branch_at")]
    point = f"-at{epoch}" if isinstance(epoch, int) else f"-at-u{spec.branch_at}"
    return point + _suffix({name: getattr(spec, name) for name in changed})


def _suffix(changes: dict[str, Any]) -> str:
    suffix = "".join(
        f"-{k}{changes.pop(name)}" for k, name in [("L", "length"), ("N", "train_size")] if name in changes
    )
    if len(changes) > 2:
        return f"{suffix}-{hashlib.sha256(repr(changes).encode()).hexdigest()[:6]}"
    return suffix + "".join(f"-{name}={value}".replace(":", "_") for name, value in changes.items())


def check_device(name: str) -> None:
    """Raise if there is no such device. The CPU needs no asking, which spares the import of torch."""
    if name != "cpu":
        from pgmech.models import torch_device

        torch_device(name)


def check_feasible(spec: Spec) -> None:
    """Raise if the spec needs too much memory or inputs that can't be made, before any run is created."""
    check_memory(spec)
    named_inputs(spec, "eval")
    if spec.test_size:
        spec.problem.cube()
