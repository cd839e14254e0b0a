"""The context that `dynamics` gives its numbers, and the reason for each part that is undefined."""

from collections import defaultdict
from collections.abc import Iterator

from pgmech.analyses.dynamics.cell import CellDynamics
from pgmech.text import counted, spans


def undefined_parts(result: CellDynamics) -> dict[str, str]:
    """For each table or column that is missing, the reason."""
    reach, fall = result.settings.thresholds.reach, result.settings.thresholds.fall
    reasons: dict[str, str] = {}
    outputs = result.outputs
    never = f"no replica reaches {reach:g}"
    no_fall = f"no replica falls below {fall:g} after reaching {reach:g}"
    if not result.crossing:
        reasons |= dict.fromkeys(("crossing", "gap.after_crossing"), never)
    if not result.retreat:
        names = ("frontiers", "profiles", "replica_frontiers", "gap.after_crossing_low")
        reasons |= dict.fromkeys(names, no_fall if result.crossing else never)
    elif result.cell.spec.positions == 1:
        reasons |= dict.fromkeys(("frontiers", "profiles", "replica_frontiers"), "there is one position")
    if not result.gap["span"].observations:
        reasons["gap.span"] = "no evaluation lies in --span"
    if not result.over_time.values("heldout_block_acc").count():
        unknown = result.cell.members[0].replica.is_recorded
        reasons["heldout_block_acc"] = (
            "the training inputs are not known"
            if unknown
            else "every evaluation input is in the training set"
        )
    if not outputs:
        names = ("overlaps", "two_time", "two_time_by_regime", "decay")
        lack = "no epoch has the logits of all replicas"
        if result.cell.spec.seal:
            lack = "a replay needs the task and model as they were, by --plugin"
        return reasons | dict.fromkeys(names, lack if result.settings.replicas else "--replicas is 0")
    if not outputs.shared:
        own = "the replicas have training sets of their own"
        return reasons | dict.fromkeys(("overlaps", "cross_cosine", "decay_lag"), own)
    if len(outputs.seeds) < 2:
        return reasons | dict.fromkeys(
            ("q_cross", "chi_sg", "cross_cosine", "decay_lag"), "there is one replica"
        )
    for window, two_time in outputs.two_time.items():
        for regime, found in two_time.by_regime.items():
            if not found.cross_pairs:
                reasons[f"cross_cosine.{window}.{regime}"] = "no two replicas are in the regime at one time"
            elif not found.pairs[1:].any():
                reasons[f"decay_lag.{window}.{regime}"] = "no lag from a time in the regime was measured"
            elif found.decay_lag is None:
                reasons[f"decay_lag.{window}.{regime}"] = "c stays above cross_cosine at every lag measured"
    return reasons


def definitions(result: CellDynamics) -> list[str]:
    """The notes that explain the columns, printed once for all cells."""
    settings = result.settings
    notes = [
        "Times are in epochs. n counts the replicas behind a row, and standard errors are over them: one "
        "needs 2 replicas, or 3 for a quantity of pairs.",
        "Classes and regimes are Table C1's, so the class stable has been high and never low since.",
        f"gap: the shares of evaluations with |Δ_N| ≤ {settings.band:g} (within) and Δ_N > {settings.band:g} "
        f"(above); low is a {settings.thresholds.curve_name} below {settings.thresholds.fall:g}.",
    ]
    if result.outputs:
        notes.append(
            "c is the cosine between one replica's outputs at t_w and t_w + lag, by its regime at t_w. "
            "cross_cosine is that between two replicas in the regime, and decay_lag the first lag at which "
            "c is as low, with a 95% interval."
        )
    return notes


def context(result: CellDynamics, undefined: dict[str, str]) -> list[str]:
    """The notes on one cell: what was measured on which inputs, and what is undefined."""
    spec, outputs = result.cell.spec, result.outputs
    notes = [f"evaluated on the inputs {spec.eval_inputs}."]
    if span := evaluated_span(result):
        notes[0] += f" The gap's span is epochs {span[0]:.10g} to {span[1]:.10g}."
    if outputs:
        windows = result.settings.positions(spec.positions).items()
        notes.append(
            f"the outputs are those of seeds {spans(outputs.seeds)} "
            f"at {counted(len(outputs.times), 'time')}, on {counted(outputs.n_inputs, 'input')}; "
            + ", ".join(f"{name} is positions {w.start} to {w.stop - 1}" for name, w in windows)
            + "."
        )
    notes += caveats(result)
    names = defaultdict(list)
    for name, reason in undefined.items():
        names[reason].append(name)
    return notes + [f"undefined, since {reason}: {', '.join(some)}." for reason, some in names.items()]


def caveats(result: CellDynamics) -> Iterator[str]:
    """The notes on one cell without which its numbers could mislead."""
    spec, outputs = result.cell.spec, result.outputs
    if spec.eval_every == "log":
        yield (
            "evaluations are log-spaced. Each counts once in a share, and which replicas stand behind a τ "
            "or a lag changes from row to row."
        )
    if not outputs:
        return
    if outputs.not_replayed:
        yield (
            f"{outputs.not_replayed}, so outputs exist only at the epochs that all have stored, "
            f"{spans(map(spec.epoch, outputs.times))}. Keep all epochs to have every one."
        )


def evaluated_span(result: CellDynamics) -> list[float] | None:
    """The first and last evaluated epoch within `--span`, or None if there is none."""
    updates = result.over_time.tau
    inside = updates[(result.span[0] <= updates) & (updates <= result.span[1])]
    return list(map(result.cell.spec.epoch, inside[[0, -1]])) if len(inside) else None
