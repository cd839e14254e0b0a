"""The `simd` engine's kernel: the Transformer and its training, with one input in each SIMD lane."""

from pgmech.training.simd.kernel import Kernel, prepare
from pgmech.training.simd.support import slow_here, unsupported

__all__ = ["VERSION", "Kernel", "prepare", "slow_here", "unsupported"]

# Raise it with any change to the kernel's bits: runs of two versions are never spliced.
VERSION = 1
