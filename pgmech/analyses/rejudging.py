"""Brings what the UI shows of a run into line with its thresholds, where it was logged by others."""

from collections.abc import Iterable
from contextlib import suppress

from pgmech.errors import DamagedError
from pgmech.runner.figures import draw_history
from pgmech.spec import Spec
from pgmech.store.judged import logged_by
from pgmech.store.recording import record_judgement
from pgmech.store.replicas import Replica


def rejudge(replicas: Iterable[Replica], asked: Iterable[Spec] = ()) -> None:
    """`asked` are specs that a command has just made. They know whether a level in a key was given."""
    known = {spec: spec.thresholds for spec in asked}
    for replica in replicas:
        spec, store = replica.spec, replica.store
        thresholds = known.get(spec, spec.thresholds)
        is_current = thresholds == spec.thresholds == logged_by(replica.tags, spec)
        if is_current or replica.done not in replica.endpoints:
            continue
        lock = store.lock(replica.key)
        with store.failures(), suppress(DamagedError):
            if lock.try_acquire():
                try:
                    replica.spec, history = spec.judged_by(thresholds), replica.history()
                    record_judgement(replica, history, draw_history(replica.spec, history, replica.name))
                finally:
                    lock.release()
