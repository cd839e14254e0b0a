"""Epoch expressions: `150`, `100-150:5`, `u25`, `last`, `peak`, `retreat:2`, or a list of them."""

import re
from collections.abc import Iterable

from pgmech.cells import MissingEpochError
from pgmech.epochs import Epochs
from pgmech.errors import UsageError
from pgmech.spec import Spec
from pgmech.text import counted
from pgmech.thresholds import OWN_LEVELS, Levels
from pgmech.training.history import History, retreats


def resolve_epochs(
    epochs: Epochs, spec: Spec, history: History, thresholds: Levels = OWN_LEVELS
) -> dict[int, str]:
    """The updates that an epoch expression names in a history, in the order given.

    Each maps to the word that named it, such as `peak`, or to "" if a number did.
    """
    parts = [epochs] if isinstance(epochs, str) or not isinstance(epochs, Iterable) else epochs
    updates: dict[int, str] = {}
    for part in ",".join(map(str, parts)).split(","):
        text = part.strip().lower()
        for update in _resolve(text, spec, history, thresholds):
            words = [updates.get(update, ""), text if text[0] in "lpr" else ""]
            updates[update] = ", ".join(filter(None, words))
    return updates


def resolve_epoch(epoch: Epochs, spec: Spec, history: History, thresholds: Levels = OWN_LEVELS) -> int:
    """The one update that an epoch expression names. Raises if it names several."""
    updates = list(resolve_epochs(epoch, spec, history, thresholds))
    if len(updates) > 1:
        raise UsageError(f"--epoch {epoch} names {len(updates)} epochs, and one is needed here.")
    return updates[0]


def names_a_number(epoch: Epochs | None) -> bool:
    """Whether the expression is a number, and so the same in every run, unlike `last` or `retreat`."""
    return bool(re.search(r"^\W*u?\d", str(epoch), re.IGNORECASE))


def _resolve(text: str, spec: Spec, history: History, thresholds: Levels) -> Iterable[int]:
    if not len(history):
        raise MissingEpochError("The run has no epoch yet.")
    last, per_epoch = int(history["update"][-1]), spec.updates_per_epoch

    def within(update: int) -> int:
        if update > last:
            raise MissingEpochError(
                f"There is no epoch {spec.epoch(update):.10g}: the epochs are 0 to {spec.epoch(last):.10g}."
            )
        return update

    if text == "last":
        return [last]
    if match := re.fullmatch(r"(peak|last-high|retreat|recovery)(?::([1-9]\d{0,8}))?", text):
        events, number = retreats(history, thresholds.of(spec)), int(match[2] or 1)
        if number > len(events):
            raise MissingEpochError(
                f"There is no epoch {text!r}: the run has {counted(len(events), 'retreat')} "
                f"by epoch {spec.epoch(last):g}."
            )
        row = getattr(events[number - 1], match[1].replace("-", "_"))
        if row is None:
            raise MissingEpochError(f"Retreat {number} has no recovery by epoch {spec.epoch(last):g}.")
        return [int(history["update"][row])]
    if match := re.fullmatch(r"u(\d{1,12})", text):
        return [within(int(match[1]))]
    if re.fullmatch(r"\d{1,12}(\.\d+)?", text):
        update = float(text) * per_epoch
        if abs(update - round(update)) > 1e-6:
            raise UsageError(
                f"Epoch {text} falls between two updates. Name the update, as in u{round(update)}."
            )
        return [within(round(update))]
    if (match := re.fullmatch(r"(\d{1,12})-(\d{1,12})(?::([1-9]\d{0,8}))?", text)) and (
        span := range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))
    ):
        return range(span[0] * per_epoch, within(span[-1] * per_epoch) + 1, span.step * per_epoch)
    raise UsageError(f"Can't read the epoch {text!r}.")
