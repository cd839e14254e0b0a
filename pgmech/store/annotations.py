"""Brings the notes and tags that a user wrote on a run over to its copy, as often as they change."""

import json
import logging

from mlflow.entities import Run

from pgmech.store.client import Store, fingerprint
from pgmech.store.descriptions import LONGEST, NOTE_TAG, users_part
from pgmech.store.ensembles import EXACT_PREFIX, LABEL_TAG
from pgmech.store.events import REPLICA_TAG
from pgmech.store.pages import SHARES_TAG
from pgmech.store.replica_tags import PARENT_TAG, described

log = logging.getLogger("pgmech")

# Of a copy: a hash of each value as it was last brought over, which tells on which side it has changed since.
COPIED_TAG = "pgmech.copied"

_OWN_PREFIXES = ("pgmech.", "mlflow.", EXACT_PREFIX)
_OWN_TAGS = (
    *(LABEL_TAG, PARENT_TAG, REPLICA_TAG, SHARES_TAG, "replicas", "open", "stable_epochs"),
    *("endpoint_class", "failure", "engine_version", "versions", "hardware"),
)


def _written(run: Run) -> dict[str, str]:
    tags = run.data.tags
    theirs = {key: tags[key] for key in tags if key not in _OWN_TAGS and not key.startswith(_OWN_PREFIXES)}
    note = users_part(tags.get(NOTE_TAG, ""))
    return theirs | ({NOTE_TAG: note} if note else {})


def copy_annotations(run: Run, target: Store, twin: Run) -> bool:
    """Say whether `twin` lacked any. What was written on `twin` itself stays: two notes are joined."""
    arriving, there = _written(run), _written(twin)
    try:
        last = dict(json.loads(twin.data.tags.get(COPIED_TAG, "{}")))
    except (ValueError, TypeError):
        last = {}
    tags, hashes = {}, dict(last)
    for key, value in arriving.items():
        old = there.get(key)
        if old != value and last.get(key) != _hash(value):
            if old is None or last.get(key) == _hash(old) or (key == NOTE_TAG and old in value):
                tags[key] = value
            elif key != NOTE_TAG or len(old) + len(value) + 2 > LONGEST:
                log.warning(
                    "In %s, %s keeps its own %s, which differs.", target.location, described(twin), key
                )
                continue
            elif value not in old:
                tags[key] = f"{old}\n\n{value}"
        hashes[key] = _hash(value)
    if hashes != last:
        written = tags | {COPIED_TAG: json.dumps(hashes)}
        target.log(twin.info.run_id, tags=written)
        twin.data.tags.update(written)
    return bool(tags)


def _hash(value: str) -> str:
    return fingerprint(value)[:8]
