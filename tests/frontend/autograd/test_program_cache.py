"""A program is found again by its graph, and by no graph that differs."""

import math
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from harness import DEVICE, compare, meta, param, rand

import tfuse
from tfuse import Recipe
from tfuse.frontend.autograd import passes
from tfuse.graph.pointwise import OPS
from tfuse.runtime import cache
from tfuse.runtime.launchable import Launchable
from tfuse.sched.monoids import MONOIDS
from tfuse.sched.values import apply
from tfuse.segment import pricing


@pytest.fixture
def plannings(monkeypatch):
    """Checks a function that is fused afresh, and returns how many programs had to be planned."""
    calls, original = [], passes.compile_program
    monkeypatch.setattr(passes, "compile_program", lambda *args: calls.append(1) or original(*args))

    def run(fn, *args, **options):
        calls.clear()
        compare(tfuse.fuse(fn, **options), fn, *args)
        return len(calls)

    return run


def norm(x, w):
    return torch.nn.functional.layer_norm(x @ x.t(), w.shape, w).relu()


def test_a_fused_function_is_planned_once_and_still_explains_checks_and_exports(plannings, tmp_path):
    args, seen = (param(8, 5), param(8)), []
    for expected in (2, 0):
        assert plannings(norm, *args) == expected
        fused = tfuse.fuse(norm) if not expected else tfuse.fuse(norm, schedule=lambda _: None, products="auto")
        fused.plan(*args).export(tmp_path / "norm.py")
        seen.append((tfuse.explain(fused, *args).listing(), (tmp_path / "norm.py").read_text()))
    assert seen[0] == seen[1]
    tfuse.check(fused, *args)
    compare(fused, norm, param(40, 33), param(40))


def test_check_finds_the_faulty_segment_of_a_plan_from_the_cache(monkeypatch):
    def faulty(kernel, programs, *args):
        kernel._launch(programs, *args)
        args[kernel.function.arg_names.index("out_relu")].add_(1)

    args = rand(8, 5), rand(8)
    tfuse.check(norm, *args)
    monkeypatch.setattr(passes, "compile_program", None)
    monkeypatch.setattr(Launchable, "__call__", faulty)
    with pytest.raises(tfuse.MismatchError, match=r"The first segment that diverges is forward \d, whose relu"):
        tfuse.check(norm, *args)


def test_the_key_covers_every_bit_of_a_constant(plannings):
    values = 0.0, -0.0, 1.0, math.nextafter(1, 2), 0.0
    assert [plannings(eval(f"lambda x: x.copysign(x.new_full((), {own!r}))"), rand(4)) for own in values] == [
        1,
        1,
        1,
        1,
        0,
    ]


def test_the_key_covers_operands_layouts_and_results(plannings):
    texts = [
        "x - y",
        "x - y - x",
        "x - y - y",
        "x - y.t()",
        "(x - y, x * y)",
        "(x * y, x - y)",
        "x.sub_(y) * 1",
        "(x - y).half()",
    ]
    functions = [eval(f"lambda x, y: {text}") for text in texts]
    for expected in (1, 0):
        assert [plannings(fn, rand(3, 3), rand(3, 3)) for fn in functions] == [expected] * len(texts)
    assert plannings(functions[0], rand(3, 3).t(), rand(3, 3)) == 1


def test_the_key_covers_options_recipes_and_the_device(plannings, request):
    def run(**options):
        return plannings(lambda x: x.sin().cos(), rand(4, 5), **options)

    choices = [{}, {"eager_rounding": True}, {"batch_invariant": True}, {"recipe": Recipe(cut=["sin_0"])}]
    assert [run(**own) for own in choices * 2] == [1] * 4 + [0] * 4
    assert [run(schedule=lambda _: None) for _ in range(2)] == [1, 1]
    with torch.compiler.config.patch(force_disable_caches=True):
        assert run() == 1
    request.getfixturevalue("tiny_device")
    assert run() == 1


def test_equal_graphs_from_other_lines_show_their_own():
    first = tfuse.fuse(lambda x: x.sin()).plan(rand(4))  # one line
    second = tfuse.fuse(lambda x: x.sin()).plan(rand(4))  # another
    assert ("# one line" in first.source, "# another" in second.source) == (True, True)


