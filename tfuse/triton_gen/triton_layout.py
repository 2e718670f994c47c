"""Adapts the order in which Triton deals a tile's dimensions to threads."""

import triton

# After the contiguous dimension, older releases go on from the first and newer ones from the last. Kernels put
# their innermost lanes there, so that neighbouring threads touch neighbouring memory as the cost model assumes.
INNERMOST_FIRST = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)
