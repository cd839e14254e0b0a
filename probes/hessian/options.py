"""The options of the hessian probe."""

from dataclasses import dataclass

from pgmech.options import option, whole, word
from pgmech.probes.options import ProbeOptions, restarts_option, seed_option, tol_option


@dataclass(frozen=True)
class HessianOptions(ProbeOptions, kind="hessian"):
    """The ends of the Hessian's spectrum, and on request its trace (App. A.1)."""

    quick = False

    top: int = option(1, whole(1, 100), "How many of the largest eigenvalues to find.")
    trace: int = option(0, whole(0, 10**5), "Random vectors for the trace, one product each; 0 skips it.")
    tol: float = tol_option()
    restarts: int = restarts_option(30)
    precision: str = option("model", word("model", "float64"), "Precision of the products.")
    seed: int = seed_option("the start vector and the trace's vectors")
