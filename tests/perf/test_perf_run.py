"""`python -m perf run` on the CPU, with instruments that time nothing."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from perf_support import CountingInstruments, result

from perf import history, suites
from perf.cli import main
from perf.measure import gpu, runner
from perf.measure.bench import Compilation, Job
from perf.measure.worker import JobError, Settings, Worker
from perf.records import Kernel

FILE = """
import os, threading, torch
from perf.suites.functions import layer_norm
from perf.workload import Workload

def vector():
    return (torch.randn(16),)

def leaves():
    return torch.randn(4, 32, requires_grad=True), torch.randn(32, requires_grad=True)

WORKLOADS = [
    Workload("norm_train", layer_norm, leaves, train=True, flops=5000),
    Workload("wrong", lambda x: x + (2 if torch.compiler.is_compiling() else 1), vector),
    Workload("raises", lambda x: x.view(5), vector),
    Workload("first", torch.neg, vector),
    Workload("crashes", torch.neg, lambda: os._exit(7)),
    Workload("second", torch.neg, vector),
    Workload("hangs", torch.neg, threading.Event().wait),
]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(FILE)
    return str(tmp_path / "mine.py")


@pytest.fixture
def run(file, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "Cuda", CountingInstruments)

    def call(*args):
        code = main(
            ["run", "--suite", file, "--out", str(tmp_path / "out"), "--commit", "abc1234", "--jobs", "1", *args]
        )
        return code, history.load([tmp_path / "out"] if (tmp_path / "out").exists() else []).runs

    return call


def test_a_run_records_right_wrong_and_failed_workloads_in_one_file(run, tmp_path):
    code, (recorded,) = run("norm_train|wrong|raises", "--backends", "tfuse,eager")
    assert code == 1
    assert len(list((tmp_path / "out").iterdir())) == 1
    assert (recorded.header.commit, recorded.header.device) == ("abc1234", "Test device")
    right, wrong, raises = (recorded.of("tfuse")[name] for name in ("norm_train", "wrong", "raises"))

    assert (right.status, len(right.gpu_us), right.host_us, right.peak_bytes) == ("ok", 25, 5.0, 1000)
    assert None not in (right.cold_compile_s, right.warm_compile_s)
    assert 0 < right.error < 1e-5
    assert {segment.plan for segment in right.segments if "@triton.jit" in segment.source} == {0, 1}
    assert recorded.of("copy")["norm_train"].bytes == 4 * (5 * 4 * 32 + 3 * 32)
    assert [recorded.of("copy")[name].floor_us for name in ("norm_train", "wrong")] == [50.0, 10.0]

    assert (wrong.status, wrong.gpu_us) == ("wrong", [])
    assert "output 0 errs" in wrong.message
    assert recorded.of("eager")["wrong"].status == "ok"
    assert raises.status == "failed"
    assert "invalid for input of size 16" in recorded.of("eager")["raises"].message


