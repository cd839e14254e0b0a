"""The descriptions of replicas, retreats and ensembles, which link their pages in the UI to each other."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from mlflow.entities import Run

from pgmech.store import template
from pgmech.store.client import Store
from pgmech.store.ensembles import EXACT_TAG
from pgmech.store.mirror.analyses import ABOUT_TAG
from pgmech.store.mirror.descriptions import NOTE_TAG, description_tags, image, link, listing, page_of, plain
from pgmech.store.mirror.events import HEATMAP, UPDATE_TAG, event_number
from pgmech.store.mirror.probes import probe_files
from pgmech.store.replica_tags import PARENT_TAG
from pgmech.store.replicas import TRAJECTORY, Replica

# Of an ensemble's run: its class shares in words and as a figure, and a hash of the runs that they count.
SHARES_TAG, SHARES_FIGURE, COUNTED_TAG = "classes", "classes.png", "pgmech.counted"


class Pages:
    """Writes descriptions. Each method gives the tags to set, which are none if the run is up to date."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ensembles = {run.data.tags.get(EXACT_TAG, ""): run for run in store.search("ensembles")}
        self._analyses: dict[str, list[Run]] = defaultdict(list)
        for run in reversed(store.search("analyses")):
            # The first release noted only the name of what an analysis was about.
            for subject in run.data.tags.get(ABOUT_TAG, "").split() or [run.data.tags.get("subject", "")]:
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
            image(run, SHARES_FIGURE, tags[COUNTED_TAG])
            if tags.get(SHARES_TAG) and COUNTED_TAG in tags
            else "",
        ]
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
