"""A `Bench` in a process of its own, so that a crash, a hang or a broken CUDA context costs one job."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from ..errors import summary
from ..records import Result
from . import backends
from .bench import Bench, Compilation, Job
from .gpu import Instruments

START_SECONDS = 300


class JobError(Exception):
    """A job raised, crashed its process or ran out of time."""


@dataclass(frozen=True)
class Settings:
    instruments: Instruments
    scratch: Path
    samples: int
    timeout: float  # seconds for one job to compile, and again to be measured
    threads: int  # for Inductor to compile with


class Worker:
    """The process starts when it is first needed, and again after it has died."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running: tuple[BaseProcess, Connection] | None = None
        self._closed = False

    def compile(self, job: Job) -> Compilation:
        try:
            compilation: Compilation = self._call("compile", job)
            return compilation
        finally:
            self.release(collect=True)

    def measure(self, job: Job, compilation: Compilation | None) -> Result:
        result: Result = self._call("measure", job, compilation)
        return result

    def release(self, collect: bool) -> None:
        if self._running:
            with suppress(JobError):  # a process that dies here has freed its memory too
                self._call("release", collect)

    def finish(self) -> None:
        """Ask an idle worker to exit."""
        if self._running:
            self._running[1].close()

    def kill(self, after: float) -> None:
        """End the process, unless it ends by this monotonic time. A thread that waits for it gets a JobError."""
        self._closed = True
        if running := self._running:
            wait([running[0].sentinel], max(after - time.monotonic(), 0))
            running[0].kill()

    def _call(self, method: str, *args: Any) -> Any:
        if self._closed:
            raise JobError("the run was stopped")
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._settings))
            process.start()
            theirs.close()
            self._running = process, ours
            self._exchange(None, START_SECONDS)
        return self._exchange((method, args), self._settings.timeout)

    def _exchange(self, request: object, timeout: float) -> Any:
        assert self._running
        process, connection = self._running
        try:
            if request:
                connection.send(request)
            late = not connection.poll(timeout)
            state, value = ("broken", f"no result within {timeout:g} s") if late else connection.recv()
        except (EOFError, OSError):
            process.join(10)
            state, value = "broken", f"the process died with exit code {process.exitcode}"
        if state == "broken":
            process.kill()
            process.join()
            connection.close()
            self._running = None
        if state != "done":
            raise JobError(value)
        return value


def _serve(connection: Connection, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    backends.compile_with_threads(settings.threads)
    try:
        bench = Bench(settings.instruments, settings.scratch, settings.samples)
    except Exception as error:
        connection.send(("broken", f"the worker could not start: {summary(error)}"))
        return
    gc.freeze()  # collections need not walk all that torch imports
    connection.send(("done", None))
    with suppress(EOFError):
        while True:
            method, args = connection.recv()
            connection.send(_attempt(bench, method, args, settings.instruments))


def _attempt(bench: Bench, method: str, args: tuple[Any, ...], instruments: Instruments) -> tuple[str, Any]:
    try:
        return "done", getattr(bench, method)(*args)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{summary(error)}\n(raised at {Path(where.filename).name}:{where.lineno})"
    try:
        instruments.synchronize()
    except Exception:
        return "broken", message
    return "failed", message


def _exit_with_parent() -> None:
    """A run that is killed must not leave processes on the GPU."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
