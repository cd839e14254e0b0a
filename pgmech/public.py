"""The boundary of the public API: what every call passes through on its way in."""

import inspect
import os
import reprlib
import textwrap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from inspect import Parameter
from typing import Any, ParamSpec, Protocol, TypeVar

import pandas as pd

from pgmech.context import own_context
from pgmech.errors import SignatureError, UsageError
from pgmech.event_rows import at_own_retreat
from pgmech.options import Option, Options, plain, stood_for
from pgmech.origin import answering, call_text
from pgmech.plugins.registry import one_command
from pgmech.progress import Progress, is_watched, progress_bar, silent
from pgmech.results.display import Displayed
from pgmech.text import did_you_mean

P = ParamSpec("P")
T = TypeVar("T")


class _OfOneRun(Protocol):
    @property
    def run_id(self) -> str: ...


# A run or an ensemble: its name or id, a result that is about it, or its row of a table.
Name = str | os.PathLike[str] | Displayed | _OfOneRun | pd.Series

_SHARED = {
    "store": "A folder or a URI.  [default: $PGMECH_STORE, else $MLFLOW_TRACKING_URI, else ./pgmech-store]",
    "project": "Keeps your runs apart from others' in a shared store.  [default: $PGMECH_PROJECT]",
    "progress": "Show a bar in a terminal or a notebook, or not; or a function to call instead, with the "
    "work done, the total and a few words.",
}


def public(
    kind: type[Options] = Options, settings: Mapping[str, Option] | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Marks a function of the API. It runs in pgmech's own context, and its result records the call.

    `kind` declares its options, whose help goes into the docstring. `settings` are those that it takes as
    `**settings`, which are then listed in its signature too, for a notebook to complete.
    """
    declared = {**(settings or {}), **kind.declared()}

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        name, signature = function.__name__, _with_settings(inspect.signature(function), settings or {})

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> T:
            bound = _bind(name, signature, args, kwargs)
            changes = at_own_retreat(bound.arguments, signature.parameters)
            bound.arguments.update(changes)
            _tidy(bound, settings or {})
            keywords = {key: bound.arguments.get(key, kwargs.get(key)) for key in (*kwargs, *changes)}
            named = list(signature.parameters)[: len(args)]
            told = {key: value for key, value in keywords.items() if key not in (*named, "progress")}
            with (
                own_context(),
                answering(call_text(name, bound.args[: len(args)], told)),
                one_command(),
                _reporting(name, bound.arguments.get("progress", True)) as progress,
            ):
                if "progress" in signature.parameters:
                    bound.arguments["progress"] = progress
                return function(*bound.args, **bound.kwargs)

        vars(call)["__signature__"] = signature
        call.__doc__ = _with_parameters(function, declared, signature)
        return call

    return decorate


def _bind(function: str, signature: inspect.Signature, args: Any, kwargs: Any) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = next((name for name in kwargs if name not in signature.parameters), "")
        hint = did_you_mean(unknown, signature.parameters, "`{}`".format)
        raise SignatureError(f"pgmech.{function}(): {error}.{hint}") from None


def _tidy(bound: inspect.BoundArguments, settings: Mapping[str, Option]) -> None:
    """Put names in place of the results that stand for them, and drop the settings that are None."""
    for name, value in list(bound.arguments.items()):
        kind = bound.signature.parameters[name].kind
        if kind is Parameter.VAR_POSITIONAL:
            bound.arguments[name] = tuple(stood_for(name, item) for item in value)
        elif kind is Parameter.POSITIONAL_OR_KEYWORD and name not in ("seed", "seeds", "epoch"):
            bound.arguments[name] = stood_for(name, value)
        elif name == "settings" and kind is Parameter.VAR_KEYWORD:
            bound.arguments[name] = {key: plain(item) for key, item in value.items() if item is not None}
        elif name in settings and value is None:
            del bound.arguments[name]
        elif name in settings:
            is_word = settings[name].rule.any_case and isinstance(value, str)
            bound.arguments[name] = value.strip().lower() if is_word else plain(value)


def _reporting(label: str, progress: Any) -> AbstractContextManager[Progress]:
    if callable(progress):
        return nullcontext(progress)
    if progress is not None and not isinstance(progress, bool):
        raise UsageError(f"`progress` must be True, False or a function, not {reprlib.repr(progress)}.")
    return progress_bar(label) if progress and is_watched() else nullcontext(silent)


def _with_settings(own: inspect.Signature, settings: Mapping[str, Option]) -> inspect.Signature:
    """A setting whose default is given in words depends on other arguments, so it shows as None."""
    listed = [
        Parameter(one.name, Parameter.KEYWORD_ONLY, default=None if one.shown else one.default)
        for one in settings.values()
    ]
    return own.replace(parameters=sorted([*own.parameters.values(), *listed], key=lambda one: one.kind))


def _with_parameters(
    function: Callable[..., Any], declared: Mapping[str, Option], signature: inspect.Signature
) -> str:
    """The docstring, with a list of the options before its example."""
    about = {name: one.description for name, one in declared.items()} | _SHARED
    lines = [
        textwrap.fill(f"{name}: {about[name]}", 76, initial_indent="    ", subsequent_indent="        ")
        for name in signature.parameters
        if name in about
    ]
    text, heading, example = inspect.cleandoc(function.__doc__ or "").partition("Example:")
    return "\n".join([text.rstrip(), "", "Options:", *lines, "", heading + example]).rstrip()
