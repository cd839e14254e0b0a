"""The sizes below which a finding calls an effect small, however surely it is there."""

SMALL_SHARE = 0.02  # A difference of two shares.
SMALL_RATIO = 0.1  # How far a ratio of two rates lies from 1.
SMALL_DELTA_N = 0.02
SMALL_GAP = 0.1  # χ_SG, as a share of q_self. It is a variance, so its sign is no finding.
SMALL_KAPPA = 0.05
SMALL_TREE_GAIN = 0.1  # The R² of a tree, less that of independent noise.
