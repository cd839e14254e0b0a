"""Small synthetic ensembles for the geometry tests."""

import numpy as np

from pgmech.analyses.geometry.maths.analysis import analyse
from pgmech.analyses.options.predictions import SetOptions
from pgmech.predictions.arrays import from_arrays

QUICK = {"subsets": 100, "bootstrap": 200, "permutations": 5}

CURVES = {
    "never": [0.1, 0.2, 0.3, 0.7, 0.7, 0.4],
    "stable": [0.1, 0.8, 0.9, 0.5, 0.7, 0.6],
    "retreat": [0.1, 0.95, 0.9, 0.3, 0.9, 0.4],
    "recovery": [0.1, 0.9, 0.9, 0.4, 0.6, 0.85],
    "neither": [0.1, 0.9, 0.9, 0.4, 0.9, 0.55],
}


def ensemble(count, seed=0, truth=None):
    """Soft spins with a frontier, shared errors and noise, and their truth."""
    rng = np.random.default_rng(seed)
    if truth is None:
        truth = rng.choice([-1.0, 1.0], (24, 6))
    learned = 1 / (1 + np.exp(np.arange(truth.shape[1]) - rng.uniform(1, truth.shape[1], (count, 1, 1))))
    shared = np.tensordot(rng.normal(0.3, 0.7, (count, 3)), rng.normal(size=(3, *truth.shape)), 1)
    return np.tanh(2 * learned * truth + (1.1 - learned) * (shared + rng.normal(size=shared.shape))), truth


def outputs_of(spins, truth):
    return from_arrays({"spins": spins, "truth": truth}).outputs(np.arange(len(spins)))


def classifiers(n_classes, count=5, shape=(30,), seed=0):
    """Logits `[replica, *shape, class]` with skill, shared errors and noise, and labels of every class."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(np.prod(shape)) % n_classes).reshape(shape)
    shared = np.tensordot(rng.normal(0.4, 0.6, (count, 3)), rng.normal(size=(3, *shape, n_classes)), 1)
    skill = np.multiply.outer(rng.uniform(1, 2.5, count), np.eye(n_classes)[labels])
    return skill + shared + rng.normal(size=shared.shape), labels


def measure_arrays(n_classes=None, settings=None, **arrays):
    return analyse(from_arrays(arrays, n_classes=n_classes), SetOptions(**QUICK | (settings or {})))


def measure(spins, truth, *, extras=None, **settings):
    replicas = from_arrays({"spins": spins, "truth": truth, **(extras or {})})
    return analyse(replicas, SetOptions(**QUICK | settings))


def leaves(document, path=""):
    """A JSON document as {path: value}."""
    if isinstance(document, dict | list):
        items = document.items() if isinstance(document, dict) else enumerate(document)
        return {key: leaf for name, item in items for key, leaf in leaves(item, f"{path}/{name}").items()}
    return {path: document}
