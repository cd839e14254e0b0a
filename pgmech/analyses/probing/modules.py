"""A probe of anyone's `nn.Module`. It needs no store, and imports no MLflow."""

import hashlib
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pgmech.analyses.probing.report import Reading
from pgmech.arrays import checked_groups
from pgmech.context import own_context
from pgmech.errors import UsageError
from pgmech.generators import random_streams_kept
from pgmech.probes.modules import Recorded, module_subject
from pgmech.probes.options import ProbeOptions
from pgmech.probes.subject import Loss


@own_context()
def measure_module(
    settings: ProbeOptions,
    module: nn.Module,
    inputs: Any,
    labels: Any,
    loss: Loss | None = None,
    *,
    recorded: Recorded | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    groups: Any = None,
    device: str = "cpu",
) -> Reading:
    """Run a probe on a copy of `module`, into which any `recorded` weights are loaded.

    The result's notes say how the module and the labels were read.
    """
    if optimizer is not None and not settings.needs_optimizer:
        raise UsageError(f"The {settings.kind} probe takes no `optimizer`. Only sharpness does.")
    with random_streams_kept():  # A module may draw random numbers whether or not its outputs show it.
        subject, notes = module_subject(
            module, inputs, labels, loss, recorded=recorded, optimizer=optimizer, device=device
        )
        if groups is not None:
            subject = replace(subject, groups={"groups": checked_groups(groups, len(subject.inputs))})
        result = settings.measure(subject)
    digest = hashlib.sha256()
    for value in (*subject.model.parameters(), *subject.model.buffers()):
        held = value.detach()
        held = held if held.layout == torch.strided else held.to_sparse(layout=torch.sparse_coo)._values()
        digest.update(held.resolve_conj().cpu().numpy().tobytes())
    result = replace(result, notes=[*result.notes, *notes])
    return Reading(type(subject.model).__name__, "given", digest.hexdigest()[:32], result, reused=False)
