"""What `branch` prints and draws about one run, and about all the replicas of an ensemble."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pgmech.analyses.arms import verdict
from pgmech.analyses.branch.rates import (
    Fan,
    Row,
    by_order,
    by_seed,
    can_retreat,
    compare_arms,
    rate_row,
    uneven_arms,
)
from pgmech.analyses.options.retreats import BranchOptions
from pgmech.cells import Cell
from pgmech.epochs import is_number
from pgmech.options import flag
from pgmech.results import style
from pgmech.results.report import Excerpt, Figures, Report
from pgmech.results.wording import percent, side, stated
from pgmech.spec import BRANCH_SETTINGS
from pgmech.stats.estimate import SMALL_SHARE, Estimate
from pgmech.stats.paired import Difference
from pgmech.text import counted, spans
from pgmech.thresholds import Thresholds
from pgmech.training.engines import engine_version

_MOST_PRINTED = 4  # More branches than this are left to --json and --out.
_UNEVEN = "the run's --eval-every gives the two epochs' branches different numbers of evaluations"
_ONE_ORDER = "a branch in a fixed order has one outcome; --reshuffles N gives a rate"
_COLOURS = {True: style.REGIME_COLOURS["retreat"], False: style.REGIME_COLOURS["stable"]}
_CLAIMS = {
    "higher": "A retreat is more likely {ours} than {theirs}",
    "lower": "A retreat is less likely {ours} than {theirs}",
    "small": f"The chance of a retreat {{ours}} is within {100 * SMALL_SHARE:g} percentage points of that "
    "{theirs}",
    "unsure": "The data can't tell whether a retreat is more likely {ours} than {theirs}",
}


def branch_findings(
    rates: Sequence[Row], differences: Mapping[str, Difference], starts: Mapping[str, str], horizon: float
) -> Iterator[str]:
    """A sentence for each arm, and one for each difference. `starts` names the arms' epochs."""
    for row in rates:
        arm, total = row["arm"], row["branches"]
        where = "with nothing changed" if arm == "unchanged" else f"from {starts[arm]}"
        opening, within = where[0].upper() + where[1:], f"within {counted(round(horizon), 'epoch')}"
        counts = f"{opening}, {row['retreats']:,} of {total:,} branches retreat {within}"
        if row["failed"]:
            yield f"{opening}, {row['failed']:,} of {total:,} branches failed, so there is no rate."
        elif row["rate_ci"]:
            over = counted(row["seeds"], "seed") if "seeds" in row else counted(total, "minibatch order")
            yield f"{counts}: {percent(Estimate(row['rate'], ci=row['rate_ci']))}, over {over}."
        elif total == 1:
            outcome = "retreats" if row["retreats"] else "does not retreat"
            yield f"{opening}, the one branch {outcome} {within}."
        else:
            yield f"{counts}."
        if arm in differences:
            ours = "with the changes" if arm == "unchanged" else f"from {starts['chosen']}"
            yield _difference_sentence(differences[arm], ours, where, several=len(differences) > 1)


def _difference_sentence(found: Difference, ours: str, theirs: str, several: bool) -> str:
    kind = verdict(found, small=SMALL_SHARE)
    test = f"{'adjusted p' if several else 'p'} = {found.p_adjusted:.2g}"
    if found.n_pairs:
        test = f"{counted(found.n_pairs, 'seed')} in both, {test}"
    text = (
        f"{_CLAIMS[kind].format(ours=ours, theirs=theirs)}. The difference is {stated(found, scale=100)} "
        f"percentage points ({test})."
    )
    if kind == "unsure" and side(found):
        text += " With so few branches, that may be chance."
    return text


def _definition(thresholds: Thresholds) -> str:
    return (
        f"A branch retreats if its {thresholds.curve_name} falls below {thresholds.fall:g}, having been at "
        f"least {thresholds.reach:g}, at an evaluation within the horizon."
    )


def _changed(changes: Mapping[str, Any], reshuffled: bool) -> str:
    words = [f"{flag(name)} {value}" for name, value in changes.items()]
    if reshuffled:
        words.append("reshuffled")
    return ", ".join(words) or "nothing changed"


