"""What is lost? Fixed before the runs:

Hypothesis: a replica counts ones up to a limit, and does not learn parity. A retreat is that limit dropping,
and the replicas' tree sorts them by their limits. Drawing the number of ones uniformly changes retreat.

Measures, on the evaluation set, each over seeds:
- A limit: at the last epoch, `cut_agreement` less `baseline_agreement` of `probe errors`.
- It drops: at the first retreat, the change of the cut since last-high, the same two agreements, and the
  block accuracy on either side of the new cut.
- The tree: among the replicas that end in retreat, the rank correlation of two replicas' height in the tree
  with the share of inputs between their cuts, tested by permuting the replicas.
- Uniform ones: `compare`'s rate ratio of `--split balanced` against the paper's draws.

Seeds: 0 to 99 at (L, N) = (12, 1280), in both arms, and 0 to 49 at (16, 2048), for 150 epochs.
"""

from pgmech.studies.further.protocols import with_arms

DRAWS = with_arms("ones", {"draws": {}, "balanced": {"split": "balanced"}})
