import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, check_fused, compare, duplicate, kernels, meta, param, rand
from torch import nn

import tfuse
from tfuse import Input
from tfuse.segment import pricing


def add_norm(x, residual, weight):
    return F.rms_norm(x + residual, weight.shape, weight, 1e-6)


def test_the_backend_needs_no_import():
    script = "import torch; print(torch.compile(lambda x: x * 2 + 1, backend='tfuse')(torch.ones(2)).tolist())"
    done = subprocess.run([sys.executable, "-c", f"{script}; {script}"], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["[3.0, 3.0]"] * 2
    assert done.stderr.count("for checking and not for speed") == (DEVICE == "cpu")


@pytest.mark.long
def test_a_value_that_outlives_the_program_goes_quietly():
    script = "import sympy, torch; from tfuse.sched.values import Value"
    script += "; sympy.kept = Value('const', torch.float32, sympy.Float(0.5))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Exception ignored" not in done.stderr


# fuse


def test_a_decorated_function_keeps_its_name_and_is_differentiable():
    fused = tfuse.fuse(add_norm)
    assert fused.__name__ == "add_norm"
    check_fused(add_norm, (param(4, 24), param(4, 24), param(24)))


def test_nested_and_keyword_arguments_and_results():
    @tfuse.fuse(cpu="interpret")
    def fn(pair, *, scale, table):
        return {"sum": pair[0] + pair[1] * scale, "rest": (table["x"].relu(), None, "label", pair[0].shape[0] + 1)}

    a, b = rand(5), rand(5)
    for scale in (2, 2.5):
        result, expected = (f([a, b], scale=scale, table={"x": a}) for f in (fn, fn.__wrapped__))
        assert result["rest"][1:] == (None, "label", 6)
        torch.testing.assert_close((result["sum"], result["rest"][0]), (expected["sum"], expected["rest"][0]))


def traces(fused, *calls):
    return len({id(fused.plan(*args)) for args in calls})


def test_what_makes_a_new_trace():
    fused = tfuse.fuse(lambda x: x * 2)
    assert traces(fused, (rand(4, 4),), (rand(3, 900),), (rand(70, 2),)) == 1
    for other in (rand(1, 4), rand(0, 4), rand(4), rand(4, 4).t(), rand(4, 4, dtype=torch.float16), param(4, 4)):
        assert traces(fused, (rand(4, 4),), (other,)) == 2


def test_equal_sizes_are_not_assumed_to_stay_equal():
    assert len(check_fused(lambda a, b: a[:, None] * b, (rand(4), rand(4)), (rand(3), rand(6)))) == 1


def test_a_branch_on_a_size_is_guarded():
    assert len(check_fused(lambda x: x + 1 if x.shape[0] % 2 else x * 3, *[(rand(n),) for n in (4, 5, 8, 7)])) == 2


def test_a_module_trains_and_follows_its_mode():
    module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU()).to(DEVICE)
    reference = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU()).to(DEVICE)
    reference.load_state_dict(module.state_dict())
    fused = tfuse.fuse(module)
    for training, x in ((True, rand(5, 6)), (True, rand(9, 6)), (False, rand(5, 6))):
        module.train(training), reference.train(training)
        fused(x).square().sum().backward()
        reference(x).square().sum().backward()
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    gradients = [[p.grad for p in m.parameters()] for m in (module, reference)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_captured_tensor_gets_its_gradient():
    weight = param(6)
    x = rand(3, 6)
    tfuse.fuse(lambda x: (x * weight + torch.tensor([1.0], device=x.device)).sum())(x).backward()
    torch.testing.assert_close(weight.grad, x.sum(0))


def test_a_computed_tensor_may_be_updated_in_place_under_autograd():
    x = param(4, 3)
    y = (x * 2).t()
    tfuse.fuse(lambda y: y.mul_(3))(y)
    y.sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 6))


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient * 3)


