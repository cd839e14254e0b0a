import click

import pgmech
from pgmech.analyses.ui.options import UiOptions
from pgmech.commands.options import flags, given
from pgmech.commands.session import Session, with_session


@click.command("ui")
@flags(UiOptions)
@with_session
def command(session: Session, port: int | None) -> None:
    """Browse the store in the MLflow UI, on this machine only."""
    from pgmech.analyses.ui.call import ui

    def ready(url: str, links: dict[str, str], ssh: str | None) -> None:
        notes = [f"{title}:\n  {link}" for title, link in links.items()]
        session.emit(
            pgmech.Report(f"The MLflow UI is at {url}", {"url": url, "links": links, "ssh": ssh}, notes=notes)
        )
        if ssh and not session.json:
            click.echo(f"\nThis is a remote machine. To open those links, run on your own:\n  {ssh}")

    ui(ready, **given({"port": port}), **session.location)
