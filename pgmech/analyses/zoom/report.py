"""What `zoom` prints, draws and logs."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pgmech.analyses.zoom.figures import zoom_figure
from pgmech.analyses.zoom.trace import Trace
from pgmech.data import named_inputs, unseen
from pgmech.observables.retreats import Retreat
from pgmech.probes.sharpness import GUIDE_ONLY
from pgmech.results.report import Brief, Figures, Report
from pgmech.spec import Spec
from pgmech.store.replicas import Replica
from pgmech.text import counted, spans
from pgmech.thresholds import CURVES, UNSEEN, Thresholds

_PRINTED = 6  # Updates on either side of the one that broke the rule.
_WORST = 4  # Layers that are printed without --full.
_SCORES = ("block_acc", "heldout_block_acc", "bit_acc", "loss")


def update_table(spec: Spec, trace: Trace) -> pd.DataFrame:
    """The first row is the state that the replay starts from, which has no minibatch."""

    def total(norms: NDArray[Any]) -> list[Any]:
        return [None, *np.linalg.norm(norms, axis=1)]

    updates = trace.history["update"]
    return pd.DataFrame(
        {
            "update": updates,
            "epoch": updates / spec.updates_per_epoch,
            **{name: trace.history[name] for name in _SCORES},
            "batch_loss": [None, *trace.batch_loss],
            "grad_norm": total(trace.layer_grad_norm),
            "step_norm": total(trace.layer_step_norm),
        }
    )


def damaging_layer(swaps: pd.DataFrame, high: float, low: float) -> tuple[str | None, str]:
    """The layer, if any, whose insertion alone does half of the fall from `high` to `low`; and why."""
    worst, best = (
        swaps.iloc[swaps["inserted_block_acc"].argmin()],
        swaps.iloc[swaps["restored_block_acc"].argmax()],
    )
    left, mended = worst["inserted_block_acc"], best["restored_block_acc"]
    if left > (high + low) / 2:
        return None, (
            f"No single layer does half of the damage: inserting one leaves at least {left:.3f}, and "
            f"restoring one gives at most {mended:.3f}."
        )
    return worst["layer"], (
        f"Inserting {worst['layer']} alone leaves {left:.3f}, the least of any layer. Restoring "
        f"{best['layer']} gives the most, {mended:.3f}."
    )


def zoom_report(
    name: str,
    replica: Replica,
    table: pd.DataFrame,
    fall: Retreat,
    others: list[int],
    swaps: pd.DataFrame,
    wide: dict[str, pd.DataFrame],
    thresholds: Thresholds,
) -> Report:
    spec, high, low = replica.spec, table.iloc[fall.last_high], table.iloc[fall.retreat]
    curve = thresholds.curve
    update, drops = int(low["update"]), -table[curve].diff().iloc[fall.last_high + 1 : fall.retreat + 1]
    steepest = int(high["update"]) + 1 + int(drops.argmax())
    layer, verdict = damaging_layer(swaps, high[curve], low[curve])
    title = f"{name}: update {update} (epoch {spec.epoch(update):.10g}) broke the rule"
    notes = [
        f"Scores are on the evaluation set ({spec.eval_inputs}), after each update.",
        f"Swaps are between the two ends of that fall ({thresholds.curve_name} {high[curve]:.3f} and "
        f"{low[curve]:.3f}). `inserted` is the earlier weights with one later layer, and `restored` is "
        "the reverse. Their effects do not add up.",
    ]
    evaluated = named_inputs(spec, "eval")
    inputs = counted(int(unseen(spec, evaluated).sum()) if curve == UNSEEN else len(evaluated), "input")
    findings = [
        f"{thresholds.curve_name.capitalize()} fell from {high[curve]:.3f} after update {high['update']:.0f} "
        f"to {low[curve]:.3f} after update {update}, on {inputs}: from at least {thresholds.reach} to below "
        f"{thresholds.fall} in {counted(len(drops), 'update')}.",
        f"On the way, update {steepest} cost the most: {drops.max():.3f}.",
        verdict,
        "This is an exact replay of one retreat, so there is no interval, and the data can't tell about "
        "others.",
    ]
    if others:
        findings.insert(2, f"Within the window it also falls from high to low at update {spans(others)}.")
    if "sharpness" in table:
        notes.append(f"Sharpness is that of `probe sharpness`, on the training set. {GUIDE_ONLY}")
        if unsure := table["update"][table["converged"].eq(False)].tolist():
            notes.append(f"It is undefined, or did not converge, at update {spans(unsure)}.")
    shown = table.iloc[max(0, fall.retreat - _PRINTED) : fall.retreat + _PRINTED + 1]
    cautions = list(notes)
    if len(shown) < len(table):
        notes.append(
            f"--json and --out have updates {spans(table['update'])}, with every position and layer."
        )
    values = {
        "event": name,
        "run_id": replica.run_id,
        "inputs": spec.eval_inputs,
        "thresholds": vars(thresholds),
        "last_high_update": int(high["update"]),
        "break_update": update,
        "break_epoch": spec.epoch(update),
        "steepest_update": steepest,
        "other_falls": others,
        "damaging_layer": layer,
        "updates": table.to_dict("list"),
        "acc_by_position": wide["acc_by_position"].to_numpy(),
        **{
            key: wide[key].reindex(table["update"]).to_dict("list")
            for key in ("layer_grad_norm", "layer_step_norm")
        },
        "swaps": swaps,
        "undefined": {} if layer else {"damaging_layer": verdict},
        "notes": [*notes, verdict],
    }
    printed = shown.drop(columns=["epoch", "converged"], errors="ignore")
    data = {"updates": table, **{key: frame.reset_index() for key, frame in wide.items()}}
    figure = partial(zoom_figure, table, **wide, swaps=swaps, fall=fall, thresholds=thresholds, title=title)
    worst = swaps.nsmallest(_WORST, "inserted_block_acc").drop(columns=["inserted_loss", "restored_loss"])
    main = {
        "around_the_break": printed.drop(columns=[*(set(CURVES) - {curve}), "bit_acc", "loss"]),
        "most_damaging_swaps": worst,
    }
    tables = {"around_the_break": printed, "swaps": swaps}
    figures = Figures({"zoom": figure})
    return Report(title, values, tables, data, figures, notes, findings=findings, brief=Brief(main, cautions))