def test_a_custom_backward_is_kept_for_an_argument_and_for_a_captured_tensor():
    x, y = param(4), rand(4)
    tfuse.fuse(lambda x: StraightThrough.apply(x) * 2)(x).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 6))
    tfuse.fuse(lambda y: StraightThrough.apply(x) * y)(y).sum().backward()
    torch.testing.assert_close(x.grad, 6 + 3 * y)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hook_may_give_backward_its_saved_tensors_in_another_layout(dynamic):
    def fn(x, w):
        return (x * w).sin()

    x, w = param(5, 7), rand(7, 1).expand(7, 5).t()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous().t(), lambda t: t):
        y = torch.compile(fn, backend="tfuse", dynamic=dynamic)(x, w)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (y, fn(x, w))))


def test_a_size_class_that_no_one_kernel_serves_is_cut_again(monkeypatch):
    def fn(x, total):
        y = (x * 2).softmax(1)
        total.add_(y.sum(0))
        return y.exp()

    fused = tfuse.fuse(fn)
    compare(fused, fn, rand(3, 5), rand(5))
    assert fused.plan(rand(3, 5), rand(5)).launches == 1
    monkeypatch.setattr(pricing, "MAX_NODES", 2)
    with tfuse.record() as plans:
        compare(fused, fn, rand(9, 77), rand(77))
    assert plans == [fused.plan(rand(3, 5), rand(5))]


def test_inference_mode_and_autocast():
    fused, x = tfuse.fuse(lambda x: (x @ x).softmax(1).add_(1)), rand(6, 6)
    with torch.inference_mode():
        torch.testing.assert_close(fused(x.clone()), fused.__wrapped__(x))
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(fused(x), fused.__wrapped__(x), rtol=0.02, atol=0.02)


def test_declared_sizes_that_must_divide_or_match_a_weight():
    linear = nn.Linear(21, 2).to(DEVICE)
    fused = tfuse.fuse(lambda x, y: (x.view(-1, 7).sum(1), linear(y)), inputs=[Input(("n_1",)), Input(("b", "d"))])
    assert str(fused.plan().output_shapes) == "((floor(n_1/7),), (b, 2))"
    with pytest.raises(tfuse.ShapeError, match=r"y.shape\[1\] is 5, but the function needs 21"):
        fused(rand(14), rand(3, 5))


def test_a_fused_function_inside_another_or_inside_torch_compile():
    inner = tfuse.fuse(lambda x: x.sin())
    for plans in (check(lambda x: inner(x) * 2, rand(5)), check_fused(lambda x: inner(x) * 2, (rand(5),))):
        assert plans[-1].launches == 1


def test_an_op_without_a_lowering_runs_through_pytorch():
    plans = check(
        lambda x: (x * 2).kthvalue(2, 1, keepdim=True).values + x.median(),
        param(4, 7).detach(),
        fallbacks=["aten.kthvalue.default", "aten.median.default"],
    )
    assert plans[0].launches == 2


def test_a_size_that_depends_on_data():
    def fn(x):
        positions = (x > 0).nonzero()
        return positions * 2, x[positions[:, 0]].sum()

    plans = check_fused_with_fallbacks(fn, rand(40), -rand(30).abs(), rand(500))
    assert plans[0].fallbacks == ("aten.nonzero.default",)


def check_fused_with_fallbacks(fn, *tensors):
    fused = tfuse.fuse(fn)
    with tfuse.record() as plans:
        for x in tensors:
            torch.testing.assert_close(fused(x), fn(x), rtol=1e-4, atol=1e-4)
    return plans


def test_a_cpu_scalar_is_an_operand_on_any_device():
    check(lambda x, scale, shift: x * scale + shift, rand(9), torch.tensor(0.3), torch.tensor(4))


def test_a_changing_float_becomes_an_argument_of_the_kernel():
    compiled = torch.compile(
        lambda x, scale: (x * scale).sin() + scale**0.5 / x.shape[0], backend="tfuse", dynamic=True
    )
    with tfuse.record() as plans:
        for size, scale in ((5, 0.5), (7, 1.5), (9, 2.25)):
            x = param(size)
            compiled(x, scale).sum().backward()
            torch.testing.assert_close(compiled(x, scale), (x * scale).sin() + scale**0.5 / size)
            torch.testing.assert_close(x.grad, (x * scale).cos() * scale)
    assert [plan.fallbacks for plan in plans] == [(), ()]