def _headline(rates: Sequence[Row]) -> Row:
    """The numbers at the top of the JSON."""
    chosen, control = rates[0], next((row for row in rates if row["arm"] == "control"), {})
    return {
        "n_branches": chosen["branches"],
        **{key: chosen[key] for key in ("rate", "rate_ci")},
        **{f"control_{key}": control.get(key) for key in ("rate", "rate_ci")},
        **{key: control.get(key) for key in ("difference", "difference_ci")},
    }


def _cautions(fans: Sequence[Fan], reshuffled: bool) -> Iterator[str]:
    """About the arms of one run."""
    chosen = fans[0]
    replica, thresholds = chosen.parent.replica, chosen.thresholds
    spec = replica.trained
    if not can_retreat(chosen.parent.history, chosen.start, thresholds):
        yield f"The run lacks the rule there, so a branch must reach {thresholds.reach:g} before it can fall."
    if max(fan.start for fan in fans) > chosen.start:
        yield (
            "No earlier epoch can serve as the control, so it is a later one. The large gradients of a fall "
            "in between stay in Adam's second moments, which makes for smaller steps."
        )
    then, now = replica.tags["engine_version"], engine_version(spec)
    if then != now:
        yield (
            f"The run has version {then} of the {spec.engine} engine and this is {now}, so even an "
            "unchanged branch can part from it."
        )
    if reshuffled and spec.updates_per_epoch == 1 and chosen.branches[0].spec.sampling == "shuffle":
        yield "One minibatch holds the whole training set, so a reshuffle changes only the rounding."
    if len({float(fan.origin["lr"]) for fan in fans}) > 1:
        yield "The schedule has the run at different learning rates at the two epochs."
    if uneven_arms(fans):
        yield f"The control is not compared, because {_UNEVEN}."


def _undefined(
    rates: Sequence[Row], no_control: str | None, uneven: bool, reshuffled: bool
) -> dict[str, str]:
    """Why each missing number of the headline is missing."""
    reasons = dict.fromkeys(("control_rate", "difference"), no_control) if no_control else {}
    if uneven:
        reasons["difference"] = _UNEVEN
    for row in rates:
        key = {"chosen": "rate", "control": "control_rate"}.get(row["arm"])
        if key and row["failed"]:
            reasons[key] = reasons["difference"] = f"{row['failed']} of {row['branches']} branches failed"
    for key in ("rate", "control_rate", "difference"):
        if key in reasons or not reshuffled:
            reasons[f"{key}_ci"] = reasons.get(key, _ONE_ORDER)
    return reasons


def run_report(fans: Sequence[Fan], reshuffled: bool, no_control: str | None) -> Report:
    """`fans` has the arm `chosen`, and then `control`. If that is missing, `no_control` says why."""
    chosen, uneven = fans[0], uneven_arms(fans)
    replica, thresholds, own = chosen.parent.replica, chosen.thresholds, chosen.branches[0].spec
    spec = replica.trained
    rows, differences = compare_arms(by_order(fans), reshuffled, uneven)
    rates = [fan.about() | row for fan, row in zip(fans, rows, strict=True)]
    branches = pd.DataFrame([row for fan in fans for row in fan.rows])
    changed = [name for name in own.differences(spec) if name in BRANCH_SETTINGS and own.uses(name)]
    changes = {name: getattr(own, name) for name in changed if not (reshuffled and name == "order_seed")}
    horizon, epochs = spec.epoch(chosen.end - chosen.start), {row["arm"]: row["epoch"] for row in rates}

    starts = {"chosen": f"epoch {epochs['chosen']:g}"}
    if not no_control:
        starts["control"] = f"the control epoch {epochs['control']:g}"
    findings = list(branch_findings(rates, differences, starts, horizon))
    if no_control:
        findings.append(f"There is no control: {no_control}.")
    if not reshuffled:
        findings.append(
            "One minibatch order has one outcome, so the data can't tell how likely a retreat is. Use "
            "--reshuffles N for that."
        )

    cautions = [_definition(thresholds), *_cautions(fans, reshuffled)]
    if reshuffled:
        cautions.append("Intervals are 95%, over minibatch orders. They and the test hold for this run only.")
    elif not changes and any(fan.rows[0]["equals_parent"] is False for fan in fans):
        cautions.append(
            "Nothing was changed, yet a branch differs from the run: that was trained with another engine "
            "version, on a GPU or, under torch, on another processor."
        )
    notes = list(cautions)
    if not no_control:
        notes.append("The control epoch is one from which the run itself stays high through the horizon.")

    headline, undefined = _headline(rates), _undefined(rates, no_control, bool(uneven), reshuffled)
    if not reshuffled and "difference" not in undefined:
        headline["difference"] = headline["rate"] - headline["control_rate"]
    values = {
        "parent_run_id": replica.run_id,
        "epoch": epochs["chosen"],
        "control_epoch": epochs.get("control"),
        "horizon": horizon,
        "changes": changes,
        "thresholds": vars(thresholds),
        **headline,
        "arms": rates,
        "branches": branches,
        "undefined": undefined,
        "notes": notes,
    }
    tables = {"rates": pd.DataFrame(rates)}
    main: dict[str, Excerpt] = {
        "rates": ["arm", "epoch", "block_acc", "parent_retreats", "branches", "retreats", "rate", "rate_ci"]
    }
    if len(branches) <= _MOST_PRINTED:
        tables["outcomes"] = branches.drop(columns=["run_id", "weights_digest", "order_seed", "error"])
        main["outcomes"] = ["arm", "retreat_epoch", "lowest_block_acc", "last_block_acc", "equals_parent"]
    span = f"{starts['chosen']} to {spec.epoch(chosen.end):g}"
    title = f"{replica.name} from {span}: {_changed(changes, reshuffled)}"
    figures = Figures({"branches": partial(branches_figure, fans, rates, title)})
    return Report(
        title,
        values,
        tables,
        {"branches": branches},
        figures,
        notes,
        findings=findings,
        main=main,
        cautions=cautions,
    )


