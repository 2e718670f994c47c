"""Custom ops, the user's Triton kernels, control flow, side effects and flex_attention."""

import pytest
import torch
import triton
import triton.language as tl
from harness import DEVICE, assert_matches, check, compare, kernels, param, rand
from torch import Tensor
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch._library.effects import EffectType
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tfuse

needs_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")
addresses, notes = [], []


@torch.library.custom_op("tests::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, x: Tensor) -> None:
    addresses.append(total.data_ptr())
    total.add_(x)


@torch.library.custom_op("tests::fill_all", mutates_args=["targets", "spare"])
def fill_all(targets: list[Tensor], spare: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    for n, target in enumerate(targets):
        target.copy_(x * n)
    return x.neg(), x.abs()


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: Tensor) -> Tensor:
    assert x.t().is_contiguous()
    return x * 2


@torch.library.custom_op("tests::note", mutates_args=())
def note(x: Tensor) -> None:
    notes.append(x.item())


fill_all.register_fake(lambda targets, spare, x: (x.neg(), x.abs()))
doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, gradient: gradient * 2)
note.register_fake(lambda x: None)
note.register_effect(EffectType.ORDERED)
ACCUMULATE = ["tests.accumulate.default"]


@pytest.fixture(params=[True, False], ids=["v2", "v1"])
def either_functionalization(request):
    with torch._inductor.config.patch(enable_auto_functionalized_v2=request.param):
        yield


def test_a_custom_op_gets_the_strides_that_were_traced():
    check(lambda x: doubled(x.t().sin()) + 1, param(5, 7), fallbacks=["tests.doubled.default"])


@pytest.mark.usefixtures("either_functionalization")
@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[2:5], lambda t: t.t()[1]], ids=["whole", "rows", "column"])
def test_a_custom_op_overwrites_the_input_itself(part):
    def fn(total, x):
        accumulate(part(total), x.sin())
        accumulate(part(total), x)
        return total @ total

    total, x = rand(8, 8), rand(8)
    check(fn, total, x, fallbacks=ACCUMULATE)
    torch.compile(fn, backend="tfuse", options={})(total, x)
    assert addresses[-2:] == [part(total).data_ptr()] * 2


def test_a_custom_op_overwrites_a_product_that_is_done_with():
    def fn(a, b):
        product = a @ b
        accumulate(product[1:], a[1:])
        return product

    (plan,) = check(fn, rand(6, 6), rand(6, 6), fallbacks=ACCUMULATE, products="library")
    assert not kernels(plan)


def old_value_is_kept(a, b):
    product = a @ b
    copy = product.clone()
    accumulate(copy, product)
    return copy, product


def input_is_cloned_first(a, b):
    copy = a.clone()
    accumulate(copy, b)
    return copy, a + 1


def operand_is_a_snapshot(a, b):
    accumulate(a, a.t().clone())


@pytest.mark.parametrize("fn", [old_value_is_kept, input_is_cloned_first, operand_is_a_snapshot])
def test_a_copy_stays_where_the_original_is_needed(fn):
    check(fn, rand(6, 6), rand(6, 6), fallbacks=ACCUMULATE)


@pytest.mark.usefixtures("either_functionalization")
def test_lists_of_targets_and_empty_tensors_that_are_never_filled():
    def fn(a, x):
        fresh = torch.empty_like(x)
        return fresh, *fill_all([a, fresh], None, x)

    (plan,) = check(fn, rand(3, 4), rand(3, 4), fallbacks=["tests.fill_all.default"])
    assert not kernels(plan)


def test_side_effects_keep_their_order():
    def fn(x):
        note(x.sum())
        note(x[0] + 1)
        return x * 2

    x = torch.tensor([1.0, 5.0], device=DEVICE, requires_grad=True)
    for _ in ("cold", "warm"):
        notes.clear()
        torch._dynamo.reset()
        torch.compile(fn, backend="tfuse", fullgraph=True)(x).sum().backward()
        assert notes == [6, 2]
    assert x.grad.tolist() == [4, 4]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_cond_runs_a_plan_for_the_branch_that_is_taken(dynamic):
    def fn(x, w):
        return torch.cond(x.sum() > 0, lambda x: (x * w).softmax(1), lambda x: x.sin() + w, (x + 0,)) * 2

    compiled = torch.compile(fn, backend="tfuse", fullgraph=True, dynamic=dynamic)
    for sign, taken, other in [(1, "_softmax", "sin"), (-1, "sin", "_softmax")]:
        with tfuse.record() as plans:
            compare(compiled, lambda x, w, sign=sign: ((x * w).softmax(1) if sign > 0 else x.sin() + w) * 2,
                    (rand(4, 6).abs() * sign).requires_grad_(), param(6))  # fmt: skip
        ops = {op for plan in plans for segment in kernels(plan) for op in segment.ops}
        assert taken in ops
        assert other not in ops
        assert not any(plan.fallbacks for plan in plans)


