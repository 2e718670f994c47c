"""Products in chunks, and gradients that forward takes, give eager's numbers. Here a few kilobytes count as large."""

import pytest
import torch
import torch.nn.functional as F
from exported_cases import load
from fuzz_memory import MemoryCase, check_memory
from harness import DEVICE, as_in_eager, compare, either_entry, ids, param, peak_bytes

import tfuse
from tfuse.planning import economy

LINEAR = "z = F.linear(h, w)"
LOSS = "r = F.cross_entropy(z.flatten(0, 1), y.flatten())"
SIZES = ((2, 32, 4, 256),)
CASES = {
    "a loss": MemoryCase((LINEAR, LOSS), SIZES, learned="hw"),
    "a wide layer": MemoryCase((LINEAR, "r = z.relu() @ u"), SIZES),
    "bfloat16, summed in float32": MemoryCase((LINEAR, LOSS), SIZES, "bfloat16", "hw", chunks=7),
    "symbolic sizes": MemoryCase((LINEAR, LOSS), (*SIZES, (2, 3, 4, 256)), learned="hw", entry="fuse"),
    "a limit": MemoryCase((LINEAR, LOSS), SIZES, learned="hw", limit=0.2),
    "a product whose partial sums could outgrow it": MemoryCase(
        ("w = w * bias[:, None].sigmoid()", LINEAR, "r = z.sin().mean(), h * 2"), ((3, 32, 12, 500),), learned="hwub"
    ),
    "a row that is peeled, and then its partial sums": MemoryCase(
        (
            "z = torch.baddbmm(bias, h, w.T.expand(B, -1, -1), alpha=0.5)",
            "z = F.pad(z[..., 1:], (0, 1))",
            f"{LOSS} + 0.1 * z.logsumexp(-1).square().mean()",
        ),
        ((3, 41, 12, 256),),
        learned="hwub",
        entry="fuse",
        chunks=3,
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CASES)
def test_numbers_and_peak(name):
    assert "chunks" in check_memory(CASES[name])


@pytest.mark.long
def test_a_kernel_with_many_results_holds_no_more_than_eager():
    products = "z = sum(F.linear(h * n, w if n % 2 else u).tanh() for n in range(1, 6))"
    case = MemoryCase((products, "z = z - z.mean((0, 1))", LOSS), ((2, 32, 8, 777),), learned="h", entry="fuse")
    assert "chunks" not in check_memory(case)


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(economy, "LARGE_BYTES", 20_000)
    monkeypatch.setattr(economy, "PATIENCE", 100)


def loss(h, w, y):
    return F.cross_entropy(h @ w.T, y)


def head(tokens=64, dtype=torch.float32):
    return param(tokens, 4, dtype=dtype), param(256, 4, dtype=dtype), ids(256, tokens)


def is_advanced(plans):
    return not any(segment.kind in ("library", "product") for segment in plans[1].segments)


def test_any_gradient_of_the_loss_is_passed_on_and_a_retained_graph_serves_again():
    def story(wrap):
        h, w, y = head()
        result = wrap(loss)(h, w, y.index_fill(0, ids(64, 8), -100))
        seeds = (result.new_tensor(own) for own in (3.0, 0.0, -1e-3))
        return [torch.autograd.grad(result, (h, w), seed, retain_graph=True) for seed in seeds]

    with tfuse.record() as plans:
        as_in_eager(story, lambda fn: torch.compile(fn, backend="tfuse"))
    assert is_advanced(plans)


@pytest.mark.sampled(4)
@either_entry
@pytest.mark.parametrize("position", range(3))
def test_an_input_that_is_updated_before_backward_raises_as_in_eager(entry, position):
    args = head()
    result = entry(loss)(*args)
    args[position].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [(lambda h, w, y: F.cross_entropy(Clipped.apply(h @ w.T), y), torch.float32), (loss, torch.float16)],
    ids=["a backward that is not linear", "a dtype that underflows"],
)
def test_forward_leaves_the_gradient_to_backward_for(fn, dtype):
    with tfuse.record() as plans:
        compare(torch.compile(fn, backend="tfuse", fullgraph=True), fn, *head(dtype=dtype))
    assert not is_advanced(plans)


@pytest.mark.long
@either_entry
def test_a_hook_sees_the_gradient_of_the_logits(entry):
    def fn(h, w, y):
        z = h @ w.T
        z.register_hook(lambda gradient: gradient.sign())
        return F.cross_entropy(z, y)

    def story(wrap):
        h, w, y = head()
        return torch.autograd.grad(-2 * wrap(fn)(h, w, y), (h, w))

    as_in_eager(story, entry)


@pytest.mark.parametrize(
    "entry",
    [
        lambda fn, **options: torch.compile(fn, backend="tfuse", dynamic=True, options=options),
        pytest.param(tfuse.fuse, marks=pytest.mark.long),
    ],
)
def test_larger_sizes_stay_within_the_limit_too(entry):
    fused = entry(loss, memory_limit=100_000)
    for tokens in (16, 24, 256):
        args = [x.detach() for x in head(tokens)]
        compare(fused, loss, *args)
        assert peak_bytes(lambda: fused(*args)) <= 100_000  # noqa: B023


@pytest.mark.long
def test_chunks_are_checked_exported_and_kept(tmp_path, monkeypatch):
    args, fused = head(), tfuse.fuse(loss)
    tfuse.check(fused, *args)
    compare(again := tfuse.fuse(loss), loss, *args)
    assert "addmm_" in again.plan(*args).source
    again.plan(*args).export(path := tmp_path / "chunked.py")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(DEVICE == "cpu")))
    compare(load(path).loss, loss, *args)
