"""Each simplification of an index, against brute force."""

import itertools
import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tfuse.graph import extents
from tfuse.graph.coordinates import Coordinate, offset, reshape
from tfuse.graph.index import ZERO, Axis, Div, Index, guard
from tfuse.graph.variants import Variant, inner_class, outer_class

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
RELATIONS = {"<": operator.lt, ">=": operator.ge, "==": operator.eq}


def evaluate(index, at):
    def atom(a):
        if isinstance(a, Axis):
            return at[a]
        operand = evaluate(a.operand, at)
        assert np.all(operand >= 0), "kernels truncate, so a dividend must not be negative"
        return operand // a.divisor if isinstance(a, Div) else operand % a.divisor

    return sum((atom(a) * coefficient for a, coefficient in index.terms.items()), index.constant)


def every_point(axes):
    return dict(zip(axes, np.meshgrid(*(np.arange(axis.extent) for axis in axes), indexing="ij"), strict=True))


@seeded
@given(st.data())
def test_arithmetic_keeps_values_and_bounds(data):
    axes = [Axis(name, data.draw(st.integers(1, 9))) for name in "ijk"]
    at = every_point(axes)
    pool = [(Index.of(axis), at[axis]) for axis in axes]
    for _ in range(6):
        (a, x), (b, y) = data.draw(st.sampled_from(pool)), data.draw(st.sampled_from(pool))
        scale, divisor = data.draw(st.sampled_from([1, 2, 3, 4, 6, 12, -1, -4])), data.draw(st.integers(1, 12))
        shift = -min(int((x * scale + y).min()), 0) + data.draw(st.integers(0, 5))
        index, value = a * scale + b + shift, x * scale + y + shift
        quotient, remainder = index.divmod(divisor)
        pool += [(quotient, value // divisor), (remainder, value % divisor), (quotient * divisor + remainder, value)]
    for index, value in pool:
        assert np.all(evaluate(index, at) == value)
        assert index.range[0] <= value.min()
        assert value.max() <= index.range[1]
        relation, bound = data.draw(st.sampled_from(list(RELATIONS))), data.draw(st.integers(-1, 12))
        tests = [RELATIONS[g.relation](evaluate(g.index, at), g.bound) for g in guard(index, relation, bound)]
        assert np.all(math.prod(tests) == RELATIONS[relation](value, bound))


@seeded
@given(st.lists(st.sampled_from([1, 2, 2, 3, 4, 5]), min_size=1, max_size=5), st.data())
def test_a_reshape_keeps_the_row_major_position_and_undoes_itself(factors, data):
    def grouped():
        shuffled = data.draw(st.permutations(factors))
        cuts = sorted({0, len(factors), *data.draw(st.lists(st.integers(0, len(factors))))})
        return tuple(math.prod(shuffled[a:b]) for a, b in itertools.pairwise(cuts))

    shape, source = grouped(), grouped()
    axes = [Axis(f"a{dim}", n) for dim, n in enumerate(shape)]
    point = tuple(Coordinate(Index.of(axis) if axis.extent > 1 else ZERO) for axis in axes)
    moved = reshape(point, shape, source)
    expected = np.unravel_index(np.arange(math.prod(shape)).reshape(shape), source)
    for coordinate, wanted in zip(moved, expected, strict=True):
        assert np.all(evaluate(coordinate.index, every_point(axes)) == wanted)
    position = offset(moved, extents.dense_strides(source))
    assert np.all(evaluate(position, every_point(axes)) == np.arange(math.prod(shape)).reshape(shape))


def test_merging_contiguous_axes_leaves_no_division():
    merged = Index.of(Axis("m", 3 * 5 * 7))
    rest, k = merged.divmod(7)
    i, j = rest.divmod(5)
    assert i * 35 + j * 7 + k == merged


@seeded
@given(st.integers(0, 5000), st.sampled_from([inner_class, outer_class]))
def test_a_variant_holds_for_the_size_that_picked_it(size, classify):
    n = extents.symbol("n")
    variant = Variant({n: classify(size)})
    quotients = {q: size // divisor for q, (_, divisor) in variant.quotients.items()}
    half = extents.floor_divide(n + 1, 2)
    for extent in (n, half, extents.canonical(n - half), extents.maximum(n - 20, 0), extents.minimum(3 * n, 100)):
        value = extents.substitute(extent, {n: size})
        low, high = extents.bounds(variant(extent))
        assert extents.substitute(variant(extent), quotients) == value
        assert low <= value <= high


def test_sizes_fall_into_few_classes():
    assert len({inner_class(size) for size in range(1 << 16)}) < 100
    assert len({outer_class(size) for size in range(1 << 16)}) < 12
