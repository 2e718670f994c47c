"""Kernels are compiled in worker processes, which give the same binaries and leave nothing behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import triton
from harness import meta

import tfuse
from tfuse.runtime import launchable, triton_compiler, workers
from tfuse.runtime.launchable import Launchable, binaries
from tfuse.runtime.support import execute

FILL = "def fill_{0}(out_0):\n    tl.store(out_0, {0})\n"


def fills(count):
    return [Launchable(f"fill_{n}", FILL.format(n), ["*i32"], {}) for n in range(count)]


def built(kernels):
    return [binary.result() for binary in binaries(kernels, 90)]


def until(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


def kill_the_workers():
    for process in list(workers._living.values()):
        process.kill()


@pytest.fixture
def here(monkeypatch):
    """The names of the kernels that this process compiles itself. Two kernels count as many."""
    names, original = [], triton_compiler.compile_kernel
    monkeypatch.setattr(
        triton_compiler, "compile_kernel", lambda f, *a, **k: names.append(f.__name__) or original(f, *a, **k)
    )
    monkeypatch.setattr(launchable, "LEAST_FOR_WORKERS", 2)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    kill_the_workers()
    assert until(lambda: not workers._living)
    yield names
    kill_the_workers()


def test_workers_give_the_same_binaries_under_the_settings_of_the_moment(here, monkeypatch, tmp_path):
    # A binary names Triton's source files, and the user's cache may hold one from another installation.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    source = tfuse.explain(lambda x: x.softmax(1), meta(64, 300), eager_rounding=True).plans[0].source
    kernels = [replace(own) for own in execute(source).values() if isinstance(own, Launchable)] + fills(1)
    usual = built(kernels)
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    bare = built([replace(own) for own in kernels])
    assert not here
    assert all("libtorch" not in Path(f"/proc/{own.pid}/maps").read_text() for own in workers._living.values())
    assert usual != bare == [triton_compiler.binary(own.compile(90)) for own in kernels]
    monkeypatch.delenv("TRITON_DISABLE_LINE_INFO")
    assert usual == [triton_compiler.binary(own.compile(90)) for own in kernels]


def test_no_worker_starts_for_few_kernels_or_for_cached_ones(here):
    for kernel in fills(2):
        built([kernel])
    built(fills(2))
    assert (here, workers._living) == (["fill_0", "fill_1"], {})


@pytest.mark.long
def test_a_knob_that_a_worker_cannot_see_keeps_the_work_here(here, monkeypatch):
    monkeypatch.setattr(triton.knobs, "propagate_env", False)
    with triton.knobs.language.scope():
        triton.knobs.language.fp32_default = "ieee"
        built(fills(2))
    assert len(here) == 2


def test_a_listener_hears_of_every_kernel(here, monkeypatch):
    heard = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: heard.append(src.name))
    built(fills(2))
    assert (sorted(heard), workers._living) == (["fill_0", "fill_1"], {})


@pytest.mark.long
def test_errors_and_dumps_reach_the_user(here, monkeypatch, capfd):
    with pytest.raises(triton.CompilationError, match=r"(?s)tl\.store\(out_0, missing\).*missing is not defined"):
        built([Launchable("fill_missing", FILL.format("missing"), ["*i32"], {}), *fills(1)][::-1])
    monkeypatch.setenv("NVPTX_ENABLE_DUMP", "1")
    built(fills(1))
    assert capfd.readouterr().out.count("NVPTX Dump") == 1
    assert len(workers._idle) == 2


def test_a_worker_that_dies_costs_only_time(here):
    started = binaries(fills(2), 90)
    kill_the_workers()
    assert [binary.result().name for binary in started] == ["fill_0", "fill_1"]
    assert until(lambda: not workers._living)


@pytest.mark.parametrize("program", ["/missing/python", "/bin/frozen-app", None])
def test_kernels_compile_where_no_python_can_be_started(program, here, monkeypatch):
    monkeypatch.setattr(sys, "executable", program)
    assert (len(built(fills(2))), len(here), workers._living) == (2, 2, {})


@pytest.mark.long
def test_idle_workers_go_and_come_back(here, monkeypatch):
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.5)
    workers.start()
    assert len(workers._living) == 2
    assert until(lambda: not workers._living and not workers._idle)
    monkeypatch.setattr(workers, "IDLE_SECONDS", 60)
    assert (len(built(fills(2))), here) == (2, [])


@pytest.mark.parametrize(
    ("allowed", "ranks", "expected"), [(3, "", 3), (64, "", 16), (64, "8", 8), (4, "8", 4), (64, "99", 1)]
)
def test_a_process_takes_only_its_own_cores(allowed, ranks, expected, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert workers.cores() == expected


# It has no guard against being imported again, and its fork outlives it.
SCRIPT = f"""
import multiprocessing, os, sys, time
from tfuse.runtime import triton_compiler, workers
from tfuse.runtime.launchable import Launchable, binaries

workers.cores, workers.IDLE_SECONDS, triton_compiler.compile_kernel = lambda: 2, 3600, None
multiprocessing.current_process().daemon = True
started = binaries([Launchable(f"fill_{{n}}", {FILL!r}.format(n), ["*i32"], {{}}) for n in range(2000)], 90)
started[0].result()
if not (fork := os.fork()):
    os.closerange(0, 3)
    time.sleep(600)
    os._exit(0)
print(fork, *(own.pid for own in workers._living.values()), flush=True)
sys.stdin.read()
"""


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.long
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_however_a_program_ends_its_queue_is_dropped_and_its_workers_go(ending, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(Path(tfuse.__file__).parents[1])}
    with subprocess.Popen([sys.executable, script], text=True, env=environment, **pipes) as program:
        fork, *own = map(int, program.stdout.readline().split())
        try:
            if ending:
                program.send_signal(ending)
            output, errors = program.communicate()
            assert (program.returncode, output, len(own)) == (-(ending or 0), "", 2), errors
            assert until(lambda: not any(map(is_running, own)))
        finally:
            os.kill(fork, signal.SIGKILL)
    assert len(list((tmp_path / "cache" / "kernels").iterdir())) < 1000


def test_a_parse_that_another_thread_disturbed_is_repeated(monkeypatch):
    from tfuse.runtime import triton_compiler

    assemble = triton_compiler._without_tritons_cache
    failures = [SystemError("AST constructor recursion depth mismatch (before=36, after=32)")]

    def disturbed(*args):
        if failures:
            raise failures.pop()
        return assemble(*args)

    monkeypatch.setattr(triton_compiler, "_without_tritons_cache", disturbed)
    function = triton_compiler.define("@triton.jit\ndef one(x):\n    tl.store(x, 1.0)\n")
    assert triton_compiler.compile_kernel(function, triton_compiler.Job(["*fp32"], [True], {}, 90)).cubin
    assert not failures
