"""The branches' retreat rates as a report, with what a reader must know about them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from pgmech.analyses.branch.arms import Arm, branch_row, can_retreat, evaluated_alike, rate_row
from pgmech.analyses.branch.figures import Fan, branches_figure
from pgmech.cells import Member
from pgmech.options import flag
from pgmech.results.report import Brief, Figures, Report
from pgmech.results.wording import negligible, share, side, stated
from pgmech.spec import BRANCH_SETTINGS
from pgmech.stats.estimate import SMALL_SHARE, Estimate
from pgmech.stats.intervals import fisher_p, newcombe
from pgmech.thresholds import Thresholds
from pgmech.training.engines import engine_version

_MOST_PRINTED = 4  # More branches than this are left to --json and --out.
_UNEVEN = "the run's --eval-every gives the two epochs' branches different numbers of evaluations"


def cautions_of(
    parent: Member, arms: Sequence[Arm], thresholds: Thresholds, reshuffled: bool
) -> Iterator[str]:
    replica, spec, history = parent.replica, parent.replica.spec, parent.history
    if not can_retreat(history, arms[0].start, thresholds):
        yield f"The run lacks the rule there, so a branch must reach {thresholds.reach:g} before it can fall."
    if max(arm.start for arm in arms) > arms[0].start:
        yield (
            "There is no earlier matched stable epoch, so the control is a later one. The large gradients of "
            "a fall in between stay in Adam's second moments, which makes for smaller steps."
        )
    then, now = replica.tags["engine_version"], engine_version(spec)
    if then != now:
        yield (
            f"The run has version {then} of the {spec.engine} engine and this is {now}, so even an "
            "unchanged branch can part from it."
        )
    if reshuffled and spec.updates_per_epoch == 1 and arms[0].branches[0].spec.sampling == "shuffle":
        yield "One minibatch holds the whole training set, so a reshuffle changes only the rounding."
    if len({float(arm.origin["lr"]) for arm in arms}) > 1:
        yield "The schedule has the run at different learning rates at the two epochs."
    if not all(evaluated_alike(arm, arms[0]) for arm in arms):
        yield f"There is no difference from the control: {_UNEVEN}."


def verdict(difference: Estimate, p: float, ours: str, theirs: str) -> str:
    """Whether a retreat is more likely `ours` than `theirs`.

    Newcombe's interval leaves out 0 too readily for a handful of branches, so the test decides.
    """
    if negligible(difference, SMALL_SHARE):
        points = f"{100 * SMALL_SHARE:g} percentage points"
        return f"The chance of a retreat {ours} is within {points} of that {theirs}"
    claim = {
        1: "A retreat is more likely",
        -1: "A retreat is less likely",
        0: "The data can't tell whether a retreat is more likely",
    }[side(difference) if p < 0.05 else 0]
    doubt = ", since the test falls short" if side(difference) and p >= 0.05 else ""
    return f"{claim} {ours} than {theirs}{doubt}"


def _fan(arm: Arm, rows: Sequence[dict[str, Any]], rate: dict[str, Any]) -> Fan:
    pairs = zip(arm.branches, rows, strict=True)
    curves = [(branch.history, row["retreats"]) for branch, row in pairs if branch.history is not None]
    return Fan(arm.name, arm.origin, arm.end, curves, rate["rate_ci"])


def _findings(
    rates: Sequence[dict[str, Any]], difference: Estimate, reshuffled: bool, no_control: str | None
) -> Iterator[str]:
    for row, role in zip(rates, ("", "the matched stable "), strict=False):
        start, count, total = f"From {role}epoch {row['epoch']:g}", row["retreats"], row["branches"]
        if row["failed"]:
            yield (
                f"{start}, {row['failed']} of {total} branches failed, so the data can't tell how many "
                "retreat."
            )
        elif reshuffled:
            yield f"{start}, {count} of {total} minibatch orders lead to a retreat: {share(count, total)}."
        else:
            yield f"{start}, the one branch {'retreats' if count else 'does not retreat'}."
    if no_control:
        yield f"There is no control: {no_control}."
    if not reshuffled:
        yield (
            "One minibatch order has one outcome, so the data can't tell how likely it is. --reshuffles N "
            "can."
        )
    elif difference.ci:
        p = fisher_p(*((row["retreats"], row["branches"]) for row in rates))
        claim = verdict(difference, p, "from the chosen epoch", "from the control")
        yield (
            f"In this run, {claim[0].lower()}{claim[1:]}: the rates differ by {stated(difference)} over "
            f"{rates[0]['branches']} branches each, with Fisher's p = {p:.2g}."
        )


def branch_report(
    parent: Member, arms: Sequence[Arm], thresholds: Thresholds, reshuffled: bool, no_control: str | None
) -> Report:
    """`arms` holds the chosen epoch's arm, then the control's. If that is missing, `no_control` says why."""
    replica, spec, own = parent.replica, parent.replica.spec, arms[0].branches[0].spec
    rows = [[branch_row(branch, arm, parent, thresholds) for branch in arm.branches] for arm in arms]
    rates = [rate_row(*pair, parent, thresholds, reshuffled) for pair in zip(arms, rows, strict=True)]
    chosen, control = rates[0], None if no_control else rates[1]
    changed = [n for n in own.differences(spec) if n in BRANCH_SETTINGS and own.uses(n)]
    changes = {name: getattr(own, name) for name in changed if not (reshuffled and name == "order_seed")}
    horizon = spec.epoch(arms[0].end - arms[0].start)

    notes = [
        f"A branch retreats if its {thresholds.curve_name} falls below {thresholds.fall:g}, having been at "
        f"least {thresholds.reach:g}, at an evaluation within the horizon."
    ]
    undefined = {} if control else dict.fromkeys(("control_rate", "difference"), no_control)
    difference = difference_ci = None
    if control:
        notes.append(
            "The control is a matched stable epoch: one from which the run itself stays high through the "
            "horizon."
        )
        if not evaluated_alike(*arms):
            undefined["difference"] = _UNEVEN
        elif chosen["rate"] is not None and control["rate"] is not None:
            difference = chosen["rate"] - control["rate"]
    else:
        notes.append(f"There is no control: {no_control}.")
    if not reshuffled:
        undefined["rate_ci"] = "a branch in a fixed order has one outcome; --reshuffles N gives a rate"
        notes.append(f"There is no interval: {undefined['rate_ci']}.")
    elif difference is not None:
        difference_ci = newcombe(*((row["retreats"], row["branches"]) for row in rates))
        notes.append("The interval of the difference between the two rates is Newcombe's.")
    if reshuffled:
        notes.append(
            "Rates have 95% Wilson intervals, which are over minibatch orders and hold for this run only."
        )
    for row, key in zip(rates, ("rate", "control_rate"), strict=False):
        if row["failed"]:
            undefined[key] = undefined["difference"] = f"{row['failed']} of {row['branches']} branches failed"
            notes.append(f"The {row['arm']} arm has no rate: {undefined[key]}.")
    for key in ("rate", "control_rate", "difference"):
        if reason := undefined.get(key) or (None if reshuffled else undefined["rate_ci"]):
            undefined.setdefault(f"{key}_ci", reason)
    cautions = list(cautions_of(parent, arms, thresholds, reshuffled))
    if not changes and not reshuffled and any(arm[0]["equals_parent"] is False for arm in rows):
        cautions.append(
            "Nothing was changed, yet a branch differs from the run: that was trained with another engine "
            "version, on a GPU or, under torch, on another processor."
        )
    notes += cautions

    branches = pd.DataFrame([row for arm in rows for row in arm])
    values = {
        "parent_run_id": replica.run_id,
        "epoch": chosen["epoch"],
        "horizon": horizon,
        "changes": changes,
        "thresholds": vars(thresholds),
        "n_branches": chosen["branches"],
        "rate": chosen["rate"],
        "rate_ci": chosen["rate_ci"],
        **{f"control_{key}": control and control[key] for key in ("epoch", "rate", "rate_ci")},
        "difference": difference,
        "difference_ci": difference_ci,
        "arms": rates,
        "branches": branches,
        "undefined": undefined,
        "notes": notes,
    }
    words = [f"{flag(name)} {value}" for name, value in changes.items()] + ["reshuffled"] * reshuffled
    title = f"{replica.name} from epoch {chosen['epoch']:g} to {spec.epoch(arms[0].end):g}: "
    title += ", ".join(words) or "nothing changed"
    tables = {"rates": pd.DataFrame(rates)}
    if len(branches) <= _MOST_PRINTED:
        tables["outcomes"] = branches.drop(columns=["run_id", "weights_digest", "order_seed", "error"])
    fans = list(map(_fan, arms, rows, rates))
    main = {"rates": tables["rates"].drop(columns=["failed", "rate_ci"])}
    if "outcomes" in tables:
        main["outcomes"] = tables["outcomes"].drop(columns=["name", "retreats"])
    return Report(
        title,
        values,
        tables,
        {"branches": branches},
        Figures({"branches": partial(branches_figure, spec, parent.history, fans, thresholds, title)}),
        notes,
        findings=list(_findings(rates, Estimate(difference, ci=difference_ci), reshuffled, no_control)),
        brief=Brief(main, [notes[0], *cautions]),
    )