def test_backward_is_given_a_float_that_forward_computed():
    compiled = torch.compile(lambda x, scale: x * (scale / x.shape[0]), backend="tfuse", dynamic=True)
    for scale in (0.75, 1.5):
        x = param(3)
        torch.testing.assert_close(torch.autograd.grad(compiled(x, scale).sum(), x)[0], torch.full_like(x, scale / 3))


def test_the_cpu_option():
    x = torch.randn(6)
    eager, interpreted = (tfuse.fuse(lambda x: x.exp() + 1, cpu=cpu) for cpu in ("eager", "interpret"))
    torch.testing.assert_close(eager(x), interpreted(x))
    assert (eager.plan(x).launches, interpreted.plan(x).launches) == (0, 1)
    assert eager.plan(x).fallbacks == ("aten.exp.default", "aten.add.Tensor")


# Plans


def test_cut_is_an_identity_that_no_kernel_crosses():
    x = param(3, 8)
    assert torch.equal(tfuse.cut(x), x)
    forward, backward = check(lambda x: tfuse.cut(x.exp() * 2).sin(), x)
    assert (forward.launches, backward.launches) == (2, 2)
    assert "tfuse.cut" in forward.segments[0].reason


def test_record_sees_each_plan_once_from_any_thread():
    fused, x = tfuse.fuse(lambda x: x + 1), rand(3)
    fused(x)
    with tfuse.record() as outer:
        with tfuse.record() as inner:
            thread = threading.Thread(target=lambda: (fused(x), fused(x)))
            thread.start()
            thread.join()
        check(lambda x: x - 1, x)
    fused(rand(1))
    assert inner == [fused.plan(x)]
    assert len(outer) == 2


def test_a_full_size_plan_from_meta_tensors():
    args = meta(1 << 20, 4096), meta(1 << 20, 4096), meta(4096)
    (plan,) = tfuse.explain(add_norm, *args).plans
    (segment,) = plan.segments
    assert (plan.device.type, plan.output_shapes, segment.kind) == (DEVICE, ((1 << 20, 4096),), "normalization")
    assert segment.bytes == pytest.approx(3 * 2**33, rel=0.01)
    copy_seconds = segment.bytes / tfuse.runtime.torch_cuda.describe(plan.device).bandwidth
    assert 0.9 * copy_seconds < segment.predicted_seconds < 1.5 * copy_seconds
    assert "tl.int64" in segment.source
    report = segment.compile("sm_90")
    assert (report.spills, report.load_widths, report.store_widths) == (0, (16,), (16,))
    assert 16 < report.registers < 255


def test_the_printed_source_is_a_program():
    x = rand(3, 10)
    namespace = tfuse.runtime.support.execute(tfuse.explain(lambda x: x.softmax(1) @ x.t(), x).plans[0].source)
    torch.testing.assert_close(namespace["call"]([x]), [x.softmax(1) @ x.t()])


def test_explain_shows_each_graph_and_changes_nothing():
    def fn(x, counter):
        counter.add_(1)
        y = F.dropout(x.softmax(-1))
        return y.exp() if counter.item() > 0 else y.sin()

    x, counter = param(4, 8), torch.zeros((), device=DEVICE)
    state = torch.get_rng_state()
    for _ in range(2):
        with tfuse.record() as ran:
            explanation = tfuse.explain(fn, x, counter)
        assert len(explanation.plans) == 4
    assert not ran
    assert counter == 0
    assert torch.equal(state, torch.get_rng_state())
    assert "graph 1, backward" in explanation.listing()
    assert "y = F.dropout(x.softmax(-1))" in explanation.listing()
    assert "y.exp()" in explanation.listing()


def test_explain_takes_a_module_on_the_meta_device():
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU())
    forward, _ = tfuse.explain(module, meta(4096, 512, dtype=torch.float32)).plans
    assert [segment.kind for segment in forward.segments if segment.kind != "no_op"] == ["library", "normalization"]


