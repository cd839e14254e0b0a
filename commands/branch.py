from typing import Any

import click

import pgmech
from pgmech.analyses.branch.options import CHANGES, BranchOptions
from pgmech.commands.options import flags
from pgmech.commands.session import Session, with_session
from pgmech.errors import PgmechError


@click.command("branch")
@click.argument("run", metavar="RUN|ENSEMBLE")
@flags(BranchOptions)
@flags(CHANGES.values())
@with_session
def command(session: Session, **options: Any) -> None:
    """Continue a run from a checkpoint under other settings, and count retreats.

    A setting that is not given stays as the run has it. With none, the branch equals the run bit for bit. For
    an ensemble, each replica is branched at its own epoch, and the rates are pooled over seeds.
    """
    session.resumable(options["new"])
    result = session.run("branching", pgmech.branch, **options)
    failed = result.branches.dropna(subset="error")
    if len(failed):
        first = failed.iloc[0]
        raise PgmechError(
            f"{len(failed)} of {len(result.branches)} branches failed. {first['name']}: {first['error']}."
        )
