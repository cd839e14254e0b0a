"""A copy of anyone's module, so that the original keeps its mode, weights, gradients and hooks."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pgmech.errors import UsageError
from pgmech.models.foreign import containers_of, entries, is_compiled, load_state, scripted_tensors, twin
from pgmech.text import first_line


class _Detaching(TorchFunctionMode):
    """deepcopy refuses a tensor that is part of a graph, as `weight_norm` or a kept activation leaves one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and (not args[0].is_leaf or args[0].layout != torch.strided):
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def private_copy(model: nn.Module) -> nn.Module:
    """A deep copy, whose lambdas and hooks refer to the copy wherever the model's refer to the model."""
    copies: dict[int, Any] = {id(value): twin(value) for value in model.parameters()}
    try:
        with _Detaching():
            copied = copy.deepcopy(model, copies)
    except Exception as error:  # Any attribute of the user's may object.
        raise UsageError(f"A probe works on a copy, and deepcopy fails: {first_line(error)}.") from error
    owns = {id(one) for one in (*model.modules(), *model.parameters(), *model.buffers())}
    if any(id(one) in owns for one in (*copied.modules(), *copied.parameters(), *copied.buffers())):
        raise UsageError(
            "A probe works on a copy, and this module's `__deepcopy__` shares parts of the original."
        )
    # A scripted part's copy has weights that are computed from its own.
    for (part, name, _), (_, _, own) in zip(scripted_tensors(copied), scripted_tensors(model), strict=False):
        setattr(part, name, twin(own))
    for container in containers_of(copied):
        for place, value in entries(container):
            if isinstance(value, FunctionType | MethodType | partial | tuple):
                container[place] = _redirected(value, copies)
    return copied


def _redirected(value: Any, copies: dict[int, Any]) -> Any:
    """The value with the `copies` in place of their originals, also in functions, which deepcopy shares."""
    if id(value) in copies:
        return copies[id(value)]
    parts: list[Any]
    build: Callable[[list[Any]], Any]
    if type(value) in (list, tuple):
        parts, build = list(value), type(value)
    elif type(value) is dict:
        parts, build = list(value.values()), lambda new: dict(zip(value, new, strict=True))
    elif isinstance(value, MethodType):
        parts, build = [value.__func__, value.__self__], lambda new: MethodType(*new)
    elif isinstance(value, partial):
        parts, build = (
            [value.func, value.args, value.keywords],
            lambda new: partial(new[0], *new[1], **new[2]),
        )
    elif isinstance(value, CellType) and value != CellType():
        parts, build = [value.cell_contents], lambda new: CellType(*new)
    elif isinstance(value, FunctionType):
        used = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        used = {name: one for name, one in used.items() if id(one) in copies or isinstance(one, MethodType)}
        parts = [used, value.__defaults__, value.__kwdefaults__, value.__closure__]
        build = partial(_function_with, value)
    else:
        return value
    copies.setdefault(id(copies), []).append(value)  # As deepcopy does, so that its id stays its own.
    copies[id(value)] = value  # For a function that refers to itself.
    moved = [_redirected(part, copies) for part in parts]
    if any(new is not old for new, old in zip(moved, parts, strict=True)):
        copies[id(value)] = build(moved)
    return copies[id(value)]


def _function_with(function: FunctionType, parts: list[Any]) -> FunctionType:
    used, defaults, keyword_defaults, closure = parts
    made = FunctionType(function.__code__, function.__globals__ | used, function.__name__, defaults, closure)
    made.__kwdefaults__ = keyword_defaults
    return made


def with_weights(module: nn.Module, weights: Mapping[str, Any]) -> nn.Module:
    """A copy of the module in evaluation mode, with this state dict loaded."""
    model = private_copy(next(module.children()) if is_compiled(module) else module)
    load_state(model, weights)
    model.eval()
    return model
