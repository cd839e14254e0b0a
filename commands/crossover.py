from typing import Any

import click

import pgmech
from pgmech.analyses.crossover.options import SCAN_SETTINGS, CrossoverOptions
from pgmech.commands.options import flags, training_flags
from pgmech.commands.session import Session, with_session


@click.command("crossover")
@click.argument("ensembles", metavar="[ENSEMBLE]...", nargs=-1)
@flags(CrossoverOptions)
@training_flags(SCAN_SETTINGS)
@with_session
def command(session: Session, ensembles: tuple[str, ...], **options: Any) -> None:
    """Fit the learning probability against the training-set size (Sec. 3.1, App. B).

    With --sizes it trains the scan, under the name ENSEMBLE if one is given. Each run draws its own training
    set and is tested on 1,000 draws; the other settings default to those of `train`.

    Without --sizes it reads ensembles that vary --train-size, and draws them side by side.
    """
    session.resumable()
    session.run("crossover", pgmech.crossover, *ensembles, **options)
