"""Compiling does not import Inductor's compiler, and what stands in for its modules does no harm."""

import subprocess
import sys

import pytest
import torch
from harness import environment
from torch.fx.experimental.proxy_tensor import make_fx

from tfuse.frontend.patches import torch_imports

SCRIPT = """
import sys, torch
x = torch.ones(8, 8, requires_grad=True)
torch.compile(lambda x: (x @ x).softmax(-1), backend="tfuse")(x).sum().backward()
heavy = "ir", "lowering", "debug", "pattern_matcher", "codegen.wrapper", "choices"
print([name for name in heavy if f"torch._inductor.{name}" in sys.modules])
import torch._inductor.compile_fx
print(torch._inductor.debug.enable_aot_logging.__module__)
"""


@pytest.mark.long
def test_a_training_step_leaves_inductor_unloaded_and_loadable():
    for _ in ("cold", "warm"):
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment(), capture_output=True, text=True)
        assert done.stdout.splitlines() == ["[]", "torch._inductor.debug"], done.stderr


def test_a_stand_in_gives_way_to_its_module(monkeypatch, tmp_path):
    for name in ("asked", "called"):
        (tmp_path / f"{name}.py").write_text("other = 7\ndef later(n): return n + 1")
    monkeypatch.syspath_prepend(tmp_path)
    with torch_imports._standing_in("asked", helper=abs), torch_imports._standing_in("called", "later"):
        asked, called = sys.modules["asked"], sys.modules["called"]
        assert (asked.helper, sys.modules["asked"]) == (abs, asked)
        assert (asked.other, called.later(1)) == (7, 2)
    assert [sys.modules.pop(name).__file__ for name in ("asked", "called")] == [
        str(tmp_path / "asked.py"),
        str(tmp_path / "called.py"),
    ]


def test_equal_nodes_are_merged_unless_an_update_lies_between(monkeypatch):
    def fn(x):
        before = x.sin() + x.sin()
        x.add_(1)
        return before * x.sin()

    monkeypatch.delitem(sys.modules, "torch._inductor.pattern_matcher", raising=False)
    merged = torch_imports.merged_without_patterns(make_fx(fn)(torch.ones(3)).graph)
    assert len(merged.find_nodes(op="call_function", target=torch.ops.aten.sin.default)) == 2
    assert "torch._inductor.pattern_matcher" not in sys.modules
