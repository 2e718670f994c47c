import ast
import inspect
import json
import os
import re
import subprocess
import sys

import exported_cases as cases
import pytest
import torch
from harness import DEVICE, assert_matches, ids, meta, param, rand
from triton.backends.compiler import GPUTarget

import tfuse
from tfuse import Input
from tfuse.frontend.autograd import alignment
from tfuse.runtime.launchable import Launchable


def all_lanes(segment):
    return segment.schedule.reset().parallelize("i", "grid").parallelize("j", "lane")


def in_boxes(segment):
    schedule = segment.schedule.reset()
    for axis in "ijk":
        schedule = schedule.parallelize(axis, "lane")
    return schedule.dot("k").tma()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    norm = tfuse.fuse(cases.norm)
    norm.plan(param(5, 24), param(24), 1.5)
    matrices = [Input(shape, dtype=torch.bfloat16) for shape in ((24, 32), (32, 16))]
    plans = {
        "product": tfuse.fuse(cases.product, inputs=matrices, products="generated", schedule=in_boxes).plan(),
        "integers": tfuse.fuse(cases.integers).plan(ids(5, 9), ids(5, 9)),
        "logits": tfuse.fuse(cases.logits).plan(param(4, 8), param(8, 256)),
        "norm": norm.plan(param(3, 16), param(16), 0.5),
        "nested": tfuse.fuse(cases.nested).plan([rand(3, 4), rand(2, 4)], {"total": rand(4)}, mode="a"),
        "narrow": tfuse.fuse(cases.narrow).plan(meta(4)),
        "fused": tfuse.fuse(cases.layers()).plan(rand(6, 4)),
        "shifted": tfuse.fuse(cases.shifted, inputs=[Input(("m", "n")), Input(("k", "n"))]).plan(),
        "rows": tfuse.fuse(cases.rows, schedule=all_lanes).plan(rand(3, 8)),
    }
    for name, plan in plans.items():
        plan.export(folder / f"{name}.py")
    return folder


@pytest.fixture(scope="module")
def failures(folder):
    environment = os.environ | {"TRITON_INTERPRET": str(int(DEVICE == "cpu"))}
    done = subprocess.run([sys.executable, cases.__file__, folder], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_files_run_without_tfuse(folder, failures):
    assert failures.keys() == cases.RUNS.keys()
    if any(failures.values()):
        pytest.fail("\n".join(filter(None, failures.values())), pytrace=False)
    nodes = [node for path in folder.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    roots = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
    assert roots - sys.stdlib_module_names == {"torch", "triton", "numpy"}  # The last is the interpreter's.
    # Each size that was planned has kernels of its own.
    assert re.search(r"17 <= size_\w+ <= 32.*\n.*_v0.*\n.*size_\w+ == 16", (folder / "norm.py").read_text())


@pytest.mark.parametrize(
    ("name", "exported"), [("cache", "cache"), ("run_it", "run_it"), ("sum", "fused_sum"), ("empty", "fused_empty")]
)
def test_a_function_keeps_its_name_unless_the_file_needs_it(name, exported, tmp_path):
    def fn(x):
        return -x

    fn.__name__ = name
    tfuse.fuse(fn).plan(rand(3)).export(tmp_path / "named.py")
    assert list(inspect.signature(getattr(cases.load(tmp_path / "named.py"), exported)).parameters) == ["x"]


def test_an_exported_kernel_compiles_to_the_same_binary(tmp_path):
    plan = tfuse.fuse(lambda x, s: (x * s).softmax(1).log(), eager_rounding=True).plan(meta(4096, 1024), 0.5)
    plan.export(tmp_path / "softmax.py")
    exported = cases.load(tmp_path / "softmax.py")
    ((name, ours),) = [(name, value) for name, value in plan._namespace.items() if isinstance(value, Launchable)]
    theirs = getattr(exported, name).__self__.compile([True, True], GPUTarget("cuda", 90, 32))

    ours = ours.compile(90)
    assert cases.instructions(theirs.asm["ptx"]) == cases.instructions(ours.ptx)
    assert (theirs.metadata.enable_fp_fusion, theirs.metadata.maxnreg) == (False, ours.metadata["maxnreg"])


def test_an_export_holds_a_product_that_is_computed_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(alignment, "WASTE_PER_BYTE", 0)
    monkeypatch.setattr(alignment, "LEAST_PEELED", 4)
    layer, x = torch.nn.Linear(16, 43, device=DEVICE).bfloat16(), rand(19, 16, dtype=torch.bfloat16)
    with torch.no_grad():
        tfuse.fuse(layer).plan(x).export(tmp_path / "logits.py")
        text, exported = (tmp_path / "logits.py").read_text(), cases.load(tmp_path / "logits.py")
        exported.DEVICE = DEVICE
        assert_matches(exported.fused(layer, x), layer(x), layer.double()(x.double()))
    assert "= peeled_product(" in text or "(peeled_product(" in text
    assert "ops.tfuse." not in text


@torch.library.custom_op("tfuse_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
WEIGHT = rand(3)

REFUSALS = {
    "captures a tensor of shape \\(3,\\)": lambda: tfuse.fuse(lambda x: x * WEIGHT).plan(rand(3)),
    "a result that is a view": lambda: tfuse.fuse(lambda x: (x.sin(), x[1:])).plan(param(3)),
    "an update of an argument": lambda: tfuse.fuse(lambda x: x.mul_(2).sum()).plan(param(3) * 2),
    "doubled is not an op of PyTorch itself.*\n.*test_export.py": lambda: tfuse.fuse(lambda x: doubled(x)).plan(
        rand(3)
    ),
    "f is a builtin_function_or_method, but": lambda: tfuse.fuse(lambda x, f: f(x)).plan(rand(3), abs),
    "changes a Python object": lambda: tfuse.fuse(lambda x, seen: seen.append(-x)).plan(rand(3), []),
    "a result is a complex": lambda: tfuse.fuse(lambda x: (-x, 1j)).plan(rand(3)),
    "the keyword 'a b' cannot be": lambda: tfuse.fuse(lambda **more: -more["a b"]).plan(**{"a b": rand(3)}),
    "a large constant tensor": lambda: tfuse.fuse(lambda x: x + torch.tensor([1.0] * 5000, device=DEVICE)).plan(
        rand(1)
    ),
    "only a fused function's plan": lambda: tfuse.explain(lambda x: x + 1, rand(3)).plans[0],
}


@pytest.mark.parametrize("message", REFUSALS, ids=lambda message: message[:24])
def test_what_cannot_be_exported_leaves_the_file_as_it_was(message, tmp_path):
    path = tmp_path / "folder" / "kept.py"
    path.parent.mkdir()
    path.write_text("kept")
    with pytest.raises(tfuse.ExportError, match=message):
        REFUSALS[message]().export(path)
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "kept")


def test_tensors_on_two_gpus_cannot_be_exported(tmp_path):
    fused = tfuse.fuse(torch.add)
    plan = fused.plan(rand(3), rand(3))
    layouts = fused._traces.kept[0].interface.layouts
    layouts |= {n: layout._replace(device=torch.device("cuda", n)) for n, layout in layouts.items()}
    with pytest.raises(tfuse.ExportError, match="on several GPUs"):
        plan.export(tmp_path / "kernel.py")


def test_a_path_that_cannot_be_written(tmp_path):
    plan = tfuse.fuse(torch.neg).plan(rand(3))
    for path in (tmp_path, tmp_path / "missing" / "kernel.py", None):
        with pytest.raises(tfuse.ExportError, match="give the path of a file in a folder that exists"):
            plan.export(path)
