"""An exported file as a custom op: under PyTorch's compilers and transforms, and at each size that was planned."""

import itertools

import exported_cases as cases
import pytest
import torch
import torch.nn.functional as F
from exported_cases import close
from harness import DEVICE, param, rand
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tfuse

SETTINGS = {"scale": 2.0}
long = pytest.mark.long
BACKENDS = [pytest.param(name, marks=long) for name in ("aot_eager", "inductor", "tfuse")]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("ops"), itertools.count()

    def load(plan, name="fused"):
        plan.export(path := folder / f"file_{next(numbers)}.py")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", str(int(DEVICE == "cpu")))
            return getattr(cases.load(path), name)

    return load


@pytest.fixture(scope="module")
def export(load):
    def export(fn, *calls, **options):
        fused = tfuse.fuse(fn, **options)
        plans = [fused.plan(*call) for call in calls]
        return load(plans[0], getattr(fn, "__name__", "<lambda>").replace("<lambda>", "fused"))

    return export


def compiled(fn, backend="aot_eager", **settings):
    return torch.compile(fn, backend=backend, fullgraph=True, **settings)


def with_gradients(fn, *args, used=None):
    results = fn(*args)
    results = results if isinstance(results, tuple | list) else [results]
    total = sum(own.sin().sum() for n, own in enumerate(results) if own.requires_grad and (not used or n in used))
    inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    return list(results), torch.autograd.grad(total, inputs, allow_unused=True)


def add_norm(x, residual, weight, eps):
    h = x + residual
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * weight, h


def norm_call(rows, eps=1e-3):
    return param(rows, 8), param(rows, 8), param(8), eps


@pytest.fixture(scope="module")
def norm(export):
    return export(add_norm, norm_call(4), norm_call(1))


@pytest.mark.parametrize("rows", [1, 4, pytest.param(7, marks=long)])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_one_file_serves_each_size_and_each_set_of_gradients(norm, rows, used):
    args = norm_call(rows)
    close(with_gradients(norm, *args, used=used), with_gradients(add_norm, *args, used=used))


@pytest.mark.parametrize("backend", ["aot_eager", *BACKENDS[1:]])
def test_under_torch_compile(norm, backend):
    def around(inner):
        return lambda x, residual, weight, eps: inner(x.cos(), residual, weight, eps)[0] * 2

    function = compiled(around(norm), backend)
    for args in (norm_call(4), norm_call(1, 0.5)):
        close(with_gradients(function, *args), with_gradients(around(add_norm), *args))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=long)])
def test_a_program_of_torch_export_serves_one_row_and_has_a_backward(norm, strict, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, x, residual, weight):
            return norm(x, residual, weight, 1e-3)

    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Layer(), norm_call(4)[:3], dynamic_shapes=(rows, rows, None), strict=strict)
    assert "torch.ops.tfuse_exported.add_norm_" in program.graph_module.code
    if strict:
        torch.export.save(program, tmp_path / "layer.pt2")
        program = torch.export.load(tmp_path / "layer.pt2")
    for args in (norm_call(1), norm_call(4)):
        close(with_gradients(program.module(), *args[:3]), with_gradients(add_norm, *args))
    with pytest.raises(ValueError, match="x of shape"):
        program.module()(rand(8, 5).t(), rand(5, 8), rand(8))


def test_under_vmap(norm):
    args = param(3, 4, 8), param(4, 3, 8), param(8), 1e-3
    close(*(with_gradients(torch.vmap(fn, (0, 1, None, None)), *args) for fn in (norm, add_norm)))
    args = norm_call(4)
    seeds, (ours, eager) = rand(3, 4, 8), (fn(*args)[0] for fn in (norm, add_norm))
    rows = (torch.vmap(lambda seed, y=y: torch.autograd.grad(y, args[:3], seed))(seeds) for y in (ours, eager))
    close(*rows)


def test_transforms_that_it_cannot_serve_raise(norm):
    x, residual, weight, eps = (own.detach() if n < 3 else own for n, own in enumerate(norm_call(4)))
    with forward_ad.dual_level(), pytest.raises(TypeError, match="x has a tangent"):
        norm(forward_ad.make_dual(x, x.clone()), residual, weight, eps)
    with pytest.raises(TypeError, match="x has a tangent"):
        torch.func.jvp(lambda x: norm(x, residual, weight, eps), (x,), (x,))