def ensemble_report(
    cell: Cell,
    runs: Sequence[Sequence[Fan]],
    options: BranchOptions,
    changes: Mapping[str, Any],
    left_out: Mapping[str, Sequence[int]],
) -> Report:
    """`runs` has each replica's arms, and `left_out` the seeds that lack one, by a sentence that says so."""
    thresholds, reshuffled = options.thresholds.of(cell.spec), options.reshuffles is not None
    fans = [fan for own in runs for fan in own]
    outcomes, uneven = by_seed(fans), {arm for own in runs for arm in uneven_arms(own)}
    rows, differences = compare_arms(outcomes, reshuffled, uneven)
    rows = [{"arm": row["arm"], "seeds": len(outcomes[row["arm"]]), **row} for row in rows]
    rates = pd.DataFrame(rows)
    seeds = pd.DataFrame(
        {"seed": fan.parent.seed, **fan.about(), **rate_row(fan.arm, by_order([fan])[fan.arm], reshuffled)}
        for fan in fans
    )
    branches = pd.DataFrame({"seed": fan.parent.seed, **row} for fan in fans for row in fan.rows)

    fell = seeds.loc[seeds["arm"] == "chosen", "parent_retreats"]
    notes = [
        f"{_definition(thresholds)} The runs themselves do so in {int(fell.eq(True).sum())} of "
        f"{fell.count()} cases. Intervals are 95%, over seeds.",
        *(f"{why}: seeds {spans(some, 40)}." for why, some in left_out.items()),
        *cell.notes(),
    ]
    if differences:
        notes.append(
            "Each `difference` is the rate of `chosen` less that arm's, over the seeds that have both."
        )
    if not reshuffled:
        notes.append(
            "Nothing is tested without --reshuffles N. The epochs were picked for what each run did next, so "
            "in its own minibatch order any change looks like a remedy, and the control looks safe."
        )
    cautions = Counter(text for own in runs for text in _cautions(own, reshuffled))
    notes += [f"For {counted(count, 'seed')}: {text}" for text, count in cautions.items()]

    no_control = None
    if "control" not in outcomes:
        no_control = "no replica has a control epoch" if options.control else "none was asked for"
    undefined = _undefined(rows, no_control, "control" in uneven, reshuffled)
    if not reshuffled:
        undefined.setdefault("difference", _ONE_ORDER)

    start = f"epoch {options.epoch}" if is_number(options.epoch) else f"each replica's {options.epoch}"
    title = f"{cell.label} from {start}: {_changed(changes, reshuffled)}"
    values = {
        "ensemble": cell.label,
        "epoch": options.epoch,
        "horizon": options.horizon,
        "changes": dict(changes),
        "thresholds": vars(thresholds),
        "n_seeds": len(outcomes["chosen"]),
        **_headline(rows),
        "arms": rates,
        "seeds": seeds,
        "branches": branches,
        "undefined": undefined,
        "notes": notes,
    }
    starts = {"chosen": start, "control": "the control epoch"}
    return Report(
        title,
        values,
        {"rates": rates},
        {"seeds": seeds, "branches": branches},
        Figures({"branches": partial(pooled_figure, rates, seeds, title)}),
        notes,
        findings=list(branch_findings(rows, differences, starts, options.horizon)),
        main={"rates": [name for name in rates.columns if name not in ("failed", "p", "p_adjusted")]},
        cautions=notes,
    )


