"""The cache on disk: a later process traces and plans nothing, and no state of the cache can break a run."""

import builtins
import io
import math
import os
import shutil
import stat
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
from harness import DEVICE, compare, param, rand
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import tfuse
from tfuse import Recipe
from tfuse.frontend import backend
from tfuse.runtime import cache
from tfuse.runtime.launchable import Launchable
from tfuse.runtime.support import execute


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


@pytest.mark.parametrize("make", [rand, param])
def test_a_graph_with_a_constant_tensor_is_cached_with_its_value(compiled_afresh, monkeypatch, make):
    def through_the_host(storage, *args):
        """As torch writes a storage of a GPU."""
        torch.empty(0, dtype=torch.uint8).set_(storage).clone().tolist()
        return write(storage, *args)

    def masked(fill):
        return lambda x: (x * torch.where(x > 0, torch.tensor(fill, device=x.device), -1.0)).softmax(0)

    write, args = torch.UntypedStorage._write_file, (make(3),)
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.UntypedStorage, "_write_file", through_the_host)
    for fill in ([1, 2, 3], [1, 2, 4]):
        assert compiled_afresh(masked(fill), args) > 0
        assert compiled_afresh(masked(fill), args) == 0


@torch.compiler.allow_in_graph
def of_the_user(x):
    return x.sin()


@pytest.mark.parametrize(
    ("fn", "freezing", "reason"), [(of_the_user, False, "of_the_user"), (torch.sin, True, "with freezing enabled")]
)
def test_the_log_says_why_a_graph_is_not_cached(compiled_afresh, monkeypatch, fn, freezing, reason):
    records = []
    monkeypatch.setattr(cache.log, "isEnabledFor", lambda level: True)
    monkeypatch.setattr(cache.log, "handle", records.append)
    with torch._inductor.config.patch(freezing=freezing):
        compiled_afresh(lambda x: fn(x), (rand(3),))
    assert any(reason in record.getMessage() for record in records)


def test_the_key_covers_options_source_and_device(compiled_afresh, monkeypatch, request):
    args = rand(8, 5), rand(8)
    assert compiled_afresh(norm, args) == 1
    assert compiled_afresh(norm, args, options={"eager_rounding": True}) == 1
    request.getfixturevalue("tiny_device")
    assert compiled_afresh(norm, args) == 1
    monkeypatch.setattr(cache, "_build", lambda: "another build")
    assert compiled_afresh(norm, args) == 1


def test_the_key_covers_the_dtype_of_autocast():
    x = rand(4, 4)
    for dtype in (torch.bfloat16, torch.float16):
        torch._dynamo.reset()
        with torch.autocast(DEVICE, dtype):
            assert torch.compile(lambda x: x @ x, backend="tfuse")(x).dtype == dtype


def test_the_key_covers_the_dtype_that_an_autocast_inside_takes(request):
    def product(x):
        with torch.autocast(DEVICE):
            return x @ x

    request.addfinalizer(partial(torch.set_autocast_dtype, DEVICE, torch.get_autocast_dtype(DEVICE)))
    for dtype in (torch.bfloat16, torch.float16):
        torch._dynamo.reset()
        torch.set_autocast_dtype(DEVICE, dtype)
        assert torch.compile(product, backend="tfuse")(rand(4, 4)).dtype == dtype


