"""Brings what the UI shows of a run into line with its thresholds, where it was logged by others."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from pgmech.errors import DamagedError
from pgmech.recording import Setup
from pgmech.store.mirror.show import show_replicas, upkeep
from pgmech.store.replica_tags import PARENT_TAG, logged_by
from pgmech.store.replicas import Replica, held, readable
from pgmech.store.writing import record_judgement
from pgmech.text import counted
from pgmech.thresholds import Levels, Thresholds

log = logging.getLogger("pgmech")


def rejudge(replicas: Iterable[Replica], asked: Mapping[str | None, Thresholds] | None = None) -> None:
    """`asked` are a command's thresholds, by run id. It knows whether a level in a key was given."""
    changed, due = [], []
    for replica in replicas:
        stored = replica.spec.thresholds
        now = (asked or {}).get(replica.run_id, stored)
        if not now == stored == logged_by(replica.tags, replica.spec):
            branches = _branches(replica) if now != stored else []
            due += [(one, now) for one in [*branches, replica]]
    for replica, now in due:  # Before any write, which a read-only store refuses.
        replica.spec = replica.spec.judged_by(now)
    if not due:
        return
    store = due[0][0].store
    with upkeep(store):
        for replica, now in due:
            then = logged_by(replica.tags, replica.spec)
            if _log_anew(replica) and str(then) != str(now):
                changed.append((replica.name, then, now))
        show_replicas(store, [replica for replica, _ in due])
    if changed and not asked:
        log.warning(
            "Judged %s anew, such as %s: it was logged at %s, and its labels give %s. If you did give the "
            "former, repeat its command, or record a further seed with them.",
            *(counted(len(changed), "stored run"), *changed[0]),
        )


def with_given_levels(spec: Setup, peers: Sequence[Setup]) -> Thresholds:
    """Its thresholds, with each level that any peer gave. A key can't tell 0.8 or 0.5 from none given."""
    keyed = spec.keyed_thresholds
    judged = [one.thresholds for one in (spec, *peers) if one.thresholds.constant]
    reach = keyed.reach if any(one.reach == keyed.reach for one in judged) else None
    fall = keyed.fall if any(one.fall == keyed.fall for one in judged) else None
    return Levels(reach, fall).over(spec.thresholds)


def judge_alike(replicas: Sequence[Replica], peers: Sequence[Setup] = ()) -> None:
    """Let a level that was given for one of these runs or their `peers` hold for them all."""
    distinct = list({spec.thresholds: spec for spec in [*peers, *(one.spec for one in replicas)]}.values())
    if len(distinct) > 1:
        rejudge(replicas, {one.run_id: with_given_levels(one.spec, distinct) for one in replicas})


def _branches(replica: Replica) -> list[Replica]:
    own = readable(replica.store, replica.store.search("replicas", f"tags.{PARENT_TAG} = '{replica.run_id}'"))
    return [*own, *(further for branch in own for further in _branches(branch))]


def _log_anew(replica: Replica) -> bool:
    """False if it is unfinished, being trained or damaged."""
    with suppress(DamagedError), held(replica) as fresh:
        if fresh and fresh.done in fresh.endpoints:
            fresh.spec = replica.spec
            record_judgement(fresh)
            replica.tags = fresh.tags
            return True
    return False
