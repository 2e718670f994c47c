"""Products in a domain: which folds tensor cores can take, and along which axes."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tfuse.graph.extents import hint
from tfuse.graph.index import Axis
from tfuse.graph.invariance import IN_ORDER
from tfuse.sched import values
from tfuse.sched.codes import decoded, is_made_of_codes
from tfuse.sched.monoids import WEIGHTED
from tfuse.sched.values import Value, apply


class Matrices(NamedTuple):
    """The axes of a sum of `a * b`."""

    rows: frozenset[Axis]  # that only `a` varies along
    columns: frozenset[Axis]  # that only `b` does
    depth: frozenset[Axis]  # that are summed


def matrices(fold: Value) -> Matrices | None:
    """If the fold multiplies two factors of which one has an axis that the other lacks, or needs tensor cores.

    In a sum that a softmax weights, the first factor goes with the weight.
    """
    if fold.op != "fold" or fold.arg not in ("add", *WEIGHTED, IN_ORDER) or not has_factors(fold.sources[-1]):
        return None
    a, b = (source.axes for source in fold.sources[-1].sources)
    a |= fold.sources[0].axes if fold.arg in WEIGHTED else a
    found = Matrices(a - b - fold.over, b - a - fold.over, fold.over)
    return found if (any(found[:2]) and fold.over & a & b) or (fold.arg == IN_ORDER and fold.over) else None


def has_a_products_digits(value: Value) -> bool:
    """Whether it is made of a product that adds in any order, and is not rounded: it lacks eager's bits anyway."""
    products = (own for own in values.in_order([value]) if own.arg != IN_ORDER and matrices(own))
    return not values.fits(value, torch.bfloat16) and any(products)


def factor_dtype(product: Value) -> torch.dtype:
    return product.sources[-1].sources[0].arg_as(torch.dtype)


def flops_of(product: Value) -> int:
    return 2 * math.prod(hint(axis.extent) for axis in product.axes | product.over)


def has_factors(term: Value) -> bool:
    return term.op == "map" and term.arg == "mul" and all(source.op == "factor" for source in term.sources)


def summed_product(term: Value, over: frozenset[Axis]) -> Value:
    """Its factors stay marked if tensor cores may take it. Plain loads serve a matrix times a vector as well, unless
    it is made of codes.
    """
    plain = [decoded(own.sources[0]) for own in term.sources]
    found = matrices(Value("fold", term.dtype, "add", (term,), over=over))
    if found and (all(found) or any(map(is_made_of_codes, plain))):
        plain = [Value("factor", own.dtype, own.arg, (new,)) for own, new in zip(term.sources, plain, strict=True)]
    term = apply("mul", *plain)
    return values.part(Value("fold", term.dtype, "add", (term,), over=over), 0) if over else term


def rebalanced(total: Value, exact: Value, rounded: Value, dtype: torch.dtype) -> Value:
    """A sum with rounded weights, scaled as if these added up to what the exact ones do.

    Weights of both signs may add up to about 0, so the scale stays within one rounding of 1.
    """
    one, step = values.const(1, total.dtype), torch.finfo(dtype).eps / 2
    scale = apply("div", exact, rounded)
    scale = apply("maximum", scale, values.const(1 - step, total.dtype))
    scale = apply("minimum", scale, values.const(1 + step, total.dtype))
    return apply("mul", total, apply("where", apply("eq", scale, scale), scale, one))
