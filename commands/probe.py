from dataclasses import replace
from typing import Any

import click

import pgmech
from pgmech.analyses.probing.options import NAMED_INPUTS, ProbingOptions
from pgmech.commands.options import flags, setting_flags
from pgmech.commands.session import Session, shared_options, with_session
from pgmech.probes.kinds import FILE_SETTINGS, KINDS
from pgmech.probes.options import ProbeOptions

WHEN_STOPPED = "Finished results are stored, and the same command carries on."


@click.group("probe")
@shared_options
def command() -> None:
    """Look inside a run, an ensemble or a weights file.

    For example `pgmech probe hessian seed-7 --epoch 150`.
    """


def _add(kind: type[ProbeOptions]) -> None:
    short, long = kind.inputs
    default = short if short == long else f"{short}; above length 21, {long}"

    @command.command(
        kind.kind,
        help=kind.__doc__,
        short_help=kind.__doc__,
        epilog="--key and the options after it describe a weights file. A run records its own.",
    )
    @click.argument("source", metavar="RUN|ENSEMBLE|FILE")
    @flags(kind)
    @flags([replace(NAMED_INPUTS, shown=default), *ProbingOptions.declared().values()])
    @setting_flags(FILE_SETTINGS)
    @with_session
    def run(session: Session, **options: Any) -> None:
        session.when_stopped = WHEN_STOPPED
        session.run(kind.kind, pgmech.probe, kind.kind, **options)


for _kind in KINDS.values():
    _add(_kind)
