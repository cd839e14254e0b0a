"""Can a retreat be foreseen? Fixed before the runs:

Hypothesis, after Bai et al. (arXiv 2506.04805): before a retreat, the preconditioned curvature along the
gradient passes its stability limit while Adam's second moment lags. It warns better than the gradient's norm.

Measure: a fall's onset is the last update at which block accuracy is still high, for each retreat that comes
within 3 epochs of its last-high. Its control is the nearest epoch of the same replica, earlier if possible,
from which accuracy stays high for 3 epochs. Each signal is taken at every update before both, on that
update's minibatch. Its score is the mean of its logarithm over a window that ends `lead` updates before. The
first half of the seeds picks the window, of 1, 3 or 10 updates. The second half gives the area under the ROC
curve, and its difference from that of the gradient's norm. The main lead is 5 updates.

Seeds: 0 to 99 at (L, N) = (12, 1280), for 150 epochs.
"""
