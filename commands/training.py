"""The commands that train, and that list and time what can be trained."""

from typing import Any

import click

import pgmech
from pgmech.analyses.options.ensembles import REPLICA_SETTINGS, EnsembleOptions
from pgmech.analyses.options.training import BenchOptions, TrainOptions
from pgmech.commands.options import check_together, flags, given, training_flags
from pgmech.commands.session import Session, with_session
from pgmech.errors import PgmechError
from pgmech.files import user_path
from pgmech.settings import TRAINING_OPTIONS
from pgmech.text import counted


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
@flags(EnsembleOptions)
@training_flags(REPLICA_SETTINGS)
@with_session
def ensemble(session: Session, **options: Any) -> None:
    """Train many replicas, and count their endpoint classes.

    Asking again under the same name resumes the ensemble, or extends it by seeds, arms, values or epochs.
    """
    own_data = options["own_data"]
    if options["file"]:
        if (path := user_path(options["file"])).is_file():  # A pipe can be read only once.
            filed, _ = EnsembleOptions(file=path, seeds=options["seeds"]).with_file({})
            own_data = own_data or filed.own_data
    elif not options["vary"]:
        check_together(options)
    session.resumable(options["new"])
    result = session.run("training", pgmech.ensemble, **options)
    if len(result.failures):
        first = result.failures.iloc[0]
        raise PgmechError(
            f"{counted(len(result.failures), 'replica')} failed. Seed {first['seed']}: {first['error']}."
        )
    analyses = ["events", "dynamics"]
    if result.replicas["seed"].nunique() > 1 and not own_data:  # Or else there are no overlaps.
        analyses.append("geometry")
    if len(result.classes.query("`class` == 'never'")) > 1:
        analyses.insert(0, "compare")
    lines = [session.command_line(analysis, result.name) for analysis in analyses]
    session.suggest(*lines, session.command_line("ui"))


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
