"""One retreat, update by update."""

from dataclasses import dataclass

import pandas as pd

from pgmech.analyses.options.retreats import MAX_WINDOW, ZoomOptions
from pgmech.analyses.probing.sweep import Prober
from pgmech.analyses.publish import publish
from pgmech.analyses.retreats import find_event
from pgmech.analyses.zoom.report import update_table, zoom_report
from pgmech.analyses.zoom.trace import swap_layers, trace_updates
from pgmech.cells import Member
from pgmech.errors import ReplayError, UsageError
from pgmech.files import PathLike
from pgmech.observables.retreats import Retreat
from pgmech.options import as_name
from pgmech.probes.sharpness.options import SharpnessOptions
from pgmech.progress import Progress, as_progress
from pgmech.public import Name, public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.store.client import StoreLike, open_store
from pgmech.store.replicas import Replica
from pgmech.training.history import retreats
from pgmech.training.keep import replayable
from pgmech.training.replay import Replay


@dataclass(frozen=True)
class ZoomResult(Displayed):
    """Update u's row has the scores after it, and its own minibatch loss, gradient and step."""

    last_high_update: int
    break_update: int  # The first after `last_high_update` that leaves the block accuracy low.
    updates: pd.DataFrame
    acc_by_position: pd.DataFrame  # These three are indexed by the update.
    layer_grad_norm: pd.DataFrame
    layer_step_norm: pd.DataFrame
    swaps: pd.DataFrame  # A row for each layer.
    report: Report
    event: str = ""  # As `RUN:K`.


@public(ZoomOptions)
def zoom(
    event: Name,
    *,
    reach: float | None = None,
    fall: float | None = None,
    before: int = 20,
    after: int = 10,
    sharpness: bool = False,
    every: int | None = None,
    jobs: int | None = None,
    out: PathLike | None = None,
    store: StoreLike = None,
    project: str | None = None,
    progress: bool | Progress = True,
) -> ZoomResult:
    """Replay one retreat update by update, and find the update and the layer that do the damage.

    With `sharpness`, that is measured at both ends of the fall as well as at every `every`-th update.

    Arguments:
        event: `RUN:K` for a run's K-th retreat, as `events` names it at the same `reach` and `fall`; or a
            run, for its first.

    Example:
        >>> zoomed = pgmech.zoom(pgmech.events("small").events["event"][0], before=2, after=2)
        >>> bool(zoomed.updates.set_index("update")["block_acc"][zoomed.break_update] < 0.5)
        True
    """
    options = ZoomOptions.among(locals())
    event = as_name("event", event)
    progress = as_progress(progress)
    opened = open_store(store, project)
    member, seen = find_event(opened, event, options.thresholds)
    member.replica.require_replayable()
    thresholds, every = options.thresholds.of(member.replica.spec), options.every or 5
    replica, spec, witness = member.replica, member.replica.spec, member.replica.witness()
    name = f"{replica.name}:{retreats(member.history, thresholds).index(seen) + 1}"
    first, last = _window(member, seen, options.before, options.after)

    start = replica.state(first)
    trace = trace_updates(spec, start, last, witness, progress)
    # The same rule at every update. Of the falls that it finds, this is the one that the evaluation saw.
    falls, onset = retreats(trace.history, thresholds), int(member.history["update"][seen.retreat])
    chosen = [one for one in falls if first + one.retreat <= onset][-1]
    high, low = first + chosen.last_high, first + chosen.retreat
    swaps = pd.DataFrame(swap_layers(spec, *Replay(spec, (high, low), {first: start}, witness).states()))

    table, prober = (
        update_table(spec, trace),
        Prober(SharpnessOptions(), None, "cpu", options.jobs, None, progress),
    )
    if options.sharpness:
        points = {high, low, *(update for update in range(first, last + 1) if update % every == 0)}
        table = table.merge(_sharpness(prober, replica, points), on="update", how="left")
    wide = {
        "acc_by_position": pd.DataFrame(trace.history["acc_by_position"], table["update"]),
        "layer_grad_norm": pd.DataFrame(trace.layer_grad_norm, table["update"][1:], trace.layers),
        "layer_step_norm": pd.DataFrame(trace.layer_step_norm, table["update"][1:], trace.layers),
    }
    others = [first + other.retreat for other in falls if other != chosen]
    report = zoom_report(name, replica, table, chosen, others, swaps, wide, thresholds)
    question = options.question() | {"sharpness_every": every if options.sharpness else None}
    report = publish(report, opened, "zoom", name, question, options.out, members=[member], onset=onset)
    return ZoomResult(high, low, table, **wide, swaps=swaps, report=report, event=name)


def _window(member: Member, event: Retreat, before: int, after: int) -> tuple[int, int]:
    """Cut to what the run has trained, since only that can be checked."""
    if not replayable(member.replica.spec):
        raise ReplayError(
            f"{member.replica.name} was trained on a GPU, so it can't be replayed. Train it on a CPU."
        )
    high, low = member.history["update"][[event.last_high, event.retreat]].tolist()
    first, last = max(0, high - before), min(member.update, low + after)
    if last - first > MAX_WINDOW:
        raise UsageError(
            f"That is {last - first:,} updates, and the limit is {MAX_WINDOW:,}. Lower --before and --after, "
            "or train with a smaller --eval-every."
        )
    return first, last


def _sharpness(prober: Prober, replica: Replica, updates: set[int]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "update": update,
            **{name: getattr(found.result, name) for name in ("sharpness", "threshold", "converged")},
        }
        for (_, update), found in prober.measure([(replica, updates)]).items()
    ).astype({"sharpness": float, "threshold": float})
