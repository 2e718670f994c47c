"""A mistake is refused before anything is mutated, and no text of a user's becomes code."""

import ast
import keyword

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check_fused, compare, duplicate, rand

import tfuse
from tfuse import Input
from tfuse.runtime import support

on_the_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="a failed device assertion ends the CUDA context")


def step(total, x, rows):
    total.add_(1)
    return total[rows] + x.transpose(0, 1).softmax(1)


def good():
    return {"total": rand(5, 3), "x": rand(3, 2), "rows": torch.tensor([4, 0], device=DEVICE)}


MISTAKES = {
    "rank": lambda: {"x": rand(3)},
    "dtype": lambda: {"rows": rand(2)},
    "device": lambda: {"x": torch.randn(3, 2, device="cpu" if DEVICE == "cuda" else "meta")},
    "extent": lambda: {"x": rand(4, 2)},
    "expanded": lambda: {"total": rand(1, 3).expand(5, 3)},
}
ENTRIES = {
    "fuse": lambda: tfuse.fuse(step),
    "declared": lambda: tfuse.fuse(step, [Input(("m", "n")), Input(("n", "k")), Input(("k",), torch.int64)]),
    "compile": lambda: torch.compile(step, backend="tfuse", fullgraph=True),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_wrong_argument_mutates_nothing_and_the_next_call_works(entry):
    compiled = ENTRIES[entry]()
    compare(compiled, step, *good().values())
    for name, mistake in MISTAKES.items():
        args = list((good() | mistake()).values())
        before = duplicate(args[0])
        with pytest.raises((RuntimeError, IndexError) if entry == "compile" or name == "expanded" else tfuse.Error):
            compiled(*args)
        assert torch.equal(args[0], before), name
    compare(compiled, step, *good().values())


BY_INDEX = {
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "embedding": lambda x, i: F.embedding(i, x),
    "take": lambda x, i: x[:, 0].take(i),
    "cross_entropy": lambda x, i: F.cross_entropy(x.t(), i),
    "of a constant": lambda x, i: torch.ones_like(x)[i],
    "of an expanded row": lambda x, i: x[:1].expand(5, 2)[i],
    "index_add_": lambda x, i: x.index_add_(0, i, x[:2].clone()),
    "index_copy_": lambda x, i: x.index_copy_(0, i, x[:2].clone()),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x, "amax"),
}


@pytest.mark.sampled(3)
@on_the_cpu
@pytest.mark.parametrize("name", BY_INDEX)
def test_an_index_raises_just_where_eager_does(name):
    fused = tfuse.fuse(fn := BY_INDEX[name])
    for value in (4, 5, -1, -5, -6, 2**32, -(2**63)):
        x, index = rand(5, 2), torch.tensor([1, value])
        try:
            expected = fn(x.clone(), index)
        except (IndexError, RuntimeError):
            with pytest.raises(tfuse.IndexRangeError):
                fused(x, index)
        else:
            torch.testing.assert_close(fused(x, index), expected)


@on_the_cpu
def test_no_index_is_in_range_of_an_empty_tensor():
    with pytest.raises(tfuse.IndexRangeError):
        tfuse.fuse(lambda x, i, n: x[n:].index_select(0, i))(rand(5, 2), torch.tensor([0, 0]), 5)


def test_after_memory_runs_out_the_next_call_works(monkeypatch):
    def fn(x):
        return tfuse.cut(x * 2).softmax(0)

    failures, empty = [torch.OutOfMemoryError(), None], support.empty

    def scarce(*args):
        if failures and (failure := failures.pop()):
            raise failure
        return empty(*args)

    monkeypatch.setattr(support, "empty", scarce)
    fused = tfuse.fuse(fn)
    with pytest.raises(torch.OutOfMemoryError):
        fused(rand(9))
    compare(fused, fn, rand(9))


# Each would call `escaped` if it were pasted into a comment, a literal or a name.
PAYLOADS = [f"{start}escaped(){end}" for start, end in [*((c, "#") for c in "\n\r\f"), ('"+', '+"'), ("'+", "+'")]]


def assert_inert(plans):
    assert plans
    for plan in plans:
        assert "escaped" not in {node.id for node in ast.walk(ast.parse(plan.source)) if isinstance(node, ast.Name)}


@pytest.mark.parametrize("payload", PAYLOADS)
def test_file_names_source_lines_and_axis_names_stay_text(payload, tmp_path):
    comment = payload.replace("\n", "").replace("\r", "")
    (path := tmp_path / f"model{payload}.py").write_text(f"def fn(x):\n    return x * 2  # {comment} \\\n")
    exec(compile(path.read_text(), str(path), "exec"), namespace := {})

    def schedule(segment):
        return segment.schedule.reset().merge("i", "j", payload).parallelize(payload, "lane")

    assert_inert(check_fused(namespace["fn"], (rand(3, 4),), schedule=schedule))


@torch.library.custom_op("tests::labelled", mutates_args=[])
def labelled(x: torch.Tensor, label: str, *, other: str) -> torch.Tensor:
    return x + len(label + other)


labelled.register_fake(lambda x, label, *, other: torch.empty_like(x))


def test_string_arguments_stay_literals():
    def fn(x):
        return [labelled(x, payload, other=payload) for payload in PAYLOADS]

    with tfuse.record() as plans:
        compare(tfuse.fuse(fn), fn, rand(3))
    assert_inert(plans)


def test_a_declared_name_is_refused_or_shadows_nothing():
    def fn(x):
        return F.pad(x[1:].softmax(1), (0, 1)) @ x.new_ones(x.shape[1] + 1) * 1e999, x[:, 1:], x.shape[1] / 2

    def names_in(declared):
        fused = tfuse.fuse(fn, [Input(("rows", declared))])
        with tfuse.record() as plans:
            compare(fused, fn, rand(6, 20))
        tree = ast.parse(plans[0].source)
        host = [node for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list]
        return {node.id for function in host for node in ast.walk(function) if isinstance(node, ast.Name)}

    used = names_in("columns") - {"rows", "columns"}
    tensors = {name for name in used if name.startswith(("in_", "out_"))}  # These give way.
    for name in [*PAYLOADS, *keyword.kwlist, "__debug__", "\u2115", *(used - tensors)]:
        with pytest.raises(tfuse.ArgumentError, match="is not an extent"):
            pytest.fail(f"{Input((name,))} is accepted")
    for name in ("E", "libdevice", min(tensors), max(tensors)):
        assert name in names_in(name)