@long
def test_torch_finds_the_op_sound(norm):
    x, residual, weight, eps = norm_call(4)
    assert set(torch.library.opcheck(norm.__globals__["_op"], (x, residual, weight, None, None, eps)).values()) == {
        "SUCCESS"
    }


def test_an_unused_result_with_an_infinite_derivative_gives_no_nan(export):
    def three(x, y):
        return x.sqrt(), x * 2, x * y

    args = torch.zeros(4, device=DEVICE, requires_grad=True), param(4)
    exported = export(three, args)
    for used in ((1,), (1, 2)):
        close(with_gradients(exported, *args, used=used), with_gradients(three, *args, used=used))


@long
def test_a_backward_of_the_users_is_not_taken_for_linear(export):
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))

    def three(x):
        h = Clipped.apply(x)
        return h * 2, h * 3, h.exp()

    def hooked(x):
        h = x * 1
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return h * 2, h * 3, h.exp()

    x = param(16)
    for fn in (three, hooked):
        close(with_gradients(export(fn, [x]), x, used=(0, 1)), with_gradients(fn, x, used=(0, 1)))


def views(x, w):
    y = x.exp()
    return y[1:], y.t(), x[:, 1], (x @ w).t()[1:]


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_results_share_memory_as_in_eager(export, backend):
    def updating(fn):
        def run(x, w):
            results = fn(x, w)
            results[0].add_(1)
            results[2].mul_(3)
            return results

        return run

    x, w = rand(4, 5), rand(5, 3)
    exported, twin = export(views, (x, w)), x.clone()
    function = compiled(updating(exported), backend) if backend else updating(exported)
    close((function(x, w), x), (updating(views)(twin, w), twin))
    batch = rand(2, 4, 5)
    close(*(torch.vmap(fn, (0, None))(batch, w) for fn in (exported, views)))


SHARING = {
    "pieces": lambda x, w: (x @ w).tanh().chunk(3, 1),
    "a saved base": lambda x, w: (x @ w).softmax(1).t(),
    "a detached twin": lambda x, w: (y := (x @ w).exp(), y.detach()[1:]),
    "saved views": lambda x, w: x.t()[1:] @ x[:, :5] @ w[:5].flip(0),
    "gradients that are views": lambda x, w: (x.t() + w[:, :4], x.sum() + w.sum()),
    "sizes from data": lambda x, w: (x[x > 0].exp() * w.sum(), (x > 0).nonzero()),
}


@long
@pytest.mark.parametrize("name", SHARING)
def test_outputs_that_need_care(export, name):
    fn, args = SHARING[name], (param(4, 6), param(6, 6))
    exported = export(fn, args)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for function in (exported, compiled(exported)):
            close(with_gradients(function, *args), with_gradients(fn, *args))


@long
def test_a_backward_serves_a_size_of_one_that_data_gave(export):
    def fn(x):
        return x[x > 0].exp()

    x = torch.tensor([-1.0, 2, -3], device=DEVICE, requires_grad=True)
    close(with_gradients(export(fn, [x]), x), with_gradients(fn, x))


def append(cache, x, position):
    cache[position] = x.sin()
    return cache.sum(0), cache[0]


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_an_argument_is_updated_in_place(export, backend):
    cache, x, position = rand(5, 4), rand(2, 4), torch.tensor([0, 3], device=DEVICE)
    exported, twin = export(append, (cache, x, position)), cache.clone()
    function = compiled(exported, backend) if backend else exported
    results = function(cache, x, position)
    close((results, cache), (append(twin, x, position), twin))
    assert results[1].data_ptr() == cache.data_ptr()
    torch._dynamo.reset()
    with pytest.raises(Exception, match="cache and x overlap in memory"):
        function(cache, cache[2:4], position)
    caches, xs = rand(3, 5, 4), rand(3, 2, 4)
    twins = caches.clone()
    close(
        *([torch.vmap(fn, (0, 0, None))(own, xs, position), own] for fn, own in ((exported, caches), (append, twins)))
    )
    with pytest.raises(RuntimeError, match="updated in place must be batched"):
        torch.vmap(exported, (None, 0, None))(cache, xs, position)


@pytest.mark.parametrize("backend", [None, *BACKENDS])
@long
def test_a_module_that_learns_and_updates_its_buffers(export, backend):
    (ours, eager), x = (torch.nn.BatchNorm1d(4, device=DEVICE) for _ in range(2)), param(6, 4)
    exported = export(ours, [x])
    function = compiled(exported, backend) if backend else exported
    for _ in range(2):
        close(with_gradients(lambda x: function(ours, x), x), with_gradients(eager, x))
    close(ours.state_dict(), eager.state_dict())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("eager_random", [False, True])
