"""The cache on disk: a later process traces and plans nothing, and no state of the cache can break a run."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from harness import compare, param, rand

import tfuse
from tfuse.frontend import backend
from tfuse.runtime import cache


def norm(x, w):
    return torch.nn.functional.layer_norm(x @ x.t(), w.shape, w).relu()


@pytest.fixture
def compiled_afresh(monkeypatch):
    """Checks a function as a new process would, and returns how many graphs it had to import."""
    imports, original = [], backend.import_graph
    monkeypatch.setattr(backend, "import_graph", lambda *a, **k: imports.append(1) or original(*a, **k))

    def run(fn, *calls, **settings):
        torch._dynamo.reset()
        imports.clear()
        function = torch.compile(fn, backend="tfuse", fullgraph=True, **settings)
        for args in calls:
            compare(function, fn, *args)
        return len(imports)

    return run


def entries():
    return [path for path in cache.directory().rglob("*") if path.is_file()]


def test_a_cached_graph_is_not_traced_again_and_still_explains_itself(compiled_afresh):
    args = param(8, 5), param(8)
    with tfuse.record() as plans:
        assert compiled_afresh(norm, args) == 2
        assert compiled_afresh(norm, args) == 0
    assert list(map(str, plans[:2])) == list(map(str, plans[2:]))
    assert stat.S_IMODE(cache.directory().stat().st_mode) == 0o700


def test_a_cached_graph_plans_new_classes_of_sizes(compiled_afresh):
    def fn(x):
        return x.softmax(1)

    assert compiled_afresh(fn, (rand(12, 5),), dynamic=True) == 1
    assert compiled_afresh(fn, (rand(12, 5),), (rand(40, 33),), dynamic=True) == 0


def test_the_key_covers_options_source_and_device(compiled_afresh, monkeypatch, request):
    args = rand(8, 5), rand(8)
    assert compiled_afresh(norm, args) == 1
    assert compiled_afresh(norm, args, options={"eager_rounding": True}) == 1
    request.getfixturevalue("tiny_device")
    assert compiled_afresh(norm, args) == 1
    monkeypatch.setattr(cache, "_build", lambda: "another build")
    assert compiled_afresh(norm, args) == 1


def test_a_copy_of_the_cache_serves_elsewhere(compiled_afresh, monkeypatch, tmp_path):
    args = rand(8, 5), rand(8)
    compiled_afresh(norm, args)
    monkeypatch.setenv("TFUSE_CACHE_DIR", str(shutil.move(cache.directory(), tmp_path / "elsewhere")))
    assert compiled_afresh(norm, args) == 0


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"maximum", b"minimum")]
)
def test_a_damaged_entry_is_rebuilt(compiled_afresh, damage):
    args = rand(8, 5), rand(8)
    compiled_afresh(norm, args)
    for path in entries():
        path.write_bytes(damage(path.read_bytes()))
    assert compiled_afresh(norm, args) == 1
    assert compiled_afresh(norm, args) == 0


def test_a_cache_that_cannot_be_written_costs_only_time(compiled_afresh):
    Path(os.environ["TFUSE_CACHE_DIR"]).write_text("a file is in the way")
    assert [compiled_afresh(norm, (rand(8, 5), rand(8))) for _ in range(2)] == [1, 1]
    cache.write("kernels", "name", 1)
    assert cache.read("kernels", "name") is None


def test_an_entry_is_read_back_only_if_it_is_whole():
    cache.write("kernels", "name", [1, 2])
    assert cache.read("kernels", "name") == [1, 2]
    (path,) = entries()
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.read("kernels", "name") is None


def test_a_float_that_tracing_branched_on_is_not_taken_from_the_cache(compiled_afresh):
    def fn(x, scale):
        return torch.nn.functional.leaky_relu(x, scale) * scale

    for scale in (0.5, 3.0):
        compiled_afresh(fn, (rand(4), scale), (rand(4), scale + 1), dynamic=True)
