"""Each rewrite of values, against evaluating at every point what was there before it. Data hold NaN and infinities."""

import math
from contextlib import suppress
from functools import cache, reduce

import pytest
import torch
from fuzz_settings import for_all
from harness import DEVICE
from hypothesis import assume
from hypothesis import strategies as st
from test_index_algebra import evaluate as evaluate_index

import tfuse
from tfuse.graph.index import Axis, Index
from tfuse.graph.pointwise import OPS
from tfuse.sched import values
from tfuse.sched.domain import Domain
from tfuse.sched.monoids import MONOIDS, WEIGHTED, identity
from tfuse.sched.peeling import peeled
from tfuse.sched.sums import simpler_sum
from tfuse.sched.values import Buffer, Value, apply, const, part

SPECIAL = [math.nan, math.inf, -math.inf]
MILD = [-3.0, -1.0, -0.5, 0.0, 1.0, 2.0, 2.5]
EXTREME = [-0.0, 1e-42, 1e-38, 1e-6, 1 / 3, 257.0, 7e4, 3e38]
OWN_OPS = {"fast_exp": torch.exp, "reaches": lambda a, b: (a == b) | a.isnan()}
FOLDS = {"add": torch.sum, "mul": torch.prod, "maximum": torch.amax, "minimum": torch.amin}


def evaluator(axes, memory):
    """Gives a value at every point: a tensor with a dimension for each axis."""
    at = {a: torch.arange(a.extent).view([-1 if b == a else 1 for b in axes]) for a in axes}

    def index(of):
        return evaluate_index(of, at) + torch.zeros([1] * len(axes), dtype=torch.int64)

    @cache
    def evaluate(value):
        if value.op == "part":
            fold = value.sources[0]
            state = MONOIDS[fold.arg].reduce(
                fold.sources, lambda op, x: Value("reduce", x.dtype, values.Join(op), (x,), over=fold.over)
            )
            return evaluate(state[value.arg])
        sources = list(map(evaluate, value.sources))
        match value.op:
            case "const":
                return torch.full([1] * len(axes), value.arg, dtype=value.dtype)
            case "index":
                return index(value.index)
            case "load":
                return memory[value.buffer.slot][index(value.index)].to(value.dtype)
            case "map":
                return (OWN_OPS.get(value.arg) or getattr(torch, value.arg))(*sources)
            case "convert" | "round":
                return sources[0].to(value.arg or value.dtype).to(value.dtype)
            case "store":
                address, stored, *_ = torch.broadcast_tensors(index(value.index), *sources, *map(at.get, value.over))
                return list(zip(address.flatten().tolist(), stored.flatten().tolist(), strict=True))
        whole = torch.broadcast_tensors(*sources, *map(at.get, value.over))[0]
        return reduce(
            lambda x, axis: FOLDS[value.arg.op if value.op == "reduce" else value.name](x, axes.index(axis), True),
            value.over,
            whole,
        )

    return evaluate


def tensors(count, numbers, dtype=torch.float64):
    elements = st.lists(st.sampled_from(numbers), min_size=count, max_size=count)
    return elements.map(lambda drawn: torch.tensor(drawn, dtype=torch.float64).to(dtype))


def rows(count):
    """Mostly plain numbers, so that one NaN or infinity is not hidden by another."""
    return st.one_of(*(tensors(count, MILD * 2 + special) for special in ([], [-math.inf], [math.inf], SPECIAL)))


def loaded(slot, index, dtype=torch.float64):
    return values.load(Buffer(slot, dtype, 1 << 20), index)


def folded(name, over, *operands):
    return Value("fold", operands[0].dtype, name, MONOIDS[name].lift(*operands), over=frozenset([over]))


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(
        *torch.broadcast_tensors(actual, expected), rtol=tolerance, atol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "sqrt", "maximum", "minimum", "abs", "neg"])
def test_a_rounding_is_skipped_only_where_it_changes_nothing(op, narrow):
    i, _ = axes = Axis("i", 4), Axis("j", 4)
    evaluate = evaluator(axes, [torch.tensor([3.3, -0.7, 0.001, 100.5]).to(narrow)])
    a, b = (loaded(0, Index.of(axis), narrow) for axis in axes)
    results = [apply(op, a, b) if "{1}" in OPS[op].floats else apply(op, a)]
    results += [part(folded(op, i, a), 0)] if op in ("add", "mul", "maximum", "minimum") else []
    for result in results:
        assert_same(evaluate(values.rounded(result, narrow)), evaluate(result).to(narrow).float())