def test_the_key_covers_the_default_dtype(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    for dtype in (torch.float32, torch.float64):
        torch.set_default_dtype(dtype)
        assert torch.compile(lambda i: i / 3, backend="tfuse")(torch.arange(4, device=DEVICE)).dtype == dtype


def test_the_key_covers_the_choice_of_attention(compiled_afresh):
    args = (rand(1, 2, 4, 8),)
    assert compiled_afresh(attend, args) == 1
    with sdpa_kernel(SDPBackend.MATH):
        assert compiled_afresh(attend, args) == 1
    assert compiled_afresh(attend, args) == 0


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def attend_in_a_composite(x):
    x, w = x[0], x.new_ones(24, 8)
    return F.multi_head_attention_forward(
        x, x, x, 8, 2, w, None, None, None, False, 0.0, w[:8], None, need_weights=False
    )[0]


def attend_in_a_nested_graph(x):
    return checkpoint(attend, x, use_reentrant=False)


def with_math_first():
    """The same kernels are allowed, in another order."""
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    return sdpa_kernel([SDPBackend.MATH, *fused, SDPBackend.OVERRIDEABLE], set_priority=True)


@pytest.mark.parametrize("fn", [attend, attend_in_a_composite, attend_in_a_nested_graph])
def test_the_key_covers_the_order_of_attention_kernels(compiled_afresh, fn):
    args = (rand(1, 2, 4, 8),)
    assert compiled_afresh(fn, args) == 1
    with with_math_first():
        assert compiled_afresh(fn, args) == 1
    assert compiled_afresh(fn, args) == 0


def test_a_graph_without_attention_is_found_under_any_order_of_its_kernels(compiled_afresh):
    def fn(attention_mask):
        return attention_mask.sin()

    assert compiled_afresh(fn, (rand(3),)) == 1
    with with_math_first():
        assert compiled_afresh(fn, (rand(3),)) == 0


def test_any_op_of_a_subclass_may_attend():
    for order in (nullcontext, nullcontext, with_math_first):
        torch._dynamo.reset()
        with order():
            torch.compile(lambda x: x.sin(), backend="tfuse")(TwoTensor(rand(3), rand(3)))
    assert len(list(cache.folder("graphs").glob("[!.]*"))) == 2


SLOPE = 2


@torch.compiler.allow_in_graph
def opaque(x):
    return x * SLOPE


def test_a_function_that_dynamo_does_not_enter_is_not_kept_in_a_nested_graph(compiled_afresh, monkeypatch):
    for slope in (2, 3):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        assert compiled_afresh(lambda x: checkpoint(opaque, x, use_reentrant=False), (rand(3),)) == 1


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_key_covers_how_inputs_share_memory(dynamic):
    def update(a, b):
        return a.mul_(2) + b

    def arguments(start):
        whole = torch.arange(12.0, device=DEVICE)
        return whole[2:6], whole[start : start + 4] if start else torch.arange(4.0, device=DEVICE)

    for start in (0, 3, 4, 7, 0, 3):
        torch._dynamo.reset()
        compiled = torch.compile(update, backend="tfuse", dynamic=dynamic)
        assert torch.equal(compiled(*arguments(start)), update(*arguments(start))), start


def test_a_graph_that_updates_the_base_of_its_inputs_is_not_kept():
    def update(a, b):
        return a.mul_(2) + b

    def run(fn, size):
        base = torch.ones(size, device=DEVICE, requires_grad=True) * 1
        return fn(base[:4], base[2:6]), base

    for size in (10, 6):
        torch._dynamo.reset()
        torch.testing.assert_close(run(torch.compile(update, backend="tfuse"), size), run(update, size))


def test_the_key_covers_the_range_of_a_size():
    for most in (8, 5000):
        torch._dynamo.reset()
        torch._dynamo.mark_dynamic(x := rand(4), 0, min=2, max=most)
        torch.testing.assert_close(torch.compile(lambda x: x.repeat(2), backend="tfuse")(x), x.repeat(2))


def test_a_custom_op_is_cached_unless_its_backward_is_traced(compiled_afresh):
    @torch.library.custom_op("tfuse_tests::edited", mutates_args=())
    def edited(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def fn(x):
        return edited(x).sin()

    edited.register_fake(torch.empty_like)
    assert [compiled_afresh(fn, (rand(3),)) for _ in range(2)] == [1, 0]
    for slope in (3, 2):
        edited.register_autograd(lambda _, gradient, slope=slope: gradient * slope)
        assert compiled_afresh(fn, (param(3),)) == 2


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


def test_a_graph_with_a_changing_float_serves_every_value(compiled_afresh):
    def fn(x, scale):
        return (x * (1 - scale)).sin() / scale

    assert compiled_afresh(fn, (param(4), 0.5), dynamic=True) == 2
    assert compiled_afresh(fn, (param(4), 3.25), (param(4), -7.0), dynamic=True) == 0


def test_the_key_covers_what_dynamo_has_assumed_of_a_float(compiled_afresh):
    def fn(x, scale):
        return F.layer_norm(x, x.shape, eps=scale)

    scales = 0.3, 3.0, math.nextafter(0.3, 1), 0.3
    assert [compiled_afresh(fn, (rand(4), scale), dynamic=True) for scale in scales] == [1, 1, 1, 0]


def test_a_float_that_tracing_branched_on_is_not_taken_from_the_cache(compiled_afresh):
    def fn(x, scale):
        return x.lerp(x * 2, scale)

    assert [compiled_afresh(fn, (param(4), scale), dynamic=True) for scale in (0.25, 3.0)] == [2, 2]


def row_sums(x):
    return x.sin().sum(1)


def test_a_printed_recipe_is_kept_and_an_edit_to_it_is_seen(compiled_afresh):
    def run(text):
        with tfuse.record() as plans:
            imports = compiled_afresh(row_sums, (rand(8, 300),), options={"recipe": eval(text)})
        return imports, plans[0].recipe

    printed = run("tfuse.Recipe({'sum_0': lambda schedule: schedule.warps(2)})")[1]
    edited = printed.replace(".warps(2)", ".warps(1)")
    assert printed != edited
    assert list(map(run, [printed, printed, edited, edited])) == [(1, printed), (0, printed), (1, edited), (0, edited)]


def test_the_key_covers_a_recipes_cuts_and_its_direction(compiled_afresh):
    def run(**recipe):
        with tfuse.record() as plans:
            imports = compiled_afresh(lambda x: x.sin().cos(), (param(4, 5),), options={"recipe": Recipe(**recipe)})
        return imports, [plan.launches for plan in plans]

    assert [run(cut=["sin_0"]) for _ in range(2)] == [(2, [2, 1]), (0, [2, 1])]
    assert [run(cut=["sin_0"], backward=True) for _ in range(2)] == [(2, [1, 2]), (0, [1, 2])]
    assert run(join=["sin_0"]) == (2, [1, 1])


WARPS = 2


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda schedule: schedule.warps(WARPS),
        lambda schedule, warps=2: schedule.warps(warps),
        (lambda warps: lambda schedule: schedule.warps(warps))(2),
        lambda schedule: schedule.warps((lambda: WARPS)()),
        partial(lambda warps, schedule: schedule.warps(warps), 2),
    ],
    ids=["global", "default", "closure", "nested", "partial"],
)
def test_a_recipe_that_reads_more_than_its_code_is_not_kept(compiled_afresh, rewrite):
    options = {"recipe": Recipe({"sum_0": rewrite})}
    assert [compiled_afresh(row_sums, (rand(3, 5),), options=options) for _ in range(2)] == [1, 1]


