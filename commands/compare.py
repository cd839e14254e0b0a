from typing import Any

import click

import pgmech
from pgmech.analyses.compare.options import CompareOptions
from pgmech.commands.options import flags, given
from pgmech.commands.session import Session, with_session


@click.command("compare")
@click.argument("ensembles", metavar="ENSEMBLE...", nargs=-1, required=True)
@flags(CompareOptions)
@with_session
def command(session: Session, ensembles: tuple[str, ...], **options: Any) -> None:
    """Compare arms, cells or ensembles by how often they retreat.

    The measure is retreats per update at risk, against a baseline. Replicas of one seed are a pair.
    """
    session.emit(pgmech.compare(*ensembles, **session.location, **given(options)).report)
