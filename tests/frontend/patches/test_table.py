"""The patches of torch are all in one table, are undone, and spare the import of Inductor's compiler."""

import ast
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from harness import environment
from torch._dynamo import pgo

import tfuse
from tfuse.frontend.patches.torch_table import PATCHES, When, patched, place_of
from tfuse.frontend.torch_private import OpOverload, compile_lock

SCRIPT = """
import sys, torch
x = torch.ones(8, 8, requires_grad=True)
torch.compile(lambda x: (x @ x).softmax(-1), backend="tfuse")(x).sum().backward()
heavy = "ir", "lowering", "debug", "pattern_matcher", "codegen.wrapper", "choices"
print([name for name in heavy if f"torch._inductor.{name}" in sys.modules])
"""


@pytest.mark.long
def test_a_training_step_leaves_inductor_unloaded():
    for _ in ("cold", "warm"):
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment(), capture_output=True, text=True)
        assert done.stdout.splitlines() == ["[]"], done.stderr


def targets(*groups):
    """What is at each place now."""
    found = {}
    for patch in (patch for when in groups or When for patch in PATCHES[when] if patch.is_needed):
        owner, name = place_of(patch.target)
        op = getattr(owner, name)
        found[patch.target] = dict(op.py_kernels) if isinstance(op, OpOverload) else vars(owner)[name]
    return found


@pytest.mark.parametrize("when", When)
def test_each_target_is_replaced_under_dynamos_lock_and_restored_after_an_error(when):
    before = targets(when)
    with suppress(KeyboardInterrupt), patched(when), patched(when), ThreadPoolExecutor(1) as other:
        assert all(now != before[target] for target, now in targets(when).items())
        assert not other.submit(compile_lock.acquire, blocking=False).result()
        raise KeyboardInterrupt
    assert targets(when) == before


def test_another_thread_gets_torchs_own_function():
    with patched(When.CHOOSING_SYMBOLS, record := {}), ThreadPoolExecutor(1) as other:
        assert pgo.get_code_state() is record
        assert other.submit(pgo.get_code_state).result() is not record


def test_threads_that_compile_at_once_leave_torch_as_it_was():
    def step(scale):
        x = torch.ones(4, requires_grad=True)
        tfuse.fuse(lambda x: x * scale, cpu="eager")(x).sum().backward()
        return x.grad.tolist()

    step(0)  # Dynamo's first import and run install patches of its own.
    before = targets()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(step, (2, 3, 4))) == [[2] * 4, [3] * 4, [4] * 4]
    assert targets() == before


def ways_to_patch(source):
    """Uses of `mock`, and stores into `sys.modules` or into anything that is imported from torch."""
    nodes, of_torch = list(ast.walk(ast.parse(source))), {"sys"}
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        for alias in node.names:
            path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
            if path.startswith("unittest") and alias.name != "ANY":
                yield path
            if path.partition(".")[0] == "torch":
                of_torch.add(alias.asname or alias.name.partition(".")[0])
    changed = [n for n in nodes if isinstance(n, ast.Attribute | ast.Subscript) and not isinstance(n.ctx, ast.Load)]
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if ast.unparse(call.func) in ("setattr", "delattr"):
            changed.append(call.args[0])
        elif getattr(call.func, "attr", "") in ("setdefault", "update", "py_impl"):
            changed.append(call.func)
    for text in map(ast.unparse, changed):
        if re.match(r"(vars\()?(\w*)", text)[2] in of_torch:
            yield text


def test_no_other_module_patches_torch():
    root = Path(tfuse.__file__).parent
    found = {(path.name, way) for path in root.rglob("*.py") for way in ways_to_patch(path.read_text())}
    assert found == {
        ("torch_table.py", "unittest.mock"),
        ("torch_numbers.py", "interp.handlers()[Identity]"),  # registers a class of tfuse's
        ("torch_cudagraphs.py", "GenerationTracker.generation"),  # torch's data, and not its code
        ("torch_streams.py", "registry.keep_alive[:]"),
    }
