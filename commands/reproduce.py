from typing import Any

import click

import pgmech
from pgmech.commands.options import flags
from pgmech.commands.session import Session, with_session
from pgmech.errors import PgmechError
from pgmech.studies.options import ReproduceOptions


@click.command("reproduce")
@click.argument("studies", metavar="[STUDY]...", nargs=-1)
@flags(ReproduceOptions)
@with_session
def command(session: Session, studies: tuple[str, ...], **options: Any) -> None:
    """Reproduce the paper, and score each of its claims.

    Runs the named studies, or all of the paper's; --list shows them, and those beyond the paper. Each gets a
    folder in --out with its figures, their data and a summary. report.html and scorecard.csv cover every
    study that --out holds, so the paper can be run in parts.

    The quick scale takes minutes, and shows that everything works. Only the paper's scale gives verdicts.
    """
    session.resumable()
    result = session.run("reproduce", pgmech.reproduce, *studies, **options)
    if result.failures:
        raise PgmechError(" ".join(f"{name} failed: {reason}." for name, reason in result.failures.items()))
