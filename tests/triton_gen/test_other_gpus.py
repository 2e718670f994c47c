"""GPUs other than the H100: their shared memory, their instructions, and the figures that they report."""

import pickle
from dataclasses import replace
from types import SimpleNamespace
from weakref import WeakValueDictionary

import exported_cases
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compare, ids, kernels, meta, rand
from triton.backends.compiler import GPUTarget

import tfuse
from perf.gate.cards import CARDS, planning_for
from tfuse.planning import fitting, loading, tuning
from tfuse.runtime import launchable, torch_cuda, triton_standalone, triton_target
from tfuse.runtime.support import execute
from tfuse.sched import cost
from tfuse.sched.device import H100
from tfuse.sched.search import best_stages
from tfuse.segment.pricing import Pricer

T4, RTX_3090 = CARDS["T4"], CARDS["RTX 3090"]
LAYOUT_CHANGES = [
    (lambda x: x.contiguous(memory_format=torch.channels_last), meta(64, 256, 56, 56, dtype=torch.float32)),
    (lambda x: F.layer_norm(x.transpose(1, 2), (1024,)), meta(8, 1024, 2048)),
    (lambda x: x.t().contiguous(), meta(8192, 8192, dtype=torch.float64)),
]


@pytest.mark.parametrize("card", [T4, RTX_3090], ids=["sm_75", "sm_86"])
@pytest.mark.parametrize(("fn", "x"), LAYOUT_CHANGES, ids=["channels_last", "layer_norm", "float64"])
def test_changes_of_layout_are_planned_within_shared_memory(fn, x, card):
    with planning_for(card):
        (plan,) = tfuse.explain(fn, x).plans
    assert all(own.compile(f"sm_{card.architecture}").shared <= card.shared_bytes for own in kernels(plan))


def tiles(rows, columns):
    def schedule(segment):
        own = segment.schedule.reset().split("i", rows).split("j", columns)
        for axis in "ij":
            own = own.parallelize(f"{axis}.outer", "grid").parallelize(f"{axis}.inner", "lane")
        return own.warps(16)

    return schedule


def test_a_users_schedule_is_refused_just_if_it_does_not_fit():
    x, little = meta(1024, 1024, dtype=torch.float32), replace(RTX_3090, shared_bytes=2048)
    with planning_for(little), pytest.raises(tfuse.ScheduleError, match=r"4096 elements overfills shared .* has 2048"):
        tfuse.explain(lambda x: x.t().contiguous(), x, schedule=tiles(64, 64))
    with planning_for(little):  # The cost model cannot rule out a change of layout here, and there is none.
        tfuse.explain(lambda x: x * 2, x[:, :512], schedule=tiles(4, 512))


@pytest.fixture
def misjudged(monkeypatch):
    """A GPU with next to no shared memory, and a cost model that sees no need of any. Gives what each launcher took."""
    card = replace(torch_cuda.describe(torch.device(DEVICE)), shared_bytes=1024, launch_seconds=1e-8, processors=1)
    needs, measure = [], fitting.shared_bytes
    monkeypatch.setattr(cost, "_scratch", lambda *_: 0)
    monkeypatch.setattr(Pricer, "_memo", type(Pricer._memo)())
    monkeypatch.setattr(loading, "_architecture", lambda program: card.architecture)
    monkeypatch.setattr(fitting, "shared_bytes", lambda *args: needs.append(measure(*args)) or needs[-1])
    with planning_for(card):
        yield needs
    best_stages.cache_clear()


def transposed(x):
    return (x.t() + 1).contiguous()


def test_a_kernel_that_does_not_fit_is_planned_again_once(misjudged):
    x, compiled = rand(64, 64), torch.compile(transposed, backend="tfuse")
    with tfuse.record() as plans:
        compare(compiled, transposed, x)
    assert misjudged[0] > 1024 >= misjudged[-1]
    misjudged.clear()
    compare(compiled, transposed, x)
    assert not misjudged

    (result,) = pickle.loads(pickle.dumps(plans[0]))._call([x])
    assert torch.equal(result, transposed(x))
    assert misjudged[0] > 1024 >= misjudged[-1]


def test_each_class_of_sizes_is_planned_again(misjudged):
    compiled = torch.compile(transposed, backend="tfuse", dynamic=True)
    for shape in (64, 48), (32, 128):
        misjudged.clear()
        compare(compiled, transposed, rand(*shape))
        assert misjudged[0] > 1024 >= misjudged[-1]


def test_aligned_copies_stand_in_for_misaligned_tensors():
    memory, source = torch.zeros(41, device=DEVICE), rand(9)[1:].expand(4, 8)
    target = memory[1:].view(4, 10)[:, :8]

    def launch(programs, read, written, again, count):
        assert not (read.data_ptr() | written.data_ptr()) & 15
        assert (programs, again.data_ptr(), count) == (3, written.data_ptr(), 5)
        written.view(torch.float32).as_strided((4, 8), (10, 1)).copy_(read.view(torch.float32))
        memory[9] = 7  # in a gap

    triton_standalone.on_aligned_copies(launch, ["in_0", "out_0", "in_1", "n_0"], 3, source, target, target, 5)
    assert torch.equal(target, source)
    assert (memory[0], memory[9], memory[10], target._version) == (0, 7, 0, memory._version)


