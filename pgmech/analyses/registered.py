"""Listing the tasks, models and probes that are at hand."""

from typing import Any

import pandas as pd

from pgmech.options import word
from pgmech.plugins.registry import Plugin, every, summary
from pgmech.public import public
from pgmech.results.report import Report
from pgmech.spec import Spec
from pgmech.text import counted


def _row(plugin: Plugin) -> dict[str, Any]:
    row = {
        "name": plugin.name,
        "about": summary(plugin.code),
        "options": {name: one.default for name, one in plugin.options.items()},
        "built_in": plugin.is_built_in,
    }
    if plugin.kind == "task":
        with plugin.blamed():
            task = plugin.code()
            row |= {
                "classes": task.classes,
                "reach": task.reach,
                "fall": task.fall,
                "defaults": dict(task.defaults),
            }
    return row


@public()
def registered(kind: str) -> pd.DataFrame:
    """A table of pgmech's and your own tasks, models or probes, with each one's options and their defaults.

    Arguments:
        kind: `tasks`, `models` or `probes`.

    Example:
        >>> pgmech.registered("tasks").set_index("name").loc["sparse-parity", "options"]
        {'bits': 30, 'k': 3}
    """
    plugins = every(word("tasks", "models", "probes").check("kind", kind).removesuffix("s"))
    plugins.sort(key=lambda plugin: plugin.name not in (Spec.task, Spec.model))  # The default comes first.
    return pd.DataFrame(map(_row, plugins))


def listing(kind: str) -> Report:
    """What the commands `tasks` and `models` print."""
    table, notes = registered(f"{kind}s"), []
    for row in table.to_dict("records"):
        options = " ".join(f"{kind}.{name}={value}" for name, value in row["options"].items())
        usual = " ".join(f"{name}={value}" for name, value in row.get("defaults", {}).items())
        lines = [row["name"] if row["built_in"] else f"{row['name']} (yours)"]
        if row["about"]:
            lines.append(row["about"])
        if options:
            lines.append(f"Options: {options}")
        if usual:
            lines.append(f"Trains with: {usual}")
        notes.append("\n".join([*lines, ""]))
    how = f"Choose one with --{kind} NAME, and its options with --set {kind}.OPTION=VALUE."
    how += " --plugin FILE adds yours."
    return Report(counted(len(table), kind), {f"{kind}s": table}, notes=[*notes, how])
