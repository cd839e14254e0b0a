from typing import Any

import click

import pgmech
from pgmech.analyses.similarity.options import SimilarityOptions
from pgmech.commands.options import flags
from pgmech.commands.session import Session, with_session


@click.command("similarity")
@click.argument("ensemble")
@flags(SimilarityOptions)
@with_session
def command(session: Session, **options: Any) -> None:
    """Measure how alike replicas are inside, layer by layer.

    For example `pgmech similarity main --class recovery,retreat`.
    """
    session.run("similarity", pgmech.similarity, **options)
