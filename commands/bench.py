from typing import Any

import click

import pgmech
from pgmech.commands.options import given
from pgmech.commands.session import Session, with_session


@click.command("bench")
@click.option(
    "--work",
    multiple=True,
    type=click.Choice(["epoch", "long", "memorized", "hessian"]),
    help="What to time; repeat it for several.  [default: all but hessian]",
)
@click.option("--repeats", type=int, help="Rounds to take the median of.  [default: 5]")
@click.option(
    "--stack", type=int, help="Replicas in the torch engine's stack; 1 skips it.  [default: 4; cuda 256]"
)
@click.option("--threads", type=int, help="Cores for one simd replica; 1 skips that timing.  [default: 2]")
@click.option("--compile", "compiled", is_flag=True, help="Add torch.compile, which takes minutes to start.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Where torch runs.  [default: cpu]")
@with_session
def command(session: Session, **options: Any) -> None:
    """Time our engines beside stock PyTorch.

    It takes about a minute, and needs no store. The kinds of work:

    \b
      epoch      an epoch at (12,1280), with its evaluation
      long       an update at L=20
      memorized  an update at (24,64), after 2000 updates
      hessian    the Hessian probe against the plain method (a minute more)
    """
    with session.progress("Timing") as progress:
        result = pgmech.bench(progress=progress, **given(options))
    session.emit(result.report)
