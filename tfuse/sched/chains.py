"""Sums of products under masks, as a window's are, with one instruction for each term.

A chain is 0, or `plus_product(a, b, chain)`, or `where(test, chain, chain)`. The assembler makes a product that is
added under a test one instruction with a predicate. Masking the product and then adding it takes three.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce

from tfuse.graph.index import ALWAYS, Guards
from tfuse.sched.values import Value, apply, const, is_const, select


def link(term: Value) -> Value:
    """The term as a chain of one, if it is a product that may be masked."""
    guards, bare = _masked(term)
    if bare.op != "map" or bare.arg != "mul" or not bare.dtype.is_floating_point:
        return term
    zero = const(0, term.dtype)
    return select(guards, apply("plus_product", *bare.sources, zero), zero)


def is_chain(value: Value) -> bool:
    while _is_a_choice(value):
        value = value.sources[1]
    return value.op == "map" and value.arg == "plus_product"


def joined(chains: Sequence[Value]) -> Value:
    """Their sum. What all of their masks share is applied once."""
    masks, bare = zip(*map(_masked, chains), strict=True)
    shared, zero = frozenset.intersection(*masks), const(0, chains[0].dtype)
    own = (select(mask - shared, chain, zero) for mask, chain in zip(masks, bare, strict=True))
    return select(shared, reduce(continued, own), zero)


def continued(total: Value, chain: Value) -> Value:
    """Their sum: the chain with `total` in the place of its 0."""

    @cache
    def added(part: Value) -> Value:
        if _is_a_choice(part):
            return apply("where", part.sources[0], *map(added, part.sources[1:]))
        if is_chain(part):
            return apply("plus_product", *part.sources[:2], added(part.sources[2]))
        return total if is_const(part, 0) else apply("add", total, part)

    return added(chain)


def _is_a_choice(value: Value) -> bool:
    return value.op == "map" and value.arg == "where" and value.sources[0].op == "test"


def _masked(term: Value) -> tuple[Guards, Value]:
    """The term is that value where the guards hold, and elsewhere 0."""
    if not _is_a_choice(term) or not is_const(term.sources[2], 0):
        return ALWAYS, term
    guards, bare = _masked(term.sources[1])
    return guards | term.sources[0].guards, bare
