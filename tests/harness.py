"""Runs a function in eager, in float64 and under tfuse, on the GPU if there is one, and compares the three."""

import dataclasses
import itertools
import os
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves, tree_map_only

import tfuse
from tfuse.runtime import launchable, ledger
from tfuse.sched.device import H100
from tfuse.sched.dot_structure import dot_structures
from tfuse.sched.search import stages_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parents[1]
ULPS = 8
needs_dot = pytest.mark.skipif(not (shutil.which("dot") or os.environ.get("CI")), reason="Graphviz is not installed")
# Small inputs take the looped and the split paths on a device with tiny tiles and free launches.
TINY = dataclasses.replace(H100, processors=4, bandwidth=1e8, clock=1e5, launch_seconds=1e-8, max_tile=32)


def rand(*shape, dtype=torch.float32, grad=False):
    if dtype == torch.bool:
        return torch.rand(shape, device=DEVICE) < 0.5
    if not dtype.is_floating_point:
        return torch.randint(0 if dtype == torch.uint8 else -50, 50, shape, dtype=dtype, device=DEVICE)
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def param(*shape, dtype=torch.float32):
    return rand(*shape, dtype=dtype, grad=True)


def ids(high, *shape, low=0):
    return torch.randint(low, high, shape, device=DEVICE)


def duplicate(tensor, dtype=None):
    """A copy with the same strides and storage offset."""
    whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    copy = whole.to(dtype or tensor.dtype, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.detach().requires_grad_(tensor.requires_grad)


def observe(fn, args, wide=False):
    """The outputs, the inputs afterwards, and the gradients."""
    args = tree_map_only(
        torch.Tensor, lambda t: duplicate(t, torch.float64 if wide and t.is_floating_point() else None), args
    )
    inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    outputs = tree_leaves(fn(*args))
    roots = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
    gradients = []
    if roots:
        generator = torch.Generator().manual_seed(1)
        seeds = [(torch.randint(-8, 9, root.shape, generator=generator) / 4).to(root) for root in roots]
        gradients = torch.autograd.grad(roots, [t for t in inputs if t.requires_grad], seeds, materialize_grads=True)
    groups = {"output": outputs, "input": inputs, "gradient": gradients}
    return {f"{role} {n}": value for role, values in groups.items() for n, value in enumerate(values)}


def assert_matches(actual, eager, exact, name="result"):
    """Against float64, the error is at most twice eager's, plus a few units in the last place of the largest value."""
    if not isinstance(eager, torch.Tensor):
        assert actual == eager, name
        return
    assert (actual.shape, actual.dtype, actual.device) == (eager.shape, eager.dtype, eager.device), name
    if not eager.is_floating_point():
        assert torch.equal(actual, eager), f"{name}: {actual} against {eager}"
        return
    ulp = torch.finfo(eager.dtype).eps * (ULPS if eager.dtype.itemsize > 2 else 1)
    actual, eager, exact = (tensor.detach().double() for tensor in (actual, eager, exact))
    finite = eager.isfinite() & exact.isfinite()
    torch.testing.assert_close(actual[~finite], eager[~finite], equal_nan=True, msg=lambda text: f"{name}: {text}")
    if finite.any():
        error, allowed = (actual - exact)[finite].abs().max(), (eager - exact)[finite].abs().max()
        assert error <= 2 * allowed + ulp * exact[finite].abs().max(), f"{name}: off by {error}, eager by {allowed}"


def significant_strides(tensor):
    return [stride for stride, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1 and tensor.numel()]


def compare(compiled, fn, *args):
    eager, exact = observe(fn, args), observe(fn, args, wide=True)
    with ledger.complete_writes():
        actual = observe(compiled, args)
    assert actual.keys() == eager.keys()
    for name, value in eager.items():
        assert_matches(actual[name], value, exact[name], name)
        if name.startswith("output") and isinstance(value, torch.Tensor):
            assert significant_strides(actual[name]) == significant_strides(value), f"strides of {name}"


def compile_for_the_gpu(plans):
    """The interpreter accepts kernels that the compiler rejects."""
    if DEVICE == "cpu":
        for plan in plans:
            for segment in plan.segments:
                segment.compile("sm_90")


def check(fn, *args, dynamic=False, fallbacks=(), **options):
    """Check `fn(*args)` under `torch.compile`, and return the plans that ran."""
    compiled = torch.compile(fn, backend="tfuse", fullgraph=True, dynamic=dynamic, options=options)
    with tfuse.record() as plans:
        compare(compiled, fn, *args)
    assert plans
    left = {op for plan in plans for op in plan.fallbacks}
    assert left == set(fallbacks), [s.reason for plan in plans for s in plan.segments if s.kind == "fallback"]
    compile_for_the_gpu(plans)
    return plans


def check_fused(fn, *calls, **options):
    """Check `tfuse.fuse(fn)` on each tuple of arguments, and return the plans that ran."""
    fused = tfuse.fuse(fn, **options)
    with tfuse.record() as plans:
        for args in calls:
            compare(fused, fn, *args)
    assert not [op for plan in plans for op in plan.fallbacks]
    compile_for_the_gpu(plans)
    return plans


def _on_tensor_cores(segment):
    domain = segment.schedule.reset().domain
    for structure in dot_structures(domain, H100) if domain.products else ():
        with suppress(tfuse.ScheduleError):
            return stages_of(structure.schedule(structure.seed()), H100)[0].nest.schedule
    return None


# Options that generate every product, with a dot wherever one is legal. Small ones would seldom get it by their price.
GENERATED = {"products": "generated", "schedule": _on_tensor_cores}
ENTRIES = {"fuse": tfuse.fuse, "compile": lambda fn: torch.compile(fn, backend="tfuse")}
either_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


def as_in_eager(story, entry=tfuse.fuse):
    """`story` is given what to wrap its function in, and returns all that it saw."""
    seen = []
    for wrap in (lambda fn: fn, entry):
        torch.manual_seed(0)
        seen.append(tree_leaves(story(wrap)))
    for n, (expected, actual) in enumerate(zip(*seen, strict=True)):
        if isinstance(expected, torch.Tensor):
            assert isinstance(actual, torch.Tensor), f"value {n} is {actual}"
            assert actual.requires_grad == expected.requires_grad, f"value {n}"
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        else:
            assert (type(actual), actual) == (type(expected), expected), f"value {n}"


def environment(root=ROOT):
    """For a new process that imports tfuse and the tests' own modules from that checkout."""
    paths = [root, root / "tests", root / "tests" / "fuzz", *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}


def _no_kernel(*_):
    """The interpreter makes tensors of its own, and a mock would keep its arguments."""


def peak_bytes(run):
    """The most memory that `run` holds beyond what is there before it. On the CPU its kernels are left out."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(launchable, "interpret", _no_kernel),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
    ):
        run()
    events = (event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(
        itertools.accumulate((own.nbytes() for own in sorted(events, key=lambda own: own.start_ns())), initial=0)
    )


def kernels(plan):
    return [segment for segment in plan.segments if segment.launches]


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)
