"""What a probe of many checkpoints says in words. It describes them, and leaves tests to `contrast`."""

from collections.abc import Sequence

import pandas as pd

from pgmech.results.wording import MOST_FINDINGS
from pgmech.text import counted


def sweep_findings(table: pd.DataFrame, scalars: Sequence[str], n_runs: int) -> list[str]:
    """A sentence for each of the `scalars`, from a row for each checkpoint."""
    found = [] if scalars else ["No single number has a value. --full says why."]
    for name in scalars:
        known = table[table[name].notna()]
        values, count = known[name].astype(float), counted(len(known), "checkpoint")
        if values.min() == values.max():
            found.append(f"{name} is {values.min():.4g} at {count}.")
        elif n_runs == 1:
            low, high = (known["epoch"].iloc[int(row)] for row in (values.argmin(), values.argmax()))
            found.append(
                f"{name} ranges from {values.min():.4g} (epoch {low:g}) to {values.max():.4g} "
                f"(epoch {high:g}) over {count}."
            )
        else:
            found.append(
                f"{name} has the median {values.median():.4g}, and ranges from {values.min():.4g} to "
                f"{values.max():.4g} over {count}."
            )
    closing = []
    if "converged" in table and not table["converged"].all():
        closing.append(
            f"At {counted(int((~table['converged']).sum()), 'checkpoint')} the solver did not converge."
        )
    elif n_runs > 1:
        closing.append(f"These pool {n_runs} runs, without any test. `pgmech contrast` gives intervals.")
    return [*found[: MOST_FINDINGS - len(closing)], *closing]