def test_a_recipe_that_fits_no_graph_warns_from_the_cache_too(compiled_afresh):
    for imports in (1, 0):
        with pytest.warns(UserWarning, match="no recipe fits"):
            assert compiled_afresh(row_sums, (rand(3, 5),), options={"recipe": Recipe(cut=["cos_0"])}) == imports


def test_a_recipe_from_the_cache_counts_as_accepted(compiled_afresh):
    def run(*shapes):
        recipe = Recipe({"sum_0": lambda schedule: schedule.reset().parallelize("j", "unroll")})
        return compiled_afresh(row_sums, *((rand(*shape),) for shape in shapes), options={"recipe": recipe})

    assert run((3, 5)) == 1
    for imports in (1, 0):
        with pytest.warns(UserWarning, match="automatic schedule serves these sizes"):
            assert run((3, 5), (3, 1)) == imports


def fill_the_disk_under(folder, monkeypatch):
    original = io.open

    def opened(file, mode="r", *args, **kwargs):
        is_full = "w" in mode and str(file).startswith(str(folder))
        return original("/dev/full" if is_full else file, mode, *args, **kwargs)

    for module in (io, builtins):
        monkeypatch.setattr(module, "open", opened)


def test_a_full_disk_costs_only_time(compiled_afresh, monkeypatch):
    fill_the_disk_under(cache.directory(), monkeypatch)
    assert [compiled_afresh(norm, (rand(8, 5), rand(8))) for _ in range(2)] == [1, 1]
    cache.write("kernels", "name", 1)
    assert not entries()


