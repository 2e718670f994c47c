"""What only a GPU can show of the standalone API: measured times, exported binaries, and its checks of devices."""

import re

import exported_cases
import pytest
import torch
import torch.nn.functional as F
from harness import compare, ids, meta, param, rand

import tfuse
from tfuse.runtime import torch_cuda
from tfuse.runtime.launchable import Launchable

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_measuring_times_each_kernel_and_disturbs_nothing():
    def fn(x, table, rows, scale):
        return F.layer_norm(x * scale + table[rows], x.shape[1:]) @ table.t()

    x, table, rows = param(4096, 1000), param(50, 1000), ids(50, 4096)
    before, state = x.detach().clone(), torch.cuda.get_rng_state()
    for subject in (fn, tfuse.fuse(fn)):
        measured = tfuse.explain(subject, x, table, rows, 0.5).measured()
        times = re.findall(r"measured ([\d.]+) us, \d+% of the roofline", measured.listing())
        assert len(times) == sum(bool(segment.launches) for plan in measured.plans for segment in plan.segments) > 1
        assert all(float(time) > 0 for time in times)
    torch.cuda.synchronize()
    assert torch.equal(x, before)
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert "measured" in str(tfuse.explain(torch.exp, meta(1 << 20)).measured())


def norm(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def test_an_export_gives_the_same_bits_from_the_same_instructions(tmp_path):
    fused, args = tfuse.fuse(norm), (param(8192, 4096, dtype=torch.bfloat16), param(4096, dtype=torch.bfloat16), 1e-6)
    plans = tfuse.explain(fused, *args).plans
    plans[0].export(tmp_path / "norm.py")
    exported = exported_cases.load(tmp_path / "norm.py")
    ours, theirs = (exported_cases.gradients(f, *args) for f in (fused, exported.norm))
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
    kernels = {name: own for plan in plans for name, own in plan._namespace.items() if isinstance(own, Launchable)}
    assert kernels
    for name, own in kernels.items():
        (loaded,) = getattr(exported, name).__self__.binaries.values()
        compiled = own.compile(torch_cuda.architecture(torch.cuda.current_device()))
        assert exported_cases.instructions(loaded.asm["ptx"]) == exported_cases.instructions(compiled.ptx)
    # Other rows, other widths, and a pointer that is not aligned.
    for rows, width in ((300, 4096), (77, 1001)):
        x = rand(rows * width + 1, dtype=torch.bfloat16)[1:].view(rows, width).requires_grad_()
        weight = param(width, dtype=torch.bfloat16)
        compare(lambda x, w: exported.norm(x, w, 1e-3), lambda x, w: norm(x, w, 1e-3), x, weight)
    with pytest.raises(TypeError, match="must be on the current GPU"):
        exported.norm(args[0].cpu(), *args[1:])


def test_an_exported_kernel_that_spills_is_compiled_again_without_its_allowance(tmp_path):
    def all_lanes(segment):
        return segment.schedule.reset().parallelize("i", "grid").parallelize("j", "lane").warps(4)

    x = rand(64, 16384)
    tfuse.fuse(lambda x: x.softmax(1), schedule=all_lanes).plan(x).export(tmp_path / "softmax.py")
    exported = exported_cases.load(tmp_path / "softmax.py")
    kernels = [value.__self__ for name, value in vars(exported).items() if name.startswith("tfuse_")]
    for kernel in kernels:
        kernel.options["maxnreg"] = 32
    torch.testing.assert_close(exported.fused(x), x.softmax(1))
    assert [binary.metadata.maxnreg for kernel in kernels for binary in kernel.binaries.values()] == [None]


def test_numbers_under_cuda_graphs_are_constants():
    fused, x = tfuse.fuse(lambda x, scale: x * scale, cudagraphs=True), rand(64)
    for scale in (2.0, 2.0, 2.0, 3.0, 3.0, 3.0, 2.0):
        assert torch.equal(fused(x, scale), x * scale)
    tfuse.check(fused, x, 2.0)


def test_a_repeated_call_sees_a_change_of_device():
    fused, x = tfuse.fuse(lambda x: x * 2), rand(8)
    for tensor in (x, x, x, x.cpu(), x.cpu(), x.cpu(), x):
        assert torch.equal(fused(tensor), tensor * 2)


def test_no_kernel_spans_two_devices():
    fused = tfuse.fuse(lambda x, y: (x.sin(), y.cos()), recipe=tfuse.Recipe({"sin_0 cos_0": None}), cpu="interpret")
    with pytest.raises(tfuse.ScheduleError, match="its results are on different devices"):
        fused(rand(3), rand(3).cpu())


def test_check_with_dropout_and_attention():
    def fn(q):
        return F.dropout(F.scaled_dot_product_attention(q, q, q).sin(), 0.25).softmax(-1)

    state = torch.cuda.get_rng_state()
    q = torch.linspace(-1, 1, 2 * 4 * 64 * 32, device="cuda").view(2, 4, 64, 32).requires_grad_()
    tfuse.check(fn, q)
    assert torch.equal(state, torch.cuda.get_rng_state())
