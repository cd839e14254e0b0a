import click

from pgmech.commands.session import Session, with_session


@click.command("models")
@with_session
def command(session: Session) -> None:
    """List the models, with their options."""
    from pgmech.analyses.registered.call import listing

    session.emit(listing("model"))
