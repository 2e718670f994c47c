"""Meets `memory_limit` across forward and backward, by compiling again with less saved until both fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, fx

from tfuse.errors import MemoryLimitError, OptionError
from tfuse.frontend import torch_private
from tfuse.frontend.autograd.advancing import Advance
from tfuse.frontend.autograd.fleeting import PRODUCTS
from tfuse.frontend.options import Options
from tfuse.frontend.torch_shapes import hint_of, likely, symbols_of
from tfuse.graph.extents import hinting
from tfuse.graph.naming import CHUNK
from tfuse.planning import economy
from tfuse.planning.program import Program
from tfuse.segment.memory import buffer_bytes

BUDGETS = 1.0, 0.85, 0.7, 0.55, 0.4, 0.3, 0.2, 0.1, 0.0
# What backward computes again it holds too, so the lowest peak may be at any budget from here on. Below it, forward
# takes no gradient that sums over chunks, which can take more room than a product that is computed again. At 0, none.
TIGHT = 0.2


class Thrift(NamedTuple):
    budget: float  # as `choose_saved` takes it
    advance: Advance


class Attempt(Protocol):
    @property
    def programs(self) -> list[Program]: ...


Compiled = TypeVar("Compiled", bound=Attempt)


def within_the_limit(attempt: Callable[[Thrift], Compiled], options: Options, sizes: Iterable[Any]) -> Compiled:
    """A call in which one of the symbolic `sizes` may be too large for the limit is left to another trace."""
    limit = options.settings().memory_limit
    # A product is advanced where four chunks of it save much.
    least_advanced = min(economy.LARGE_BYTES * 4 / 3, limit / 4) if _may_advance(options) else math.inf
    peaks: list[int] = []
    promising = allowed = torch_private.memory_budget()
    if not (isinstance(allowed, Real) and 0 <= allowed <= 1):
        raise OptionError(f"activation_memory_budget={allowed!r} is not valid; give a number from 0 to 1")
    for budget in (allowed, *(own for own in BUDGETS if own < allowed)):
        if budget <= max(promising, TIGHT):
            compiled = attempt(Thrift(budget, Advance(least_advanced if budget else math.inf, budget >= TIGHT)))
            peaks.append(peak := max(program.peak for program in compiled.programs))
            if peak <= limit:
                if limit < math.inf:
                    _guard(sizes, (limit / max(peak, 1)) ** (1 / max(map(_degree, compiled.programs))))
                return compiled
            if len(compiled.programs) == 1:
                break
            promising = budget - (peak - limit) / peak
    raise MemoryLimitError(limit, min(peaks), _obstacle(options))


def equate_rows(graph: fx.Graph, options: Options) -> None:
    """Tracing gives labels sizes of their own. Chunks need to know that they are those of a large product's rows."""
    least = economy.LARGE_BYTES if options.memory_limit is None else min(economy.LARGE_BYTES, options.memory_limit / 4)
    products = (node.meta["val"] for node in graph.nodes if node.target in PRODUCTS)
    rows = symbols_of(n for own in products if likely(own.numel()) * own.itemsize >= least for n in own.shape[:-1])
    inputs = [x.shape for node in graph.find_nodes(op="placeholder") if isinstance(x := node.meta.get("val"), Tensor)]
    for shape, other in itertools.product([own for own in inputs if rows & symbols_of(own[:2])], inputs):
        for n, m in itertools.takewhile(lambda pair: hint_of(pair[0]) == hint_of(pair[1]), zip(shape, other)):  # noqa: B905
            if hint_of(n) and rows & symbols_of([n]) and symbols_of([m]):
                bool(n == m)


def _degree(program: Program) -> float:
    """The highest power of the sizes that a buffer grows with."""
    buffers = [root for step in program.cut for root in step.roots]
    with hinting(program.graph.hints):
        now = list(map(buffer_bytes, buffers))
    with hinting({symbol: 2 * size for symbol, size in program.graph.hints.items()}):
        return math.log2(max([2, *(buffer_bytes(own) / n for own, n in zip(buffers, now, strict=True) if n)]))


def _guard(sizes: Iterable[Any], growth: float) -> None:
    for size in sizes:
        if isinstance(size, torch.SymInt) and (traced := hint_of(size)):
            bool(size <= min(int(traced * growth), 2**62))


def _obstacle(options: Options) -> str:
    """The option that keeps products from running in chunks, if one does."""
    given = {name: getattr(options, name) for name in ("eager_rounding", "batch_invariant")}
    given["products='generated'"] = options.form == "generated"
    return next((name for name in given if given[name]), "")


def _may_advance(options: Options) -> bool:
    """A recipe names the values of the passes as they were when it was printed."""
    is_chunked = any(name.startswith(CHUNK) for recipe in options.recipes for name in recipe._names)
    return not _obstacle(options) and (is_chunked or not options.recipes)
