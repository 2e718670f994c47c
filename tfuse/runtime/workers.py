"""Processes that compile kernels, since Triton holds the GIL for much of a compilation.

A worker is a new interpreter that imports Triton, but neither torch nor the user's program. The pools of
`multiprocessing` and loky cannot start in a daemonic process, lose all their work with one worker, and outlive a
parent that is killed. A worker only ever saves time: whatever it does not answer, the caller compiles itself.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from tfuse.runtime import triton_compiler
from tfuse.runtime.triton_compiler import Assembled, Job

MOST = 16  # Each takes about 130 MB.
IDLE_SECONDS = 60.0  # Planning a large backward leaves them idle for tens of seconds.

# The package's `__init__` would import torch.
_MAIN = """
import sys, types
seconds, package, *sys.path[:] = sys.argv[1:]
sys.modules["tfuse"] = types.ModuleType("tfuse")
sys.modules["tfuse"].__path__ = [package]
from tfuse.runtime.workers import serve
serve(float(seconds))
"""

_living: dict[Connection, subprocess.Popen[bytes]] = {}
_idle: list[Connection] = []


def cores() -> int:
    """Those that this process may use, and its share of a machine on which torchrun has started several."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = (os.cpu_count() or 1) // max(int(ranks) if ranks.isdecimal() else 1, 1)
    return max(min(len(os.sched_getaffinity(0)), share, MOST), 1)


def start(count: int = MOST) -> None:
    """Have that many, as far as there are cores. This does not wait for them."""
    # A frozen or embedding program is its own `sys.executable`.
    if cores() == 1 or not Path(sys.executable or "").name.startswith("python") or triton_compiler.is_watched():
        return
    command = [
        sys.executable,
        "-P",
        "-c",
        _MAIN,
        str(IDLE_SECONDS),
        str(Path(__file__).parents[1]),
        *map(str, sys.path),
    ]
    with suppress(OSError, RuntimeError):  # The system may have no process, thread or descriptor to spare.
        for _ in range(min(count, cores()) - len(_living)):
            ours, theirs = Pipe()
            with theirs:  # In a session of its own it gets no Ctrl-C. It ends when our end closes, however that comes.
                quiet = subprocess.DEVNULL
                _living[ours] = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, start_new_session=True
                )
            _idle.append(ours)
            threading.Thread(target=_reap, args=(ours,), name="tfuse worker", daemon=True).start()


def _reap(worker: Connection) -> None:
    _living[worker].wait()
    with suppress(ValueError):
        _idle.remove(worker)
    del _living[worker]


def _disown() -> None:
    """A fork must neither talk to its parent's workers nor keep them alive."""
    for worker, process in _living.items():
        worker.close()
        process.returncode = 0
    _living.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_disown)


def compiled(source: str, job: Job, settings: str) -> Assembled | None:
    """The kernel as this process would compile it under these settings of Triton's, if an idle worker can."""
    try:
        worker = _idle.pop()
    except IndexError:
        return None
    try:
        worker.send((source, job, settings, os.environ.copy()))
        answer: Assembled | None = worker.recv()
    except (OSError, EOFError, KeyError):  # The last if another thread unsets a variable.
        worker.close()
        return None
    _idle.append(worker)
    return answer


def serve(idle_seconds: float) -> None:
    """A worker's life. A compilation that raises or prints gets no answer, so that the user sees it in the parent."""
    parent = Connection(0)
    with tempfile.TemporaryFile(buffering=0) as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        while parent.poll(idle_seconds):
            source, job, settings, environment = parent.recv()
            os.environ.clear()
            os.environ.update(environment)
            answer, printed = None, output.tell()
            with suppress(Exception):
                if triton_compiler.settings(job.arch) == settings:
                    answer = triton_compiler.compile_kernel(triton_compiler.define(source), job)
            sys.stdout.flush()
            parent.send(answer if output.tell() == printed else None)