@for_all(st.data(), quick=100, long=5000)
def test_folding_constants_and_skipping_roundings_change_no_value(data):
    i, j = axes = Axis("i", 3), Axis("j", 4)
    narrow, numbers = data.draw(st.sampled_from([torch.bfloat16, torch.float16])), MILD + SPECIAL + EXTREME
    memory = [data.draw(tensors(4, numbers, dtype)) for dtype in (narrow, torch.float32)]
    evaluate = evaluator(axes, memory)
    pool = [loaded(0, Index.of(j), narrow), loaded(1, Index.of(i), torch.float32)]
    pool += [const(data.draw(st.sampled_from(numbers)), torch.float32) for _ in range(3)]
    for _ in range(8):
        op = data.draw(
            st.sampled_from(
                ["add", "sub", "mul", "maximum", "minimum", "abs", "neg", "sqrt", "div", "round", "where", "fold"]
            )
        )
        a, b = (data.draw(st.sampled_from(pool)) for _ in range(2))
        if op == "round":
            plain, new = Value(op, a.dtype, narrow, (a,)), values.rounded(a, narrow)
        elif op == "fold":
            plain = new = part(folded(data.draw(st.sampled_from(["add", "maximum"])), j, a), 0)
        else:
            test = [values.convert(data.draw(st.sampled_from(pool)), torch.bool)] * (op == "where")
            sources = (*test, a, b) if "{1}" in OPS[op].floats else (a,)
            plain, new = Value("map", a.dtype, op, sources), apply(op, *sources)
        # A hoisted reciprocal rounds twice, and that of a huge divisor is subnormal: numerics.md allows 8 units.
        close = {"rtol": 8 * 2.0**-23, "atol": 2.0**-149} if new.arg == "mul" != op else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(*torch.broadcast_tensors(evaluate(new), evaluate(plain)), equal_nan=True, **close)
        assert (
            not (evaluate(new) < values._least(new, values.LOOK_BACK) * (1 - 1e-6) - 1e-44)
            .logical_and(evaluate(new) >= 0)
            .any()
        )
        pool.append(new)


