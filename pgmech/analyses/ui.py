"""The MLflow UI on a store."""

import getpass
import logging
import os
import shlex
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from pgmech.analyses.options.store import UiOptions
from pgmech.analyses.upkeep import tidy
from pgmech.context import own_context
from pgmech.errors import StoreError
from pgmech.store import server, template
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.mirror.show import show_replicas, upkeep
from pgmech.store.replicas import all_replicas
from pgmech.text import counted

log = logging.getLogger("pgmech")

_PAUSE_SECONDS = 5  # Between two looks at the store, at the least.
_DRAWN_TOGETHER = 100  # Runs. The store is listed once for each such batch.
_IDLE_FACTOR = 20  # A pause lasts this many times as long as the look before it took.


def _links(store: Store, root: str) -> dict[str, str]:
    views = (template.view_links(kind, experiment) for kind, experiment in store.experiments.items())
    return {title: root + path for links in views for title, path in links.items()}


def tunnel_command(port: int) -> str | None:
    """What to run on one's own machine to reach this port, if this is a remote one."""
    connection, user = os.environ.get("SSH_CONNECTION", "").split(), getpass.getuser()
    forward = ["ssh", "-N", "-L", f"{port}:{server.HOST}:{port}"]
    if login := os.environ.get("SLURM_SUBMIT_HOST"):  # A job's node is reached through the login node.
        jump = ["-J", f"{user}@{login}"] if login != socket.gethostname() else []
        return shlex.join([*forward, *jump, f"{user}@{socket.gethostname()}"])
    if len(connection) == 4:
        _, _, address, ssh_port = connection
        if ssh_port != "22":
            forward += ["-p", ssh_port]
        return shlex.join([*forward, f"{user}@{address}"])
    return None


@own_context()
def ui(
    ready: Callable[[str, dict[str, str], str | None], None],
    *,
    port: int = UiOptions.port,
    store: StoreLike = None,
    project: str | None = None,
) -> None:
    """Serve the UI until interrupted. `ready` gets its address, links and `tunnel_command` once it answers.

    A store that is a tracking server has a UI already, so only `ready` is called.
    """
    opened = _showing_all(open_store(store, project))
    with upkeep(opened):
        opened.add_views()
    if opened.location.is_server:
        tidy(opened)
        ready(opened.location.address, _links(opened, opened.location.address), None)
        _draw_missing(opened, lambda: True)
        return
    chosen = server.free_port(port)
    if port and chosen != port:
        log.info("Port %d is busy; using %d.", port, chosen)
    log.info("Starting the MLflow UI on %s. Ctrl-C stops it.", opened.location)
    tidy(opened)
    with server.serve(opened.location, chosen) as process:
        root = f"http://{server.HOST}:{chosen}"
        ready(root, _links(opened, root), tunnel_command(chosen))
        _draw_missing(opened, lambda: process.poll() is None)
        _follow_edits(opened, process)


def _showing_all(store: Store) -> Store:
    """Whoever starts the UI wants to see the runs, whatever PGMECH_MIRROR says."""
    store.mirror = "all"
    return store


def _draw_missing(store: Store, is_serving: Callable[[], bool]) -> None:
    """Draw the figures of the runs that were saved without any, the newest first."""
    undrawn = [one for one in reversed(all_replicas(store)) if one.awaits_figures]
    if undrawn:
        log.info("Drawing the figures of %s, which the UI still lacks.", counted(len(undrawn), "run"))
    for start in range(0, len(undrawn), _DRAWN_TOGETHER):
        if is_serving():
            show_replicas(store, undrawn[start : start + _DRAWN_TOGETHER])


def _follow_edits(store: Store, process: subprocess.Popen[bytes]) -> None:
    """Until the server ends, let retreats follow the replicas that are deleted or renamed in it."""
    pause, seen, file = float(_PAUSE_SECONDS), None, store.location.database
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(pause)
            return
        start = time.monotonic()
        with suppress(StoreError, OSError):  # The UI itself will say what is wrong with the store.
            modified = file.stat().st_mtime_ns if file else None
            if modified is None or modified != seen:
                seen = modified
                tidy(_showing_all(Store(store.location.uri, store.location.project)))
        pause = max(_PAUSE_SECONDS, _IDLE_FACTOR * (time.monotonic() - start))
