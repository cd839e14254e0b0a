"""Finds the kinds of probe, one in each folder here. It imports only their options, to keep --help quick."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import pgmech.probes
from pgmech.errors import UsageError
from pgmech.options import Option, flag
from pgmech.plugins.registry import find
from pgmech.probes.options import KINDS as KINDS
from pgmech.probes.options import ProbeOptions
from pgmech.probes.own import OwnOptions
from pgmech.spec import SETTINGS

# What the shapes in a weights file do not tell.
FILE_SETTINGS = ("train_size", "data_seed", "split", "heads", "length")

for _found in iter_modules(pgmech.probes.__path__):
    if _found.ispkg:
        import_module(f"pgmech.probes.{_found.name}.options")


def every_setting() -> dict[str, Option]:
    """The options of all the kinds and of a file, each with the kinds that take it."""
    found = {}
    for name in dict.fromkeys(name for kind in KINDS.values() for name in kind.declared()):
        takers = {kind: own.declared()[name] for kind, own in KINDS.items() if name in own.declared()}
        helps: dict[str, list[str]] = {}
        for kind, one in takers.items():
            helps.setdefault(one.description, []).append(kind)
        help = " ".join(f"For {', '.join(kinds)}: {text}" for text, kinds in helps.items())
        found[name] = replace(next(iter(takers.values())), default=None, help=help)
    for name in FILE_SETTINGS:
        found[name] = replace(SETTINGS[name], default=None, help=f"For a file: {SETTINGS[name].description}")
    return found


def probe_options(kind: str, values: Mapping[str, Any] | None = None) -> ProbeOptions:
    """The options of a kind of probe, from values that may still be text."""
    if kind not in KINDS:
        return OwnOptions.of(find("probe", kind), values or {})
    known, values = KINDS[kind].declared(), values or {}
    if unknown := [name for name in values if name not in known]:
        offer = f"It takes {', '.join(map(flag, known))}." if known else "It has no settings."
        raise UsageError(f"The {kind} probe has no setting {flag(unknown[0])}. {offer}")
    return KINDS[kind](**{name: known[name].parse(value) for name, value in values.items()})
