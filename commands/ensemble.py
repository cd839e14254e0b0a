from typing import Any

import click

import pgmech
from pgmech.analyses.ensemble.options import REPLICA_SETTINGS, EnsembleOptions
from pgmech.commands.options import check_together, flags, training_flags
from pgmech.commands.session import Session, with_session
from pgmech.errors import PgmechError
from pgmech.text import counted


@click.command("ensemble")
@flags(EnsembleOptions)
@training_flags(REPLICA_SETTINGS)
@with_session
def command(session: Session, **options: Any) -> None:
    """Train many replicas, and count their endpoint classes.

    Asking again under the same name resumes the ensemble, or extends it by seeds, values or epochs.
    """
    if not options["vary"]:
        check_together(options)
    session.resumable(options["new"])
    result = session.run("training", pgmech.ensemble, **options)
    if len(result.failures):
        first = result.failures.iloc[0]
        raise PgmechError(
            f"{counted(len(result.failures), 'replica')} failed. Seed {first['seed']}: {first['error']}."
        )
    session.suggest(["events", result.name], ["dynamics", result.name], ["geometry", result.name], ["ui"])
