"""Adapts the way in which Triton deals a tile's elements to threads."""

import triton

# After the contiguous dimension, older releases go on from the first and newer ones from the last. Kernels put
# their innermost lanes there, so that neighbouring threads touch neighbouring memory as the cost model assumes.
INNERMOST_FIRST = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


def tile_scan(tile: str, dim: int, join: str, is_narrow: bool) -> str:
    """The text of a scan. Its tile `is_narrow` if another of the kernel is longer in some dimension.

    In that one's layout a thread could hold an element twice, and Triton 3.6 cannot compile such a scan.
    A reduction over a new dimension of 1 changes no value, and passes on no layout that a scan would take.
    """

    def apart(text: str) -> str:
        return f"tl.reduce(tl.expand_dims({text}, 0), 0, {join})" if is_narrow else text

    return apart(f"tl.associative_scan({apart(tile)}, {dim}, {join})")
