"""A probe of a run, an ensemble, a weights file or a module.

Each is imported when it is needed, since a stored result needs no torch, and a module no MLflow.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgmech.analyses.options import Assignments, Words
from pgmech.analyses.options.probing import NAMED_INPUTS, ProbingOptions
from pgmech.analyses.probing.report import ProbeResult, single_report
from pgmech.epochs import Epochs
from pgmech.errors import UsageError
from pgmech.files import PathLike, user_path
from pgmech.options import as_name, flag
from pgmech.probes.kinds import FILE_SETTINGS, every_setting, probe_options
from pgmech.progress import Progress, as_progress
from pgmech.public import public

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

    from pgmech.probes.options import ProbeOptions
    from pgmech.probes.subject import Loss
    from pgmech.store.client import StoreLike

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")


@public(ProbingOptions, settings=every_setting())
def probe(
    kind: str,
    source: str | os.PathLike[str] | Module,
    epoch: Epochs | None = None,
    *,
    reach: float | None = None,
    fall: float | None = None,
    where: Assignments | None = None,
    by: Words = (),
    device: str = "cpu",
    jobs: int | None = None,
    scheduler: str | None = None,
    out: PathLike | None = None,
    key: str | None = None,
    model: Module | None = None,
    inputs: Any = None,
    labels: Any = None,
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
    groups: Any = None,
    store: StoreLike = None,
    project: str | None = None,
    progress: bool | Progress = True,
    **settings: Any,
) -> ProbeResult:
    """Look inside a network: a checkpoint, several epochs of a run, an ensemble, or any torch module.

    Arguments:
        kind: `gradient`, `hessian`, `sharpness`, `ablation`, `walsh`, `attribution`, `lens`, `errors`, or
            yours.
        source: A run, an ensemble, the path of a weights file, or an `nn.Module`, which is left as it is.
        model: For a recorded run or ensemble: your module, into a copy of which its weights are loaded.
        inputs: `heldout`, `train`, `eval`, `all` or `draws:N:SEED`; each kind has its default. For a module,
            an array or tensor with a row for each input.
        labels: For a module: classes, `[input]` or `[input, position]`.
        loss: For a module, in place of cross-entropy: `loss(outputs, labels)` gives a tensor, either one
            number or numbers to average.
        optimizer: For `sharpness` of a module: its SGD, Adam or AdamW.
        groups: For `errors` of a module: a name or a number for each input.

    Example:
        >>> run = pgmech.runs()["run_id"][0]
        >>> hessian = pgmech.probe("hessian", run, 20, inputs="all", top=2).result
        >>> len(hessian.top_eigenvalues), hessian.lambda_min < hessian.lambda_max
        (2, True)
        >>> import torch
        >>> x, y = torch.eye(4), torch.tensor([0, 1, 2, 1])
        >>> pgmech.probe("gradient", torch.nn.Linear(4, 3), inputs=x, labels=y).result.layer
        ['weight', 'bias']
    """
    options = ProbingOptions.among(locals())
    progress = as_progress(progress)
    about_file = {name: settings.pop(name) for name in FILE_SETTINGS if name in settings}
    own = probe_options(as_name("kind", kind).lower(), settings)
    of_file = [*about_file, *(["key"] if options.key is not None else [])]
    of_module = {"labels": labels, "loss": loss, "optimizer": optimizer, "groups": groups}
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        if model is not None:
            raise UsageError("`model` goes with a recorded run, and the source is a module already.")
        if of_file:
            raise UsageError(f"`{of_file[0]}` describes a weights file, and this is a module.")
        return _probe_module(own, source, options, inputs=inputs, **of_module)

    name = as_name("source", source)
    if optimizer is not None:
        raise UsageError(f"`optimizer` goes with a module, and {name} is none.")
    if model is None and (stray := [key for key, value in of_module.items() if value is not None]):
        raise UsageError(f"`{stray[0]}` goes with a module, or with `model` for a recorded run.")

    from pgmech.analyses.probing.recorded import OwnModel
    from pgmech.analyses.probing.sweep import Prober

    arrays = model is not None and not isinstance(inputs, str)
    named, given = (
        NAMED_INPUTS.check(None if arrays else inputs),
        OwnModel(model, inputs if arrays else None, labels, loss, groups),
    )
    prober = Prober(own, named, options.device, options.jobs, options.scheduler, progress, given)
    if _is_file(name, path := user_path(name), store, project):
        from pgmech.analyses.probing.files import probe_file

        if model is not None:
            raise UsageError("`model` goes with a recorded run. Load the file into it, and probe the module.")
        _require_one_checkpoint("A weights file", options)
        return probe_file(prober, path, about_file, options, store, project)
    if of_file:
        raise UsageError(f"{flag(of_file[0])} describes a weights file. A run records its own.")

    from pgmech.analyses.probing.runs import probe_stored
    from pgmech.store.client import open_store

    return probe_stored(prober, open_store(store, project), name, options)


def _is_file(name: str, path: Path, store: StoreLike, project: str | None) -> bool:
    """A name that ends as a weights file's does is one even if that is missing, unless the store has it."""
    if os.path.isfile(path):  # noqa: PTH113
        return bool(path.suffix or os.sep in name)
    if path.suffix.lower() not in _SUFFIXES:
        return False
    from pgmech.analyses.selection import is_ensemble
    from pgmech.store.client import open_store

    try:
        is_ensemble(open_store(store, project), name)
    except UsageError:
        return True
    return False


def _require_one_checkpoint(source: str, options: ProbingOptions) -> None:
    if options.epoch is not None or options.where or options.by:
        raise UsageError(f"{source} is one checkpoint, so --epoch, --where and --by do not apply.")


def _probe_module(settings: ProbeOptions, module: Any, options: ProbingOptions, **given: Any) -> ProbeResult:
    from pgmech.analyses.probing.modules import measure_module

    _require_one_checkpoint("A module", options)
    reading = measure_module(settings, module, **given, device=options.device)
    report = single_report(settings, reading, [])
    if options.out is not None:
        report.write(options.out)
    return ProbeResult(settings, (reading,), report)
