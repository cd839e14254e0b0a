"""An experiment's arms, and the TOML file that describes them. Nothing here is slow to import."""

import re
import reprlib
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pgmech.errors import UsageError
from pgmech.options import PLUGIN_PREFIXES, Option, Rule, option_name
from pgmech.settings import TRAINING_KEYWORDS, dotted
from pgmech.text import did_you_mean

MAX_BYTES = 10**6
MAX_ARM_NAME = 60

Arms = Mapping[str, Mapping[str, Any]]


class _BadKeyError(UsageError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def _checked(table: Mapping[str, Any], known: Mapping[str, Option], hints: Collection[str]) -> dict[str, Any]:
    """The table under the options' own names, with each value in its canonical form."""
    found = {}
    for key, value in table.items():
        name = option_name(str(key))
        if name in found:
            raise _BadKeyError(key, f"{name} is given twice.")
        if name in ("task", "model") and isinstance(value, Mapping):
            raise _BadKeyError(key, f"`{name}` takes a name. Its options go into `{name}_options`.")
        if name not in known and not name.startswith(PLUGIN_PREFIXES):
            shared = f" All arms share `{name}`, so give it above the first." if name in hints else ""
            raise _BadKeyError(key, f"there is no option {key!r}.{shared or did_you_mean(name, known)}")
        try:
            checks = name in known and not name.endswith("_options")
            found[name] = known[name].check(value) if checks else value
        except UsageError as error:
            raise _BadKeyError(key, str(error)) from None
    return found


def _arms(option: str, arms: Any) -> Arms:
    if not isinstance(arms, Mapping) or not arms:
        raise UsageError(f"`arms` must hold a table of options for each arm, not {reprlib.repr(arms)}.")
    found = {}
    for name, own in arms.items():
        if not isinstance(name, str) or not re.fullmatch(rf"\w[\w.+-]{{0,{MAX_ARM_NAME - 1}}}", name):
            raise UsageError(
                f"An arm's name is up to {MAX_ARM_NAME} letters, digits and .+-_, not {reprlib.repr(name)}."
            )
        if not isinstance(own, Mapping):
            raise UsageError(f"The arm {name} must be a table of options, as [arms.{name}] starts one.")
        for key, value in own.items():
            if isinstance(value, Mapping) and str(key)[:1].isdigit():
                raise UsageError(f'An arm\'s name with a dot needs quotes, as in [arms."{name}.{key}"].')
        try:
            found[name] = dotted(_checked(own, TRAINING_KEYWORDS, ("seeds", "name", "vary", "own_data")))
        except UsageError as error:
            raise UsageError(f"In the arm {name}: {error}") from None
    return found


ARMS = Rule(_arms)


def read_design(path: Path, own: Mapping[str, Option]) -> dict[str, Any]:
    """The keywords of `ensemble` that a file gives. `own` are those beside the options of `train`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
        text = content.decode("utf-8-sig")
        table = tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be. Save it in that encoding.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    try:
        return _checked(table, TRAINING_KEYWORDS | dict(own), ())
    except _BadKeyError as error:
        found = re.search(rf"""^[ \t\["']*{re.escape(error.key)}\b""", text, re.MULTILINE)
        line = text.count("\n", 0, found.start()) + 1 if found and error.key != "arms" else None
        raise UsageError(f"{path}{f', line {line}' if line else ''}: {error}") from None
