from typing import Any

import click

import pgmech
from pgmech.analyses.delete.options import DeleteOptions
from pgmech.commands.options import flags
from pgmech.commands.session import Session, with_session


@click.command("delete")
@click.argument("name", metavar="ENSEMBLE|RUN")
@flags(DeleteOptions)
@with_session
def command(session: Session, **options: Any) -> None:
    """Remove an ensemble or a run, and free the disk.

    Its events go with it. Runs that another ensemble or a branch needs stay. This can't be undone.
    """
    session.when_stopped = "If it had begun to delete, the same command finishes that."
    session.run("deleting", pgmech.delete, **options)
