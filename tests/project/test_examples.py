import os
import re
import runpy
import socket
import subprocess
import sys

import pytest
import torch
from harness import ROOT

import tfuse


@pytest.fixture
def run(capfd, monkeypatch):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name])
        with tfuse.record() as plans:
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert not [op for plan in plans for op in plan.fallbacks]
        return capfd.readouterr().out, plans

    return run


def assert_the_loss_fell(output):
    first, last = map(float, re.search(r"fell from (\d+\.\d+) to (\d+\.\d+)", output).groups())
    assert last < 0.9 * first


def test_train(run):
    output, plans = run("train.py")
    assert_the_loss_fell(output)
    assert [plan.launches > 0 for plan in plans] == [True] * 3


def test_norm(run):
    output, plans = run("norm.py")
    assert "match eager" in output
    assert [sum(bool(segment.launches) for segment in plan.segments) for plan in plans] == [1, 1]


def test_schedule(run):
    output, (automatic, by_hand) = run("schedule.py")
    assert "explicit=True" in output.partition("By hand")[2]
    assert by_hand.segments[0].schedule.roles["j.outer"] == "loop"
    assert by_hand.source != automatic.source


def test_export(run):
    assert "match eager, with no tfuse" in run("export.py")[0]


@pytest.mark.long
def test_ddp():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = min(torch.cuda.device_count(), 2) or 2
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, ROOT / "examples" / "ddp.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert_the_loss_fell(done.stdout)
