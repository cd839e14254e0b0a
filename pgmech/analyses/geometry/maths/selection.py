"""Which replicas and inputs enter a set."""

import numpy as np

from pgmech.analyses.geometry.maths.replicas import Replicas
from pgmech.analyses.options.predictions import MAX_OUTPUTS, MAX_REPLICAS
from pgmech.observables.classes import class_label
from pgmech.stats.estimate import Indices, Mask, Undefined
from pgmech.thresholds import Thresholds


class EmptyClass(Undefined):
    """No replica is in the class that was asked for."""


def select(replicas: Replicas, name: str, thresholds: Thresholds) -> Indices:
    """The indices of the replicas in the class `name`. Raises `Undefined` for none, or for too many."""
    history = replicas.history
    if name == "all":
        chosen = np.arange(len(replicas.seeds))
    elif history is None:
        raise Undefined(f"the class {name} needs `block_acc` [replica, epoch]; add it, or leave --class out")
    else:
        chosen = np.flatnonzero(history.members(name, thresholds))
        if not len(chosen):
            counts = ", ".join(f"{count} {other}" for other, count in history.counts(thresholds).items())
            if name == "memorization" and history.train_acc is not None:
                counts += f"; {(history.train_acc == 1).sum()} fit the training set"
            raise EmptyClass(
                f"no replica is in the class {class_label(name)} at epoch {history.epochs[-1]:g} with "
                f"thresholds {thresholds.reach:g} and {thresholds.fall:g} of {thresholds.curve_name} "
                f"(Table C1's classes have {counts})"
            )
    if len(chosen) > MAX_REPLICAS:
        raise Undefined(f"{len(chosen):,} replicas are past the limit of {MAX_REPLICAS:,}; give fewer")
    each = replicas.n_classes if replicas.n_classes > 2 and replicas.form != "predictions" else 1
    size = len(chosen) * replicas.labels.size * each
    if size > MAX_OUTPUTS:
        raise Undefined(
            f"{size:,} outputs are past the limit of {MAX_OUTPUTS:,}; use fewer inputs or replicas"
        )
    return chosen


def unseen_inputs(replicas: Replicas) -> Mask:
    if replicas.unseen is None:
        raise Undefined("the training inputs are not known; add `unseen` [input] or `train_inputs`")
    if not replicas.unseen.any():
        raise Undefined("every one of these inputs is in the training set")
    return replicas.unseen
