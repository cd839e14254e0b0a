"""The measurements of "Before a retreat" in docs/results/findings.md. A second call reuses its results.

python benchmarks/retreats.py ENSEMBLE [--store STORE] [--jobs N] [--figure FILE.png]
"""

import argparse
from dataclasses import astuple
from itertools import islice
from pathlib import Path

import numpy as np
from scipy import stats

import pgmech
from pgmech.analyses.contrast.maths import pairings
from pgmech.analyses.retreats import control_time
from pgmech.analyses.selection import select_cell
from pgmech.observables.retreats import trained_accuracy
from pgmech.results import style
from pgmech.store.client import open_store
from pgmech.training.history import retreats

# The design. Seeds and retreats are chosen by their accuracy curves alone.
SEEDS, HORIZON, RESHUFFLES = 20, 5, 4
RESAMPLES = 20_000


def first_of_each(members, candidates):
    """The first `SEEDS` members that have a candidate, each with its first."""
    firsts = ((member, next(filter(None, candidates(member)), None)) for member in members)
    chosen = list(islice((pair for pair in firsts if pair[1]), SEEDS))
    if len(chosen) < SEEDS:
        raise SystemExit(f"Only {len(chosen)} seeds qualify, and {SEEDS} are needed. Train more.")
    print("seeds:", *(member.seed for member, _ in chosen))
    return chosen


def run_ups(member):
    """The interval that ends at each retreat's last high epoch, and its control interval."""
    updates = member.history["update"]
    for pairing in pairings(trained_accuracy(member.history), updates, offset=1):
        yield pairing and updates[list(astuple(pairing))].tolist()


def last_highs(member):
    """The last high update of each retreat that falls within the horizon and has a control."""
    accuracy, updates = trained_accuracy(member.history), member.history["update"]
    span = HORIZON * member.replica.spec.updates_per_epoch
    for event in retreats(member.history):
        start, low = updates[[event.last_high, event.retreat]].tolist()
        if low - start <= span and control_time(accuracy, updates, start, span) is not None:
            yield start


def sharpness_ratios(members, **where):
    """`[seed, point]`: sharpness over threshold at the run-up's start and end, then the control's."""
    ratios = []
    for member, updates in first_of_each(members, run_ups):
        run, epochs = member.replica.run_id, [f"u{update}" for update in updates]
        results = [reading.result for reading in pgmech.probe("sharpness", run, epochs, **where).readings]
        assert len(results) == 4 and all(result.converged for result in results)
        ratios.append([result.ratio for result in results])
    return np.array(ratios)


def retreat_rates(members, **where):
    """`[seed, arm]`: the rates and the starting accuracies; and whether each control is the earlier epoch."""
    tables = [
        pgmech.branch(
            member.replica.run_id, f"u{start}", horizon=HORIZON, reshuffles=RESHUFFLES, **where
        ).rates
        for member, start in first_of_each(members, last_highs)
    ]
    rates, accuracies, epochs = (
        np.array([t[name] for t in tables]) for name in ("rate", "block_acc", "epoch")
    )
    return rates, accuracies, epochs[:, 1] < epochs[:, 0]


def mean_with_interval(values, scale=float):
    """The mean over seeds, with its 95% bootstrap interval, and Student's, since the first runs narrow."""
    resampled = stats.bootstrap(
        [values], np.mean, n_resamples=RESAMPLES, batch=2000, method="percentile", rng=0
    )
    low, high = map(scale, resampled.confidence_interval)
    t_low, t_high = map(scale, stats.ttest_1samp(values, 0).confidence_interval())
    intervals = f"[{low:.3f}, {high:.3f}], by Student's t [{t_low:.3f}, {t_high:.3f}]"
    return f"{scale(values.mean()):.3f} {intervals}, {len(values)} seeds"


def figure(ratios, rates):
    drawing, (left, right) = style.panels(1, 2, height=2.7)
    for first, colour in ((2, style.GREEN), (0, style.VERMILION)):
        x, pair = [2.5 - first * 1.25, 3.5 - first * 1.25], ratios[:, first : first + 2]
        left.plot(x, pair.T, color=colour, lw=0.8, alpha=0.5)
        left.plot(x, np.exp(np.log(pair).mean(0)), "o-", color=style.BLACK)
    left.axhline(1, color=style.GREY, lw=0.8, ls="--")
    left.set_xticks([0, 1, 2.5, 3.5], ["stable\nstart", "stable\nend", "run-up\nstart", "last\nhigh"])
    left.set(ylabel="sharpness / threshold", yscale="log")
    shares = np.arange(RESHUFFLES + 1)
    for arm, label, colour in (
        (1, "from the stable epoch", style.GREEN),
        (0, "from last-high", style.VERMILION),
    ):
        counts = np.bincount(np.rint(rates[:, arm] * RESHUFFLES).astype(int), minlength=len(shares))
        right.bar(shares + 0.2 - 0.4 * arm, counts, 0.4, color=colour, label=label)
    right.set(xlabel=f"reshuffles that retreat, of {RESHUFFLES}", ylabel="seeds", xticks=shares)
    right.yaxis.get_major_locator().set_params(integer=True)
    style.legend(right)
    return drawing


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ensemble")
    parser.add_argument("--store")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--figure", type=Path)
    arguments = parser.parse_args()
    where = {"store": open_store(arguments.store), "jobs": arguments.jobs}
    members = select_cell(where["store"], arguments.ensemble).members

    rates, accuracies, earlier = retreat_rates(members, **where)
    for name, values in {
        "retreat rate from last-high": rates[:, 0],
        "retreat rate from the control": rates[:, 1],
        "difference (the test)": rates[:, 0] - rates[:, 1],
        "difference, where the control is earlier": (rates[:, 0] - rates[:, 1])[earlier],
        "block accuracy at last-high": accuracies[:, 0],
        "block accuracy at the control": accuracies[:, 1],
    }.items():
        print(f"  {name}: {mean_with_interval(values)}", flush=True)

    ratios = sharpness_ratios(members, **where)
    start, last_high, stable_start, stable_end = np.log(ratios).T  # Sharpness is heavy-tailed.
    for name, values in {
        "growth over the run-up": last_high - start,
        "growth over the stable interval": stable_end - stable_start,
        "their ratio (the test, Eq. 36)": (last_high - start) - (stable_end - stable_start),
        "sharpness / threshold at last-high": last_high,
        "sharpness / threshold at the stable end": stable_end,
        "their ratio": last_high - stable_end,
    }.items():
        print(f"  {name}: {mean_with_interval(values, np.exp)}")
    print(f"  above the threshold at last-high: {(last_high > 0).sum()} of {len(ratios)}")
    if arguments.figure:
        arguments.figure.write_bytes(style.render(figure(ratios, rates), dpi=120))


if __name__ == "__main__":
    main()