def branches_figure(fans: Sequence[Fan], rates: Sequence[Row], title: str) -> Figure:
    """The block accuracy of the parent and of its branches, in a panel for each arm."""
    parent, thresholds = fans[0].parent.history, fans[0].thresholds
    per_epoch = fans[0].parent.replica.spec.updates_per_epoch
    figure, axes = style.panels(1, len(fans), height=2.8, narrow=len(fans) == 1, title=title, sharey=True)
    for axis, fan, rate in zip(axes, fans, rates, strict=True):
        start = fan.start
        for branch, fell in zip(fan.branches, fan.outcomes, strict=True):
            if branch.history is None or fell is None:
                continue
            own = branch.history[branch.history["update"] > start]
            epochs = [start / per_epoch, *own["update"] / per_epoch]
            accuracy = [fan.origin[thresholds.curve], *own[thresholds.curve]]
            axis.plot(
                epochs, accuracy, color=_COLOURS[fell], lw=1.2, alpha=max(0.15, len(fan.branches) ** -0.2)
            )
        shown = parent[(parent["update"] >= start - (fan.end - start) / 2) & (parent["update"] <= fan.end)]
        axis.plot(
            shown["update"] / per_epoch, shown[thresholds.curve], color=style.BLACK, lw=1.6, ls=(0, (3, 1.5))
        )
        axis.plot(start / per_epoch, fan.origin[thresholds.curve], "o", color=style.BLACK)
        for level in (thresholds.reach, thresholds.fall):
            axis.axhline(level, color=style.LIGHT_GREY, lw=0.8, zorder=0)
        label = f"{fan.arm}: {rate['retreats']} of {rate['branches'] - rate['failed']} retreat"
        if rate["rate_ci"]:
            label += " [{:.0%}, {:.0%}]".format(*rate["rate_ci"])
        axis.set_title(label)
        axis.set(xlabel="epoch", ylim=(-0.02, 1.02))
        axis.xaxis.get_major_locator().set_params(integer=True)
    axes[0].set_ylabel(thresholds.curve_name)
    keys = [
        Line2D([], [], color=style.BLACK, ls=(0, (3, 1.5)), label="parent"),
        Line2D([], [], color=_COLOURS[True], label="branch that retreats"),
        Line2D([], [], color=_COLOURS[False], label="branch that does not"),
    ]
    style.legend_below(figure, handles=keys, ncols=3)
    return figure


def pooled_figure(rates: pd.DataFrame, seeds: pd.DataFrame, title: str) -> Figure:
    """Each arm's rate and interval, beside circles whose area counts the seeds with each rate."""
    figure, (axis,) = style.panels(height=2.8, narrow=True, title=title)
    for place, row in enumerate(rates.to_dict("records")):
        counts = seeds.loc[seeds["arm"] == row["arm"], "rate"].value_counts()
        areas = 300 * counts / row["seeds"]
        axis.scatter([place - 0.15] * len(counts), counts.index, areas, style.LIGHT_GREY, linewidths=0)
        if row["rate_ci"]:
            axis.plot([place + 0.15] * 2, row["rate_ci"], color=style.BLACK, lw=1.2)
            axis.plot(place + 0.15, row["rate"], "o", color=style.BLACK, ms=4)
    axis.set_xticks(range(len(rates)), rates["arm"])
    axis.set(xlim=(-0.6, len(rates) - 0.4), ylim=(-0.08, 1.08), ylabel="share of branches that retreat")
    axis.set_xlabel("grey: the seeds; black: their mean")
    return figure
