"""Reads anyone's torch module, its outputs and its state, and leaves no trace on it."""

import copy
import dataclasses
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgmech.errors import UsageError
from pgmech.generators import random_streams_kept
from pgmech.plugins.loading import is_users

# What DataParallel and torch.compile put into the names of the weights that they wrap.
_PARALLEL, _COMPILED = "module", "_orig_mod"
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)
_LARGEST_STATE = 2**20  # An array with more entries that is no weight or buffer is data, and is only read.


def tensors_in(output: Any) -> dict[str, Tensor]:
    """The arrays of floats that a module returned, bare or in tuples, dicts or an object, by name."""
    if isinstance(output, Tensor):
        output = [output]
    if isinstance(output, Mapping):
        named = dict(output)
    elif isinstance(output, tuple | list):
        named = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    elif dataclasses.is_dataclass(output):
        named = {one.name: getattr(output, one.name) for one in dataclasses.fields(output)}
    else:
        named = getattr(output, "__dict__", {})
    found: dict[str, Tensor] = {}
    for name, one in named.items():
        if isinstance(one, Mapping | tuple | list):
            found |= {f"{name}.{inner}": tensor for inner, tensor in tensors_in(one).items()}
        elif isinstance(one, Tensor) and one.is_floating_point() and one.ndim:
            found[str(name)] = one
    return found


