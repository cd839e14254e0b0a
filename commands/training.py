"""The commands that train one replica, and that list and time what can be trained."""

from typing import Any

import click

import pgmech
from pgmech.analyses.options.training import BenchOptions, TrainOptions
from pgmech.commands.options import check_together, flags, training_flags
from pgmech.commands.session import Session, given, with_session
from pgmech.settings import TRAINING_OPTIONS


@click.command
@flags(TrainOptions)
@training_flags(TRAINING_OPTIONS)
@with_session
def train(session: Session, **options: Any) -> None:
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


@click.command
@with_session
def tasks(session: Session) -> None:
    """List the tasks, with their options."""
    from pgmech.analyses.registered import listing

    session.emit(listing("task"))


@click.command
@with_session
def models(session: Session) -> None:
    """List the models, with their options."""
    from pgmech.analyses.registered import listing

    session.emit(listing("model"))


@click.command
@flags(BenchOptions)
@with_session
def bench(session: Session, **options: Any) -> None:
    """Time our engines beside stock PyTorch.

    It takes about a minute, and needs no store. The kinds of work:

    \b
      epoch      an epoch at (12,1280), with its evaluation
      long       an update at L=20
      memorized  an update at (24,64), after 2000 updates
      decoder    an update of the surface code's default network
      hessian    the Hessian probe against the plain method and curvlinops (two minutes more)
    """
    with session.progress("Timing") as progress:
        result = pgmech.bench(progress=progress, **given(options))
    session.emit(result.report)
