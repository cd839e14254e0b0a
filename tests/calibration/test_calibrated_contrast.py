"""`contrast`, on probes' numbers whose true differences are known."""

import numpy as np
import pytest
from worlds import PROMISED, SKEWS, by_replicas, by_skew, generator, standard

from pgmech.analyses.contrast.maths import class_contrast, event_contrast, peak_contrast
from pgmech.analyses.contrast.plan import CellContrast
from pgmech.analyses.contrast.report import contrast_findings, effects

LEVEL = 20  # The size of the probed quantity, in standard deviations between seeds.


def across_falls(changes, rng):
    """Each seed has 1 to 3 retreats, which share its change."""
    return event_contrast(
        [
            (seed, [LEVEL, LEVEL + change, LEVEL, LEVEL])
            for seed, change in enumerate(changes)
            for _ in range(rng.integers(1, 4))
        ]
    )


def said(rng, skew, replicas, effect):
    """The findings on four quantities in three comparisons. Only the last quantity has the `effect`."""
    events, classes, peak = {}, {}, {}
    for name, shift in zip("abcd", (0, 0, 0, effect), strict=True):
        falls, peaks, retreat, stable = standard(skew, rng, (4, replicas))
        events[name] = {
            0: event_contrast(
                [(seed, [LEVEL, LEVEL + shift + x, LEVEL, LEVEL]) for seed, x in enumerate(falls)]
            )
        }
        peak[name] = peak_contrast([(LEVEL, LEVEL + shift + x) for x in peaks])
        classes[name] = class_contrast({"retreat": LEVEL + shift + retreat, "stable": LEVEL + stable})
    cell = CellContrast(None, events, classes, peak, {}, list(events), [])
    return " ".join(contrast_findings(effects([cell])))


@by_skew
@by_replicas
def test_the_mean_change(measured, skew, replicas):
    rng = generator("contrast mean", skew, replicas)
    trials = standard(skew, rng, (400, replicas))
    found = [across_falls(changes, rng).delta_delta.ci for changes in trials[:200]]
    found += [peak_contrast([(LEVEL, LEVEL + x) for x in changes]).change.ci for changes in trials[200:]]
    measured.coverage("contrast: mean change", skew, replicas, found, 0, promised=skew in PROMISED)


@pytest.mark.parametrize("world", [*SKEWS, "counts"])
@by_replicas
def test_the_difference_of_medians(measured, world, replicas):
    """The class retreat has three times the spread of the class stable, or both are Poisson counts."""
    rng = generator("contrast medians", world, replicas)
    if world == "counts":
        (retreat, stable), truth = rng.poisson(1, (2, 400, replicas)), 0
    else:
        sigma = SKEWS[world]
        retreat, stable = standard(world, rng, (2, 400, replicas))
        median = np.expm1(-(sigma**2) / 2) / np.sqrt(np.expm1(sigma**2)) if sigma else 0
        retreat, truth = 3 * retreat, 2 * median
    found = [
        class_contrast({"retreat": a, "stable": b}).difference.ci
        for a, b in zip(retreat, stable, strict=True)
    ]
    promised = world != "lognormal 1"
    measured.coverage("contrast: difference of medians", world, replicas, found, truth, promised=promised)


@pytest.mark.parametrize("skew", PROMISED)
@by_replicas
def test_twelve_comparisons_without_a_difference(measured, skew, replicas):
    rng = generator("contrast null", skew, replicas)
    texts = [said(rng, skew, replicas, 0) for _ in range(150)]
    false = ["is higher" in text or "is lower" in text for text in texts]
    measured.false_findings(
        "contrast: higher or lower", f"12 comparisons, no difference, {skew}", replicas, false
    )


@pytest.mark.parametrize("size", [3, 6])
@by_replicas
def test_a_plain_difference_is_found_among_twelve(measured, size, replicas):
    rng, words = generator("contrast power", size, replicas), {1: "d is higher", -1: "d is lower"}
    found = [words[sign] in said(rng, "normal", replicas, size * sign) for sign in [1, -1] * 15]
    world, least = f"12 comparisons, a difference of {size} sd", 0 if (size, replicas) == (3, 5) else 0.8
    measured.power(
        "contrast: higher or lower", world, replicas, found, least=least
    )  # Or it is only reported.


@by_replicas
def test_a_difference_is_called_negligible_only_where_it_is(measured, replicas):
    rng = generator("contrast negligible", replicas)

    def hardly(share, trials):
        changes = LEVEL * (share + 0.002 * standard("lognormal 0.5", rng, (trials, replicas)))
        peaks = [{"x": peak_contrast([(LEVEL, LEVEL + x) for x in one])} for one in changes]
        cells = [CellContrast(None, {"x": {}}, {}, peak, {}, ["x"], []) for peak in peaks]
        return ["hardly differs" in contrast_findings(effects([cell]))[0] for cell in cells]

    measured.false_findings("contrast: hardly differs", "a change of 1.02%", replicas, hardly(0.0102, 200))
    measured.power("contrast: hardly differs", "a change of 0.2%", replicas, hardly(0.002, 50))
