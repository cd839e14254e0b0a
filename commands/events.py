from typing import Any

import click

import pgmech
from pgmech.analyses.events.options import EventsOptions
from pgmech.commands.options import flags, given
from pgmech.commands.session import Session, with_session


@click.command("events")
@click.argument("subject", metavar="[ENSEMBLE|RUN]", required=False)
@flags(EventsOptions)
@with_session
def command(session: Session, **options: Any) -> None:
    """List retreats, with their durations and rate.

    Without an ensemble or a run, those of the whole store.
    """
    result = pgmech.events(**session.location, **given(options))
    session.emit(result.report)
    if len(result.events):
        first = result.events.iloc[0]
        run, number = first["run_id"][:8], first["number"]
        thresholds = [f"--{name}={options[name]}" for name in ("reach", "fall") if options[name] is not None]
        moments = ["--epoch", f"last-high:{number},retreat:{number}"]
        session.suggest(
            session.command_line("zoom", f"{run}:{number}", options=thresholds),
            session.command_line("probe", "gradient", run, options=[*moments, *thresholds]),
        )
