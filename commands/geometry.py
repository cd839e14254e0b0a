from typing import Any

import click

import pgmech
from pgmech.analyses.geometry.options import FILE_FLAGS, GeometryOptions
from pgmech.commands.options import flags
from pgmech.commands.session import Session, with_session


@click.command("geometry")
@click.argument("subjects", metavar="ENSEMBLE|FILE...", nargs=-1, required=True)
@flags(FILE_FLAGS)
@flags(GeometryOptions)
@with_session
def command(session: Session, subjects: tuple[str, ...], **options: Any) -> None:
    """Measure how a set of replicas fragments (Sec. 4, App. C).

    FILE is an .npz or .mat with `labels` [input] and `logits` or `probabilities` [replica, input, class] or
    `predictions` [replica, input]; a long table with the columns seed, input, label and prediction; or a file
    or folder of the paper's release. With `truth` (bits or spins) in place of `labels`, each position has
    one output: the logit or the probability of bit 1, which is spin −1.

    With --labels, each FILE holds one seed's outputs (.npy, .npz, .csv, .tsv, .pt, .safetensors), or is a
    folder of such files.

    Several ensembles, files or classes, and the cells of a sweep, are compared side by side.
    """
    session.run("geometry", pgmech.geometry, *subjects, **options)
