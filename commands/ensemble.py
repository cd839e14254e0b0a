from typing import Any

import click

import pgmech
from pgmech.analyses.ensemble.options import REPLICA_SETTINGS, EnsembleOptions
from pgmech.commands.options import check_together, flags, training_flags
from pgmech.commands.session import Session, with_session
from pgmech.errors import PgmechError
from pgmech.files import user_path
from pgmech.text import counted


@click.command("ensemble")
@flags(EnsembleOptions)
@training_flags(REPLICA_SETTINGS)
@with_session
def command(session: Session, **options: Any) -> None:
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
