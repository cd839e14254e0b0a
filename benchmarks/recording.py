"""What `log` adds to a user's loop: python benchmarks/recording.py [EPOCHS]

It trains on scikit-learn's digits with and without recording, and checks that the weights are equal.
"""

import statistics
import sys
import tempfile
import time

import torch
from sklearn.datasets import load_digits
from torch import nn

import pgmech

IMAGES, DIGITS = load_digits(return_X_y=True)
X, Y = torch.tensor(IMAGES / 16, dtype=torch.float32), torch.tensor(DIGITS)


def train(epochs, after_epoch):
    """The final weights, and the milliseconds of each call of `after_epoch`."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10)
    )
    optimizer, times = torch.optim.Adam(model.parameters(), lr=0.01), []
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(1000).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(X[batch]), Y[batch]).backward()
            optimizer.step()
        start = time.perf_counter()
        after_epoch(epoch, model)
        times.append(1000 * (time.perf_counter() - start))
    return model.state_dict(), times


def evaluate(epoch, model):
    with torch.no_grad():
        model.eval()(X[1000:])
    model.train()


def main(epochs=200):
    plain, evaluations = train(epochs, evaluate)
    with tempfile.TemporaryDirectory() as store:
        with pgmech.record("digits", seed=0, inputs=X[1000:], labels=Y[1000:], store=store) as run:
            recorded, logs = train(epochs, run.log)
            start = time.perf_counter()
        print(f"leaving the block: {time.perf_counter() - start:.1f} s")
    for name, times in {"evaluation": evaluations, "log": logs}.items():
        summary = f"median {statistics.median(times):.1f}, mean {statistics.mean(times):.1f}"
        print(f"{name}: {summary}, first {times[0]:.1f}, longest {max(times):.1f} ms")
    print("equal weights:", all(torch.equal(plain[name], recorded[name]) for name in plain))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
