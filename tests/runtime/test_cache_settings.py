"""Where the cache lies, and which of Triton's settings tell its kernels apart."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import triton
from harness import meta

import tfuse
from tfuse.runtime import cache, triton_compiler
from tfuse.runtime.launchable import Launchable
from tfuse.runtime.support import execute


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("~/x", "x"), ("~", ""), ("$HOME/x", "x"), ("${HOME}/x/", "x"), (" ~/x\r", "x"), ("", ".cache/tfuse")],
)
def test_the_folder_is_expanded_as_a_shell_would(typed, meant, home, monkeypatch):
    monkeypatch.setenv("TFUSE_CACHE_DIR", typed)
    cache.write("kernels", "entry", 1)
    assert (home / meant / "kernels" / "entry").exists()
    assert not list(Path.cwd().iterdir())


@pytest.mark.parametrize("typed", ["~no_such_user/x", "$TFUSE_NOT_SET/x", "x/${TFUSE_NOT_SET}"])
def test_what_cannot_be_expanded_makes_no_folder(typed, home, monkeypatch):
    warned = []
    monkeypatch.setattr(cache, "_warn", warned.append)
    monkeypatch.setenv("TFUSE_CACHE_DIR", typed)
    cache.write("kernels", "entry", 1)
    assert cache.read("kernels", "entry") is None
    assert not list(Path.cwd().iterdir())
    assert "is not defined" in warned[0]


def test_a_relative_folder_stays_where_it_was(home, tmp_path, monkeypatch):
    monkeypatch.setenv("TFUSE_CACHE_DIR", tmp_path.name)
    cache.write("kernels", "entry", 1)
    monkeypatch.chdir(tmp_path)
    assert cache.read("kernels", "entry") == 1
    assert (tmp_path / "work" / tmp_path.name / "kernels" / "entry").exists()


@pytest.fixture
def compiles(monkeypatch):
    """A function that builds one kernel as a new process would, and tells whether the compiler ran."""
    source = tfuse.explain(lambda x: x + 1, meta(64)).plans[0].segments[0].source
    (kernel,) = (value for value in execute(source).values() if isinstance(value, Launchable))
    compiled, calls = kernel.compile(90), []
    monkeypatch.setattr(triton_compiler, "compile_kernel", lambda *args, **more: calls.append(args) or compiled)

    def build():
        calls.clear()
        replace(kernel).binary(90).result()
        return bool(calls)

    assert (build(), build()) == (True, False)
    return build


def test_tritons_settings_are_in_a_kernels_key(compiles, monkeypatch, tmp_path):
    libdevice = tmp_path / "libdevice.bc"
    libdevice.write_bytes(b"another")
    changes = {
        "DISABLE_LLVM_OPT": "1",
        "DISABLE_PTXAS_OPT": "1",
        "PTXAS_OPTIONS": "-O1",
        "TRITON_DISABLE_LINE_INFO": "1",
        "TRITON_OVERRIDE_ARCH": "sm80",
        "TRITON_LIBDEVICE_PATH": str(libdevice),
    }
    for name, value in changes.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert (compiles(), compiles()) == (True, False), name
    with triton.knobs.language.scope():
        triton.knobs.language.fp32_default = "ieee"
        assert compiles()
    assert not compiles()


def test_the_assemblers_version_is_in_a_kernels_key(compiles, monkeypatch, tmp_path):
    other = tmp_path / "ptxas"
    other.write_text(f"#!{shutil.which('sh')}\necho 'Cuda compilation tools, release 12.8, V12.8.1'\n")
    other.chmod(0o700)
    for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.setenv(name, str(other))
    assert (compiles(), compiles()) == (True, False)


@pytest.mark.parametrize("name", ["TRITON_ALWAYS_COMPILE", "TRITON_KERNEL_DUMP", "TRITON_KERNEL_OVERRIDE"])
def test_a_user_who_watches_or_alters_compilation_gets_one(name, compiles, monkeypatch):
    monkeypatch.setenv(name, "1")
    assert (compiles(), compiles()) == (True, True)
