"""How each arm differs from the baseline, as findings, tables and figures."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from pgmech.analyses.arms import Arm, against, verdict
from pgmech.analyses.retreats import WAIT_KEYS, WAITS, Unit, retreat_row, unseen_updates
from pgmech.results import style
from pgmech.results.report import Figures, Report
from pgmech.results.wording import side, stated
from pgmech.stats.estimate import SMALL_RATIO, SMALL_SHARE, Estimate
from pgmech.stats.paired import FEW_SEEDS, Difference
from pgmech.text import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The adjusted p-values below which a difference is a finding. The rate is the main measure, and the share
# that learns gets little more, so that all the findings together are false about 1 time in 20.
RATE_LEVEL, SHARE_LEVEL = 0.05, 0.01

# What can be said of some arms, in the order in which it is said.
_RATE_CLAIMS = {
    "lower": "Retreats are rarer in {arms} than in {baseline}.",
    "higher": "Retreats are more frequent in {arms} than in {baseline}.",
    "small": f"In {{arms}}, the rate of retreat is within {SMALL_RATIO:.0%} of that in {{baseline}}.",
    "unsure": "The data can't tell whether retreats are more or less frequent in {arms} than in {baseline}.",
    "untested": "The rate of retreat in {arms} can't be compared with that in {baseline}, which is no sign "
    "of safety.",
}
_SHARE_CLAIMS = {
    "lower": "Fewer replicas learn the rule in {arms} than in {baseline}.",
    "higher": "More replicas learn the rule in {arms} than in {baseline}.",
    "small": f"In {{arms}}, the share that learns is within {100 * SMALL_SHARE:g} percentage points of that "
    "in {baseline}.",
    "unsure": "There are too few seeds to say that the share that learns in {arms} differs from that in "
    "{baseline}.",
}
_MOST_NAMED = 5
# The axes of the curves of the first two `WAITS`.
_AXES = (("{}s of training", "share that has not learned"), ("{}s since learning", "share without a retreat"))


@dataclass(frozen=True)
class Comparison:
    """Arms from `retreat_arm`, whose rates are compared per `unit`. The baseline is one of them."""

    arms: Sequence[Arm]
    baseline: Arm
    unit: Unit = "update"

    @cached_property
    def others(self) -> list[Arm]:
        return [arm for arm in self.arms if arm is not self.baseline]

    def differences(self, measure: str) -> list[Difference]:
        return against(self.others, self.baseline, measure)

    @cached_property
    def rate_ratios(self) -> list[Difference]:
        return self.differences(f"rate_per_{self.unit}")

    @cached_property
    def learning(self) -> list[Difference]:
        return self.differences("share_learned")


def _listed(names: Sequence[str]) -> str:
    """Such as `a, b and c`."""
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _of_its_replicas(arm: Arm, count: str) -> str:
    return f"{arm.counts[count]:,} of {counted(arm.counts['n_replicas'], 'replica')}"


def _opening(baseline: Arm, unit: Unit) -> str:
    counts = baseline.counts
    text = f"In the baseline, {baseline.name}, {_of_its_replicas(baseline, 'n_learned')} learn the rule"
    if not counts["epochs_at_risk"]:
        return f"{text}."
    found = baseline.measures[f"rate_per_{unit}"].estimate
    rate = stated(found if counts["n_replicas"] > 1 else Estimate(found.value), scale=1000)
    return (
        f"{text} and {counts['n_retreated']:,} retreat. While it has the rule, a replica retreats {rate} "
        f"times in 1,000 {unit}s."
    )


def _rate_evidence(arm: Arm, baseline: Arm, ratio: Difference, p_name: str) -> str:
    if ratio.ci is None:
        for one in (arm, baseline):
            if not one.counts["epochs_at_risk"]:
                return f"In {one.name}, no replica trains on after learning the rule."
        return f"No replica retreats in {arm.name} or in {baseline.name}."
    counts = f"In {arm.name}, {_of_its_replicas(arm, 'n_retreated')} retreat"
    test = f"({p_name} = {ratio.p_adjusted:.2g})"
    if ratio.value is None:
        return f"{counts}; in {baseline.name}, none of {baseline.counts['n_replicas']:,} {test}."
    return f"{counts}, at {stated(ratio)} times the baseline's rate {test}."


def _rate_verdicts(found: Comparison) -> Iterator[tuple[str, str, str]]:
    """For each arm: the kind of claim, its name, and the evidence."""
    n_tested = sum(ratio.p is not None for ratio in found.rate_ratios)
    for arm, ratio in zip(found.others, found.rate_ratios, strict=True):
        evidence = _rate_evidence(arm, found.baseline, ratio, "adjusted p" if n_tested > 1 else "p")
        kind = verdict(ratio, small=SMALL_RATIO, level=RATE_LEVEL, equal=1)
        if kind == "unsure" and side(ratio, 1):
            evidence += " Among so many arms, that may be chance."
        yield "untested" if ratio.p is None else kind, arm.name, evidence


def _share_verdicts(found: Comparison) -> Iterator[tuple[str, str, str]]:
    """As `_rate_verdicts`. Nothing is said where the interval holds 0."""
    for arm, change in zip(found.others, found.learning, strict=True):
        if not side(change):
            continue
        kind = verdict(change, small=SMALL_SHARE, level=SHARE_LEVEL)
        evidence = f"In {arm.name}, {_of_its_replicas(arm, 'n_learned')} learn it"
        if kind != "unsure":
            evidence += f", a difference of {stated(change, scale=100)} percentage points"
        yield kind, arm.name, f"{evidence}."


def compare_findings(found: Comparison) -> list[str]:
    """The baseline; any failures; then one finding for all the arms of which the same can be said."""
    findings = [_opening(found.baseline, found.unit)]
    failures = [
        f"{arm.counts['n_failed']:,} of {arm.counts['n_replicas']:,} in {arm.name}"
        for arm in found.arms
        if arm.counts["n_failed"]
    ]
    if failures:
        findings.append(f"Some replicas diverged or failed: {_listed(failures)}.")
    for claims, verdicts in [(_RATE_CLAIMS, _rate_verdicts(found)), (_SHARE_CLAIMS, _share_verdicts(found))]:
        evidence: dict[str, dict[str, str]] = defaultdict(dict)
        for kind, name, sentence in verdicts:
            evidence[kind][name] = sentence
        for kind, claim in claims.items():
            if kind in evidence:
                said = claim.format(arms=_listed(list(evidence[kind])), baseline=found.baseline.name)
                sentences = list(evidence[kind].values())[:_MOST_NAMED]
                findings.append(" ".join([said, *dict.fromkeys(sentences)]))
    return findings


def _differences_table(found: Comparison) -> pd.DataFrame:
    rows: list[dict[str, Any]] = [
        {"arm": arm.name, "against": found.baseline.name, "n_pairs": change.n_pairs}
        | ratio.columns("rate_ratio", se=False)
        | {"p": ratio.p, "p_adjusted": ratio.p_adjusted}
        | change.columns("share_learned_difference", se=False)
        | {"share_learned_p_adjusted": change.p_adjusted}
        for arm, ratio, change in zip(found.others, found.rate_ratios, found.learning, strict=True)
    ]
    for measure in ("depth", *WAIT_KEYS["update"], *WAIT_KEYS["epoch"]):
        for row, change in zip(rows, found.differences(measure), strict=True):
            row |= change.columns(f"{measure}_difference", se=False)
            if measure != "depth":
                row[f"{measure}_horizon"] = change.horizon
    return pd.DataFrame(rows)


def _survival_table(found: Comparison) -> pd.DataFrame:
    """`time` is in updates."""
    tables = []
    for arm in found.arms:
        for wait, in_updates, in_epochs in zip(WAITS, WAIT_KEYS["update"], WAIT_KEYS["epoch"], strict=True):
            by_update, curve = arm.waits(in_updates).survival, arm.waits(in_epochs).survival
            if curve is None:
                continue
            times = {"time": by_update.times if by_update else math.nan, "time_epochs": curve.times}
            tables.append(pd.DataFrame({"arm": arm.name, "wait": wait, **times, **curve.columns()}))
    return pd.concat(tables, ignore_index=True)


def compare_report(found: Comparison, scope: Sequence[str], cautions: Sequence[str]) -> Report:
    """`scope` says on which evaluations the arms were judged, if not on all."""
    unit, baseline = found.unit, found.baseline
    arms = pd.DataFrame({"name": arm.name, **retreat_row(arm)} for arm in found.arms)
    differences = _differences_table(found)
    undefined = {
        arm.name: ratio.reason
        for arm, ratio in zip(found.others, found.rate_ratios, strict=True)
        if ratio.value is None
    }
    cautions = [
        "A replica is at risk while it has the rule: from its first crossing on, except during retreats. "
        "Intervals are 95%, over seeds, and are not widened for the number of arms.",
        *cautions,
    ]
    sparse = [
        arm.name
        for arm in found.arms
        if arm.counts["n_retreated"] < FEW_SEEDS and arm.counts["epochs_at_risk"]
    ]
    if sparse:
        cautions.append(
            f"Fewer than {FEW_SEEDS} replicas retreat in {_listed(sparse)}. There the retreats are "
            "compared as counts, without pairing, which gives wide intervals."
        )
    if unit == "epoch":
        undefined |= unseen_updates([*arms.columns, *differences.columns])
        cautions.append(
            "The updates of a recorded arm are not seen, so all arms are compared by the epoch. That is fair "
            "only if an epoch is as much training in each, and if all are scored on similar inputs."
        )
    notes = [
        *cautions,
        "Unless its name gives a unit, a duration is in epochs, and a time to learn or to retreat is in "
        "updates. The time to retreat counts from the first crossing. "
        "Medians are Kaplan–Meier's, and are blank where half of the times outlast "
        "their runs. A difference of times is that of their means, after cutting every time to the "
        "`_horizon` up to which both arms were observed. Only `p_adjusted` allows for the number of arms.",
    ]
    title = f"{counted(len(found.others), 'arm')} against {baseline.name}"
    return Report(
        title,
        {"arms": arms, "differences": differences, "time_unit": unit, "undefined": undefined, "notes": notes},
        {"arms": arms, "differences": differences},
        {"survival": _survival_table(found)},
        Figures(
            {
                "forest": partial(forest_figure, found, title),
                "survival": partial(survival_figure, found, title),
            }
        ),
        notes,
        findings=[*scope, *compare_findings(found)],
        main={
            "arms": ["name", *arms.filter(regex="^n_").columns, f"{unit}s_at_risk"],
            "differences": ["arm", "rate_ratio", "rate_ratio_ci", "p", "p_adjusted"],
        },
        cautions=cautions,
    )


def _forest(axis: Any, ratios: Sequence[Difference], baseline: str) -> None:
    """An interval that reaches 0 or has no end runs to the edge, and ends in an arrow."""
    known = [x for ratio in ratios for x in (ratio.value, *(ratio.ci or ())) if x]
    left, right = min([0.6, *known]) / 1.6, max([1.6, *known]) * 1.6
    for row, ratio in enumerate(ratios):
        if ratio.ci is None:
            axis.annotate(
                "no ratio", (1, row), (4, 0), textcoords="offset points", va="center", color=style.GREY
            )
            continue
        ends = ratio.ci[0] or left, ratio.ci[1] or right
        axis.plot(ends, [row, row], color=style.BLACK, lw=1)
        for known_end, end, arrow in zip(ratio.ci, ends, "<>", strict=True):
            if not known_end:
                axis.plot(end, row, arrow, color=style.BLACK, ms=4, clip_on=False)
        if ratio.value:
            fill = style.BLACK if (ratio.p_adjusted or 0) < RATE_LEVEL else "white"
            axis.plot(ratio.value, row, "o", color=style.BLACK, mfc=fill, ms=5)
    axis.axvline(1, color=style.GREY, lw=0.8, zorder=0)
    axis.set(xscale="log", xlim=(left, right), ylim=(len(ratios) - 0.5, -0.5))
    axis.xaxis.get_major_locator().set_params(subs=(1, 2, 5) if right / left < 60 else (1,))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.tick_params(axis="x", which="minor", labelbottom=False)
    axis.set_xlabel(f"retreat rate over that of {style.plain(baseline)}\n(filled: Holm's p < {RATE_LEVEL})")


def _learning(axis: Any, arms: Sequence[Arm], baseline: Arm) -> None:
    for row, arm in enumerate(arms):
        share = arm.measures["share_learned"].estimate
        axis.plot(share.ci, [row, row], color=style.BLACK, lw=1)
        axis.plot(share.value, row, "s", color=style.BLACK, ms=4, clip_on=False)
    axis.axvline(baseline.measures["share_learned"].estimate.value, color=style.GREY, lw=0.8, zorder=0)
    axis.set(xlim=(0, 1.02), xlabel=f"share that learns\n(line: {style.plain(baseline.name)})")


def forest_figure(found: Comparison, title: str) -> Figure:
    figure, (rates, learning) = style.panels(
        1, 2, height=1.3 + 0.22 * len(found.others), title=title, sharey=True, width_ratios=(2, 1)
    )
    _forest(rates, found.rate_ratios, found.baseline.name)
    _learning(learning, found.others, found.baseline)
    rates.set_yticks(range(len(found.others)), [style.plain(arm.name) for arm in found.others])
    return figure


def survival_figure(found: Comparison, title: str) -> Figure:
    """Kaplan–Meier curves. Among many arms, only the baseline's has its 95% band."""
    arms, baseline = found.arms, found.baseline
    figure, axes = style.panels(1, 2, height=2.7 + 0.04 * len(arms), title=title)
    colours = [colour for colour in style.CYCLE if colour != style.BLACK]
    looks = [(baseline, style.BLACK, "-")] + [
        (arm, colours[i % len(colours)], ("-", "--", ":")[i // len(colours) % 3])
        for i, arm in enumerate(found.others)
    ]
    for axis, kind, (across, up) in zip(axes, WAIT_KEYS[found.unit][:2], _AXES, strict=True):
        for arm, colour, dashes in looks:
            curve = arm.waits(kind).survival
            if curve is None:
                continue
            label = style.plain(arm.name) if axis is axes[0] else None
            axis.step(curve.times, curve.share, where="post", color=colour, ls=dashes, lw=1.2, label=label)
            if arm is baseline or len(arms) < 4:
                axis.fill_between(curve.times, *curve.band, step="post", color=colour, alpha=0.12, lw=0)
        axis.set(xlabel=across.format(found.unit), ylabel=up, ylim=(-0.02, 1.02))
        axis.set_xlim(left=0)
    style.legend_below(figure, ncols=4)
    return figure
