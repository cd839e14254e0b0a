import click

import pgmech
from pgmech.analyses.runs.options import RunsOptions
from pgmech.commands.options import flags
from pgmech.commands.session import Session, with_session
from pgmech.text import counted


@click.command("runs")
@flags(RunsOptions)
@with_session
def command(session: Session, ensemble: str | None) -> None:
    """List the replicas' runs, oldest first."""
    from pgmech.results.report import Brief, Report

    table = pgmech.runs(ensemble=ensemble, **session.location)
    short = table.assign(run_id=[run_id[:8] for run_id in table["run_id"]]).drop(columns="seed")
    unfinished = short["status"].str.lower().where(short["status"] != "FINISHED")
    main = short.assign(endpoint_class=unfinished.fillna(short["endpoint_class"])).drop(
        columns=["status", "ensembles"]
    )
    names = {"endpoint_class": "class", "block_acc": "block", "heldout_block_acc": "unseen"}
    notes = [
        "Classes are Table C1's: the class stable reached the rule and never fell. `block` is the block "
        "accuracy, and `unseen` that on the inputs outside the training set."
    ] * bool(len(table))
    brief = Brief({"runs": main.rename(columns=names)}, notes)
    session.emit(Report(counted(len(table), "run"), {"runs": table}, {"runs": short}, brief=brief))
