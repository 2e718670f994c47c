import pytest
import torch
import torch.nn.functional as F
from harness import check, kernels, param, rand


def rope(x):
    low, high = x.chunk(2, -1)
    return x.cos() + torch.cat((-high, low), -1) * x


def patches(x):
    return torch.cat([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], 0).tanh()


def overwrite(x):
    y = x.clone()
    y[1:3, :, 1::3] = x[:2, :, :4] * 2
    y[-1] = 5
    return y


CASES = {
    "transpose": lambda x: (x.transpose(0, 2) * 2).contiguous(),
    "reshape_across_dims": lambda x: (x.permute(1, 0, 2) + 1).reshape(-1, 8).exp(),
    "slices": lambda x: x[1:, -4:, ::5] * x[:-1, :4, 1::4] + x[2, 1, 3],
    "flip": lambda x: x.flip(0, 2) * x,
    "roll": lambda x: x.roll((1, -5), (0, 2)) - x,
    "pad": lambda x: F.pad(x.exp(), (2, 3, 0, 1), value=-1.5).sin(),
    "crop": lambda x: F.pad(x * 2, (-3, 1, 2, -2)) + 1,
    "pad_twice": lambda x: F.pad(F.pad(x, (1, 1)).cos().flatten(1), (5, -3)),
    "reflect": lambda x: F.pad(x.detach(), (3, 2), mode="reflect") * x.sum(),
    "cat_unequal": lambda x: torch.cat([x.relu(), x[..., :5].tanh(), x[..., :0], x[..., 3:4]], -1) * 2,
    "cat_at_the_output": lambda x: torch.cat([x.sin(), x[:1].cos()]).transpose(0, 1).contiguous(),
    "cat_promotes": lambda x: torch.cat([x, x > 0, x.double()], 1),
    "cat_then_sum": lambda x: torch.cat([x, x * x], -1).sum(-1),
    "stack": lambda x: torch.stack([x[..., 0::2] + 1, x[..., 1::2] * 2], -1).flatten(-2),
    "unbind": lambda x: sum(n * piece for n, piece in enumerate(x.unbind(0))),
    "split": lambda x: [piece.exp() for piece in x.split([2, 7, 3], -1)],
    "repeat": lambda x: x[0].repeat(2, 1, 3) + 1,
    "expand": lambda x: (x[:, None].expand(-1, 3, -1, -1) + 1).reshape(-1, 12),
    "square_plus_transpose": lambda x: x[0, :, :6] + x[0, :, :6].T,
    "diagonal": lambda x: (x.detach() * 2).diagonal(1, 1, 2).exp() + x[:, :, 0],
    "views_as_outputs": lambda x: ((x + 1).transpose(0, 1)[1:], x[2], x.view(-1)),
    "rope": rope,
    "patches": patches,
    "overwritten_slices": overwrite,
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, dynamic):
    check(CASES[name], param(4, 6, 12), dynamic=dynamic)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["rope", "stack", "pad_twice", "cat_unequal", "square_plus_transpose", "patches"])
def test_is_one_launch(name):
    (plan,) = check(CASES[name], rand(4, 6, 12))
    assert plan.launches == 1


def test_a_view_launches_nothing_and_aliases_its_input():
    x = rand(4, 6)
    (plan,) = check(lambda x: x.t()[1:], x)
    assert not kernels(plan)
    assert torch.compile(lambda x: x.t()[1:], backend="tfuse")(x).data_ptr() == x[:, 1:].data_ptr()


def test_equal_outputs_do_not_share_memory():
    first, second = torch.compile(lambda x: (x + 1, x + 1), backend="tfuse")(rand(5))
    assert first.data_ptr() != second.data_ptr()


def test_a_long_chain_needs_no_recursion():
    def fn(x):
        for step in range(400):
            x = x.flip(0) + step % 3
        return x

    check(fn, rand(5))
