"""A recorded seed in one line, for tests to which it does not matter what is learned."""

from contextlib import suppress

import numpy as np

import pgmech

LABELS = np.arange(12) % 3


def recorded(store, seed, epochs=2, *, name="mine", stop=None, noise=0, labels=LABELS, classes=3, **options):
    """`stop` is an exception that ends the user's loop after its `epochs`."""
    rng = np.random.default_rng([seed, noise])
    with suppress(stop or ()), pgmech.record(name, seed=seed, labels=labels, store=store, **options) as run:
        for epoch in range(1, epochs + 1):
            run.log(epoch, logits=rng.normal(size=(len(labels), classes)))
        if stop:
            raise stop
    return run


def run_ids(store, name="mine"):
    return pgmech.runs(ensemble=name, store=store)["run_id"].tolist()
