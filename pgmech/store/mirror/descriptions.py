"""A run's description in the MLflow UI: Markdown, of which pgmech owns one part and the user the rest."""

import re
from collections.abc import Iterable
from urllib.parse import quote, urlencode

from mlflow.entities import Run

from pgmech.store.client import fingerprint

NOTE_TAG = "mlflow.note.content"
LONGEST = 8000  # MLflow cuts a tag off here.
_MOST_LINKS = 12

# The UI shows neither comment. The first holds a hash of the text, by which an edit to it is noticed.
_OURS = re.compile(r"<!-- pgmech (\w+) -->\n\n(.*?)\n\n<!-- end -->", re.DOTALL)
_OF_FORMAT_1 = re.compile(
    r"Retreat \d+ of \[this replica\]\(\S+\)\.|Branches from \[its parent\]\(\S+\) at epoch [\d.e+]+\."
)
_MARKUP = re.compile(r"[&<*`~\\\n]|\](?=[(\[:])|(?<!\w)_|_(?!\w)|^[#>+=-]|:(?=\S)|@|(?<=www)\.")


def plain(text: str) -> str:
    """A user's text, kept from being read as Markdown or HTML.

    >>> plain("χ_SG = 0.1 [0.0, 0.2] in <b>*x*")
    'χ_SG = 0.1 [0.0, 0.2] in &#60;b>&#42;x&#42;'
    """
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)


def link(text: str, address: str) -> str:
    return f"[{plain(text).replace('[', '&#91;').replace(']', '&#93;')}]({address})"


def page_of(run: Run, artifact: str = "") -> str:
    """The address of a run's page within the UI, or of one of its files there."""
    page = f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    return f"{page}{f'/artifacts/{quote(artifact)}' * bool(artifact)}?workflowType=machine_learning"


def image(run: Run, artifact: str, version: str = "") -> str:
    """A run's PNG file. A browser fetches it anew once `version` changes."""
    return f"![](get-artifact?{urlencode({'path': artifact, 'run_uuid': run.info.run_id, 'v': version})})"


def listing(title: str, links: Iterable[str]) -> str:
    """A line of links, or nothing if there are none. Of too many, the last are left out."""
    links = list(links)
    more = [f"and {len(links) - _MOST_LINKS:,} more"] if len(links) > _MOST_LINKS else []
    return f"**{title}:** {', '.join(links[:_MOST_LINKS] + more)}" if links else ""


def is_described(run: Run) -> bool:
    return bool(_OURS.search(run.data.tags.get(NOTE_TAG, "")))


def users_part(description: str) -> str:
    """What a user wrote: the text around our part, and that part too if they wrote within it."""
    text = _OURS.sub(lambda found: "" if found[1] == fingerprint(found[2])[:8] else found[2], description)
    return text.strip() if _OURS.search(description) else _OF_FORMAT_1.sub("", text).strip()


def description_tags(old: str, paragraphs: Iterable[str]) -> dict[str, str]:
    """The tag that puts `paragraphs` in place of our part of the description `old`.

    What a user wrote around that part stays. If they wrote within it, nothing changes.
    """
    text = "\n\n".join(filter(None, paragraphs))
    ours = f"<!-- pgmech {fingerprint(text)[:8]} -->\n\n{text}\n\n<!-- end -->"
    if found := _OURS.search(old):
        if found[1] != fingerprint(found[2])[:8]:
            return {}
        new = old[: found.start()] + ours + old[found.end() :]
    else:
        new = "\n\n".join(filter(None, [_OF_FORMAT_1.sub("", old).strip(), ours]))
    return {NOTE_TAG: new} if new != old and len(new) <= LONGEST else {}
