from typing import Any

import click

import pgmech
from pgmech.analyses.dynamics.options import DynamicsOptions
from pgmech.commands.options import flags
from pgmech.commands.session import Session, with_session


@click.command("dynamics")
@click.argument("ensemble")
@flags(DynamicsOptions)
@with_session
def command(session: Session, **options: Any) -> None:
    """Follow an ensemble through its crossings and retreats.

    Gives the tables and figures of Secs. 3.2 to 3.4, q_cross and χ_SG over time, and two-time overlaps.
    """
    session.run("dynamics", pgmech.dynamics, preview=session.preview, **options)