def test_the_schedule_option_sees_named_axes_and_may_decline():
    seen = []

    def schedule(segment):
        seen.append((segment.kind, segment.schedule.reset().axes))
        if segment.kind == "normalization":
            return (
                segment.schedule.reset().parallelize("i", "grid").split("j", 8).parallelize("j.inner", "lane").warps(1)
            )
        return None

    (plan,) = check(lambda x: tfuse.cut(x.softmax(1))[:, :3] + 1, rand(5, 20), schedule=schedule)
    assert seen == [("normalization", {"i": 5, "j": 20}), ("pointwise", {"i": 5, "j": 3})]
    chosen = kernels(plan)[0].schedule
    assert chosen.roles == {"i": "grid", "j.outer": "loop", "j.inner": "lane"}
    assert eval(repr(chosen), {"schedule": chosen}) == chosen


# Errors


def declared():
    return tfuse.fuse(lambda x, w: x * w, inputs=[Input(("m", "n"), torch.float32), Input(("n",), torch.float32)])


def scheduled(change, fn=lambda x: x.sum(1)):
    return lambda: tfuse.fuse(fn, schedule=lambda segment: change(segment.schedule.reset()))(rand(40, 40))


ERRORS = [
    (lambda: tfuse.fuse(3), tfuse.ArgumentError, "takes a function or a module, not int"),
    (lambda: tfuse.explain(3), tfuse.ArgumentError, "takes a function or a module, not int"),
    (lambda: tfuse.check(3), tfuse.ArgumentError, "tfuse.check takes a function or a module, not int"),
    (lambda: tfuse.check(lambda x: x + x.view(torch.int32), rand(3)), tfuse.ArgumentError, "does not run in float64"),
    (lambda: tfuse.fuse(abs, autotune=1), tfuse.OptionError, "autotune=1 is not valid; give True or False"),
    (lambda: tfuse.fuse(lambda x: x, [Input((3,))])(rand(2)), tfuse.ShapeError, r"is 2, but is declared as 3$"),
    (lambda: Input(("number_0",)), tfuse.ArgumentError, "'number_0' is not an extent"),
    (
        lambda: tfuse.fuse(abs)(rand(2).cfloat().conj().imag),
        tfuse.ArgumentError,
        "x is sparse, nested, or lazily negated",
    ),
    (lambda: tfuse.cut(3), tfuse.ArgumentError, "takes a tensor, not int"),
    (lambda: tfuse.fuse(abs, fast=True), tfuse.OptionError, "unknown option 'fast'; the options are .*cpu"),
    (lambda: tfuse.fuse(abs, cpu="gpu"), tfuse.OptionError, "give 'interpret' or 'eager'"),
    (lambda: tfuse.fuse(abs, schedule=1), tfuse.OptionError, "must be a function"),
    (lambda: tfuse.fuse(abs, inputs=[(3, 4)]), tfuse.ArgumentError, "one tfuse.Input for each"),
    (lambda: Input("mn"), tfuse.ArgumentError, "takes a tuple of extents"),
    (lambda: Input((-1,)), tfuse.ArgumentError, "-1 is not an extent"),
    (lambda: Input(("m; import os",)), tfuse.ArgumentError, "is not an extent"),
    (lambda: declared()(rand(2, 3)), tfuse.ArgumentError, "2 inputs are declared, but the call has 1"),
    (lambda: declared()(rand(2, 3).half(), rand(3)), tfuse.ArgumentError, "x is torch.float16, but is declared"),
    (lambda: declared()(rand(3), rand(3)), tfuse.ShapeError, r"x has shape \(3,\), but is declared"),
    (lambda: declared()(rand(2, 3), rand(1)), tfuse.ShapeError, r"w.shape\[0\] is 1, .* n = x.shape\[1\] = 3"),
    (lambda: tfuse.fuse(lambda a, b: a + b)(rand(2), rand(3)), tfuse.ShapeError, r"\(2,\).*\(3,\).*\n.*test_api.py"),
    (lambda: tfuse.fuse(lambda x: x.mean())(rand(2).long()), tfuse.ArgumentError, "mean cannot take torch.int64"),
    (lambda: tfuse.fuse(lambda x: x if x.sum() > 0 else -x)(rand(2)), tfuse.TraceError, "torch.where.*\n.*test_api"),
    (lambda: tfuse.fuse(abs)(meta(2)), tfuse.ArgumentError, "meta tensors have no data"),
    (lambda: tfuse.fuse(abs)(rand(2).to_sparse()), tfuse.ArgumentError, "dense tensors only"),
    (lambda: tfuse.fuse(abs).plan(rand(2)).segments[0].compile("hopper"), tfuse.OptionError, "such as 'sm_90'"),
    (scheduled(lambda s: s.split("z", 2)), tfuse.ScheduleError, "no axis 'z'; the axes are i, j"),
    (scheduled(lambda s: s.split("i", 0)), tfuse.ScheduleError, "must be a positive int"),
    (scheduled(lambda s: s.merge("i", "j")), tfuse.ScheduleError, "runs over only one of them"),
    (scheduled(lambda s: s.merge("i", "i")), tfuse.ScheduleError, "with itself"),
    (scheduled(lambda s: s.reorder("i", "i")), tfuse.ScheduleError, "named twice"),
    (scheduled(lambda s: s.parallelize("i", "warp")), tfuse.ScheduleError, "the roles are grid, loop, unroll, lane"),
    (scheduled(lambda s: s.parallelize("i", "grid").split("i", 2)), tfuse.ScheduleError, "it is grid already"),
    (scheduled(lambda s: s.split("i", 99).parallelize("i.inner", "unroll")), tfuse.ScheduleError, "split it first"),
    (scheduled(lambda s: s.parallelize("i", "lane").pipeline("i")), tfuse.ScheduleError, "it is lane, not a loop"),
    (scheduled(lambda s: s.parallelize("i", "lane").unswitch("i")), tfuse.ScheduleError, "cannot unswitch 'i'"),
    (scheduled(lambda s: s.pipeline("i", 0)), tfuse.ScheduleError, "give an int from 1"),
    (scheduled(lambda s: s.warps(3)), tfuse.ScheduleError, "power of two"),
    (scheduled(lambda s: "fast"), tfuse.ScheduleError, "must return a Schedule or None, not str"),
    (scheduled(lambda s: s.parallelize("j", "grid"), lambda x: x.cumsum(1)), tfuse.ScheduleError, "the scan along 'j'"),
]


