"""What the studies need: which of their runs the store has, and the time and disk for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pgmech.api.grid import Grid
from pgmech.progress import Progress
from pgmech.runner.request import Request
from pgmech.spec import Spec
from pgmech.store.client import Store
from pgmech.store.replicas import all_replicas, current_replicas
from pgmech.studies.cost import hessian_seconds, replica_bytes, replica_seconds
from pgmech.studies.study import Runs, Scale, Study

_SECONDS_A_STUDY = 15  # Its statistics and figures.


@dataclass(frozen=True)
class Need:
    """A run that several ensembles share counts once. The intervention's branches count as analysis."""

    runs: int
    stored: int
    seconds: float  # Of one core: the missing training, and the analyses.
    bytes: float  # Of the missing runs.


@dataclass(frozen=True)
class _Run:
    budget: int
    seconds: float
    bytes: float


class Planner:
    def __init__(self, store: Store | None, scale: Scale) -> None:
        self._scale = scale
        self._stored = current_replicas(all_replicas(store)) if store else {}
        self._known: dict[str, dict[Spec, _Run]] = {}

    def _runs(self, runs: Runs) -> dict[Spec, _Run]:
        if runs.name not in self._known:
            axes = {name: list(values) for name, values in runs.vary.items()}
            grid = Grid(range(runs.seeds), axes, {"keep": "events", **runs.options}, runs.own_data)
            by_size: dict[int, _Run] = {}

            def cost(request: Request) -> _Run:
                size = request.spec.train_size
                if size not in by_size:
                    by_size[size] = _Run(request.budget, replica_seconds(request), replica_bytes(request))
                return by_size[size]

            self._known[runs.name] = {request.spec: cost(request) for _, request in grid.requests()}
        return self._known[runs.name]

    def need(self, studies: Sequence[Study]) -> Need:
        longest: dict[Spec, _Run] = {}
        seconds = disk = 0.0
        for study in studies:
            for ensemble in study.ensembles:
                for spec, run in self._runs(self._scale.runs(ensemble)).items():
                    longest[spec] = max(run, longest.get(spec, run), key=lambda one: one.budget)
            seconds += _SECONDS_A_STUDY * bool(study.ensembles)
            for work in study.work:
                own = self._runs(self._scale.runs(work.ensemble))
                seconds += work.replays * sum(run.seconds for run in own.values())
                seconds += work.hessians * len(own) * hessian_seconds(next(iter(own)))
        stored = 0
        for spec, run in longest.items():
            replica = self._stored.get(spec.key)
            missing = 1 - min(max(replica.done, 0) / run.budget, 1) if replica else 1
            stored, seconds, disk = (
                stored + (not missing),
                seconds + missing * run.seconds,
                disk + missing * run.bytes,
            )
        return Need(len(longest), stored, seconds, disk)


class Overall:
    """One bar for several studies, on which each ensemble's training takes its estimated share."""

    def __init__(self, planner: Planner, studies: Sequence[Study], progress: Progress) -> None:
        self._planner, self._studies, self._progress = planner, studies, progress
        self._total = planner.need(studies).seconds

    def _after(self, study: Study, ensembles: int) -> float:
        begun = replace(study, ensembles=study.ensembles[:ensembles], work=())
        return self._planner.need([*self._studies[: self._studies.index(study)], begun]).seconds

    def step(self, study: Study, number: int) -> Progress:
        """For the study's ensemble `number`. Past the last come the analyses, in which the bar rests."""
        start, end = self._after(study, number), self._after(study, number + 1)

        def report(done: float, total: float, detail: str) -> None:
            self._progress(
                start + (end - start) * done / max(total, 1), self._total, f"{study.name}: {detail}"
            )

        return report
