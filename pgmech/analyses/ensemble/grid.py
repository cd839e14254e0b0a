"""From seeds, arms and `--vary` to an ensemble's entries, and the rule for extending a stored one."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pgmech.analyses.options import MAX_REPLICAS
from pgmech.errors import UsageError
from pgmech.options import flag
from pgmech.runner.request import Request, check_feasible, make_requests
from pgmech.settings import overridden
from pgmech.spec import RecordedSpec, Spec, difference_text
from pgmech.store.ensembles import ARM, Entry, Roster, varied_words

_BUDGETS = ("epochs", "updates")


@dataclass(frozen=True)
class Grid:
    """The replicas of an ensemble: every seed in every cell, which is one choice of arm and varied values."""

    seeds: Sequence[int]
    axes: dict[str, list[Any]]  # The values of each varied option.
    options: dict[str, Any]  # Those that all cells share.
    own_data: bool  # Whether each seed draws a training set of its own.
    arms: dict[str, dict[str, Any]] = field(default_factory=dict)  # Their options override the shared ones.
    stored: dict[frozenset[Any], Spec] = field(default_factory=dict)  # A stored replica's, by its cell.

    def __post_init__(self) -> None:
        for name in self.axes.keys() & set(self.options).union(*self.arms.values()):
            raise UsageError(f"{flag(name)} is both given and varied. Drop one of them.")
        if len(self.seeds) * math.prod(map(len, self.choices.values())) > MAX_REPLICAS:
            raise UsageError(
                f"An ensemble holds at most {MAX_REPLICAS:,} replicas. Use fewer seeds or values."
            )

    @property
    def budget(self) -> dict[str, int]:
        return {name: self.options[name] for name in _BUDGETS if name in self.options}

    @property
    def choices(self) -> dict[str, list[Any]]:
        """The arms, if there are any, and the values of each varied option."""
        return ({ARM: list(self.arms)} if self.arms else {}) | self.axes

    @property
    def cells(self) -> list[dict[str, Any]]:
        return [
            dict(zip(self.choices, one, strict=True)) for one in itertools.product(*self.choices.values())
        ]

    def holds(self, seed: int, cell: Mapping[str, Any]) -> bool:
        return seed in self.seeds and all(value in self.choices[name] for name, value in cell.items())

    def cell_requests(self, cell: Mapping[str, Any], seeds: Iterable[int]) -> list[Request]:
        varied = dict(cell)
        arm = varied.pop(ARM, None)
        try:
            options = overridden(self.options, self.arms.get(arm, {})) | varied
            return make_requests(seeds, options, self.own_data, like=self.stored.get(frozenset(cell.items())))
        except UsageError as error:
            if arm is None:
                raise
            raise type(error)(f"In the arm {arm}: {error}") from error

    @cached_property
    def requests(self) -> list[tuple[dict[str, Any], Request]]:
        """Each replica's cell and request. Impossible ones are refused here."""
        listed, arm_of = [], dict[Any, Any]()
        for cell in self.cells:
            requests = self.cell_requests(cell, self.seeds)
            twin = arm_of.setdefault((requests[0].spec, requests[0].budget), cell.get(ARM))
            if twin != cell.get(ARM):
                raise UsageError(
                    f"The arms {twin} and {cell[ARM]} train the same replicas. Drop one of them."
                )
            if len({request.spec for request in requests}) < len(requests):
                raise UsageError(
                    "With both --init-seed and --order-seed fixed, all replicas are the same one."
                )
            check_feasible(requests[0].spec)
            listed += [(cell, request) for request in requests]
        return listed

    def extending(self, stored: Roster) -> "Grid":
        """This grid joined with a stored ensemble's, which it may add to but not change."""
        first, refusal = stored.entries[0], f"The ensemble {stored.name!r} already exists"
        if isinstance(first.spec, RecordedSpec):
            raise UsageError(f"{refusal}, and was recorded from your own loop. Choose another --name.")
        if first.cell.keys() != self.choices.keys():
            then, now = map(varied_words, (first.cell, self.choices))
            raise UsageError(f"{refusal} and varies {then}, not {now}. Choose another --name.")
        options = {**({} if self.budget else stored.budget), **self.options}
        joined = replace(
            self,
            seeds=sorted({*self.seeds, *(entry.seed for entry in stored.entries)}),
            axes={
                name: list(dict.fromkeys([*(entry.cell[name] for entry in stored.entries), *self.axes[name]]))
                for name in first.cell
                if name != ARM
            },
            options=options,
            arms=stored.arms | self.arms,
            stored={frozenset(entry.cell.items()): entry.spec for entry in stored.entries},
        )
        for cell, group in itertools.groupby(stored.entries, lambda entry: entry.cell):
            entries = list(group)
            requests = joined.cell_requests(cell, [entry.seed for entry in entries])
            for entry, request in zip(entries, requests, strict=True):
                _require_same(entry, request, refusal, stored.finished)
        return joined

    def beside(self, stored: Roster, asked: "Grid") -> list[tuple[dict[str, Any], Request]]:
        """The requests of this joined grid, less those that `stored` has lost and `asked` does not name."""
        listed = {(entry.seed, frozenset(entry.cell.items())) for entry in stored.entries}
        seeds, cells = {seed for seed, _ in listed}, {cell for _, cell in listed}
        values = frozenset[tuple[str, Any]]().union(*cells)

        def was_deleted(seed: int, cell: frozenset[tuple[str, Any]]) -> bool:
            return cell <= values and (seed, cell) not in listed and (seed in seeds or cell not in cells)

        return [
            (cell, request)
            for cell, request in self.requests
            if not was_deleted(request.seed, frozenset(cell.items())) or asked.holds(request.seed, cell)
        ]


def _require_same(entry: Entry, request: Request, refusal: str, finished: bool) -> None:
    """Refuse a request that would change a stored replica's spec, or shorten its finished training."""
    if found := entry.spec.differences(request.spec):
        changes = "; ".join(difference_text(name, *values) for name, values in found.items())
        changes = changes.replace("--horizon", "a schedule that ends at update")
        arm = f"arm {entry.cell[ARM]}, " if ARM in entry.cell else ""
        raise UsageError(f"{refusal} with {changes} ({arm}seed {entry.seed}). Choose another --name.")
    if finished and request.budget < entry.update:  # An interrupted extension may be undone.
        then, now = entry.spec.epoch(entry.update), entry.spec.epoch(request.budget)
        raise UsageError(
            f"{refusal} with {then:g} epochs, not {now:g}. Analyses take an earlier --epoch; or choose "
            "another --name, which reuses the runs."
        )
