"""pgmech: how neural networks learn, lose and regain a rule. See docs/python.md.

The functions' examples use a store with this ensemble, which trains in seconds and has many retreats:

>>> import pgmech
>>> data = {"length": 5, "train_size": 24, "batch_size": 4, "eval_inputs": "all"}
>>> optimizer = {"lr": 0.007, "beta1": 0.5, "beta2": 0.9, "weight_decay": 0.5}
>>> len(pgmech.ensemble("0-7", name="small", depth=2, epochs=60, **data, **optimizer).replicas)
8
"""

from importlib import import_module
from typing import Any

from pgmech.context import own_context
from pgmech.moved import keep_old_paths

__version__ = "0.1.0"

# The public API. Each name is imported on first use, since torch and MLflow take seconds.
_EXPORTS = {
    "PgmechError": "pgmech.errors",
    "Report": "pgmech.results.report",
    "Spec": "pgmech.spec",
    "Task": "pgmech.tasks.task",
    "UsageError": "pgmech.errors",
    "bench": "pgmech.analyses.bench.call",
    "branch": "pgmech.analyses.branch.call",
    "compare": "pgmech.analyses.compare.call",
    "copy": "pgmech.analyses.copy.call",
    "delete": "pgmech.analyses.delete.call",
    "dynamics": "pgmech.analyses.dynamics.call",
    "contrast": "pgmech.analyses.contrast.call",
    "crossover": "pgmech.analyses.crossover.call",
    "ensemble": "pgmech.analyses.ensemble.call",
    "ensembles": "pgmech.analyses.ensembles.call",
    "events": "pgmech.analyses.events.call",
    "export": "pgmech.analyses.export.call",
    "geometry": "pgmech.analyses.geometry.call",
    "load_model": "pgmech.analyses.export.call",
    "probe": "pgmech.analyses.probing.call",
    "record": "pgmech.analyses.record.call",
    "register_model": "pgmech.plugins.registry",
    "register_probe": "pgmech.analyses.probing.registering",
    "register_task": "pgmech.tasks.task",
    "registered": "pgmech.analyses.registered.call",
    "reproduce": "pgmech.studies.call",
    "runs": "pgmech.analyses.runs.call",
    "show": "pgmech.analyses.runs.call",
    "similarity": "pgmech.analyses.similarity.call",
    "train": "pgmech.analyses.train.call",
    "zoom": "pgmech.analyses.zoom.call",
}
__all__ = sorted(_EXPORTS)

keep_old_paths()


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'pgmech' has no attribute {name!r}")
    with own_context():  # Importing matplotlib reads the caller's MPLBACKEND.
        return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
