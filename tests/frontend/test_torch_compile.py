"""What users of `torch.compile` do around it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_matches, check, compare, compile_for_the_gpu, kernels, param, rand
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tfuse
from tfuse.runtime import torch_cuda
from tfuse.sched.device import Device

needs_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")


def compiled(fn, **kwargs):
    return torch.compile(fn, backend="tfuse", **{"fullgraph": True, **kwargs})


def left_to_pytorch(plans):
    return {op for plan in plans for op in plan.fallbacks}


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    def block(x, w):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=inside or torch.is_autocast_enabled(DEVICE)):
            return F.layer_norm(F.gelu(x @ w) + x, (16,)) @ w

    def around(fn):
        return torch.autocast(DEVICE, torch.bfloat16, enabled=not inside)(fn)

    with tfuse.record() as plans:
        compare(around(compiled(block)), around(block), param(8, 16), param(16, 16))
    assert len(plans) == 2
    assert not left_to_pytorch(plans)


@pytest.mark.parametrize("eager_random", [False, True])
def test_a_checkpoint_draws_the_same_mask_again_and_saves_no_activation(eager_random):
    def fn(x, w):
        return checkpoint(lambda x: F.dropout(x @ w, 0.5) ** 2, x, use_reentrant=False)

    x, w = param(12, 16), torch.eye(16, device=DEVICE)
    with tfuse.record() as plans:
        y = compiled(fn, options={"eager_random": eager_random, "products": "library"})(x, w)
        y.sum().backward()
    assert 0 < (y == 0).sum() < y.numel()
    torch.testing.assert_close(x.grad, torch.where(y == 0, 0, 8 * x))
    assert [segment.ops for segment in plans[1].segments].count(("mm",)) == 2


@pytest.mark.long
def test_a_checkpoint_around_attention_with_dropout():
    def fn(q, v):
        return checkpoint(lambda q: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5), q, use_reentrant=False)

    q, v = param(1, 2, 16, 16), torch.eye(16, device=DEVICE).repeat(1, 2, 1, 1).requires_grad_()
    weights = compiled(fn)(q, v)
    weights.backward(v.detach())
    assert 0 < (weights == 0).sum() < weights.numel()
    torch.testing.assert_close(v.grad, weights.mT, atol=2e-3, rtol=2e-3)


@pytest.mark.long
def test_a_selective_checkpoint_keeps_what_its_policy_says():
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    def fn(x, w):
        return checkpoint(lambda x: (x @ w).softmax(1).sin(), x, use_reentrant=False, context_fn=contexts)

    _, backward = check(fn, param(6, 8), rand(8, 8))
    assert [segment.ops for segment in backward.segments].count(("mm",)) == 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param(torch.optim.AdamW, {"foreach": True}, id="AdamW-foreach"),
        pytest.param(torch.optim.AdamW, {"foreach": False}, id="AdamW", marks=pytest.mark.long),
        pytest.param(torch.optim.SGD, {"foreach": True, "momentum": 0.9}, id="SGD", marks=pytest.mark.long),
    ],
)
def test_a_compiled_optimizer_follows_a_changing_rate(kind, options):
    start = [rand(*shape) for shape in [(7, 9), (30,), (4, 4)]]
    gradients = [[torch.randn_like(weight) for weight in start] for _ in range(3)]

    def trained(wrap, dtype):
        weights = [weight.to(dtype, copy=True).requires_grad_() for weight in start]
        optimizer = kind(weights, lr=0.1 if options["foreach"] else torch.tensor(0.1, dtype=dtype), **options)
        step = wrap(optimizer.step)
        for each in gradients:
            for weight, gradient in zip(weights, each, strict=True):
                weight.grad = gradient.to(dtype, copy=True)
            step()
            optimizer.param_groups[0]["lr"] *= 0.5
        return weights

    # Dynamo traces the form of the step that keeps its counters in float32 tensors, so that form is the reference.
    eager = trained(lambda step: torch.compile(step, backend="eager"), torch.float32)
    torch._dynamo.reset()
    with tfuse.record() as plans:
        actual = trained(lambda step: torch.compile(step, backend="tfuse"), torch.float32)
    for results in zip(actual, eager, trained(lambda step: step, torch.float64), strict=True):
        assert_matches(*results)
    assert not left_to_pytorch(plans)
    assert 0 < plans[-1].launches <= 3


def test_aliased_inputs_see_each_others_updates():
    def fn(a, b):
        a.mul_(2)
        return a + b

    run = compiled(fn)
    for views in (lambda x: (x, x), lambda x: (x[1:], x[:-1])):
        x = rand(9, 4)
        expected = x.clone()
        with tfuse.record() as plans:
            assert torch.equal(run(*views(x)), fn(*views(expected)))
        assert torch.equal(x, expected)
        assert not plans[0].fallbacks


def test_outputs_alias_what_they_alias_in_eager():
    def fn(x):
        y = x * 2
        return x[1], y, y.t(), y, y.clone(), x

    x = rand(3, 4)
    outputs, expected = [x, *compiled(fn)(x)], [x, *fn(x)]
    for results in (outputs, expected):
        memory = [tensor.untyped_storage().data_ptr() for tensor in results]
        assert [memory.index(address) for address in memory] == [0, 0, 2, 2, 2, 5, 0]
    torch.testing.assert_close(outputs, expected)


def test_graph_breaks():
    def fn(x):
        y = x.sin()
        return (y * 2 if y.sum() > -100 else y).cos()

    with tfuse.record() as plans:
        compare(compiled(fn, fullgraph=False), fn, param(9))
    assert len(plans) == 4


def test_a_marked_dimension_is_compiled_once():
    counter = CompileCounterWithBackend("tfuse")
    fn = torch.compile(lambda x: x.softmax(0).flatten(), backend=counter)
    for rows in (3, 70):
        x = rand(rows, 6)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(fn(x), x.softmax(0).flatten())
    assert counter.frame_count == 1


def test_sizes_that_depend_on_data():
    def fn(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x[x > 0].exp() * 2, x[:n].sum(0) + n

    run = compiled(fn)
    for count, x in [(3, param(6, 5)), (0, (-rand(6, 5).abs()).requires_grad_())]:
        compare(run, fn, x, torch.tensor(count, device=DEVICE))


def test_changing_python_scalars_stop_compiling():
    counter = CompileCounterWithBackend("tfuse")
    fn, x = torch.compile(lambda x, scale, shift: x * scale / 3 + shift, backend=counter), rand(9)
    for step in range(2, 7):
        torch.testing.assert_close(fn(x, 0.3 * step, step), x * (0.3 * step) / 3 + step)
    assert counter.frame_count == 2


def test_a_python_position_into_a_cache():
    def fn(cache, new, position):
        cache[:, position] = new
        return cache[:, : position + 1].sum(1)

    run = compiled(fn, dynamic=True)
    for position in (2, 11):
        compare(run, fn, rand(3, 20, 8), rand(3, 8), position)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_a_cpu_scalar_is_read_at_each_call(dtype):
    def fn(x, scale):
        return x * scale + (scale + 1)

    run = compiled(fn)
    for value in (2, 5):
        compare(run, fn, param(9), torch.tensor(value, dtype=dtype))


def test_complex_tensors_are_left_to_pytorch():
    def fn(x, angles):
        turned = torch.view_as_complex(x.sin().view(4, 3, 2)) * torch.polar(torch.ones_like(angles), angles).conj()
        return torch.view_as_real(turned).flatten(1) * 2, torch.fft.rfft(x).abs()

    with tfuse.record() as plans:
        compare(compiled(fn), fn, param(4, 6), rand(3))
    assert "aten.polar.default" in left_to_pytorch(plans)
    assert plans[0].launches


def test_sparse_tensors_are_left_to_pytorch():
    def fn(matrix, x):
        return torch.sparse.mm(matrix.relu().to_sparse(), x.sin()).relu() + 1

    with tfuse.record() as plans:
        compare(compiled(fn, fullgraph=False), fn, rand(6, 6), param(6, 4))
    assert plans


@pytest.mark.long
def test_a_sparse_gradient():
    table, tokens = param(9, 4), torch.tensor([1, 5, 1], device=DEVICE)

    def fn(table):
        return F.embedding(tokens, table, sparse=True).sin().sum()

    (actual,), (expected,) = (torch.autograd.grad(run(table), table) for run in (compiled(fn, fullgraph=False), fn))
    assert actual.is_sparse
    torch.testing.assert_close(actual.to_dense(), expected.to_dense())


def test_inference_mode():
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6)).to(DEVICE)

    def fn(x, total):
        total[1:] += model(x)
        return total.relu()

    with torch.inference_mode():
        x, total = rand(3, 4), rand(4, 6)
        expected = total.clone()
        result = compiled(fn)(x, total)
        torch.testing.assert_close((result, total), (fn(x, expected), expected))
    assert result.is_inference()


def test_backward_twice_with_retain_graph():
    def fn(x, w):
        return (x @ w).index_add(0, torch.arange(2, device=x.device), x[:2]).tanh().sum()

    x, w = param(4, 4), param(4, 4)
    loss, expected = compiled(fn)(x, w), torch.autograd.grad(fn(x, w), (x, w))
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, (x, w), retain_graph=True), expected)


def test_a_gradient_that_forward_has_computed():
    class Precomputed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward((x @ x).cos())
            return x.sin()

        @staticmethod
        def backward(context, gradient):
            return context.saved_tensors[0]

    check(lambda x: Precomputed.apply(x), param(5, 5))


@pytest.mark.long
def test_a_module_with_buffers_hooks_and_tied_weights():
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 6)).to(DEVICE)
    model[2].weight = model[0].weight
    model[1].register_forward_hook(lambda module, args, result: result.relu())
    twin, x = copy.deepcopy(model), rand(9, 6)
    for run in (compiled(lambda x: model(x)), twin):
        for _ in range(2):
            run(x).square().mean().backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


@needs_a_gpu
def test_kernels_run_on_the_current_stream():
    run, x, stream = compiled(lambda x: x.sin().sum(1)), torch.zeros(64, 64, device=DEVICE), torch.cuda.Stream()
    run(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        result = run(x.fill_(1))
    stream.synchronize()
    torch.testing.assert_close(result, x.sin().sum(1))


@needs_a_gpu
def test_a_stream_inside_the_function():
    stream = torch.cuda.Stream()

    def fn(x):
        y = x.sin()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            z = y @ y + 1
        torch.cuda.current_stream().wait_stream(stream)
        return z * 2

    compare(compiled(fn, fullgraph=False), fn, rand(512, 512))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_tensors_on_another_device_than_the_current():
    compare(compiled(lambda x: x.softmax(1) @ x), lambda x: x.softmax(1) @ x, rand(9, 9).to("cuda:1").requires_grad_())
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_eager_rounding_gives_eagers_bits(dtype):
    def fn(a, b, c):
        return ((a * b + c) / (b.abs() + 1) - a).sigmoid() * c, (a.float() / b.float() + c) * a

    args = [rand(40, 50, dtype=dtype) for _ in range(3)]
    with tfuse.record() as plans:
        exact = compiled(fn, options={"eager_rounding": True})(*args)
    assert all(map(torch.equal, exact, fn(*args)))
    assert not torch.equal(compiled(fn)(*args)[0], fn(*args)[0])
    assert plans[0].launches == 1
    assert "div_rn" in plans[0].source
    assert "exp2" not in plans[0].source
    compile_for_the_gpu(plans)


def test_eager_rounding_in_backward():
    def fn(a, b):
        return (a * b + a).relu() * b

    args, seed = [param(40, 50, dtype=torch.bfloat16) for _ in range(2)], rand(40, 50, dtype=torch.bfloat16)
    run = compiled(fn, options={"eager_rounding": True})
    assert all(
        map(torch.equal, torch.autograd.grad(run(*args), args, seed), torch.autograd.grad(fn(*args), args, seed))
    )


def test_batch_invariant_leaves_sums_along_a_scan_to_pytorch():
    def fn(x):
        return x.cumsum(1), x.cummax(1).values, (x > 0).cumsum(1)

    (plan,) = tfuse.explain(fn, rand(3, 9), batch_invariant=True).plans
    assert [segment.ops for segment in plan.segments if segment.kind == "fallback"] == [("cumsum",)]


def test_eager_random_draws_eagers_numbers():
    def fn(x):
        noise = torch.randn_like(x) + torch.rand(x.shape, device=x.device)
        return F.dropout(x, 0.5) + noise, torch.randint(9, (5,), device=x.device), torch.empty_like(x).uniform_()

    x, results = param(8, 6), []
    for run in (compiled(fn, options={"eager_random": True}), fn):
        torch.manual_seed(3)
        outputs = run(x)
        results.append([*outputs, *torch.autograd.grad(outputs[0].sum(), x), torch.rand(3, device=DEVICE)])
    assert all(map(torch.equal, *results))


def test_float8_is_left_to_pytorch_on_an_older_gpu(monkeypatch):
    monkeypatch.setattr(torch_cuda, "describe", lambda device: Device(architecture=80))
    (plan,) = tfuse.explain(lambda x: (x * 2).to(torch.float8_e4m3fn), rand(64)).plans
    assert plan.fallbacks == ("aten._to_copy.default",)
    assert "sm_89" in plan.segments[-1].reason


def broad_sample(x, w, tokens, cache):
    rows = F.layer_norm(F.dropout(F.embedding(tokens, w), 0.1), (256,), w[0], w[1])
    cache[:, tokens[:4]] = x[:4].detach()
    mixed = torch.cat([F.gelu(rows)[:, 128:], F.silu(x)[:, :128]], 1).half().erf()
    return F.cross_entropy(mixed @ w.half().t(), tokens), x.cumsum(1), x.argmax(0), x.detach().to(torch.float8_e5m2)


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_kernels_compile_for(target):
    x, w = param(512, 256, dtype=torch.bfloat16), param(1000, 256, dtype=torch.bfloat16)
    args = x, w, torch.arange(512, device=DEVICE), rand(2, 600, 256, dtype=torch.bfloat16)
    plans = tfuse.explain(broad_sample, *args, cpu="interpret").plans
    if target != "sm_80":
        plans += tfuse.explain(lambda x: (x / x.abs().amax()).to(torch.float8_e4m3fn), x.detach()).plans
    segments = [segment for plan in plans for segment in kernels(plan)]
    assert {segment.kind for segment in segments} >= {"reduction", "normalization", "scan"}
    assert all(segment.compile(target).registers for segment in segments)