def test_each_call_draws_its_own_numbers(export, backend, eager_random):
    x = torch.ones(64, device=DEVICE, requires_grad=True)
    drop = export(lambda x: F.dropout(x, 0.5), [x], eager_random=eager_random)
    a, b = compiled(lambda x: (drop(x), checkpoint(drop, x, use_reentrant=False)), backend)(x)
    assert not torch.equal(a, b)
    close(torch.autograd.grad(b.sum(), x)[0], b)
    assert not torch.equal(*compiled(lambda x: (drop(x), drop(x)), backend)(x))
    assert not torch.equal(*torch.vmap(lambda _: drop(x), randomness="different")(rand(2)))
    for randomness in ("error", "same"):
        with pytest.raises(RuntimeError, match="randomness"):
            torch.vmap(drop, randomness=randomness)(rand(2, 64))


@long
@pytest.mark.parametrize("make", [param, rand])
def test_more_tensors_than_an_op_has_parameters(export, make):
    def fn(total, xs):
        total.add_(1)
        return torch.stack(xs).sum(0) * total

    xs, total = [make(4) for _ in range(70)], rand(4)
    exported, twin = export(fn, (total, xs)), total.clone()
    for function in (exported, compiled(exported)):
        ours, eager = function(total, xs), fn(twin, xs)
        close((ours, total), (eager, twin))
        if make is param:
            close(*(torch.autograd.grad(own.sum(), xs) for own in (ours, eager)))
    totals = rand(2, 4)
    close(*(torch.vmap(own, (0, None))(totals.clone(), xs) for own in (exported, fn)))


def test_two_files_with_one_name_and_one_file_twice(load):
    plans = [tfuse.fuse(fn).plan(rand(3)) for fn in (lambda x: x + 1, lambda x: x * 3)]
    first, second, again = map(load, [*plans, plans[0]])
    x = rand(3)
    close(compiled(lambda x: (first(x), second(x), again(x)))(x), (x + 1, x * 3, x + 1))


@long
def test_plans_may_differ_in_strides_and_in_what_they_return(export):
    def fn(x):
        return x.squeeze(0).neg(), x.shape[0] + 1

    exported = export(fn, [rand(3, 4)], [rand(1, 4)], [rand(4, 3).t()])
    for x in (rand(1, 4), rand(5, 4), rand(2, 6).t()):
        close(exported(x), fn(x))
        close(compiled(exported)(x), fn(x))
    with pytest.raises(ValueError, match=r"x.size\(1\) >= 2; plan this call too"):
        exported(rand(3, 1))


def test_a_file_leaves_out_a_plan_that_read_another_value(load, monkeypatch):
    fused, one = tfuse.fuse(lambda x: x * SETTINGS["scale"] if SETTINGS.get("on", True) else -x), rand(1, 4)
    before = fused.plan(one)
    monkeypatch.setitem(SETTINGS, "on", False)
    after = load(fused.plan(rand(3, 4)))
    with pytest.raises(ValueError, match=r"x.size\(0\) >= 2"):
        after(one)
    close(load(before)(one), one * 2)


@long
def test_a_plan_that_cannot_be_exported_is_left_out_with_a_warning(export):
    with pytest.warns(UserWarning, match="leaves out a call that was planned, since autograd"):
        exported = export(lambda x: x.t().contiguous(), [param(3, 4)], [param(1, 4)])
    with pytest.raises(ValueError, match="plan this call too"):
        exported(param(1, 4))


@long
def test_a_file_has_only_the_support_that_it_uses(export):
    plain, full = export(lambda x: -x, [rand(3)]), export(lambda x, w: (x @ w).cumsum(0), (param(3, 4), param(4, 2)))
    for name in ("_add_backward", "_without_autocast", "conform"):
        assert name in full.__globals__.keys() - plain.__globals__.keys()
    assert not {"overlapping", "peeled_product", "demanding", "_expect_module"} & plain.__globals__.keys()


def test_a_convolution_serves_any_batch(export):
    def fn(x, w):
        return F.conv2d(x, w, padding=1, groups=4).relu()

    w = rand(4, 1, 3, 3)
    exported = export(fn, (rand(20, 4, 5, 5), w))
    x = rand(3, 4, 5, 5)
    close(exported(x, w), fn(x, w))
