from typing import Any

import click

import pgmech
from pgmech.commands.options import given, jobs_option, out_option
from pgmech.commands.session import Session, with_session


@click.command("zoom", short_help="Replay one retreat update by update.")
@click.argument("event")
@click.option("--before", type=int, help="Updates to show before the last high evaluation.  [default: 20]")
@click.option("--after", type=int, help="Updates to show after the first low evaluation.  [default: 10]")
@click.option(
    "--sharpness", is_flag=True, help="Also measure preconditioned sharpness, which takes seconds a point."
)
@click.option("--every", type=int, metavar="K", help="With --sharpness: at every K-th update.  [default: 5]")
@jobs_option
@out_option
@with_session
def command(session: Session, **options: Any) -> None:
    """Replay one retreat update by update, and find the layer that carries the damage.

    EVENT is RUN:K, as `pgmech events` lists them, or a run alone for its first retreat.
    """
    with session.progress("replaying") as progress:
        result = pgmech.zoom(store=session.store, progress=progress, **given(options))
    session.emit(result.report)
