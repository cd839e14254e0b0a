"""What `ensemble` prints, draws and logs."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from pgmech.analyses.ensemble.counts import class_counts
from pgmech.analyses.ensemble.figures import classes_figure
from pgmech.analyses.failures import failure_notes, with_failed
from pgmech.cells import Cell
from pgmech.observables.classes import CLASSES
from pgmech.results.report import Figures, Report
from pgmech.results.wording import at_most, share, stated
from pgmech.stats.estimate import mean_of
from pgmech.stats.intervals import proportion
from pgmech.text import counted
from pgmech.training.engines import engine_note
from pgmech.training.history import class_of


def class_table(cells: Sequence[Cell]) -> pd.DataFrame:
    """Table C1 with 95% Wilson intervals. `returning` is a share of the replicas that ever fell."""
    rows = []
    for cell in map(with_failed, cells):
        for name, (count, total) in class_counts(cell).items():
            columns = proportion(count, total).columns("share", se=False)
            rows.append({**cell.values, "class": name, "count": count, "of": total, **columns})
    return pd.DataFrame(rows)


def replica_table(cells: Sequence[Cell]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            **cell.values,
            "seed": member.seed,
            "run_id": member.replica.run_id,
            "epochs": cell.spec.epoch(member.update),
            "endpoint_class": class_of(member.replica.spec, member.history),
            "block_acc": member.history["block_acc"][-1],
            "heldout_block_acc": member.history["heldout_block_acc"][-1],
            "weights_digest": member.replica.endpoints[member.update],
        }
        for cell in cells
        for member in cell.members
    )


def ensemble_report(
    name: str, cells: Sequence[Cell], classes: pd.DataFrame, replicas: pd.DataFrame, failures: pd.DataFrame
) -> Report:
    counts = {key: int(classes.loc[classes["class"] == key, "count"].sum()) for key in CLASSES}
    epochs = sorted({cell.spec.epoch(member.update) for cell in cells for member in cell.members})
    when = f" at epoch {', '.join(f'{epoch:g}' for epoch in epochs)}" if epochs else ""
    title = f"{name}: {counted(len(replicas), 'replica')}{when}"
    notes = [
        "Classes of Table C1, with 95% Wilson intervals. The class `stable` reached the rule and never fell. "
        "`returning` is of the replicas that ever fell.",
        *(note for cell in map(with_failed, cells) for note in [*cell.notes(), *failure_notes(cell)]),
        *dict.fromkeys(engine_note(cell.spec) for cell in cells if cell.spec.seal),
    ]
    values = {"name": name, "classes": counts, "shares": classes, "replicas": replicas, "failures": failures}
    values["notes"] = notes
    tables = {"classes": classes} | ({"failures": failures} if len(failures) else {})
    return Report(
        title,
        values,
        tables,
        {"replicas": replicas},
        Figures({"classes": partial(classes_figure, cells, classes, title)}),
        notes,
        findings=class_findings(cells),
    )


def class_findings(cells: Sequence[Cell]) -> list[str]:
    def sentence(cell: Cell) -> str:
        counts = {name: count for name, (count, _) in class_counts(with_failed(cell)).items()}
        levels = cell.spec.thresholds
        finals = [member.history[levels.curve][-1] for member in cell.members if cell.spec.seal]
        text = class_sentence(counts, len(cell.failed), finals, levels.curve_name)
        return f"In {cell.label}, {text}" if cell.values else text

    sentences = [sentence(cell) for cell in cells if cell.members or cell.failed]
    return at_most(sentences, "The table has {} more cells. `pgmech compare` tests their differences.")


def class_sentence(counts: Mapping[str, int], n_failed: int, finals: Sequence[float], curve: str) -> str:
    """`counts` is by class. `finals` has the last value of the `curve` of each that finished, if wanted."""
    total = sum(counts[name] for name in CLASSES)
    learned = total - counts["never"]
    fell = learned - counts["stable"]
    text = f"{learned:,} of {counted(total, 'replica')} learned the rule: {share(learned, total)}."
    if learned:
        text += f" Of these, {fell:,} lost it at least once: {share(fell, learned)}."
    if n_failed:
        text += f" Training failed in {n_failed:,} of {total:,}."
    if len(finals):
        who = f"The other {len(finals):,}" if n_failed else f"All {total:,}"
        text += f" {who} together end at a {curve} of {stated(mean_of(np.array(finals)).within(0, 1))}."
    return text