def test_a_plan_from_the_cache_takes_this_calls_constants_and_bodies(plannings):
    def scaled(factor):
        return eval(f"lambda x: x * torch.tensor([{factor}, 1.0]).to(x.device)")

    def branched(name):
        return eval(f"lambda x: torch.cond(x.sum() > 0, lambda y: y.{name}(), lambda y: -y, (x,)) + 1")

    assert [plannings(scaled(factor), rand(2)) for factor in (2.0, 3.0)] == [1, 0]
    assert [plannings(branched(name), rand(2).abs()) for name in ("sin", "cos")] == [1, 0]


def test_plans_without_data_leave_nothing_on_disk():
    tfuse.fuse(torch.sin).plan(meta(4))
    tfuse.explain(lambda x: x.sin(), rand(4))
    assert not cache.directory().exists()


def test_a_graph_that_autograds_cache_refuses_is_planned_once(monkeypatch):
    def fn(x, scale):
        return x.lerp(x * 2, scale)

    for _ in range(2):
        torch._dynamo.reset()
        compare(torch.compile(fn, backend="tfuse", dynamic=True), fn, param(4), 0.25)
        monkeypatch.setattr(passes, "compile_program", None)


@pytest.mark.long
def test_another_process_plans_nothing(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(f"""
import sys, torch, tfuse
if sys.argv[1] == "1":
    tfuse.frontend.autograd.passes.compile_program = None
layers = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(), torch.nn.Softmax(1))
tfuse.fuse(layers.to({DEVICE!r}))(torch.ones(5, 6, device={DEVICE!r})).sum().backward()
""")
    monkeypatch.setenv("PYTHONPATH", tfuse.__path__[0] + "/..")
    for run in "01":
        monkeypatch.setenv("PYTHONHASHSEED", run)
        assert subprocess.run([sys.executable, script, run]).returncode == 0


def test_equal_layers_in_different_graphs_are_scheduled_and_compiled_once(monkeypatch):
    def first(x, w):
        return torch.nn.functional.layer_norm(x, w.shape, w).relu()

    def second(w, y, x):
        return y @ torch.nn.functional.layer_norm(x, w.shape, w).relu()

    with tfuse.record() as plans:
        torch.compile(first, backend="tfuse")(rand(5, 24), rand(24))
        monkeypatch.setattr(pricing, "domains", None)
        torch.compile(second, backend="tfuse", options={"products": "library"})(rand(24), rand(3, 5), rand(5, 24))
    kernels = [{own for own in plan._namespace.values() if isinstance(own, Launchable)} for plan in plans]
    assert kernels[0] == kernels[1] != set()


@pytest.mark.parametrize("is_a_model", [False, True])
def test_no_backward_is_planned_in_vain(monkeypatch, is_a_model):
    def layers(x):
        hidden = x.sin()
        return hidden, hidden.exp()

    planned, original = [], passes.compile_program
    monkeypatch.setattr(passes, "compile_program", lambda *args: planned.append(1) or original(*args))
    if is_a_model:
        monkeypatch.setattr("tfuse.frontend.autograd.gradients.NODES_OF_A_MODEL", 0)
    hidden, logits = torch.compile(layers, backend="tfuse")(param(3))
    (logits if is_a_model else hidden + logits).sum().backward()
    assert len(planned) == 2


def test_an_edited_row_or_monoid_from_outside_is_never_found(monkeypatch):
    """The examples of docs/extending.md define theirs in a script."""

    def run(fn):
        pricing.Pricer._memo.clear()  # as in a new process
        return tfuse.fuse(fn)(x)

    x, largest = rand(3, 5), MONOIDS["maximum"]
    monkeypatch.setattr(pricing.Pricer, "_memo", OrderedDict())
    for name in ("sin", "cos"):
        monkeypatch.setitem(OPS, "tan", OPS[name])
        torch.testing.assert_close(run(torch.tan), getattr(x, name)())
    for lift, expected in ((lambda v: (v,), x), (lambda v: (apply("abs", v),), x.abs())):
        monkeypatch.setitem(MONOIDS, "maximum", largest._replace(lift=lift))
        torch.testing.assert_close(run(lambda x: x.amax(1)), expected.amax(1))
