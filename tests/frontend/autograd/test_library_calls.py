"""What happens around matrix products, convolutions and attention."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, kernels, meta, param, rand

import tfuse
from tfuse.frontend.autograd import alignment


def products(plan):
    return [segment for segment in plan.segments if segment.kind == "library"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (F.linear, [(6, 16), (13, 16), (13,)]),
        (F.linear, [(6, 13), (16, 13)]),
        (torch.matmul, [(2, 5, 11), (2, 11, 9)]),
        (lambda a, b: a.mT @ b.mT, [(2, 11, 5), (2, 9, 11)]),
    ],
)
def test_a_padded_product_is_the_same_product(fn, shapes, monkeypatch):
    monkeypatch.setattr(alignment, "WASTE_PER_BYTE", 0)
    forward, _ = check(fn, *(param(*shape, dtype=torch.bfloat16) for shape in shapes))
    assert forward.launches


@pytest.mark.parametrize(("rows", "columns", "bias"), [(19, 43, False), (5, 33, True), (16, 38, True), (9, 47, False)])
def test_a_misaligned_product_that_is_returned_is_computed_in_place(rows, columns, bias, monkeypatch):
    monkeypatch.setattr(alignment, "WASTE_PER_BYTE", 0)
    monkeypatch.setattr(alignment, "LEAST_PEELED", 4)
    shapes = [(rows, 16), (columns, 16), (columns,)][: 2 + bias]
    forward, _ = check(F.linear, *(param(*shape, dtype=torch.bfloat16) for shape in shapes))
    assert "peeled_product" in forward.source
    assert forward.launches == 0


def test_only_products_that_gain_are_padded_and_a_gradient_is_padded_once():
    def loss(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels)

    labels = meta(8192, dtype=torch.int64)
    forward, backward = tfuse.explain(loss, meta(8192, 512, grad=True), meta(30011, 512, grad=True), labels).plans
    logits = 8192 * 30016 * 2
    assert "30016" in forward.source
    assert sum(segment.bytes for segment in kernels(forward)) < 1.2 * logits
    assert sum(segment.bytes for segment in kernels(backward)) < 2.3 * logits
    assert tfuse.explain(F.linear, meta(1, 512), meta(30011, 512), products="library").plans[0].launches == 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutions_bias_joins_the_next_kernel(layout):
    x = rand(2, 3, 6, 6).contiguous(memory_format=layout).requires_grad_()
    forward, backward = check(lambda x, w, b: F.conv2d(x, w, b).relu(), x, param(4, 3, 3, 3), param(4))
    assert forward.launches == 1
    assert "in_b" in kernels(forward)[0].source
    assert "False]" in products(backward)[0].source


@pytest.mark.parametrize("images", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_over_patches_is_a_product(images, weights):
    x = rand(2, 3, 4, 8, dtype=torch.bfloat16).contiguous(memory_format=images).requires_grad_()
    w = rand(8, 3, 2, 4, dtype=torch.bfloat16).contiguous(memory_format=weights).requires_grad_()
    plans = check(lambda x, w, b: F.conv2d(x, w, b, (2, 4)), x, w, param(8, dtype=torch.bfloat16))
    assert not any(re.search(r"\.convolution", plan.source) for plan in plans)


def test_nothing_is_copied_between_two_calls():
    (plan,) = check(lambda x, w: F.dropout(x @ w, 0.0).clone() @ w, rand(4, 4), rand(4, 4), products="library")
    assert plan.launches == 0


def positions(n):
    return torch.arange(n, device=DEVICE)


def updated(q):
    mask = positions(8)[:, None] >= positions(8)
    mask[0] |= q[0, 0, 0, :8] > 0
    return mask


MASKS = {
    "open": (lambda q: (positions(8)[:, None] >= 0).expand(2, 1, 8, 8), False),
    "causal": (lambda q: positions(8)[:, None] >= positions(8), False),
    "looked up": (lambda q: positions(8)[positions(8)[:, None]] >= positions(8), False),
    "additive": (lambda q: torch.full((8, 8), -torch.inf, device=DEVICE).triu(1), False),
    "window": (lambda q: (positions(8)[:, None] - positions(8)).abs() < 3, True),
    "of the input": (lambda q: (q[..., :1] < 100).expand(2, 2, 8, 8), True),
    "updated in place": (updated, True),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_constant_mask_that_the_kernel_can_do_without_is_dropped(name):
    mask, stays = MASKS[name]

    def fn(x):
        q = x.transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q, mask(q))

    (plan,) = check(fn, rand(2, 8, 2, 16))
    assert any("where" in segment.ops for segment in kernels(plan)) == stays


def test_a_mask_on_the_meta_device_is_left_alone():
    def fn(q):
        return F.scaled_dot_product_attention(q, q, q, torch.ones(8, 8, dtype=torch.bool, device=q.device))

    assert tfuse.explain(fn, meta(2, 2, 8, 16)).plans


@pytest.mark.parametrize("padding", [None, 2])
def test_the_gradient_of_a_small_table_is_a_sum(padding):
    ids = torch.randint(5, (64, 70), device=DEVICE)
    _, backward = check(lambda table: F.embedding(ids, table, padding).sin(), rand(6, 8, grad=True))
    assert "atomic" not in backward.source


def test_a_tensor_is_saved_in_the_place_of_its_view():
    f, saved = torch.compile(lambda x, up, down: F.linear(F.gelu(x @ up), down), backend="tfuse"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        f(rand(3, 5, 8), rand(8, 7), param(6, 7))
    assert saved == [(3, 5, 7)]
