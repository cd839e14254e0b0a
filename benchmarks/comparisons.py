"""How often `compare`'s intervals hold the true rate ratio, and how often it raises a false alarm.

Replicas are simulated. Three in four learn, between epochs 30 and 150, and then retreat at a rate of their
own until epoch 150. A retreat lasts 20 epochs on average. The rates follow a gamma distribution. In paired
arms, a seed has the same time of learning and the same share of the mean rate in both.

    python benchmarks/comparisons.py [TRIALS]
"""

import sys
from dataclasses import dataclass
from itertools import product

import numpy as np

from pgmech.stats.by_seed import Events, rate_ratio
from pgmech.stats.intervals import holm

EPOCHS, DURATION, RATE = 150, 20, 0.04


@dataclass(frozen=True)
class World:
    spread: float  # The standard deviation of the replicas' rates, over their mean.
    paired: bool

    def arms(self, factors, shape, rng):
        """For each factor on the rate: the counts and times at risk, `shape` being (trials, seeds)."""

        def replicas():
            start = np.where(rng.random(shape) < 0.75, rng.uniform(30, EPOCHS, shape), EPOCHS)
            return start, rng.gamma(self.spread**-2, self.spread**2, shape)

        shared = replicas()
        for factor in factors:
            time, own = shared if self.paired else replicas()
            counts, exposure = np.zeros((2, *shape))
            while (time < EPOCHS).any():
                wait = rng.exponential(1, shape) / (RATE * factor * own)
                exposure += np.clip(EPOCHS - time, 0, wait)
                counts += time + wait < EPOCHS
                time = time + wait + rng.exponential(DURATION, shape)
            yield counts, exposure

    def trials(self, factors, trials, seeds, rng):
        """Each trial's tests of the later arms against the first."""
        first, *others = self.arms(factors, (trials, seeds), rng)
        for trial in range(trials):
            baseline = Events(first[0][trial], first[1][trial])
            yield [rate_ratio(Events(counts[trial], times[trial]), baseline) for counts, times in others]

    def coverage(self, factor, trials, seeds, rng):
        """The truth is the ratio of the two populations' retreats per time at risk."""
        rates = [counts.sum() / times.sum() for counts, times in self.arms([1, factor], (1, 200_000), rng)]
        truth = rates[1] / rates[0] if factor != 1 else 1
        intervals = [found.ci or (0, None) for [(found, _)] in self.trials([1, factor], trials, seeds, rng)]
        return np.mean([low <= truth <= (high or np.inf) for low, high in intervals])

    def false_alarms(self, arms, trials, seeds, rng):
        """How often any of so many arms differs from an equal baseline, after Holm's adjustment."""
        adjusted = (
            holm([p for _, p in tests]) for tests in self.trials([1] * (arms + 1), trials, seeds, rng)
        )
        return np.mean([any(p is not None and p < 0.05 for p in row) for row in adjusted])


if __name__ == "__main__":
    count, generator = int(sys.argv[1]) if sys.argv[1:] else 4000, np.random.default_rng(0)
    print("seeds spread paired  covers at 1, 0.5, 0.2   false alarms of 1, 7 arms")
    for size, spread, is_paired in product((10, 30, 100), (0.5, 1), (False, True)):
        world = World(spread, is_paired)
        covers = [world.coverage(factor, count, size, generator) for factor in (1, 0.5, 0.2)]
        alarms = [1 - covers[0], world.false_alarms(7, count // 2, size, generator)]
        print(f"{size:5} {spread:6} {is_paired!s:6}", *(f"{share:7.1%}" for share in covers + alarms))