def logits_in(output: Any) -> Any:
    """The tensor called `logits`, as by Hugging Face's models, or the only one; or else the output itself."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(named, Tensor):
        return named
    found = list(tensors_in(output).values())
    return found[0] if len(found) == 1 else output


def output_tensor(output: Any) -> Tensor:
    """`logits_in`, which must be a tensor of floats."""
    found = logits_in(output)
    if not isinstance(found, Tensor) or not found.is_floating_point():
        came = f"tensor of {found.dtype}" if isinstance(found, Tensor) else type(output).__name__
        if names := list(tensors_in(output)):
            came += f" with the tensors {', '.join(names[:6])}"
        raise UsageError(
            "The module must return one tensor of floats, or several of which one is called `logits`, "
            f"not a {came}."
        )
    return found


def unwrapped(module: nn.Module) -> nn.Module:
    """The module within any DataParallel and torch.compile."""
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return unwrapped(next(module.children())) if parallel or is_compiled(module) else module


def is_compiled(module: nn.Module) -> bool:
    return [name for name, _ in module.named_children()] == [_COMPILED]


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()]))


def has_own_modes(part: nn.Module) -> bool:
    """Whether `train` or `eval` does more than set a flag, such as fold an adapter into a weight."""
    return any(
        getattr(getattr(part, name), "__func__", None) is not getattr(nn.Module, name)
        for name in ("train", "eval")
    )


def twin(value: Tensor) -> Tensor:
    """An equal tensor that shares no memory, graph or hook."""
    copied: Tensor
    if isinstance(value, nn.Parameter):
        copied = copy.deepcopy(value)
    else:
        copied = value.detach().clone().requires_grad_(value.requires_grad)
    for name, attribute in vars(value).items():
        vars(copied).setdefault(name, attribute)
    return copied


@cache
def _holds_state(kind: type) -> bool:
    return issubclass(kind, nn.Module | SimpleNamespace) or is_users(kind.__module__, None)


def containers_of(module: nn.Module) -> list[Any]:
    """The dicts, lists and sets that hold a module's attributes, and those of the user's objects in it."""
    seen: dict[int, Any] = {}
    waiting: list[Any] = [module]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        if isinstance(value, (*_CONTAINERS, tuple)):
            seen[id(value)] = value
            waiting += value.values() if isinstance(value, dict) else value
        kind: type = type(value)
        if _holds_state(kind) and isinstance(getattr(value, "__dict__", None), dict):
            seen[id(value)] = value
            waiting.append(vars(value))
    return [one for one in seen.values() if type(one) in _CONTAINERS]


def entries(container: Any) -> list[tuple[Any, Any]]:
    """The places that can be assigned to in one of `containers_of`, with their values."""
    if isinstance(container, set):
        return []
    return list(container.items() if hasattr(container, "items") else enumerate(container))


def own_buffers(part: nn.Module) -> dict[str, Tensor]:
    return dict(part.named_buffers(recurse=False, remove_duplicate=False))


def own_tensors(part: nn.Module) -> dict[str, Tensor]:
    """The weights and buffers of a module itself, without those of its children."""
    return {**dict(part.named_parameters(recurse=False, remove_duplicate=False)), **own_buffers(part)}


def scripted_tensors(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """The weights and buffers of scripted parts, which lie in none of the `containers_of` the module."""
    scripted = [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    return [(part, name, value) for part in scripted for name, value in own_tensors(part).items()]


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(content)


@contextmanager
def borrowed(module: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """A block in which anything may be done to the module, since it has twins in place of its tensors.

    Its own come back at the end, with its modes, its plain attributes and the random streams. The block gets
    the module's own tensor for each twin.
    """
    twins: dict[int, Any] = {}
    owns = {}
    registered = {id(value) for value in (*module.parameters(), *module.buffers())}

    def stand_in(value: Any) -> Any:
        if id(value) in twins:
            return twins[id(value)]
        if isinstance(value, Tensor):
            if id(value) in registered or (value.is_leaf and value.numel() <= _LARGEST_STATE):
                twins[id(value)] = twin(value)
                owns[twins[id(value)]] = value
        elif isinstance(value, _GENERATORS) or (
            isinstance(value, np.ndarray) and value.size <= _LARGEST_STATE
        ):
            twins[id(value)] = copy.deepcopy(value)
        return twins.get(id(value), value)

    def undo_changes(container: Any, content: Any) -> None:
        same = len(container) == len(content) and all(
            place == old_place and value is old
            for (place, value), (old_place, old) in zip(entries(container), entries(content), strict=True)
        )
        if not same:
            _refill(container, content)

    containers = containers_of(module)
    with random_streams_kept(), ExitStack() as undo:
        for container in containers:
            undo.callback(undo_changes, container, container.copy())
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
        for part, name, value in scripted_tensors(module):
            undo.callback(setattr, part, name, value)
            setattr(part, name, stand_in(value))
        for container in containers:
            for place, value in entries(container):
                other = stand_in(value)
                if other is not value:
                    container[place] = other
        yield owns


@torch.no_grad()
def stays_within(module: nn.Module, run: Callable[[], Tensor], low: float, high: float) -> bool:
    """Whether the outputs keep these bounds under very different weights, as those of a sigmoid do.

    An untrained network's logits may lie from 0 to 1 as well, but they don't stay there.
    """
    tried = False
    for factor in (-3, 3, -30, 30):
        with borrowed(module), suppress(Exception):  # The user's code need not work with such weights.
            for value in module.parameters():
                if value.is_floating_point():
                    value.mul_(factor)
            outputs = run()
            if ((outputs < low) | (outputs > high)).any():
                return False
            tried |= bool(outputs.isfinite().all())
    return tried


def state_of(module: nn.Module) -> dict[str, Any]:
    """A copy of the state dict on the CPU, as it is in training mode, where no adapter is folded in."""
    with ExitStack() as undo:
        if any(has_own_modes(part) and not part.training for part in module.modules()):
            undo.enter_context(borrowed(module))
            module.train()
        return {name: _on_cpu(value) for name, value in module.state_dict().items()}


def _on_cpu(value: Any) -> Any:
    """Extra state may be anything. What is not plain data stays as it is, since it is never stored."""
    if isinstance(value, Tensor):
        copied = value.detach().to("cpu", copy=True).resolve_conj()
        return copied.contiguous() if copied.layout == torch.strided else copied
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_on_cpu, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def load_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load a `state_of`, whichever of the two modules is wrapped. This one is left in training mode."""
    module.train()
    own = module.state_dict()
    state = {
        name: torch.as_tensor(value) if isinstance(value, np.ndarray) and not _is_extra(name) else value
        for name, value in state.items()
    }
    names = {_plain_name(name): name for name in own}
    if len(names) == len(own) and len(set(map(_plain_name, state))) == len(state):
        state = {names.get(_plain_name(name), name): value for name, value in state.items()}
    for name, value in own.items():
        if not isinstance(value, Tensor) or value.is_quantized:
            state.setdefault(name, value)  # A recording leaves out what is not plain data.
        elif value.layout != torch.strided:
            given = state.setdefault(name, value)
            if isinstance(given, Tensor) and given.shape == value.shape:
                _set_sparse(module, name, given.to(value))
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).partition("\n")[2].split())[:300]
        raise UsageError(f"The weights do not fit this {type(module).__name__}. {cause}") from error


def _is_extra(name: str) -> bool:
    return name.endswith("_extra_state")


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in (_PARALLEL, _COMPILED))


def _set_sparse(module: nn.Module, name: str, value: Tensor) -> None:
    """Torch can't copy a compressed sparse tensor into one with another number of entries."""
    owner, _, own = name.rpartition(".")
    part = module.get_submodule(owner)
    if own in own_buffers(part):
        setattr(part, own, value.clone())
