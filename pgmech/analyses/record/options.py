"""The options of `record`."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pgmech.errors import UsageError
from pgmech.options import REQUIRED, Options, Rule, group, option, plain, real, whole
from pgmech.spec import KEEP, MAX_SEED
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds

_MOST_PARAMS, _LONGEST_VALUE = 60, 80


def _params(name: str, given: Any) -> dict[str, Any]:
    """Numbers, text and None stay as they are, and anything else becomes text. `seed` is no setting."""
    if not isinstance(given, Mapping) or len(given) > _MOST_PARAMS:
        raise UsageError(f"`params` must be a dict of at most {_MOST_PARAMS} settings.")
    found = {}
    for key, value in given.items():
        if not isinstance(key, str) or not re.fullmatch(r"\w[\w.-]{0,39}", key, re.ASCII):
            raise UsageError(f"In `params`, {key!r} must be up to 40 letters, digits, _, . or -.")
        value = plain(value)
        simple = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
        found[key] = value if simple else str(value)
        if len(json.dumps(found[key])) > _LONGEST_VALUE:
            raise UsageError(f"In `params`, the value of {key} is over {_LONGEST_VALUE} characters.")
    return {key: found[key] for key in sorted(found) if key != "seed"}


@dataclass(frozen=True, kw_only=True)
class RecordOptions(Options):
    seed: int = option(
        REQUIRED, whole(0, MAX_SEED - 1), "Which replica this is. Seeding is up to your script."
    )
    params: Mapping[str, Any] | None = option(
        None, Rule(_params), "Your settings, as a dict. Replicas that differ in them are cells of a sweep."
    )
    thresholds: Thresholds = group(USUAL_THRESHOLDS)
    keep: str = option("all", KEEP, "The epochs whose weights and logits to store.")
    disk_mb: float = option(
        100.0, real(least=0), "Past this size for one replica, those epochs are thinned out."
    )
    batch_size: int = option(1024, whole(1, 10**9), "Inputs that the model is given at once.")
