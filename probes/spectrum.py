"""Extreme eigenpairs of a symmetric operator by ARPACK, each checked with a fresh product."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from pgmech.probes.objective import Vector

NOT_CONVERGED = "ARPACK did not converge; raise --restarts or --tol"
# Both ends usually stand clear of the bulk and settle within this many products; ARPACK's own choice is 20.
_BASIS = 12


@dataclass(frozen=True)
class Eigenpair:
    """An approximate eigenpair of an operator A.

    Apart from rounding in A, a true eigenvalue lies within `residual`, ‖Av − λv‖, of `value`.
    """

    value: float
    vector: Vector
    residual: float
    converged: bool


@dataclass
class Solver:
    """Finds eigenpairs of a symmetric `operator`, given as a function, and counts the products it takes."""

    operator: Callable[[Vector], Vector]
    size: int
    tol: float
    restarts: int
    seed: int
    n_products: int = 0

    def product(self, vector: Vector) -> Vector:
        self.n_products += 1
        return self.operator(vector)

    def solve(self, count: int, which: str, basis: int = 20) -> list[Eigenpair]:
        """`count` pairs in descending order, or none if ARPACK fails. `which` is as for `eigsh`.

        ARPACK first tests for convergence after `basis` products.
        """
        generator = np.random.default_rng(self.seed)
        try:
            _, vectors = eigsh(
                LinearOperator((self.size, self.size), self.product, dtype=np.float64),
                k=count,
                which=which,
                v0=generator.standard_normal(self.size),
                ncv=min(self.size, max(basis, 2 * count + 1)),
                tol=0.9 * self.tol,  # Its own estimate of a residual leaves out the products' rounding.
                maxiter=self.restarts,
            )
        except ArpackError:
            return []
        return sorted(map(self._checked, vectors.T), key=lambda pair: -pair.value)

    def ends(self, count: int) -> tuple[list[Eigenpair], list[Eigenpair]]:
        """The `count` largest pairs and the smallest one; a list is empty where ARPACK fails."""
        if count > 2:
            return self.solve(count, "LA"), self.solve(1, "SA")
        # One Krylov space serves both ends. Asked for three, ARPACK takes two from the top.
        if both := self.solve(count + 1, "BE", _BASIS):
            return both[:-1], both[-1:]
        # The hard end is the lower one, where a minimum has a cluster of eigenvalues near zero.
        return self.solve(count, "LA", _BASIS), []

    def lowest_with_null_space(self, found: Eigenpair, largest: float) -> list[Eigenpair]:
        """The lowest pair, given a positive one that `solve` took for it; or none if ARPACK fails.

        ARPACK starts within the operator's range, and so misses an eigenvalue that is exactly zero, such as
        that of an unused weight. Adding `largest` to every eigenvalue leaves none at zero.
        """
        shifted = replace(self, operator=lambda vector: self.product(vector) + largest * vector)
        shifted.tol *= found.value / (found.value + largest)
        pairs = [self._checked(pair.vector) for pair in shifted.solve(1, "SA")]
        return [pair if pair.value < found.value - found.residual else found for pair in pairs]

    def diagonal_samples(self, known: list[Eigenpair], count: int) -> Iterator[Vector]:
        """Hutchinson's estimates of the operator's diagonal, one product each.

        The `known` pairs cause most of the variance, so their part is taken out of each sample and added back
        exactly. That is unbiased however accurate they are.
        """
        generator = np.random.default_rng([self.seed, 1])
        for _ in range(count):
            signs = generator.choice([-1.0, 1.0], self.size)
            diagonal = signs * self.product(signs)
            for pair in known:
                diagonal += pair.value * pair.vector * (pair.vector - signs * (signs @ pair.vector))
            yield diagonal

    def _checked(self, vector: Vector) -> Eigenpair:
        image = self.product(vector)
        value = float(vector @ image)  # The Rayleigh quotient of Eq. 35.
        residual = float(np.linalg.norm(image - value * vector))
        return Eigenpair(value, vector, residual, residual <= self.tol * abs(value))
