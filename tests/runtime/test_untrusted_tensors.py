"""A kernel addresses only tensors that are what tracing described."""

import pytest
import torch
from harness import DEVICE, param, rand
from torch.autograd.graph import saved_tensors_hooks

CHANGES = {
    "dtype": lambda x: x.half(),
    "shape": lambda x: x[:2].clone(),
    "rank": lambda x: x[None].clone(),
    "device": lambda x: x.to("cpu" if DEVICE == "cuda" else "meta"),
    "layout": lambda x: x.to_sparse(),
}
HARMLESS = {"strides": lambda x: x.t().contiguous().t(), "lazy sign": lambda x: torch._neg_view(-x)}
kept = []


@torch.library.custom_op("tests::changed", mutates_args=[])
def changed(x: torch.Tensor, how: str) -> torch.Tensor:
    return kept[0] if how == "kept" else (CHANGES | HARMLESS)[how](x)


changed.register_fake(lambda x, how: torch.empty_like(x))


def compiled(fn):
    return torch.compile(fn, backend="tfuse", fullgraph=True)


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("after", [lambda y: y * 2, lambda y: y], ids=["read", "returned"])
def test_a_custom_op_whose_fake_lies_is_named(how, after):
    with pytest.raises(RuntimeError, match=r"tests\.changed.* fake .* traced as a dense torch.float32 \(4, 3\)"):
        compiled(lambda x: after(changed(x, how)))(rand(4, 3))


@pytest.mark.parametrize("how", HARMLESS)
def test_a_custom_op_may_hold_its_values_in_another_way(how):
    x = rand(4, 3)
    torch.testing.assert_close(compiled(lambda x: changed(x, how) * 2)(x), x * 2)


def test_memory_that_a_custom_op_keeps_is_not_overwritten():
    kept[:] = [torch.zeros(4, device=DEVICE)]
    index = torch.tensor([1, 2], device=DEVICE)
    result = compiled(lambda x: changed(x, "kept").index_add(0, index, x[:2]))(torch.ones(4, device=DEVICE))
    assert result.tolist() == [0, 1, 1, 0]
    assert not kept[0].any()


@pytest.mark.parametrize("how", CHANGES | HARMLESS)
def test_a_hook_gives_back_the_same_tensor_or_backward_raises(how):
    x = param(4, 3)
    with saved_tensors_hooks(torch.Tensor.detach, (CHANGES | HARMLESS)[how]):
        y = compiled(lambda x: x.sin())(x)
    if how in HARMLESS:
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())
    else:
        with pytest.raises(RuntimeError, match=r"a saved tensor.* traced as"):
            y.sum().backward()


@pytest.mark.parametrize("how", CHANGES | HARMLESS)
def test_one_of_many_saved_tensors_changes_after_the_first_step(how):
    xs = [param(4, 3) for _ in range(10)]
    fn = compiled(lambda *xs: sum(x.sin() for x in xs))
    fn(*xs).sum().backward()
    change = (CHANGES | HARMLESS)[how]
    with saved_tensors_hooks(torch.Tensor.detach, lambda x: change(x) if x.data_ptr() == xs[6].data_ptr() else x):
        y = fn(*xs)
    if how in HARMLESS:
        torch.testing.assert_close(torch.autograd.grad(y.sum(), xs), [x.cos() for x in xs])
    else:
        with pytest.raises(RuntimeError, match=r"a saved tensor.* traced as"):
            y.sum().backward()


def test_a_gradient_of_zeros_that_has_no_memory():
    x = param(4, 3)
    y = compiled(lambda x: x.sin())(x)
    assert not torch.autograd.grad(y, x, torch._efficientzerotensor((4, 3), device=DEVICE))[0].any()
