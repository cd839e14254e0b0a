"""An `--out` folder, which holds the files of any number of analyses beside whatever the user put there."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from pgmech.files import write_files, writing
from pgmech.text import counted

log = logging.getLogger("pgmech")

# Lists the digests of what pgmech wrote, by analysis and file name. Only a file that still has one may be
# replaced or removed, and only by a repeat of its analysis.
MANIFEST = "pgmech-files.json"

Digests = dict[str, list[str]]


def write_folder(folder: Path, files: Mapping[str, bytes], analysis: str) -> None:
    """Write `files` in place of those that this `analysis` wrote before. All other files stay."""
    digests = {name: [_digest(content)] for name, content in files.items()}
    with writing(folder):
        manifest = _read_manifest(folder)
        earlier = manifest.pop(analysis, {})
        _remove_earlier(folder, files, earlier)
        # Until the last file is in place, each name may have either call's content.
        either = {name: [*earlier.get(name, []), *own] for name, own in digests.items()}
        _make_room(folder, either, manifest)
        _write_manifest(folder, manifest | {analysis: either})
        write_files({folder / name: content for name, content in files.items()})
        _write_manifest(folder, manifest | {analysis: digests})


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_manifest(folder: Path) -> dict[str, Digests]:
    with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
        saved = json.loads((folder / MANIFEST).read_bytes())
        by_analysis = saved.get("analyses", {"earlier": saved})  # A list may name no analysis.
        return {
            analysis: {name: list(digests) for name, digests in listed.items()}
            for analysis, listed in by_analysis.items()
        }
    return {}


def _write_manifest(folder: Path, manifest: Mapping[str, Digests]) -> None:
    write_files({folder / MANIFEST: json.dumps({"analyses": manifest}, indent=1).encode()})


def _remove_earlier(folder: Path, files: Mapping[str, bytes], earlier: Digests) -> None:
    ours = [path for path in folder.glob("*") if path.name in earlier.keys() - files and path.is_file()]
    stale = [path for path in ours if _digest(path.read_bytes()) in earlier[path.name]]
    for path in stale:
        path.unlink()
    if stale:
        log.info("Removed %s of an earlier call from %s.", counted(len(stale), "file"), folder)
    if edited := sorted(path.name for path in ours if path not in stale):
        log.warning("%s also holds files that are not of this call: %s.", folder, ", ".join(edited))


def _move_aside(path: Path, owner: str) -> str:
    """Put the owner into a file's name, and give that name."""
    label = "-".join(re.findall(r"\w+", owner, re.ASCII))[:60]
    labels = chain([label], (f"{label}-{number}" for number in count(2)))
    choices = (path.with_stem(f"{path.stem}.{one}") for one in labels)
    return path.rename(next(choice for choice in choices if not os.path.lexists(choice))).name


def _make_room(folder: Path, replaceable: Digests, others: Mapping[str, Digests]) -> None:
    """Rename each file that holds anything but its `replaceable` contents, and update the `others`' lists."""
    theirs, yours = [], []
    for name, digests in sorted(replaceable.items()):
        path = folder / name
        owners = {other: listed.pop(name) for other, listed in others.items() if name in listed}
        if not path.is_file():
            continue
        if owners:
            other, listed = owners.popitem()
            theirs.append(_move_aside(path, other))
            others[other][theirs[-1]] = listed
        elif _digest(path.read_bytes()) not in digests:
            yours.append(_move_aside(path, "yours"))
    if theirs:
        log.info("%s keeps another analysis's files of the same names as %s.", folder, ", ".join(theirs))
    if yours:
        log.warning("%s keeps the files that you wrote or edited as %s.", folder, ", ".join(yours))
