"""Reads `mlruns_template/experiments.toml`, and makes each experiment's tags, saved views and links."""

import json
import re
import tomllib
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

FORMAT = 1
FORMAT_TAG = "pgmech.format"
PROJECT_TAG = "pgmech.project"
_VIEW_TAG = "mlflow.sharedViewState."


class Only(NamedTuple):
    """An ensemble, which has views of its own: the UI ignores a view if the address has a filter too."""

    run_id: str
    name: str
    tag: str  # The key of the tag that its replicas and retreats have.


@cache
def experiments() -> dict[str, Any]:
    text = resources.files("pgmech.mlruns_template").joinpath("experiments.toml").read_text("utf-8")
    return tomllib.loads(text)


def experiment_tags(kind: str, project: str) -> dict[str, str]:
    return {
        FORMAT_TAG: str(FORMAT),
        "mlflow.note.content": experiments()[kind]["description"],
        "mlflow.experimentKind": "custom_model_development",
        **({PROJECT_TAG: project} if project else {}),
        **view_tags(kind),
    }


def view_tags(kind: str, only: Only | None = None) -> dict[str, str]:
    """The experiment's tag for each saved view, of all its runs or of `only` one ensemble's."""
    tags = {}
    for key, view in _views(kind, only).items():
        state = _view_state(view) | ({"searchFilter": f"tags.`{only.tag}` = 'yes'"} if only else {})
        name = f"{view['title']}: {only.name}" if only else view["title"]
        tags[_VIEW_TAG + key] = json.dumps({"name": name, "createdAt": 1, "state": json.dumps(state)})
    return tags


def view_links(kind: str, experiment_id: str, only: Only | None = None) -> dict[str, str]:
    """Each view's address below the UI's root. A bare experiment link would open on the GenAI page."""
    base = f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning"
    links = {}
    for key, view in _views(kind, only).items():
        mode = "" if "columns" in view else "&compareRunsMode=CHART"
        links[view["link"]] = f"{base}&viewStateShareKey={key}{mode}"
    return links


def ensemble_of_view(tag: str) -> str | None:
    """The run id of the ensemble whose saved view an experiment's tag is, if it is one."""
    match = re.fullmatch(rf"{re.escape(_VIEW_TAG)}\w+-of-([0-9a-f]{{32}})", tag)
    return match and match[1]


def _views(kind: str, only: Only | None) -> dict[str, Any]:
    views: dict[str, Any] = experiments()[kind].get("views", {})
    if only is None:
        return views
    return {f"{key}-of-{only.run_id}": view for key, view in views.items() if view.get("each_ensemble")}


def _column(name: str) -> str:
    group, _, key = name.partition(".")
    return f"{group}.`{key}`"


def _view_state(view: dict[str, Any]) -> dict[str, Any]:
    """A saved view in the UI's undocumented format. The browser test checks it with the pinned MLflow."""
    state: dict[str, Any] = {
        "selectedColumns": [_column(name) for name in view.get("columns", [])],
        "runsHiddenMode": "SHOW_ALL",
    }
    if "sort" in view:
        state |= {"orderByKey": _column(view["sort"]), "orderByAsc": False}
    if "columns" in view:
        widths = {_column(name): max(110, 8 * len(name)) for name in view["columns"]}
        state |= {"columnWidths": widths, "columnOrder": list(widths)}
    else:
        kept = {"deleted": False, "isGenerated": False}
        section = {
            "uuid": "curves",
            "name": view["title"],
            "display": True,
            "isReordered": False,
            "columns": 2 if "charts" in view else 1,
            **({"cardHeight": 1200} if "images" in view else {}),
        }
        line = {"type": "LINE", "xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0}
        charts = [line | {"uuid": key, "metricKey": key} for key in view.get("charts", ())]
        if "images" in view:
            charts.append(
                {
                    "type": "IMAGE",
                    "uuid": "images",
                    "imageKeys": view["images"],
                    "step": 0,
                    "showRunParams": False,
                }
            )
        shared = {"metricSectionId": "curves", "runsCountToCompare": 100} | kept
        state |= {
            "isAccordionReordered": True,
            "runListHidden": "images" in view,
            "viewMaximized": "images" in view,
            "compareRunSections": [section | kept],
            "compareRunCharts": [chart | shared for chart in charts],
        }
    return state
