"""Brings all that the MLflow UI shows of a store up to date."""

from pgmech.analyses.classes import post_shares
from pgmech.analyses.rejudging import rejudge
from pgmech.store.client import Store
from pgmech.store.mirror.show import restore_lost_retreats, show_store, upkeep
from pgmech.store.replicas import all_replicas, current_runs


def tidy(store: Store) -> None:
    """It draws no figure of a run that was saved without any: there may be thousands."""
    if store.mirror == "off":
        return
    with store.one_listing():
        with upkeep(store):
            rejudge(current_runs(all_replicas(store)))
            store.drop_views({run.info.run_id for run in store.search("ensembles")})
        restore_lost_retreats(store)
        show_store(store)
        post_shares(store, store.search("ensembles"))