DRIVER = """
import sys
from perf_support import CountingInstruments
from perf.cli import main
from perf.measure import gpu
gpu.Cuda = CountingInstruments
sys.modules.update(dict.fromkeys(["scipy", "plotly", "selenium"]))  # measuring must need none of them
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.long
def test_a_run_outlives_a_crash_and_keeps_its_results_when_it_is_stopped(file, tmp_path):
    options = ["--suite", file, "--backends", "copy", "--out", str(tmp_path / "out"), "--commit", "abc1234"]
    command = [sys.executable, "-c", DRIVER, "run", "crashes|second|hangs", *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert any(" second " in line for line in process.stdout)
            (recorded,) = history.load([tmp_path / "out"]).runs
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 130
            assert "--resume" in process.stdout.read()
        finally:
            process.kill()
    assert "exit code 7" in recorded.of("copy")["crashes"].message
    assert recorded.of("copy")["second"].status == "ok"


@pytest.mark.long
def test_a_job_that_hangs_is_ended(file, tmp_path):
    worker = Worker(Settings(CountingInstruments(), tmp_path, samples=5, timeout=0.1, threads=1))
    with pytest.raises(JobError, match=r"no result within 0\.1 s"):
        worker.measure(Job(suites.Entry(file, "hangs"), "eager"), None)


@pytest.fixture
def calls(monkeypatch):
    """Replaces the worker processes, and lists what they are asked as (method, worker, workload, backend)."""
    calls = []

    class Recording:
        def __init__(self, settings):
            self.release = self.finish = self.kill = lambda **_: None

        def compile(self, job):
            calls.append(("compile", self, job.entry.name, job.backend))
            if job.entry.name in ("raises", "crashes"):
                raise JobError("CUDA out of memory" if job.entry.name == "crashes" else "no lowering")
            return Compilation(1.0, 1.0, None)

        def measure(self, job, compilation):
            calls.append(("measure", self, job.entry.name, job.backend))
            return result(job.entry.name, backend=job.backend)

    monkeypatch.setattr(runner, "Worker", Recording)
    return calls


def test_nothing_compiles_while_a_wave_is_measured_and_a_worker_measures_what_it_compiled(run, calls):
    run("--jobs", "2", "--backends", "tfuse,tfuse-auto,inductor,eager")
    methods = [call[0] for call in calls]
    assert methods == sorted(methods)
    kept = {(name, worker) for method, worker, name, backend in calls if method == "compile" and "tfuse" in backend}
    holders = dict(kept)
    assert len(holders) == len(kept)
    measured = [(worker, name) for method, worker, name, _ in calls if method == "measure"]
    assert all(worker is holders[name] for worker, name in measured if name not in ("raises", "crashes"))


def test_only_a_compilation_that_ran_out_of_memory_is_tried_again(run, calls):
    _, (recorded,) = run("raises|crashes", "--backends", "tfuse")
    assert {name: each.status for name, each in recorded.of("tfuse").items()} == {"raises": "failed", "crashes": "ok"}


def test_inductor_compiles_a_model_only_in_its_turn(run, calls):
    run("gpt2$", "--suite", "models", "--backends", "inductor,tfuse")
    expected = [("compile", "tfuse"), ("measure", "tfuse"), ("measure", "inductor")]
    assert [(method, backend) for method, _, _, backend in calls] == expected


def test_parts_join_and_resume_takes_only_the_rest(run, calls):
    assert list(run("--backends", "eager", "--part", "2/3")[1][0].of("eager")) == ["wrong", "crashes"]
    calls.clear()
    code, (recorded,) = run("--backends", "eager", "--resume")
    assert (code, len(recorded.of("eager"))) == (0, 7)
    assert {name for _, _, name, _ in calls} == set(recorded.of("eager")) - {"wrong", "crashes"}
    assert len(run("first", "--backends", "eager", "--resume", "--label", "again")[1]) == 2


def test_without_git_the_commit_must_be_given(file, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "Cuda", CountingInstruments)
    monkeypatch.chdir(tmp_path)
    assert main(["run", "--suite", file, "--out", str(tmp_path / "out")]) == 2
    assert "--commit" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_tfuse_that_is_not_installed_is_refused_before_anything_starts(run, monkeypatch, capsys):
    monkeypatch.setattr("perf.measure.command.entry_points", lambda **_: [])
    assert run() == (2, [])
    assert "pip install" in capsys.readouterr().err


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["run"]) == 2
    assert "no CUDA GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    "option", ["--part=4/3", "--backends=xla", "--samples=1", "--jobs=0", "--timeout=nan", "--label=a b"]
)
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


@pytest.fixture
def mock_torch(monkeypatch):
    replaced = mock.MagicMock()
    monkeypatch.setattr(gpu, "torch", replaced)
    return replaced


def test_each_sample_follows_a_spin_and_a_read_of_other_data(mock_torch):
    mock_torch.cuda.Event().elapsed_time.return_value = 0.125
    assert gpu.Cuda().gpu_us(mock_torch.step, 3) == [125.0] * 3
    names = [call[0] for call in mock_torch.mock_calls if "elapsed_time" not in call[0]]
    sample = ["cuda._sleep", "ones().max", "cuda.Event().record", "step", "cuda.Event().record"]
    assert names[-16:] == [*sample * 3, "cuda.synchronize"]


def test_the_rate_of_a_large_product_is_measured_once(mock_torch):
    mock_torch.cuda.Event().elapsed_time.return_value = 2.0
    instruments = gpu.Cuda()
    assert instruments.flops_per_us() == instruments.flops_per_us() == 2 * 8192**3 / 2000
    mock_torch.randn.assert_called_once()


def test_a_peak_is_measured_once_autograd_has_let_go_of_earlier_gradients(mock_torch):
    mock_torch.cuda.memory_allocated.return_value, mock_torch.cuda.max_memory_allocated.return_value = 100, 300
    assert gpu.Cuda().peak_bytes(mock_torch.step) == 200
    names = [call[0] for call in mock_torch.mock_calls]
    assert names.index("ones().neg().backward") < names.index("cuda.memory_allocated") < names.index("step")


def test_the_profilers_gpu_events_are_summed_by_name(mock_torch):
    on_gpu = mock_torch.autograd.DeviceType.CUDA
    events = [
        ("tfuse_a", on_gpu, 2.0),
        ("cuLaunchKernel", "cpu", 0.0),
        ("tfuse_a", on_gpu, 3.0),
        ("Memset", on_gpu, 1.0),
    ]
    profiler = mock_torch.profiler.profile().__enter__()
    profiler.events.return_value = [SimpleNamespace(name=n, device_type=d, device_time=t) for n, d, t in events]
    assert gpu.Cuda().kernels(mock_torch.step) == [Kernel("tfuse_a", 2, 5.0), Kernel("Memset", 1, 1.0)]
