"""Size classes: what a kernel compiled for symbolic shapes may assume about each symbol.

A call maps each symbol to a small key. All calls with one key share a variant, which is planned
from the key alone, so the bits of a result never depend on which shapes were seen first.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import sympy

from tfuse.graph.extents import Bounded, Extent, Shape, substitute, symbols_in
from tfuse.graph.node import Fold, Graph

# Inner extents up to here are pinned: a tile cannot be shaped around a 3 that may be a 4.
SMALL_EXTENT = 8
# Head widths and channel counts are multiples of 16 up to here, and few of them meet in one program.
PINNED_MULTIPLES = 256


class SizeClass(NamedTuple):
    """The multiples of `divisor` from `low` to `high`."""

    low: int
    high: int
    divisor: int


@lru_cache(maxsize=1 << 12)
def inner_class(size: int) -> tuple[int, int, int]:
    """The class of a stride, or of an extent that is contiguous or folded. Tiles depend on it closely."""
    if size <= SMALL_EXTENT or not size & (size - 1) or (size <= PINNED_MULTIPLES and not size & 15):
        return size, size, 1
    high = 1 << (size - 1).bit_length()
    return high // 2 + 1, high, min(size & -size, 16)


@lru_cache(maxsize=1 << 12)
def outer_class(size: int) -> tuple[int, int, int]:
    """The class of any other extent. It only decides how many programs there are."""
    if size <= 1:
        return size, size, 1
    high = 1 << ((size - 1).bit_length() + 1 & ~1)
    return high // 4 + 1, high, 1


def inner_symbols(graph: Graph) -> set[sympy.Symbol]:
    """The symbols that `inner_class` is for: all but those that only count rows."""
    inner: set[sympy.Symbol] = set()
    extents: set[sympy.Symbol] = set()
    for node in graph.nodes:
        extents |= symbols_in(node.shape)
        inner |= symbols_in([n for n, stride in zip(node.shape, node.strides or (), strict=False) if stride == 1])
        if node.op == "fold":
            inner |= symbols_in(node.args[0].shape[node.attr_as(Fold).dims[-1]] if node.attr_as(Fold).dims else ())
        elif node.op in ("slice", "pad"):
            inner |= symbols_in(node.attr)
    return inner | (set().union(*(node.symbols for node in graph.nodes)) - extents)


class Variant:
    """Rewrites extents under the assumption that each symbol lies in its class."""

    def __init__(self, classes: Mapping[sympy.Symbol, tuple[int, int, int]]) -> None:
        self.classes = {symbol: SizeClass(*key) for symbol, key in classes.items()}
        self.values: dict[sympy.Symbol, Extent] = {}
        self.quotients: dict[Bounded, tuple[sympy.Symbol, int]] = {}
        for symbol, (low, high, divisor) in self.classes.items():
            if low == high:
                self.values[symbol] = low
                continue
            name = symbol.name if divisor == 1 else f"{symbol.name}_by_{divisor}"
            quotient = Bounded(name, -(-low // divisor), high // divisor)
            self.values[symbol] = divisor * quotient
            self.quotients[quotient] = symbol, divisor
        self._memo: dict[Extent, Extent] = {}
        self._shapes: dict[Shape, Shape] = {}

    def __call__(self, extent: Extent) -> Extent:
        if isinstance(extent, int):
            return extent
        if extent not in self._memo:
            self._memo[extent] = substitute(extent, self.values)
        return self._memo[extent]

    def hints(self, sizes: Mapping[sympy.Symbol, int]) -> dict[sympy.Symbol, int]:
        """The values of the variant's own symbols in a call with these sizes."""
        known = ((q, sizes[symbol] // divisor) for q, (symbol, divisor) in self.quotients.items() if symbol in sizes)
        return {q: min(max(value, q.low), q.high) for q, value in known}

    def shape(self, extents: Shape) -> Shape:
        if extents not in self._shapes:
            self._shapes[extents] = tuple(map(self, extents))
        return self._shapes[extents]
