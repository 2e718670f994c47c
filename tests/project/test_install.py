"""tfuse works as users install it: away from the checkout, with only what its package holds."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT

pytestmark = pytest.mark.long

CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

# The backend must be found through the installed copy's own entry point, and before anything imports tfuse.
PROLOGUE = """
import importlib.metadata, sys, torch
assert str(importlib.metadata.distribution("tfuse").locate_file("")) == sys.argv[1]
assert torch.compile(lambda x: x + 1, backend="tfuse")(torch.ones(3)).tolist() == [2, 2, 2]
"""
EPILOGUE = """
modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "tfuse"]
assert all(module.__file__.startswith(sys.argv[1]) for module in modules)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def commit_all(folder):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "--message=All"]):
        run("git", *command, cwd=folder)


def repository(tmp_path):
    """A new one with the checkout's files as they are now, so that no build leaves anything among those."""
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    commit_all(copy)
    return copy


@pytest.fixture(scope="module", params=["wheel", "git"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    pip, source = (sys.executable, "-m", "pip", "--quiet"), repository(folder)
    wanted = f"git+{source.as_uri()}"
    if request.param == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, source, env=CLEAN)
        (wanted,) = folder.glob("tfuse-*.whl")
    run(*pip, "install", "--no-deps", "--target", folder / "site", wanted, env=CLEAN)
    shutil.rmtree(source)
    return folder / "site"


def test_it_takes_two_names_and_brings_no_history(site):
    assert {path.name.partition("-")[0] for path in site.iterdir()} - {"bin"} == {"tfuse", "tfuse_perf"}
    assert (site / "tfuse" / "py.typed").exists()
    assert not list(site.rglob("*.jsonl"))


def test_the_readmes_first_example_runs_from_an_installed_copy(site, tmp_path):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    (tmp_path / "example.py").write_text(PROLOGUE + example + EPILOGUE)
    printed = run(sys.executable, "example.py", site, cwd=tmp_path, env=CLEAN | {"PYTHONPATH": str(site)})
    assert "normalization" in printed


SUITE = """
import torch
from layers import scale
from tfuse_perf.workload import Workload

WORKLOADS = [Workload("scale", scale, lambda: (torch.randn(64, 64),))]
"""
# `run` as the command has it, but with instruments that need no GPU.
INSTRUMENTS = """
from tfuse_perf.measure import gpu

class Untimed(gpu.Cuda):
    device = "cpu"
    def name(self): return "Test device"
    def synchronize(self): pass
    def release(self): pass
    def gpu_us(self, call, samples): return [10.0] * samples
    def peak_bytes(self, call): return 1000
    def kernels(self, call): return []

if __name__ == "__main__":
    import sys
    from tfuse_perf.cli import main
    gpu.Cuda = Untimed
    sys.exit(main())
"""
ONE_CALL = """
import layers, tfuse_perf, torch, untimed
untimed.gpu.Cuda = untimed.Untimed
comparison = tfuse_perf.compare(layers.scale, torch.randn(64, 64), backends=["eager", "tfuse"])
assert [result.status for result in comparison.results.values()] == ["ok", "ok"]
print(comparison)
"""


def test_the_command_judges_a_users_own_project(site, tmp_path):
    (tmp_path / "layers.py").write_text("def scale(x): return x * 2 + 1")
    (tmp_path / "mine.py").write_text(SUITE)
    (tmp_path / "untimed.py").write_text(INSTRUMENTS)
    commit_all(tmp_path)
    options = {"cwd": tmp_path, "env": CLEAN | {"PYTHONPATH": str(site)}}
    command, suite = site / "bin" / "tfuse-perf", ("--suite", "mine.py", "--jobs", "1")

    run(sys.executable, "untimed.py", "run", *suite, "--backends", "tfuse", **options)
    commit = run("git", "rev-parse", "--short=7", "HEAD", cwd=tmp_path).strip()
    assert [path.name.split("_")[1] for path in (tmp_path / "perf" / "history").iterdir()] == [commit]
    assert "No regression" in run(command, "compare", commit, "latest", **options)

    run(command, "gate", *suite, "--baseline", "mine.json", "--update", **options)
    assert "Gate passed" in run(command, "gate", *suite, "--baseline", "mine.json", **options)

    assert "tfuse " in run(sys.executable, "-c", ONE_CALL, **options)

    run(command, "dashboard", **options)
    assert "tfuse-perf run" in (tmp_path / "build" / "dashboard.html").read_text()