@pytest.mark.parametrize(("action", "error", "message"), ERRORS, ids=[entry[2][:30] for entry in ERRORS])
def test_a_mistake_gets_a_clear_error(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_a_fault_of_our_own_quotes_its_script_if_the_cache_cannot_hold_it(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TFUSE_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(tfuse.planning.pipeline, "simplify", None)
    with pytest.raises(tfuse.InternalError, match=r"This script reproduces it:\nimport math"):
        tfuse.fuse(lambda x, scale: x * scale)(rand(4), 2.0)


def test_a_refused_call_mutates_nothing():
    def fn(a, b):
        a.add_(1)
        return a + b

    a = rand(4)
    before = duplicate(a)
    with pytest.raises(tfuse.ShapeError):
        tfuse.fuse(fn)(a, rand(5))
    assert torch.equal(a, before)


@pytest.mark.parametrize("arguments", [{"options": {"fast": 1}}, {"mode": "fastest"}])
def test_torch_compile_passes_on_a_bad_option(arguments):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"OptionError.*'fast"):
        torch.compile(lambda x: x + 1, backend="tfuse", **arguments)(rand(2))


def test_a_fault_of_our_own_raises_with_a_script_that_meets_it_again(monkeypatch, tmp_path):
    def broken(graph):
        raise KeyError("planted")

    monkeypatch.setenv("TFUSE_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(tfuse.planning.pipeline, "simplify", broken)
        with pytest.raises(tfuse.InternalError, match="planted") as raised:
            tfuse.fuse(lambda x: x.softmax(0).view(-1))(rand(4, 3))
        (script,) = tmp_path.rglob("*.py")
        assert str(script) in str(raised.value)
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="planted"):
            exec(script.read_text(), {})


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_every_mode_of_torch_compile_is_accepted(mode):
    x = rand(4)
    assert torch.equal(torch.compile(lambda x: x + 1, backend="tfuse", mode=mode)(x), x + 1)
