"""Making a user's function a kind of probe."""

from collections.abc import Callable
from typing import Any, TypeVar

from pgmech.analyses.options.probing import ProbingOptions
from pgmech.errors import UsageError
from pgmech.plugins.registry import Plugin, add, check_name
from pgmech.probes.kinds import FILE_SETTINGS

F = TypeVar("F", bound=Callable[..., Any])

# What `probe` and its command take themselves.
_SHARED = (
    "kind source model inputs labels loss optimizer groups store project progress plugin json full quiet "
    "debug help"
)


def register_probe(name: str) -> Callable[[F], F]:
    """Make a function `(subject, **options) -> dict of numbers` the probe called `name`.

    `subject.model` is a copy of the network, and `subject.encode(subject.inputs)` what it takes.

    Example:
        >>> @pgmech.register_probe("largest")
        ... def largest(subject):
        ...     return {"weight": max(one.abs().max() for one in subject.model.parameters())}
        >>> pgmech.probe("largest", pgmech.runs()["run_id"][0], 0).result.weight
        1.0
    """
    check_name("probe", name)

    def register(function: F) -> F:
        taken = {*_SHARED.split(), *FILE_SETTINGS, *ProbingOptions.declared()}
        for option in sorted(taken & Plugin("probe", name, function).options.keys()):
            raise UsageError(f"Every probe has an option `{option}` already. Rename that of {name}.")
        add("probe", name, function)
        return function

    return register