def test_while_loop():
    def fn(x, limit):
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        return torch.while_loop(lambda i, x: i < limit, lambda i, x: (i + 1, (x * 2).sin()), (start, x))

    def eager(x, limit):
        for _ in range(limit):
            x = (x * 2).sin()
        return limit.clone(), x

    compiled = torch.compile(fn, backend="tfuse", fullgraph=True)
    with tfuse.record() as plans:
        for count in (3, 0):
            compare(compiled, eager, rand(5, 3), torch.tensor(count, device=DEVICE))
    assert [plan.launches for plan in plans] == [1, 1, 1]


@pytest.mark.long
def test_branches_on_a_size_that_give_different_sizes():
    def fn(x):
        return torch.cond(x.shape[0] > 4, lambda x: x[1:].sin(), lambda x: x.repeat(2, 1), (x,)).sum(1) * 2

    compiled = torch.compile(fn, backend="tfuse", fullgraph=True, dynamic=True)
    for rows in (7, 3):
        compare(compiled, lambda x: (x[1:].sin() if len(x) > 4 else x.repeat(2, 1)).sum(1) * 2, rand(rows, 5))


@pytest.mark.long
def test_a_loop_has_gradients():
    def fn(x, w):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, (x * w).tanh()), (torch.tensor(0), x))[1]

    compiled = torch.compile(fn, backend="tfuse", fullgraph=True)
    compare(compiled, lambda x, w: (((x * w).tanh() * w).tanh() * w).tanh(), param(4, 3), param(3))


@pytest.mark.long
def test_updates_in_place_come_back_from_the_cache(monkeypatch):
    def fn(cache, x):
        cache[1] = x.sin()
        torch.ops.tests.accumulate(cache[2:], x)
        return cache @ x

    compare(torch.compile(fn, backend="tfuse", fullgraph=True), fn, rand(4, 6), rand(6))
    torch.compiler.reset()
    monkeypatch.setattr("tfuse.frontend.backend.import_graph", None)
    compare(torch.compile(fn, backend="tfuse", fullgraph=True), fn, rand(4, 6), rand(6))


@pytest.mark.long
def test_scan_and_map():
    def fn(xs):
        last, each = scan(lambda total, x: (total * 0.5 + x.cos(), total.sin()), torch.zeros_like(xs[0]), xs)
        return last, map_rows(lambda row: row.softmax(0), each)

    def eager(xs):
        totals = [torch.zeros_like(xs[0])]
        for x in xs:
            totals.append(totals[-1] * 0.5 + x.cos())
        return totals[-1], torch.stack(totals[:-1]).sin().softmax(1)

    compare(torch.compile(fn, backend="tfuse", fullgraph=True), eager, rand(3, 5))


@pytest.mark.long
def test_a_nested_region():
    block = torch.compiler.nested_compile_region(lambda x, w: (x * w).tanh() + x)
    check(lambda x, w: block(block(x, w), w), param(4, 6), param(6))


@triton.jit
def add_scaled(x, out, count, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * scale + 1, at < count)


@needs_a_gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("tuned", [False, True])
def test_a_triton_kernel_needs_no_clone_and_no_fill(dynamic, tuned):
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64)]
    kernel = triton.autotune(configs, key=[])(add_scaled) if tuned else add_scaled
    options = {} if tuned else {"BLOCK": 32}

    def fn(x, cache):
        out, count = torch.empty_like(x), x.numel()

        def grid(meta):
            return (triton.cdiv(count, meta["BLOCK"]),)

        kernel[grid](x, out, count, 2, **options)
        kernel[grid](out, cache[1], count, 3, **options)
        return out

    (plan,) = check(fn, rand(5, 30), rand(3, 5, 30), dynamic=dynamic)
    assert not kernels(plan)


def attention(q, k, v, bias):
    positions = torch.arange(q.shape[2], device=q.device)
    scores = (q @ k.mT / q.shape[3] ** 0.5).tanh() + bias[:, None, None]
    return scores.masked_fill(positions[:, None] < positions, -torch.inf).softmax(-1) @ v


def flex(q, k, v, bias, mask):
    return flex_attention(q * 1, k, v, lambda score, b, h, m, n: score.tanh() + bias[h], mask) * 1


def causal_mask(length):
    return create_block_mask(lambda b, h, m, n: m >= n, None, None, length, length, device=DEVICE)


@pytest.mark.long
def test_flex_attention_in_inference():
    inputs = [*(rand(1, 2, 128, 16, dtype=torch.float16) for _ in range(3)), rand(2, dtype=torch.float16)]
    actual = torch.compile(flex, backend="tfuse", fullgraph=True)(*inputs, causal_mask(128))
    assert_matches(actual, attention(*inputs), attention(*(x.double() for x in inputs)))


@needs_a_gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_flex_attention_trains_without_the_score_matrix(dynamic):
    length, bias = 4096, rand(2, dtype=torch.float16)
    inputs, mask = [param(1, 2, length, 64, dtype=torch.float16) for _ in range(3)], causal_mask(length)
    compiled = torch.compile(flex, backend="tfuse", fullgraph=True, dynamic=dynamic)
    with tfuse.record() as plans:
        compare(lambda *qkv: compiled(*qkv, bias, mask), lambda *qkv: attention(*qkv, bias.to(qkv[0])), *inputs)
    assert [plan.fallbacks for plan in plans] == [(), ()]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(*inputs, bias, mask).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < length * length * 2
