"""The descriptions that link the pages of replicas, retreats, ensembles and analyses in the UI to each other.

A description is Markdown, of which pgmech owns one part and the user the rest.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from urllib.parse import quote, urlencode

from mlflow.entities import Run

from pgmech.store import format1, template
from pgmech.store.client import Store, fingerprint
from pgmech.store.ensembles import EXACT_TAG
from pgmech.store.mirror.events import UPDATE_TAG, event_number
from pgmech.store.mirror.figures import HEATMAP
from pgmech.store.mirror.probes import probe_files
from pgmech.store.replica_tags import NOTE_TAG, PARENT_TAG
from pgmech.store.replicas import TRAJECTORY, Replica

# Of an ensemble's run: its class shares in words and as a figure, and a hash of the runs that they count.
SHARES_TAG, SHARES_FIGURE, COUNTED_TAG = "classes", "classes.png", "pgmech.counted"
UNDRAWN = "-undrawn"  # Ends that hash while the figure is missing.
# Of an analysis's run: the ids of the ensembles or replicas that it is about. A retreat is `REPLICA:UPDATE`.
ABOUT_TAG = "pgmech.about"

LONGEST = 8000  # MLflow cuts a tag off here.
_MOST_LINKS = 12

# The UI shows neither comment. The first holds a hash of the text, by which an edit to it is noticed.
_OURS = re.compile(r"<!-- pgmech (\w+) -->\n\n(.*?)\n\n<!-- end -->", re.DOTALL)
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
    if artifact:
        page += f"/artifacts/{quote(artifact)}"
    return f"{page}?workflowType=machine_learning"


def image(run: Run, artifact: str, version: str = "") -> str:
    """A run's PNG file. A browser fetches it anew once `version` changes."""
    return f"![](get-artifact?{urlencode({'path': artifact, 'run_uuid': run.info.run_id, 'v': version})})"


def listing(title: str, links: Iterable[str]) -> str:
    """A line of links, or nothing if there are none. Of too many, the last are left out."""
    links = list(links)
    if len(links) > _MOST_LINKS:
        links[_MOST_LINKS:] = [f"and {len(links) - _MOST_LINKS:,} more"]
    return f"**{title}:** {', '.join(links)}" if links else ""


def is_described(run: Run) -> bool:
    return bool(_OURS.search(run.data.tags.get(NOTE_TAG, "")))


def users_part(description: str) -> str:
    """What a user wrote: the text around our part, and that part too if they wrote within it."""
    text = _OURS.sub(lambda found: "" if found[1] == fingerprint(found[2])[:8] else found[2], description)
    return text.strip() if _OURS.search(description) else format1.users_description(text)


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
        new = "\n\n".join(filter(None, [format1.users_description(old), ours]))
    return {NOTE_TAG: new} if new != old and len(new) <= LONGEST else {}


class Pages:
    """Writes descriptions. Each method gives the tags to set, which are none if the run is up to date."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ensembles = {run.data.tags.get(EXACT_TAG, ""): run for run in store.search("ensembles")}
        self._analyses: dict[str, list[Run]] = defaultdict(list)
        for run in reversed(store.search("analyses")):
            tags = run.data.tags
            for subject in tags.get(ABOUT_TAG, "").split() or format1.subjects_without_ids(tags):
                self._analyses[subject].append(run)

    def _analyses_of(self, run: Run, subject: str) -> str:
        """The newest first. Those of one kind are told apart by their number."""
        found = self._analyses[subject] + self._analyses[run.info.run_name]
        kinds = [one.data.tags.get("analysis", "analysis") for one in found]
        names = [
            f"{kind} {kinds[i:].count(kind)}" if kinds.count(kind) > 1 else kind
            for i, kind in enumerate(kinds)
        ]
        return listing("Analyses", map(link, names, map(page_of, found)))

    def of_replica(self, replica: Replica, events: Sequence[Run], tags: Container[str]) -> dict[str, str]:
        """`tags` holds the key of each ensemble's tag that the run has, or is about to get."""
        run, spec, paragraphs = replica.run, replica.spec, []
        if spec.parent:
            parent = page_of(run).replace(replica.run_id, replica.tags[PARENT_TAG])
            paragraphs.append(
                f"Branches from {link('its parent', parent)} at epoch {spec.epoch(spec.branch_at):g}."
            )
        ensembles = [one for tag, one in self._ensembles.items() if tag in tags]
        paragraphs += [
            listing("Ensembles", (link(one.info.run_name, page_of(one)) for one in ensembles)),
            listing(
                "Retreats",
                (link(_event_words(one), page_of(one)) for one in sorted(events, key=event_number)),
            ),
            self._analyses_of(run, replica.run_id),
            image(run, TRAJECTORY, str(max(replica.endpoints))) if replica.is_drawn else "",
        ]
        return description_tags(run.data.tags.get(NOTE_TAG, ""), paragraphs)

    def of_event(self, event: Run, replica: Replica) -> dict[str, str]:
        files, tags = probe_files(replica, event), event.data.tags
        heatmap = f", and {link('its heatmap', page_of(event, HEATMAP))}" if replica.is_drawn else ""
        paragraphs = [
            f"Retreat {event_number(event)} of {link('this replica', page_of(replica.run))}{heatmap}.",
            self._analyses_of(event, f"{replica.run_id}:{tags.get(UPDATE_TAG)}"),
            listing("Probes", (link(words, page_of(replica.run, path)) for words, path in files.items())),
            image(event, HEATMAP, tags.get("open", "")) if replica.is_drawn else "",
        ]
        return description_tags(tags.get(NOTE_TAG, ""), paragraphs)

    def of_ensemble(self, run: Run) -> dict[str, str]:
        tags = run.data.tags
        paragraphs = [
            plain(tags.get(SHARES_TAG, "")),
            listing("Browse", self._views(run)),
            self._analyses_of(run, run.info.run_id),
        ]
        if tags.get(SHARES_TAG) and not tags.get(COUNTED_TAG, UNDRAWN).endswith(UNDRAWN):
            paragraphs.append(image(run, SHARES_FIGURE, tags[COUNTED_TAG]))
        return description_tags(tags.get(NOTE_TAG, ""), paragraphs)

    def _views(self, run: Run) -> Iterator[str]:
        if EXACT_TAG in run.data.tags:
            only = template.Only(run.info.run_id, run.info.run_name, run.data.tags[EXACT_TAG])
            self._store.add_views(only)
            for kind, experiment in self._store.experiments.items():
                views = template.view_links(kind, experiment, only)
                yield from (link(title, address.removeprefix("/")) for title, address in views.items())


def _event_words(event: Run) -> str:
    epoch = event.data.metrics.get("retreat_epoch")
    return f"retreat {event_number(event)}" + ("" if epoch is None else f" at epoch {epoch:g}")
