from typing import Any

import click

import pgmech
from pgmech.analyses.bench.options import BenchOptions
from pgmech.commands.options import flags, given
from pgmech.commands.session import Session, with_session


@click.command("bench")
@flags(BenchOptions)
@with_session
def command(session: Session, **options: Any) -> None:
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
