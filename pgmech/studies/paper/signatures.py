"""The gradient, the Hessian and the last feed-forward layer (FFN) across a retreat: App. A."""

from dataclasses import replace
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

import pgmech
from pgmech.analyses.classes import class_counts
from pgmech.cells import Cell
from pgmech.observables.choices import ENDPOINT_ONLY_CLASSES
from pgmech.results import style
from pgmech.results.report import Drawing
from pgmech.studies.lab import Ensemble, Lab
from pgmech.studies.protocols import MAIN, sized
from pgmech.studies.study import Findings, Study, Work, figure_of, not_measurable
from pgmech.studies.tables import curves_table, everything
from pgmech.studies.values import estimated, mean, share
from pgmech.training.history import retreats

FIXED_EPOCH = MAIN.first(160, 12)
CHECKPOINTED = Ensemble(
    replace(sized(12, 1280, 30, epochs=220), name="longer-L12-N1280"), MAIN.quick.at_most(8)
)
FOR_HESSIANS = CHECKPOINTED.first(15, 2)
_EXTREMA = ("lambda_min", "lambda_max")
_SCORED = (
    "Retreats are found on the 2,048 draws of Table 3's ensemble, whose runs these are, from epoch 1 on."
)


def _read_curvature(lab: Lab) -> Findings:
    result = pgmech.contrast(
        lab.train(FIXED_EPOCH), "hessian", compare="classes", inputs="heldout", **lab.running(FIXED_EPOCH)
    )
    classes, counts = result.cells[0].classes, class_counts(lab.cell(FIXED_EPOCH))
    (never, total), (_, fallen) = counts["never"], counts["returning"]
    values = {"reached": share(total - never, total), "retreated": share(fallen, total)}
    norms = classes["grad_norm"]
    for name in ENDPOINT_ONLY_CLASSES:
        values[name] = share(norms.counts[name], total)
        values[f"grad_norm_{name}"] = estimated(norms.medians[name], norms.counts[name])
    for name in ("grad_norm", *_EXTREMA):
        sizes = classes[name].counts["retreat"], classes[name].counts["stable"]
        # The smaller class limits how well the error is known, so it sets the degrees of freedom.
        values[name] = estimated(classes[name].difference, sum(sizes), units=min(sizes))

    report = result.report
    findings = Findings(values, {"Classes": figure_of(report, "contrast")}, report.tables, everything(report))
    empty = [name for name in ENDPOINT_ONLY_CLASSES if not norms.counts[name]]
    if empty:
        return findings.explain(f"no replica is in App. A.2's class {' or '.join(empty)}", *values)
    return findings


def _read_events(lab: Lab) -> Findings:
    cell = lab.cell(CHECKPOINTED)
    # The paper probes on 1,024 draws at L = 12, which is half as many as there are inputs.
    inputs = f"draws:{2 ** (cell.spec.positions - 2)}:20260820"
    gradient = pgmech.contrast(
        lab.train(CHECKPOINTED), "gradient", compare="events", inputs=inputs, **lab.running(CHECKPOINTED)
    )
    hessian = pgmech.contrast(
        lab.train(FOR_HESSIANS),
        "hessian",
        first_only=True,
        compare="events",
        inputs=inputs,
        **lab.running(FOR_HESSIANS),
    )

    norm = gradient.cells[0].events["grad_norm"][0]
    values = {
        "seeds": share(norm.n_seeds, len(cell.members)),
        "events": mean([norm.events_by_seed.get(member.seed, 0) for member in cell.members]),
    }
    if not norm.n_events:
        return Findings(values) | not_measurable("no replica has a retreat with a control interval")
    values["change_retreat"] = estimated(norm.delta_retreat, norm.n_seeds)
    values["change_stable"] = estimated(norm.delta_stable, norm.n_seeds)
    values["grad_norm"] = estimated(norm.delta_delta, norm.n_seeds)
    for name in _EXTREMA:
        extreme = hessian.cells[0].events[name][0]
        values[name] = estimated(extreme.delta_delta, extreme.n_seeds)

    reports = {"Gradient": gradient.report, "Hessian": hessian.report}
    return Findings(
        values,
        {name: figure_of(report, "contrast") for name, report in reports.items() if report.figures},
        {name: report.tables["events"] for name, report in reports.items() if report.tables},
        everything(gradient.report, "gradient_") | everything(hessian.report, "hessian_"),
    ).explain("no seed that the Hessian is probed in has a retreat with a control interval", *_EXTREMA)