def test_an_exported_file_has_kernels_for_less_shared_memory(tmp_path):
    fn, x = LAYOUT_CHANGES[0]
    tfuse.fuse(fn).plan(x).export(tmp_path / "layout.py")
    exported, launched = exported_cases.load(tmp_path / "layout.py"), []
    exported.DEVICE, exported._fits = "meta", lambda *kernels: False
    for name in [name for name in vars(exported) if name.startswith("tfuse_")]:
        kernel = getattr(exported, name).__self__
        setattr(exported, name, lambda *args, kernel=kernel: launched.append(kernel))
    exported._forward_0_program([x])
    target = GPUTarget("cuda", 75, 32)
    assert launched
    assert all(own.compile([True] * own.pointers, target).metadata.shared <= T4.shared_bytes for own in launched)


def around_each_code(narrow):
    """Each value of a narrow float, the ties between them, their neighbours, and NaNs of both signs."""
    step = 1 << {torch.float8_e5m2: 20, torch.float8_e4m3fn: 19, torch.bfloat16: 15}[narrow]
    ties = torch.arange(-(2**31), 2**31, step, device=DEVICE)
    return torch.cat([ties, ties + 1, ties + step - 1]).int().view(torch.float32)


def assert_equal_but_for_payloads(ours, eager):
    assert torch.equal(ours.float().isnan(), eager.float().isnan())
    assert torch.equal(*(t.double().nan_to_num(7.0).view(torch.int64) for t in (ours, eager)))


@pytest.mark.parametrize("narrow", [torch.float8_e5m2, torch.float8_e4m3fn, torch.bfloat16])
def test_casts_without_their_instructions_round_as_eager_does(narrow, monkeypatch):
    asked = []
    monkeypatch.setattr(launchable, "_kernels", WeakValueDictionary())
    monkeypatch.setattr(triton_target, "compiles_for", asked.append)
    x = around_each_code(narrow).cpu()[:: 47 if narrow == torch.bfloat16 else 1].clone()
    compiled = torch.compile(lambda x: x.to(narrow).float(), backend="tfuse", options={"cpu": "interpret"})
    assert_equal_but_for_payloads(compiled(x), x.to(narrow))
    assert asked


@pytest.mark.parametrize("narrow", [torch.float8_e5m2, torch.float8_e4m3fn])
def test_a_cast_to_float8_never_goes_through_float16_on_sm_89(narrow):
    source = tfuse.explain(lambda x: x.to(narrow), meta(4096, dtype=torch.float32)).plans[0].source
    (kernel,) = (value for value in execute(source).values() if isinstance(value, launchable.Launchable))
    assert ".f16" not in kernel.compile(89).ptx
    assert "x2.f32" in kernel.compile(90).ptx


def test_what_was_compiled_for_a_newer_gpu_leaves_an_older_ones_casts_alone(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    (segment,) = tfuse.explain(lambda x: x.float(), meta(4096, dtype=torch.float8_e5m2)).plans[0].segments
    assert all(segment.compile(target).registers for target in ("sm_90", "sm_80"))


def instructions_that_differ(x, codes, rows):
    """Roundings, a maximum that keeps NaN, moves of narrow floats, atomics, and a scan."""
    rounded = (x * 3).floor()
    moved = torch.where(x > 0, x, rounded), torch.where(x > 0, codes, x.to(codes.dtype)), codes.float()
    return *moved, x.amax(1), x.float().index_add(0, rows, x.float()), x.double().cumsum(1)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["T4", "A100", "RTX 4090", "B200", "RTX 5090"])
def test_kernels_compile_for_each_card(name):
    args = meta(64, 64), meta(64, 64, dtype=torch.float8_e5m2), meta(64, dtype=torch.int64)
    with planning_for(card := CARDS[name]):
        (plan,) = tfuse.explain(instructions_that_differ, *args).plans
    assert not plan.fallbacks
    assert all(own.compile(f"sm_{card.architecture}").registers for own in kernels(plan))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("missing", ["memory_clock_rate", "memory_bus_width", "L2_cache_size"])
def test_a_gpu_that_reports_a_zero_is_planned_for(missing, monkeypatch):
    figures = {"major": 8, "minor": 7, "multi_processor_count": 16, "regs_per_multiprocessor": 65536}
    figures |= {"memory_clock_rate": 1300000, "memory_bus_width": 256, "L2_cache_size": 4 << 20}
    figures |= {"max_threads_per_multi_processor": 1536, "shared_memory_per_block_optin": 163 << 10}
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(**figures | {missing: 0}))
        card = torch_cuda._read.__wrapped__(0)
    assert (card.architecture, 0 < card.bandwidth < H100.bandwidth, card.l2_bytes > 0) == (87, True, True)
    with planning_for(card):
        check(lambda x, rows: (x + x[0]).softmax(1)[rows].sum(0), rand(33, 70), ids(33, 5))


def test_deterministic_mode_times_no_schedule(monkeypatch):
    (plan,) = tfuse.explain(lambda x: x.sum(0), meta(8192, 8192)).plans
    chain = plan._program.steps[0].scheduled[0].domains[0]
    monkeypatch.setattr(tuning, "best_few", None)
    torch.use_deterministic_algorithms(True)
    try:
        assert tuning.tuned(chain, H100, torch.device("cuda", 0), {}, True) is chain
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_kernel_on_which_triton_fails_is_planned_again(monkeypatch):
    def shared_bytes(kernels, arch):
        if kernels == ["pipelined"]:
            raise RuntimeError("PassManager::run failed")
        return 0

    monkeypatch.setattr(fitting, "shared_bytes", shared_bytes)
    assert fitting.fitted(fitting.Loaded(abs, ["pipelined"]), lambda _: fitting.Loaded(max, []), H100, 90) is max


def test_compiling_under_tritons_interpreter_names_the_variable(monkeypatch):
    (plan,) = tfuse.explain(torch.sin, meta(8)).plans
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(tfuse.OptionError, match="TRITON_INTERPRET"):
        plan.segments[0].compile("sm_90")
