import click

from pgmech.commands.session import Session, with_session


@click.command("tasks")
@with_session
def command(session: Session) -> None:
    """List the tasks, with their options."""
    from pgmech.analyses.registered.call import listing

    session.emit(listing("task"))
