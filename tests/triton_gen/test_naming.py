"""Kernels' arguments have the user's names, and a profiler's trace has the user's lines."""

import re

import torch
from harness import param, rand

import tfuse
from tfuse import Input
from tfuse.runtime.launchable import Launchable


def scale(x, gain):
    return x.tanh() * gain


def kernels(plan):
    return [own for own in plan._namespace.values() if isinstance(own, Launchable)]


def arguments(plan):
    return [found.split(", ") for found in re.findall(r"^def tfuse_\w+\((.*)\):", plan.source, re.MULTILINE)]


def test_arguments_are_named_after_what_they_hold():
    for fn in (scale, tfuse.fuse(scale)):
        forward, backward = tfuse.explain(fn, param(20, 24), rand(24)).plans
        assert arguments(forward)[0][:3] == ["in_x", "in_gain", "out_mul"]
        assert {"in_grad", "in_x", "in_gain"} <= set(arguments(backward)[0])
    assert "x_size_1_by_8" in arguments(forward)[0]


def test_equal_steps_share_a_kernel_whatever_their_tensors_are_called():
    def other(a, b):
        return a.tanh() * b

    ours, theirs = (tfuse.explain(fn, rand(4, 8), rand(8)).plans[0] for fn in (scale, other))
    assert arguments(ours) != arguments(theirs)
    assert kernels(ours) == kernels(theirs)


def test_names_do_not_collide():
    def fn(features, features_2, größe):
        return (features + features_2.flip(0) * größe).sum(0)

    fused = tfuse.fuse(fn, inputs=[Input(("in_features", "out_sum"))] * 3)
    args = rand(3, 20), rand(3, 20), rand(3, 20)
    torch.testing.assert_close(fused(*args), fn(*args))
    assert len(set(names := arguments(fused.plan())[0])) == len(names)


def test_a_trace_has_a_range_with_the_line_of_each_step():
    def layers(x, w):
        h = (x @ w).tanh()
        return (h @ w).tanh()

    fused, args = tfuse.fuse(layers, products="library"), (param(4, 8), rand(8, 8))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        (gradient,) = torch.autograd.grad(fused(*args).sum(), args[0])
    torch.testing.assert_close(gradient, torch.autograd.grad(layers(*args).sum(), args[0])[0])
    ranges = [event for event in trace.events() if event.name.startswith("tfuse ")]
    first = layers.__code__.co_firstlineno
    found = [re.match(r"tfuse (\w+) test_naming.py:(\d+)", event.name).groups() for event in ranges]
    assert [(op, int(line) - first) for op, line in found[:4]] == [("mm", 1), ("tanh", 1), ("mm", 2), ("tanh", 2)]
    assert len(found) == 8
    assert "aten::mm" in [child.name for child in ranges[0].cpu_children]


def test_a_size_may_be_called_operand():
    fused = tfuse.fuse(lambda x, w: x @ w.T, inputs=[Input(("operand", 8)), Input((4, 8))], products="library")
    x, w = rand(3, 8), rand(4, 8)
    torch.testing.assert_close(fused(x, w), x @ w.T)
