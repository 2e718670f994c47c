"""A long compilation shows one line on a terminal, and nothing anywhere else."""

import io
import os
import pty
import re
import select
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from harness import param, rand

import tfuse
from tfuse.frontend import backend
from tfuse.runtime import launchable, progress
from tfuse.runtime.launchable import Launchable, shared_bytes
from tfuse.runtime.support import execute

PATIENCE_SECONDS = 60  # It only keeps a failing test from hanging.
END = "\0"


class Terminal:
    def __init__(self, reader, stream):
        self._reader, self.stream, self.output = reader, stream, ""

    def wait_for(self, text):
        while text not in self.output:
            assert select.select([self._reader], [], [], PATIENCE_SECONDS)[0], f"no {text!r} in {self.output!r}"
            self.output += os.read(self._reader, 4096).decode()

    def everything(self):
        print(END, end="", file=self.stream, flush=True)
        self.wait_for(END)
        self.output = self.output.removesuffix(END)
        return self.output

    def is_blank(self):
        """Whether all that was written stayed on one line, which is now empty with the cursor at its start."""
        line, output = "", self.everything()
        for text in output.split("\r"):
            line = text + line[len(text) :]
        return not line.strip() and "\n" not in output and output.endswith("\r")


@contextmanager
def on_a_terminal():
    """No fixture, since pytest replaces stderr after those are set up."""
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    with open(reader, "rb"), open(writer, "w") as stream, redirect_stderr(stream):
        yield Terminal(reader, stream)


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_work", progress._Work())


def compiled(fn, **options):
    return torch.compile(fn, backend="tfuse", options=options)


@pytest.mark.parametrize("entry", [compiled, tfuse.fuse])
def test_each_stage_is_named_and_the_line_is_erased(entry, monkeypatch):
    def imported(*args, **kwargs):
        terminal.wait_for("tfuse: tracing (")
        return original(*args, **kwargs)

    def while_planning(segment):
        terminal.wait_for(f"tfuse: planning {'forward' if 'exp' in segment.ops else 'backward'} (")

    original = backend.import_graph
    monkeypatch.setattr(backend, "import_graph", imported)
    with on_a_terminal() as terminal:
        entry(lambda x: x.exp(), schedule=while_planning)(param(4)).sum().backward()
        assert terminal.is_blank()
    assert re.search("tracing.*planning forward.*planning backward", terminal.output)


def test_the_line_is_erased_after_an_error():
    def failing(segment):
        terminal.wait_for("planning forward")
        raise ValueError

    with on_a_terminal() as terminal:
        with pytest.raises(tfuse.ScheduleError):
            tfuse.fuse(torch.sin, schedule=failing)(rand(4))
        assert terminal.is_blank()


def test_kernels_are_counted_as_they_are_compiled(monkeypatch):
    def build(kernel, *_):
        terminal.wait_for(f"compiling kernels, {kernels.index(kernel)} of 2")
        return SimpleNamespace(shared=0)

    sources = [tfuse.fuse(fn).plan(rand(4)).segments[0].source for fn in (torch.sin, torch.cos)]
    kernels = [replace(own) for source in sources for own in execute(source).values() if isinstance(own, Launchable)]
    monkeypatch.setattr(Launchable, "_build", build)
    with ThreadPoolExecutor(1) as compiler, on_a_terminal() as terminal:
        monkeypatch.setattr(launchable, "_compilers", lambda _: compiler)
        shared_bytes(kernels, 90)
        assert terminal.is_blank()


def test_a_short_compilation_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 3600)
    with on_a_terminal() as terminal:
        compiled(lambda x: x.sin())(rand(4))
        assert terminal.everything() == ""


def test_stages_add_up_until_a_pause(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with on_a_terminal() as terminal:
        for label, pause, shown in [("first", 0, 0), ("second", progress.PAUSE_SECONDS / 5, 7), ("later", 60, 0)]:
            clock.now += pause
            with progress.stage(label):
                terminal.wait_for(f"{label} ({shown} s)")
                clock.now += 7
        assert terminal.is_blank()


@pytest.mark.parametrize("stream", [io.StringIO(), None])
def test_nothing_is_drawn_without_a_terminal(stream):
    with redirect_stderr(stream), progress.stage("tracing"):
        assert "tfuse progress" not in [thread.name for thread in threading.enumerate()]
    assert stream is None or stream.getvalue() == ""


@pytest.mark.parametrize("entry", [compiled, tfuse.fuse])
def test_a_call_that_compiles_nothing_enters_no_stage(entry, monkeypatch):
    function = entry(lambda x: x.sin())
    function(param(4)).sum().backward()
    monkeypatch.setattr(progress, "_work", None)
    function(x := param(4)).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