def _peaks_figure(cell: Cell) -> Figure:
    """Fig. A1a: the first five runs that retreat, up to then. Circles mark the peak, squares the retreat."""
    figure, (axis,) = style.panels(narrow=True)
    fallen = [member for member in cell.members if retreats(member.history)]
    for place, member in enumerate(fallen[:5]):
        history, event = member.history, retreats(member.history)[0]
        epochs, accuracy = history["update"] / cell.spec.updates_per_epoch, history["block_acc"]
        look = (
            {"color": style.LIGHT_GREY}
            if place
            else {"color": style.BLACK, "zorder": 3, "label": f"seed {member.seed}"}
        )
        axis.plot(epochs[: event.retreat + 1], accuracy[: event.retreat + 1], lw=1, **look)
        for name, mark in style.MOMENT_LOOKS.items():
            at = getattr(event, name)
            axis.plot(epochs[at], accuracy[at], ls="", zorder=4, label=None if place else name, **mark)
    axis.set(xlabel="epoch", ylabel="block accuracy", ylim=(-0.02, 1.03))
    style.legend(axis, loc="upper left")
    return figure


def _read_ffn(lab: Lab) -> Findings:
    cell = lab.cell(CHECKPOINTED)
    walsh, ablation = (
        pgmech.contrast(lab.train(CHECKPOINTED), probe, compare="peak", **lab.running(CHECKPOINTED))
        for probe in ("walsh", "ablation")
    )
    peaks = walsh.cells[0].peak | ablation.cells[0].peak
    if not peaks:
        return Findings({"retreated": share(0, len(cell.members))}) | not_measurable("no replica retreats")
    values = {"retreated": share(peaks["mean_target_fraction"].n_seeds, len(cell.members))}
    for name in ("mean_target_fraction", "late_target_fraction", "mean_control_drop"):
        values[f"{name}_peak"] = estimated(peaks[name].peak, peaks[name].n_seeds)
        values[f"{name}_retreat"] = estimated(peaks[name].retreat, peaks[name].n_seeds)

    figures: dict[str, Drawing] = {
        "Fig. A1a": partial(_peaks_figure, cell),
        "Fig. A1b": figure_of(walsh.report, "profiles"),
        "Fig. A1c": figure_of(ablation.report, "profiles"),
    }
    data = {
        "curves": curves_table(cell),
        **everything(walsh.report, "walsh_"),
        **everything(ablation.report, "ablation_"),
    }
    return Findings(
        values, figures, {"peak": pd.concat([walsh.peak, ablation.peak], ignore_index=True)}, data
    )


STUDIES = (
    Study(
        "curvature",
        "App. A.2",
        "Gradient and Hessian by App. A.2's classes, at a fixed epoch",
        (FIXED_EPOCH,),
        _read_curvature,
        [Work(FIXED_EPOCH, hessians=1)],
    ),
    Study(
        "events",
        "App. A.2",
        "Gradient and Hessian across each retreat, against its control interval",
        (CHECKPOINTED, FOR_HESSIANS),
        _read_events,
        [Work(CHECKPOINTED, replays=0.3), Work(FOR_HESSIANS, hessians=3.2)],
        [
            _SCORED,
            "The paper does not say how it chose the control interval. Ours is the nearest of equal length.",
            "The Hessian is probed in the first 15 seeds, where the paper picks 12 that retreat.",
        ],
    ),
    Study(
        "ffn", "Fig. A1", "The leading mode of the last FFN", (CHECKPOINTED,), _read_ffn, departures=[_SCORED]
    ),
)
