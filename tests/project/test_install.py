"""tfuse works as users install it: away from the checkout, with only what its package holds."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT

pytestmark = pytest.mark.long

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


@pytest.fixture
def repository(tmp_path):
    """A new one with the checkout's files as they are now, so that no build leaves anything among those."""
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "--message=All"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_first_example_runs_from_an_installed_copy(source, repository, tmp_path):
    pip, site = (sys.executable, "-m", "pip", "--quiet"), tmp_path / "site"
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    wanted = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository, env=clean)
        (wanted,) = tmp_path.glob("tfuse-*.whl")
    run(*pip, "install", "--no-deps", "--target", site, wanted, env=clean)
    shutil.rmtree(repository)
    assert {path.name.partition("-")[0] for path in site.iterdir()} - {"bin"} == {"tfuse"}
    assert (site / "tfuse" / "py.typed").exists()

    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    (tmp_path / "example.py").write_text(PROLOGUE + example + EPILOGUE)
    printed = run(sys.executable, "example.py", site, cwd=tmp_path, env=clean | {"PYTHONPATH": str(site)})
    assert "normalization" in printed
