"""Adapts the way in which Triton deals a tile's elements to threads."""

import math

import triton

from tfuse.graph.extents import hint, power_of_two
from tfuse.sched.device import VECTOR_BYTES, WARP
from tfuse.sched.nest import Block, Nest
from tfuse.sched.values import Value, in_order

# After the contiguous dimension, older releases go on from the first and newer ones from the last. Kernels put
# their innermost lanes there, so that neighbouring threads touch neighbouring memory as the cost model assumes.
INNERMOST_FIRST = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


def with_small_loads_first(block: Block, nest: Nest) -> list[Value | Block]:
    """Where two loads meet, Triton takes the layout of the later one, and converts the other's values to it.

    A broadcast operand with an element for each thread has a layout of its own, in narrower vectors than the tile's.
    A reduction along it would then be spread over all warps, with several times the shuffles. Codes that are
    unpacked would change their layout as floats.
    """

    def count(value: Value) -> int:
        return math.prod(power_of_two(hint(axis.extent)) for axis in nest.lanes if axis in value.axes)

    loads = [step for step in block.steps if isinstance(step, Value) and step.op == "load"]
    if not loads or nest.schedule.dots or block.prefetched:
        return block.steps
    tile, threads = max(loads, key=count), nest.schedule.warp_count * WARP
    unpacked = in_order(step for step in block.steps if isinstance(step, Value) and step.op == "unpack")
    if codes := {load: count(load) for load in loads if load in unpacked and 2 * count(load) >= count(tile)}:
        return _with_first(block, [load for load in loads if load not in codes and count(load) < sum(codes.values())])
    wide = min(count(tile), threads * VECTOR_BYTES // tile.buffer.dtype.itemsize)
    small = [load for load in loads if not load.needs and threads <= count(load) < wide]
    folds = [step for step in block.steps if isinstance(step, Value) and step.op == "reduce"]
    is_folded = any(load in in_order([own for own in folds if own.over & load.axes]) for load in small)
    return _with_first(block, small) if is_folded else block.steps


def would_spread_its_layout(load: Value, nest: Nest) -> bool:
    """Staged loads have no layout of their own, so a pipelined loop takes that of any broadcast operand that has one.

    That deals single elements to threads, and a reduction in the loop then takes several times the shuffles.
    """
    if nest.schedule.dots or not any(leaf.stages > 1 and not leaf.explicit for leaf in nest.schedule.leaves):
        return False
    count = math.prod(axis.extent for axis in nest.lanes if axis in load.axes)
    lacks_a_dim = {nest.depths[axis] for axis in nest.lanes if axis in load.axes} != set(nest.depths.values())
    is_large = lacks_a_dim and count >= nest.schedule.warp_count * WARP
    return is_large and any(value.op == "reduce" and loops for value, loops in nest.body.walk())


def would_be_put_off(reduction: Value, nest: Nest) -> bool:
    """Where a loop adds up reductions of a bare load, Triton leaves the exchange between threads until after it.

    Release 3.6 then mixes the rows of some tiles (its #11186). It does so only if the reduction drops its dimension,
    as beside dots. It drops idle arithmetic first, so any map of a load that needs no widening may be a bare one.
    """
    sources = in_order(reduction.sources)
    loads = (own for own in sources if own.op == "load" and own.buffer.dtype == reduction.dtype)
    is_bare = any(own.axes >= reduction.sources[0].axes.intersection(nest.lanes) for own in loads)
    is_looped = any(loops for value, loops in nest.body.walk() if value is reduction)
    return reduction.dtype.is_floating_point and is_bare and is_looped and all(own.op != "dot" for own in sources)


def without_its_layout(tile: str, join: str) -> str:
    """A reduction over a new dimension of 1 changes no value, and passes on no layout."""
    return f"tl.reduce(tl.expand_dims({tile}, 0), 0, {join})"


def _with_first(block: Block, loads: list[Value]) -> list[Value | Block]:
    """Those that wait for no fold, and what they need of the block."""
    needs = (in_order([load]) for load in loads)
    ready = (own for own in needs if all(value.op not in ("reduce", "scan", "part", "state") for value in own))
    first = dict.fromkeys(value for own in ready for value in own if value in block.steps)
    return [*first, *(step for step in block.steps if isinstance(step, Block) or step not in first)]


def tile_scan(tile: str, dim: int, join: str, is_narrow: bool) -> str:
    """The text of a scan. Its tile `is_narrow` if another of the kernel is longer in some dimension.

    In that one's layout a thread could hold an element twice, and Triton 3.6 cannot compile such a scan.
    """

    def apart(text: str) -> str:
        return without_its_layout(text, join) if is_narrow else text

    return apart(f"tl.associative_scan({apart(tile)}, {dim}, {join})")
