from typing import Any

import click

import pgmech
from pgmech.analyses.train.options import TrainOptions
from pgmech.commands.options import check_together, flags, training_flags
from pgmech.commands.session import Session, with_session
from pgmech.settings import TRAINING_OPTIONS


@click.command("train")
@flags(TrainOptions)
@training_flags(TRAINING_OPTIONS)
@with_session
def command(session: Session, **options: Any) -> None:
    """Train one replica; the defaults are the paper's.

    Asking again reuses the run, resumes it if it was stopped, and extends it if the budget is larger.
    """
    check_together(options)
    session.resumable(options["new"])
    result = session.run("training", pgmech.train, **options)
    run = result.run_id[:8]
    probe = session.command_line("probe", "hessian", run, options=["--epoch", f"{result.epochs:.15g}"])
    zoom = [session.command_line("zoom", f"{run}:{number}") for number in result.events["number"][:1]]
    session.suggest(probe, *zoom, session.command_line("ui"))
