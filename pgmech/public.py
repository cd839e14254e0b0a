"""The boundary of the public API: from a caller's arguments to checked options, in pgmech's own context."""

import inspect
import reprlib
import textwrap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from inspect import Parameter
from typing import Any, TypeVar

from pgmech.context import own_context
from pgmech.errors import SignatureError, UsageError
from pgmech.event_rows import at_own_retreat
from pgmech.options import REQUIRED, Option, Options, as_name, plain, stood_for
from pgmech.origin import answering, call_text
from pgmech.plugins.once import one_command
from pgmech.progress import Progress, is_watched, progress_bar, silent
from pgmech.text import did_you_mean

T = TypeVar("T")

_SHARED = {
    "store": "A folder or a URI.  [default: $PGMECH_STORE, else $MLFLOW_TRACKING_URI, else ./pgmech-store]",
    "project": "Keeps your runs apart from others' in a shared store.  [default: $PGMECH_PROJECT]",
    "progress": "Show a bar in a terminal or a notebook, or not; or a function to call instead, with the "
    "work done, the total and a few words.",
}


def public(
    kind: type[Options] = Options, settings: Mapping[str, Option] | None = None
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Marks a function of the API, whose parameter `options` is an instance of `kind`.

    Callers see a keyword for each option instead, in the signature and the docstring too. So they do for each
    of `settings`, those of a spec or a probe, of which the function gets the given ones as `**settings`. Its
    positional parameters that are annotated `str` are names, for which a result may stand.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        declared, own = kind.declared(), inspect.signature(function)
        signature = _with_keywords(own, declared, settings or {})

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> T:
            given = _bind(function.__name__, signature, args, kwargs)
            progress = given.pop("progress", True)
            changes = at_own_retreat(given, {name: one.default for name, one in declared.items()})
            given |= changes
            names, keywords = _sorted_out(own, given)
            typed = [*names, *(keywords[name] for name in list(given)[: len(args)] if name in keywords)]
            text = call_text(
                function.__name__,
                names or typed,
                {name: keywords[name] for name in (*kwargs, *changes) if name in keywords},
            )
            if "options" in own.parameters:
                asked = {name: keywords.pop(name) for name in declared if name in keywords}
                keywords["options"] = kind.from_keywords(**asked)
            with (
                own_context(),
                answering(text),
                one_command(),
                _reporting(function.__name__, progress) as report,
            ):
                return function(
                    *names, **keywords, **({"progress": report} if "progress" in own.parameters else {})
                )

        vars(call)["__signature__"] = signature
        call.__doc__ = _with_parameters(function, {**(settings or {}), **declared}, signature)
        return call

    def _sorted_out(own: inspect.Signature, given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as the function takes them: its `*names`, and all the rest by keyword."""
        names, keywords, declared = list[Any](), dict[str, Any](), kind.declared()
        for name, value in given.items():
            parameter = own.parameters.get(name)
            if parameter is None:
                keywords |= {name: value} if name in declared else _settings({name: value}, settings or {})
            elif parameter.kind is Parameter.VAR_KEYWORD:
                keywords |= _settings(value, {}) if name == "settings" else value
            elif parameter.kind is Parameter.VAR_POSITIONAL:
                convert = as_name if _is_name(parameter) else stood_for
                names = [convert(name, item) for item in value]
            elif parameter.kind is Parameter.KEYWORD_ONLY or value is parameter.default:
                keywords[name] = value
            else:
                keywords[name] = (as_name if _is_name(parameter) else stood_for)(name, value)
        return names, keywords

    return decorate


def _bind(
    function: str, signature: inspect.Signature, args: Any, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    try:
        return signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        unknown = next((name for name in kwargs if name not in signature.parameters), "")
        hint = did_you_mean(unknown, signature.parameters, "`{}`".format)
        raise SignatureError(f"pgmech.{function}(): {error}.{hint}") from None


def _reporting(label: str, progress: Any) -> AbstractContextManager[Progress]:
    if callable(progress):
        return nullcontext(progress)
    if progress is not None and not isinstance(progress, bool):
        raise UsageError(f"`progress` must be True, False or a function, not {reprlib.repr(progress)}.")
    return progress_bar(label) if progress and is_watched() else nullcontext(silent)


def _with_keywords(
    own: inspect.Signature, declared: Mapping[str, Option], settings: Mapping[str, Option]
) -> inspect.Signature:
    parameters = []
    for parameter in own.parameters.values():
        if parameter.name == "progress":
            parameters.append(parameter.replace(default=True, annotation=Parameter.empty))
        elif parameter.name != "options":
            parameters.append(parameter)
        else:
            for one in declared.values():
                kind = Parameter.POSITIONAL_OR_KEYWORD if one.positional else Parameter.KEYWORD_ONLY
                default = Parameter.empty if one.default is REQUIRED else one.default
                parameters.append(Parameter(one.name, kind, default=default))
            for one in settings.values():  # A default that is given in words depends on other arguments.
                default = None if one.shown else one.default
                parameters.append(Parameter(one.name, Parameter.KEYWORD_ONLY, default=default))
    return own.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))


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


def _is_name(parameter: Parameter) -> bool:
    return parameter.annotation in (str, str | None, "str", "str | None")


def _settings(given: Mapping[str, Any], declared: Mapping[str, Option]) -> dict[str, Any]:
    """One that is None is not given. One of pgmech's own words is put in small letters."""
    words = {name for name, one in declared.items() if one.rule.any_case}
    return {
        name: value.strip().lower() if name in words and isinstance(value, str) else plain(value)
        for name, value in given.items()
        if value is not None
    }
