"""A kernel writes its result over a buffer that it is the last to read, and over no other."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_fused, ids, kernels, param, rand

import tfuse

pytestmark = pytest.mark.usefixtures("any_device")


def reuses(plans):
    return sum(segment.source.count(".as_strided_(") for plan in plans for segment in kernels(plan))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "after", [F.gelu, lambda h: h.softmax(-1), lambda h: F.layer_norm(h.view(2, -1, 256), [256]), lambda h: h.cumsum(1)]
)
def test_a_result_takes_the_place_of_a_product(after, request):
    plans = check(lambda x, w: after(x @ w), rand(4, 8), rand(8, 256), products="library")
    if request.node.callspec.params["any_device"] == "h100":
        assert reuses(plans) == 1


def test_each_class_of_sizes_decides_for_itself():
    check_fused(
        lambda x, w: (x @ w).relu(), *((rand(m, 8), rand(8, n)) for m, n in ((4, 256), (3, 5), (0, 7), (9, 301)))
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "after",
    [
        lambda h: (h.relu(), h),
        lambda h: (h.relu(), h[1:]),
        lambda h: h.relu() @ h,
        lambda h: h + h.T,
        lambda h: h.flip(0) * 2,
        lambda h: h.T.contiguous(),
        lambda h: h.relu().double(),
        lambda h: tfuse.cut(h.relu()).sum(0) @ h,
    ],
)
def test_a_buffer_that_is_still_needed_stays(after):
    assert reuses(check(lambda x: after(x @ x.T), rand(32, 4))) == 0


def test_inputs_and_the_results_of_custom_ops_stay():
    kept = rand(4, 256)

    @torch.library.custom_op("test_reuse::remembered", mutates_args=())
    def remembered(x: torch.Tensor) -> torch.Tensor:
        return kept

    remembered.register_fake(torch.empty_like)
    plans = check(lambda x: remembered(x) * 2 + x, rand(4, 256), fallbacks=["test_reuse.remembered.default"])
    assert reuses(plans) == 0


def loss(x, w, labels):
    return F.cross_entropy(x @ w, labels)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "entry",
    [
        lambda fn: tfuse.fuse(fn, products="library"),
        lambda fn: torch.compile(fn, backend="tfuse", options={"products": "library"}),
    ],
)
def test_a_gradient_takes_the_place_of_the_logits_unless_the_graph_is_retained(entry, request):
    args = param(4, 8), param(8, 256), ids(256, 4)
    expected, result = torch.autograd.grad(loss(*args), args[:2]), entry(loss)(*args)
    (logits,) = (x for x in result.grad_fn.saved_tensors if type(x) is torch.Tensor and x.shape == (4, 256))
    for retain in (True, True, False):
        torch.testing.assert_close(logits, args[0] @ args[1])
        torch.testing.assert_close(torch.autograd.grad(result, args[:2], retain_graph=retain), expected)
    if request.node.callspec.params["any_device"] == "h100":
        assert not torch.allclose(logits, args[0] @ args[1])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("entry", [tfuse.fuse, lambda fn: torch.compile(fn, backend="tfuse")])
def test_backward_leaves_what_a_hook_on_saved_tensors_has_kept(entry):
    args, kept = (param(4, 8), param(8, 256), ids(256, 4)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append((x, x.clone())) or x, lambda x: x):
        result = entry(loss)(*args)
    torch.testing.assert_close(torch.autograd.grad(result, args[:2]), torch.autograd.grad(loss(*args), args[:2]))
    assert (4, 256) in [x.shape for x, _ in kept]
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("after", [lambda h: h, lambda h: h[1:], lambda h: h.view(-1)])
def test_backward_leaves_what_the_caller_can_see(after):
    def fn(x, w):
        return (h := x @ w).sin().sum() + x.cos().sum(), after(h)

    check(fn, param(4, 256), param(256, 256))
