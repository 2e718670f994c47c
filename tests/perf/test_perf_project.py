"""The commands in a project that is not tfuse's checkout."""

import subprocess
import sys

import pytest
from perf_support import header, result, write

from perf import dashboard, suites
from perf.cli import main
from perf.measure.command import header_for


def git(*args):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    return subprocess.run(["git", *author, *args], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "bench").mkdir()
    (tmp_path / "own_layers.py").write_text("def double(x): return x * 2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Double"]):
        git(*command)
    return tmp_path


def test_a_run_is_filed_under_the_projects_commit(project, monkeypatch):
    monkeypatch.chdir(project / "bench")
    write(project / "perf" / "history", header(), [result("a")])
    clean = header_for(None, None, "CPU")
    assert (clean.commit, clean.subject, clean.label) == (git("rev-parse", "HEAD"), "Double", "")
    (project / "own_layers.py").write_text("def double(x): return x + x")
    assert header_for(None, None, "CPU").label == "edited"


def test_the_history_is_the_projects_from_any_of_its_folders(project, monkeypatch, capsys):
    monkeypatch.chdir(project / "bench")
    assert main(["history"]) == 0
    assert f"no runs in {project / 'perf' / 'history'}" in capsys.readouterr().out
    write(project / "perf" / "history", header(), [result("own_workload")])
    assert main(["show"]) == 0
    assert "own_workload" in capsys.readouterr().out


def test_a_suite_imports_from_beside_it_and_from_the_working_directory(project):
    (project / "bench" / "own_inputs.py").write_text("def nothing(): return ()")
    imports = "import own_inputs, own_layers\nfrom perf.workload import Workload\n"
    (project / "bench" / "s.py").write_text(
        imports + "WORKLOADS = [Workload('a', own_layers.double, own_inputs.nothing)]"
    )
    assert suites.load("bench/s.py")["a"].fn(2) == 4


def test_the_baseline_that_comes_with_tfuse_is_not_overwritten(project, capsys):
    assert main(["gate", "--update"]) == 2
    assert "--baseline" in capsys.readouterr().err


def test_a_missing_extra_is_named(project, monkeypatch, capsys):
    monkeypatch.delattr(dashboard, "page", raising=False)
    monkeypatch.delitem(sys.modules, "perf.dashboard.page", raising=False)
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert main(["dashboard"]) == 2
    assert "needs plotly" in capsys.readouterr().err
