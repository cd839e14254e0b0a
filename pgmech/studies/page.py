"""`report.html`: the scorecard, figures and tables in one self-contained file."""

import base64
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

import pandas as pd

from pgmech.results.tables import table_cells
from pgmech.studies.scorecard import RULE, VERDICTS
from pgmech.studies.study import Study
from pgmech.studies.summary import NOT_MEASURABLE, Summary, file_name

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #111; background: #fff }
body { max-width: 76rem; margin: auto; padding: 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
caption, figcaption { text-align: left; font-weight: 600 }
th, td { padding: .2rem .6rem; text-align: left; border-bottom: 1px solid #e4e4e4; vertical-align: top }
td.short { white-space: nowrap }
figure { margin: 1rem 0 } img { max-width: 100%; max-height: 46rem }
.agrees { background: #cfe8f7 } .differs { background: #f6c9a6; font-weight: 600 }
.too-few-replicas { background: #eee } .not-run { color: #666 }
.warning { border-left: 4px solid #d55e00; padding-left: .6rem }
"""
_OTHER_PROTOCOL = (
    "These results come from the ensembles named below, and the study trains others, by another protocol. "
    "Run it with --again to replace them."
)
_COLUMNS = [
    "where",
    "claim",
    "paper",
    "paper_replicas",
    "ours",
    "ours_ci",
    "replicas",
    "scale",
    "verdict",
    "sigmas",
    "note",
]


def _table(table: pd.DataFrame, caption: str) -> str:
    def cell(text: str) -> str:
        classes = ["short"] if len(text) < 24 else []
        if text in VERDICTS:
            classes.append(file_name(text))
        return f'<td class="{" ".join(classes)}">{escape(text)}</td>'

    if table.empty:
        return ""
    columns = table_cells(table)
    head = "".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in columns)
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in zip(*columns.values(), strict=True))
    return (
        f'<div class="table"><table><caption>{escape(caption)}</caption><tr>{head}</tr>\n{body}</table></div>'
    )


def _findings(study: Study, summary: Summary, folder: Path) -> Iterator[str]:
    if summary.findings:
        yield f"<ul>{''.join(f'<li>{escape(one)}</li>' for one in summary.findings)}</ul>"
    for label in summary.figures:
        path = folder / study.name / f"{file_name(label)}.png"
        if path.is_file():
            source = base64.b64encode(path.read_bytes()).decode()
            image = f'<img alt="{escape(f"{label}: {study.title}")}" src="data:image/png;base64,{source}">'
            yield f"<figure><figcaption>{escape(label)}</figcaption>{image}</figure>"
    for name, rows in summary.tables.items():
        if name != NOT_MEASURABLE:  # That goes by the claims' keys. The scorecard has its reasons.
            yield _table(pd.DataFrame(rows), name.replace("_", " "))
    ensembles = f" Ensembles: {', '.join(summary.ensembles)}." if summary.ensembles else ""
    yield f"<p>{escape(f'pgmech {summary.version} on {summary.hardware}.{ensembles}')}</p>"


def _section(study: Study, summary: Summary | None, rows: pd.DataFrame, folder: Path) -> Iterator[str]:
    yield f'<h2 id="{study.name}">{escape(study.title)}</h2>'
    yield f"<p>{escape(study.gives)}. <code>pgmech reproduce {study.name} --scale paper</code></p>"
    if summary and summary.caveat:
        yield f'<p class="warning">{escape(summary.caveat)}</p>'
    if summary and not study.is_protocol_of(summary):
        yield f'<p class="warning">{_OTHER_PROTOCOL}</p>'
    elif study.departures:
        yield f"<p>Unlike the paper: {escape(' '.join(study.departures))}</p>"
    yield _table(rows[_COLUMNS], "Scorecard")
    if summary:
        yield from _findings(study, summary, folder)


def page(
    studies: Mapping[str, Study],
    further: Mapping[str, Study],
    summaries: Mapping[str, Summary],
    card: pd.DataFrame,
    tally: pd.DataFrame,
    folder: Path,
) -> str:
    """`tally` counts the verdicts by study. The figures are read from each study's folder in `folder`."""
    title = "Replica Fragmentation and Glassy Dynamics in Parity Learning: a reproduction"
    totals = ", ".join(f"{(card['verdict'] == verdict).sum()} {verdict}" for verdict in VERDICTS)
    overview = _table(tally, "Verdicts by study")
    for name in studies:
        overview = overview.replace(f">{name}</td>", f'><a href="#{name}">{name}</a></td>')
    differing = card.loc[card["verdict"] == "differs", ["study", *_COLUMNS]]
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        f"<p><b>{len(card)} claims: {totals}.</b> Our intervals are 95%.</p>",
        f"<p>{escape(RULE.replace('`', ''))}</p>",
        "<p>In the tables, the class stable is Table C1's: high once, and never low since. Only in the "
        "studies of App. A.2 does it mean high at the end. Delta stable is the change across the control "
        "interval, a stretch of the same run without a retreat.</p>",
        overview,
        _table(differing, "What differs"),
    ]
    for name, study in studies.items():
        parts += _section(study, summaries.get(name), card[card["study"] == name], folder)
    parts.append(_table(card.loc[~card["study"].isin(list(studies)), _COLUMNS], "Claims without a study"))
    for name, study in further.items():
        if name in summaries:
            parts += _section(study, summaries[name], card[:0], folder)
    return "\n".join(parts) + "\n</html>\n"
