"""Small helpers for messages."""

import re
import shlex
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from itertools import groupby

# A URI's `user:password@`. People type a password as it is, so after a colon it reaches to the last @.
CREDENTIALS = re.compile(r"(?<=://)(.*:.*|[^/?#]*)@", re.DOTALL)


def spans(numbers: Iterable[float], most: int = 12) -> str:
    """Write numbers as ranges: `0-3, 7` for 0, 1, 2, 3, 7. At most `most` parts are shown."""
    parts = []
    for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        values = [f"{value:.10g}" for _, value in run]
        parts.append(values[0] if len(values) == 1 else f"{values[0]}-{values[-1]}")
    return ", ".join(parts if len(parts) <= most else [*parts[: most - 1], "…", parts[-1]]) or "none"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def did_you_mean(name: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """A sentence, after a space, that names the nearest known word; or nothing."""
    return "".join(f" Did you mean {spell(one)}?" for one in get_close_matches(str(name), list(known), 1))


def command_line(command: str, *names: str, options: Iterable[str] = ()) -> str:
    """A pgmech command to suggest, which a shell runs as it is printed.

    >>> print(command_line("delete", "a; b", options=["--yes"]))
    pgmech delete 'a; b' --yes
    >>> print(command_line("delete", "-a", options=["--yes"]))
    pgmech delete --yes -- -a
    """
    dashed = any(name.startswith("-") for name in names)
    words = [*options, "--", *names] if dashed else [*names, *options]
    return shlex.join(["pgmech", command, *words])


def disk_size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return counted(count, "byte")


def first_line(error: BaseException) -> str:
    """The first line of an error's message, or the error's type if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def without_passwords(uri: str) -> str:
    """A URI without `user:password@`, and without a password or token in its query."""
    uri = CREDENTIALS.sub("", uri)
    return re.sub(r"(?i)(?<=[?&])(\w*(?:password|pwd|token|secret)|odbc_connect)=[^&]*", r"\1=...", uri)