def test_a_writer_that_is_killed_leaves_the_old_entry(monkeypatch):
    name = cache.key("entry")
    cache.write("kernels", name, "old")
    if not (child := os.fork()):
        monkeypatch.setattr(Path, "replace", lambda *_: os._exit(9))
        cache.write("kernels", name, "new")
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert (cache.read("kernels", name), len(entries())) == ("old", 2)
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    monkeypatch.setattr(cache, "PRUNING_SECONDS", 0)
    cache.folder("kernels")
    assert not entries()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("fault", ["unwritable", "full", "*", "*.cubin", "*.ptx", "[!_]*.json"])
def test_no_state_of_tritons_own_cache_breaks_a_kernel(fault, monkeypatch, tmp_path):
    def build():
        (kernel,) = (value for value in execute(source).values() if isinstance(value, Launchable))
        return kernel.compile(90).cubin

    source = tfuse.fuse(lambda x: x.softmax(1)).plan(rand(8, 300)).segments[0].source
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path / "triton"))
    assert triton.knobs.cache.dir == str(folder)
    expected = build()
    if fault in ("unwritable", "full"):
        shutil.rmtree(folder)
        folder.write_text("a file is in the way") if fault == "unwritable" else fill_the_disk_under(folder, monkeypatch)
    else:
        assert [path.write_bytes(b"") for path in folder.glob(f"*/{fault}")]
    assert build() == expected


def test_the_entries_that_were_used_longest_ago_are_pruned(monkeypatch):
    names = [cache.key(n) for n in range(5)]
    for age, name in enumerate(names):
        cache.write("kernels", name, bytes(1000))
        os.utime(cache.folder("kernels") / name, (1000 - age, 1000 - age))
    (stranger := cache.folder("kernels") / "notes.txt").write_bytes(bytes(9000))
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    assert len(entries()) == 6
    os.utime(cache.folder("kernels") / ".pruned", (0, 0))
    assert [cache.read("kernels", name) is not None for name in names] == [True, True, False, False, False]
    assert stranger.exists()


def test_graphs_are_pruned_too(compiled_afresh, monkeypatch):
    args = rand(8, 5), rand(8)
    compiled_afresh(norm, args)
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    os.utime(cache.folder("graphs") / ".pruned", (0, 0))
    assert compiled_afresh(norm, args) == 1


def test_a_folder_that_others_could_read_is_closed_and_still_serves():
    cache.write("kernels", "name", 1)
    for path in (cache.folder("kernels"), cache.directory()):
        path.chmod(0o755)
    assert cache.read("kernels", "name") == 1
    assert stat.S_IMODE((cache.directory() / "kernels").stat().st_mode) == 0o700


def test_a_sticky_folder_may_hold_the_cache():
    cache.write("kernels", "name", 1)
    cache.directory().chmod(0o1777)
    assert cache.read("kernels", "name") == 1


@pytest.mark.parametrize("fault", ["open top", "open folder", "link", "owner"])
def test_a_folder_that_another_user_could_write_is_not_trusted(fault, compiled_afresh, monkeypatch, tmp_path):
    args = rand(8, 5), rand(8)
    compiled_afresh(norm, args)
    cache.write("kernels", "name", 1)
    for path in [cache.directory()] if fault == "open top" else list(cache.directory().iterdir()):
        if fault == "link":
            path.symlink_to(path.rename(tmp_path / path.name))
        elif fault != "owner":
            path.chmod(0o777)
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    before = entries()
    assert cache.read("kernels", "name") is None
    assert compiled_afresh(norm, args) == 1
    cache.write("kernels", "other", 1)
    assert entries() == before
