"""The paper's numbers that follow from the model and the data alone, and so must match exactly."""

from typing import Any

import numpy as np
import pandas as pd

from pgmech.data import named_inputs, training_set, unseen
from pgmech.observables.memorization import Memorization, memorization
from pgmech.runner.cost import parameters
from pgmech.runner.request import make_request
from pgmech.spec import Spec
from pgmech.studies.lab import Lab, Runs
from pgmech.studies.protocols import LARGE, LONG, MAIN, PROFILED, SMALL, TAIL
from pgmech.studies.study import Findings, Study
from pgmech.studies.values import Value
from pgmech.tasks.prefix_parity import PrefixParity


def _spec(runs: Runs) -> Spec:
    return make_request(**runs.options).spec


def _determined(spec: Spec) -> Memorization:
    """The training set's GF(2) rank and coverage. They need no predictions, so perfect ones stand in."""
    train = training_set(spec)
    return memorization(
        PrefixParity(spec.positions), train, train, np.ones((1, len(train), spec.positions), np.bool_)
    )


def _protocol(runs: Runs) -> dict[str, Any]:
    request = make_request(**runs.options)
    return {"replicas": runs.seeds, "updates": request.budget, "evaluated_on": request.spec.eval_inputs}


def _read(lab: Lab) -> Findings:
    specs = {size: _spec(ensemble.paper) for size, ensemble in (SMALL | LARGE).items()}
    found = {size: _determined(spec) for size, spec in specs.items()}
    numbers = {
        "parameters": parameters(_spec(MAIN.paper)),
        "unseen_1280": len(named_inputs(specs[12, 1280], "heldout")),
        "unseen_64": len(named_inputs(specs[12, 64], "heldout")),
        "full_rank": sum(one.gf2_rank == one.n_bits for one in found.values()),
        **{f"covered_{one.position}": one.covered for one in found[12, 64].coverage},
    }
    sections = {"3.2, 3.3": LONG, "3.4": PROFILED, "3.5": TAIL}
    table_3 = [
        {"L": size[0], "N": size[1], **_protocol(ensemble.paper), "distinct": found[size].n_distinct}
        | {"gf2_rank": found[size].gf2_rank}
        | {"seen": 1 - unseen(specs[size], named_inputs(specs[size], "eval")).mean()}
        for size, ensemble in (SMALL | LARGE).items()
    ]
    tables = {
        "Table 2": pd.DataFrame({"sections": name, **_protocol(one.paper)} for name, one in sections.items()),
        "Table 3, before selection": pd.DataFrame(table_3),
    }
    return Findings({name: Value(number, n=None) for name, number in numbers.items()}, tables=tables)


STUDY = Study("facts", "Tables 2, 3", "The model and the training sets", (), _read)
