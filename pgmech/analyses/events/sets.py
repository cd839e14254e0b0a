"""Sorts all the runs of a store into sets of replicas that differ in their seeds alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pgmech.recording import Recording
from pgmech.runner.claim import lineage
from pgmech.spec import Spec
from pgmech.store.ensembles import LABEL_TAG, has_label, shared_settings
from pgmech.store.format1 import name_suffix
from pgmech.store.replicas import Replica, standing


@dataclass(frozen=True)
class ReplicaSet:
    name: str
    spec: Spec
    replicas: list[Replica]  # The current run of each seed.
    replaced: int  # How many more runs it has.


def sets_of(replicas: Sequence[Replica]) -> list[ReplicaSet]:
    """In the order of their oldest runs. Those of a plugin that has changed are numbered as `--new` does."""
    named = [*_recorded_sets(replicas), *_trained_sets(replicas)]
    named.sort(key=lambda one: one[1][0].run.info.start_time)
    sets, seen = [], Counter[str]()
    for name, runs in named:
        by_seeds = defaultdict(list)
        for run in runs:
            by_seeds[run.spec.init_seed, run.spec.order_seed].append(run)
        current = [max(repeats, key=standing) for repeats in by_seeds.values()]
        seen[name] += 1
        label = name if seen[name] == 1 else f"{name}-v{seen[name]}"
        sets.append(ReplicaSet(label, _unseeded(current[0].spec), current, len(runs) - len(current)))
    return sets


def _unseeded(spec: Spec) -> Spec:
    if spec.parent:  # Branches from one point differ in their order alone.
        return spec.reseeded(order_seed=spec.parent.order_seed)
    return spec.reseeded(init_seed=0, order_seed=1)


def _recorded_sets(replicas: Sequence[Replica]) -> Iterator[tuple[str, list[Replica]]]:
    ensembles = defaultdict(list)
    for replica in replicas:
        if isinstance(replica.spec, Recording):
            ensembles[replace(replica.spec, params=(), init_seed=0)].append(replica)
    for spec, runs in ensembles.items():
        cells = defaultdict(list)
        for run, settings in zip(runs, shared_settings([run.spec for run in runs]), strict=True):
            cells[tuple(settings.items())].append(run)
        for pairs, cell in cells.items():
            yield " ".join([spec.ensemble, *(f"{name}={value}" for name, value in pairs)]), cell


def _trained_sets(replicas: Sequence[Replica]) -> Iterator[tuple[str, list[Replica]]]:
    lineages = defaultdict[str, list[list[Replica]]](list)
    for replica in replicas:
        if not replica.is_recorded:
            versions = lineages[lineage(_unseeded(replica.spec))]
            own = next((runs for runs in versions if _joins(replica, runs)), None)
            if own:
                own.append(replica)
            else:
                versions.append([replica])
    for versions in lineages.values():
        for runs in versions:
            spec = _unseeded(runs[0].spec)
            if spec.seal:  # Its defaults are not known without its plugins.
                yield f"{spec.task}-{spec.model}-{spec.key[:6]}", runs
            else:
                yield name_suffix(spec, Spec()).lstrip("-") or "default", runs


def _joins(replica: Replica, runs: Sequence[Replica]) -> bool:
    """Whether a run's plugins are known to have done what they did for some others of its settings."""
    seal, seals = replica.spec.seal, [run.spec.seal for run in runs if run.spec.seal]
    if not seal:
        return True
    if seal.differences(min(seals, key=lambda other: other.is_untried != seal.is_untried)):
        return False
    if any(bool(seal.behaviour) == bool(other.behaviour) for other in seals):
        return True
    # Only one side notes what its model did, but `ensemble` has checked all its replicas against each other.
    ensembles = filter(None, replica.tags.get(LABEL_TAG, "").split(", "))
    return any(has_label(run.tags.get(LABEL_TAG, ""), name) for name in ensembles for run in runs)
