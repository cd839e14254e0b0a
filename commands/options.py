"""From declared options to Click's. One that is not given is left out, so its declared default applies."""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any

import click

from pgmech.commands.session import given
from pgmech.errors import UsageError
from pgmech.options import ASSIGNMENTS, PLUGIN_PREFIXES, REQUIRED, Option, Options
from pgmech.settings import TRAINING_KEYWORDS, TRAINING_OPTIONS, split_settings

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _click_option(one: Option) -> Decorator:
    if one.rule.type is bool:
        flags = one.flag if one.default is False else f"{one.flag}/--no-{one.flag[2:]}"
        return click.option(flags, one.name, is_flag=True, default=None, help=one.description)
    return click.option(
        one.flag,
        one.name,
        type=one.rule.type,
        multiple=one.rule.repeated,
        required=one.default is REQUIRED,
        metavar=one.metavar or one.rule.metavar,
        help=one.description,
    )


def flags(options: type[Options] | Iterable[Option]) -> Decorator:
    """A flag for each of a class's options, or for each of those listed.

    They are checked before the command's body runs, since that begins with seconds of imports.
    """
    every = options.declared().values() if isinstance(options, type) else options
    listed = [one for one in every if one.has_flag]

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def checked(**values: Any) -> Any:
            own = given({one.name: values[one.name] for one in listed})
            if isinstance(options, type):
                options.from_keywords(**own)
            else:
                for one in listed:
                    if one.name in own:
                        one.check(own[one.name])
            return function(**values)

        command: Callable[..., Any] = checked
        for one in reversed(listed):
            command = _click_option(one)(command)
        return command

    return decorate


_SET = Option("set", None, ASSIGNMENTS, "An option of the task or the model.", metavar="task.NAME=VALUE")


def training_flags(options: Mapping[str, Option]) -> Decorator:
    """A flag for each of these options of `train`, with --set for `task_options` and `model_options`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def spread(**values: Any) -> Any:
            own: dict[str, dict[str, Any]] = {}
            for key, value in _SET.check(values.pop("set")).items():
                kind, _, name = key.partition(".")
                if not key.startswith(PLUGIN_PREFIXES):
                    raise UsageError(
                        f"Write --set as task.NAME=VALUE or model.NAME=VALUE, not {key}={value}."
                    )
                own.setdefault(f"{kind}_options", {})[name] = value
            return function(**values, **own)

        return flags([*(one for name, one in options.items() if name in TRAINING_OPTIONS), _SET])(spread)

    return decorate


def check_together(options: dict[str, Any]) -> None:
    """Refuse options of `train` that don't fit together, such as --heads and --width."""
    split_settings(given({name: options.get(name) for name in TRAINING_KEYWORDS}))
