"""The measured figures of docs/developing/performance.md, on synthetic ensembles and one thread.

python benchmarks/geometry.py cost 269        CPU time and peak memory of the command
python benchmarks/geometry.py classes 100     the same for 10,000 inputs of 100 classes, and a tenth of them
python benchmarks/geometry.py errors 47       the standard errors beside the true spread
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from pgmech.analyses.geometry.maths.summary import summarize
from pgmech.analyses.options.predictions import SetOptions
from pgmech.data import named_inputs, training_set
from pgmech.predictions.outputs import convert
from pgmech.spec import Spec


def population(truth, seed=0):
    """A function that draws replicas' logits: right up to a frontier, then shared errors and noise."""
    rng = np.random.default_rng(seed)
    errors, positions = rng.normal(size=(4, *truth.shape)), np.arange(truth.shape[1])

    def draw(count):
        logits = np.empty((count, *truth.shape), np.float32)
        for row in logits:
            depth = rng.uniform(0.2, 1) * len(positions)
            learned = 1 / (1 + np.exp(positions - depth))
            error = np.tensordot(rng.normal(0.4, 0.7, 4), errors, 1) + rng.normal(size=truth.shape)
            row[:] = -6 * learned * truth + (1.1 - learned) * error
        return logits

    return draw


def run(folder, *arguments):
    """The command's wall time, CPU time and peak memory."""
    command = [Path(sys.executable).with_name("pgmech"), "geometry", *arguments]
    one_thread, start = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}, time.monotonic()
    process = subprocess.Popen(command, cwd=folder, env=one_thread, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The command failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, peak


def cost(count):
    """Every replica is in retreat under both pairs of thresholds, so that each control runs at full size."""
    spec = Spec()
    truth = spec.problem.truth(named_inputs(spec, "eval"))
    curves = np.tile(np.repeat([0.1, 0.95, 0.2], [50, 40, 60]), (count, 1))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "replicas.npz")
        logits = population(truth)(count)
        np.savez(path, truth=truth, logits=logits, block_acc=curves, train_inputs=training_set(spec))
        del logits
        _, cpu, peak = run(folder, path, "--class", "retreat", "--out", "out")
    print(f"{count} replicas: {cpu:.1f} s of CPU, {peak / 1e9:.2f} GB at the peak")


def write_classifiers(path, count, n_inputs, n_classes):
    """Logits with shared and opposed errors, so that the split-half controls run too. Gives their bytes."""
    rng = np.random.default_rng(0)
    labels, errors = np.arange(n_inputs) % n_classes, rng.standard_normal((n_inputs, n_classes), np.float32)
    logits = rng.standard_normal((count, n_inputs, n_classes), np.float32)
    for row in logits:
        row += rng.normal(0, 2) * errors
        row[np.arange(n_inputs), labels] += 6
    np.savez(path, labels=labels, logits=logits, groups=labels % 10)
    return logits.nbytes


def classes(count):
    """The first row is the start-up, whose memory the others are measured above."""
    start = None
    for shape in ((3, 10, 3), (count, 1000, 100), (count, 10_000, 100)):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as pool:
            path = Path(folder, "replicas.npz")
            # In another process, since a child's peak memory starts from its parent's.
            size = pool.submit(write_classifiers, path, *shape).result()
            wall, cpu, peak = run(folder, path)
        above = f", {(peak - start) / size:.2f} times the array above start-up" if start else ""
        print(f"{shape}: {wall:.1f} s, {cpu:.1f} s of CPU, {peak / 1e9:.2f} GB at the peak{above}")
        start = start or peak


def errors(count, repeats):
    """The true spread is each statistic's over the repeats, which are independent ensembles."""
    truth = np.random.default_rng(1).choice([-1.0, 1.0], (128, 6))
    draw, found = population(truth), {}
    for repeat in range(repeats):
        settings = SetOptions(matched=min(47, count // 2), subsets=300, bootstrap=0, seed=repeat)
        outputs = convert(draw(count), "logits", (truth < 0).astype(np.intp), 2)
        summary = summarize(outputs, np.arange(count), (0, 5), settings)
        matched = {f"matched {name}": one for name, one in summary.matched.estimates.items()}
        for name, estimate in (summary.estimates | matched).items():
            found.setdefault(name, []).append(estimate)
    print(f"{count} replicas, {repeats} ensembles\n{'':28}{'se / spread':>13}")
    for name, estimates in found.items():
        values, stated = np.array([(one.value, one.se) for one in estimates], np.float64).T
        print(f"{name:28}{np.sqrt(np.mean(stated**2)) / values.std(ddof=1):13.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("cost", "classes", "errors"))
    parser.add_argument("replicas", type=int)
    parser.add_argument("--repeats", type=int, default=600)
    arguments = parser.parse_args()
    with threadpool_limits(1):
        if arguments.what == "cost":
            cost(arguments.replicas)
        elif arguments.what == "classes":
            classes(arguments.replicas)
        else:
            errors(arguments.replicas, arguments.repeats)