@for_all(st.data(), quick=60, long=2000)
def test_integer_constants_wrap_and_convert_as_tensors_do(data):
    dtypes = st.sampled_from([torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
    dtype, other = data.draw(dtypes), data.draw(dtypes | st.sampled_from([torch.bool, torch.float32]))
    numbers, op = (
        [data.draw(st.integers(-(2**40), 2**40)) for _ in "ab"],
        data.draw(st.sampled_from(list(values._FOLDED))),
    )
    expected = getattr(torch, op)(*(torch.tensor(n).to(dtype) for n in numbers)).to(other)
    assert values.convert(apply(op, *(const(n, dtype) for n in numbers)), other).arg == expected.item()


def _reference(name, x, u):
    """What each component of a monoid's state means."""
    shift = x.max().clamp(min=torch.finfo(x.dtype).min)
    weights, moments = (x - shift).exp(), [x.mean(), (x - x.mean()).square().sum()]
    return {
        **{op: [function(x, 0)] for op, function in FOLDS.items()},
        "argmax": [x.max(), x.argmax()],
        "argmin": [x.min(), x.argmin()],
        "moments": [x.new_tensor(len(x)), *(moments if x.isfinite().all() else [None, None])],
        "exponentials": [shift, weights.sum()],
        **{own: [shift, weights.sum(), (weights * u).sum()] for own in WEIGHTED},
        "centred": [shift, weights.sum(), (weights * (x - shift)).sum()],
        "crossed": [shift, weights.sum(), (weights * (u - u.max())).sum(), u.max()],
    }[name.removeprefix("pairwise_").removesuffix("_in_order")]


@for_all(st.sampled_from(list(MONOIDS)), st.integers(1, 5), st.data(), quick=120, long=5000)
def test_a_monoid_gives_one_result_however_it_is_bracketed(name, count, data):
    monoid, j, x, u = MONOIDS[name], Axis("j", count), data.draw(rows(count)), data.draw(tensors(count, MILD))
    evaluate = evaluator((j,), [x, u])

    def operands(at):
        second = [Value("index", torch.int64, index=at)] if name.startswith("arg") else [loaded(1, at)]
        return [loaded(0, at), *second * (name.startswith("arg") or name in (*WEIGHTED, "centred", "crossed"))]

    states = [monoid.lift(*operands(Index(constant=n))) for n in range(count)]
    # An accumulator starts as the identity, and so does a program that has no share.
    states += [monoid.identity(states[0])] * data.draw(st.integers(1, 2))
    states = data.draw(st.permutations(states))
    while len(states) > 1:
        n = data.draw(st.integers(0, len(states) - 2))
        states[n : n + 2] = [monoid.combine(*states[n : n + 2])]
    for k, expected in enumerate(_reference(name, x, u)):
        for actual in (states[0][k], part(folded(name, j, *operands(Index.of(j))), k)) if expected is not None else ():
            assert_same(evaluate(actual), expected, 1e-12)
    if name == "moments" and not x.isfinite().all():
        assert evaluate(monoid.finish(states[0])[2]).isnan().all()


def test_an_identity_leaves_every_integer_and_bool_alone():
    for dtype in (torch.bool, torch.uint8, torch.int8):
        every = torch.arange(256).to(dtype)
        for op in FOLDS:
            assert torch.equal(getattr(torch, op)(every, torch.tensor(identity(op, dtype).arg, dtype=dtype)), every)


@for_all(st.integers(1, 4), st.lists(st.integers(-2, 5), min_size=2, max_size=2), rows(2), quick=40, long=1000)
def test_the_sum_of_a_one_hot(count, picks, x):
    i, j = axes = Axis("i", 2), Axis("j", count)
    hit = apply("eq", Value("index", torch.int64, index=Index.of(j)), loaded(1, Index.of(i), torch.int64))
    term, evaluate = (
        apply("where", hit, loaded(0, Index.of(i)), const(0, x.dtype)),
        evaluator(axes, [x, torch.tensor(picks)]),
    )
    assert_same(evaluate(simpler_sum(term, frozenset([j]))), evaluate(part(folded("add", j, term), 0)))


@for_all(rows(4), rows(4), st.data(), quick=250, long=8000)
def test_sums_that_a_softmax_weights(first, second, data):
    j = Axis("j", 4)
    evaluate, (x, y) = evaluator((j,), [first, second]), (loaded(slot, Index.of(j)) for slot in range(2))

    def log_softmax(z):
        statistics = folded("exponentials", j, z)
        return apply("sub", apply("sub", z, part(statistics, 0)), apply("log", part(statistics, 1)))

    def expression(depth):
        op = data.draw(st.sampled_from(["leaf", "add", "sub", "neg", "scale"][: 5 if depth else 1]))
        if op == "leaf":
            return data.draw(st.sampled_from([x, y, log_softmax(x), log_softmax(y), const(2, x.dtype)]))
        if op == "scale":
            return apply(data.draw(st.sampled_from(["mul", "div"])), expression(depth - 1), const(-2, x.dtype))
        return apply(op, *(expression(depth - 1) for _ in range(1 + (op != "neg"))))

    statistics = folded("exponentials", j, x)
    softmax = apply("div", apply("fast_exp", apply("sub", x, part(statistics, 0))), part(statistics, 1))
    term = apply("mul", data.draw(st.sampled_from([softmax, apply("exp", log_softmax(x))])), expression(2))
    simpler = simpler_sum(term, frozenset([j]))
    assume(simpler is not None)
    assert_same(evaluate(simpler), evaluate(part(folded("add", j, term), 0)), 1e-11)


@for_all(st.integers(1, 3), st.integers(4, 19), st.integers(0, 5), st.integers(0, 5), st.data(), quick=80, long=3000)
def test_a_peeled_domain_stores_the_same_once(count, length, gap, start, data):
    i, j, name = (
        Axis("i", count),
        Axis("j", length),
        data.draw(st.sampled_from(["add", "maximum", "argmin", "moments", "exponentials"])),
    )
    memory = [data.draw(rows(count * (length + gap) + start))]
    x, position = (
        loaded(0, Index.of(i) * (length + gap) + Index.of(j) + start),
        Value("index", torch.int64, index=Index.of(j)),
    )
    fold = folded(name, j, x, *[position] * (name == "argmin"))
    last = values.convert(part(fold, len(fold.sources) - 1), x.dtype)
    wide = values.store(Buffer(1, x.dtype, 99), Index.of(i) * length + Index.of(j), apply("sub", x, last), [i, j])
    domain = Domain((i, j), (wide, values.store(Buffer(2, x.dtype, 9), Index.of(i), last, [i])))

    def stored(own):
        evaluate = evaluator(own.axes, memory)
        found = [(store.buffer.slot, *pair) for store in own.stores for pair in evaluate(store)]
        return torch.tensor(sorted(found, key=lambda entry: entry[:2]), dtype=torch.float64)

    new = None
    with suppress(tfuse.ScheduleError):
        new = peeled(domain, j)
    assume(new is not None)
    torch.testing.assert_close(stored(new), stored(domain), rtol=1e-12, atol=1e-12, equal_nan=True)


@for_all(
    st.permutations([0.0, -0.0, 0, False, 1, 1.0, True, *SPECIAL]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int8]),
    quick=3,
    long=30,
)
def test_only_subexpressions_that_are_equal_are_shared(numbers, dtype):
    def fn(x):
        return [(x * number).reciprocal() for number in numbers] + [x.flip(0) + 1, x.flip(1) + 1, x.flip(0) + 1]

    x = torch.tensor([[1, -2], [4, 0]], dtype=dtype, device=DEVICE)
    torch.testing.assert_close(tfuse.fuse(fn)(x), fn(x), rtol=0, atol=0, equal_nan=True)
