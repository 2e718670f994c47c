import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, compile_for_the_gpu, rand

import tfuse

N = 60_000


def draw(fn, *args):
    with tfuse.record() as plans:
        result = torch.compile(fn, backend="tfuse", fullgraph=True)(*args)
    assert plans[0].launches
    assert not plans[0].fallbacks
    compile_for_the_gpu(plans)
    return result


def ones(n=N, dtype=torch.float32):
    return torch.ones(n, dtype=dtype, device=DEVICE)


def assert_follows(samples, cdf):
    """Kolmogorov-Smirnov, at a level of about one in a million."""
    ranks = torch.arange(1, len(samples) + 1, device=DEVICE) / len(samples)
    assert (cdf(samples.double().sort().values) - ranks).abs().max() < 2.7 / math.sqrt(len(samples))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_uniform_and_normal(dtype):
    uniform, normal, scaled = draw(
        lambda x: (torch.rand_like(x), torch.randn_like(x), x.clone().uniform_(2, 6)), ones(dtype=dtype)
    )
    assert_follows(uniform, lambda x: x)
    assert_follows(normal, lambda x: (1 + torch.erf(x / math.sqrt(2))) / 2)
    assert_follows(scaled, lambda x: (x - 2) / 4)
    pairs = torch.stack([uniform[1:], uniform[:-1], normal[1:], scaled[1:]])
    assert (torch.corrcoef(pairs) - torch.eye(4, device=DEVICE)).abs().max() < 5 / math.sqrt(N)


def test_narrow_uniforms_stay_below_one():
    assert draw(torch.rand_like, ones(dtype=torch.bfloat16)).max() < 1


def test_integers():
    counts = (draw(lambda x: torch.randint(-2, 5, x.shape, device=x.device), ones()) + 2).bincount()
    assert len(counts) == 7
    assert (counts - N / 7).abs().max() < 5 * math.sqrt(N / 7)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("p", [0.001, 0.5])
@pytest.mark.parametrize("dropout", [F.dropout, lambda x, p: torch.native_dropout(x, p, True)[0]], ids=["F", "native"])
def test_dropout_drops_its_share_even_in_bfloat16(dropout, p):
    y = draw(lambda x: dropout(x, p), ones(dtype=torch.bfloat16))
    assert abs((y == 0).sum() - N * p) < 5 * math.sqrt(N * p)
    torch.testing.assert_close(y.max(), y.new_tensor(1 / (1 - p)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_redraws_forwards_mask_and_saves_none(dynamic):
    x = ones(64 * 50).view(64, 50).t().requires_grad_()
    with tfuse.record() as plans:
        y = torch.compile(lambda x: F.dropout(x, 0.3), backend="tfuse", dynamic=dynamic)(x)
        y.backward(torch.ones_like(y).contiguous())
    assert torch.equal(x.grad, y)
    assert y.stride() == x.stride()
    assert sum(len(shape) == 2 for shape in plans[0].output_shapes) == 1


def test_draws_follow_the_seed_and_differ_otherwise():
    fn = tfuse.fuse(lambda x: (torch.rand_like(x), torch.rand_like(x)))
    torch.manual_seed(5)
    first, second = fn(ones(100)), fn(ones(100))
    torch.manual_seed(5)
    assert torch.equal(fn(ones(100))[0], first[0])
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first[0], second[0])


def test_every_reader_sees_the_same_draw():
    def fn(x):
        noise = torch.rand_like(x)
        return noise + x, noise.t().sum(1), tfuse.cut(x) * noise

    plus, total, times = draw(fn, ones(40 * 30).view(40, 30))
    torch.testing.assert_close(plus - 1, times)
    torch.testing.assert_close(total, times.sum(0))


def test_layers_that_differ_only_in_their_seeds_share_a_kernel():
    def fn(x, w):
        for _ in range(3):
            x = F.dropout(x @ w, 0.5)
        return x

    plan = tfuse.fuse(fn, products="library").plan(rand(8, 16), rand(16, 16))
    assert (plan.launches, plan.source.count("@launchable")) == (3, 1)


IDLE = {
    "dropout": lambda x: F.dropout(x, 0.5, training=False),
    "dropout of none": lambda x: F.dropout(x, 0.0),
    "dropout2d": lambda x: F.dropout2d(x, 0.0),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.5),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x, 0.5),
}


@pytest.mark.parametrize("name", IDLE)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_dropout_that_is_switched_off_returns_its_argument(name, mode):
    with mode():
        x = torch.ones(1, 2, 2, 2, device=DEVICE)
        assert torch.compile(lambda x: IDLE[name](x).add_(1), backend="tfuse")(x).data_ptr() == x.data_ptr()
        assert x.unique().tolist() == [2]


NORMALS = {
    "around a tensor": lambda x: torch.normal(x, 1.0),
    "with the usual deviation": lambda x: torch.normal(x),
    "with a tensor of deviations": lambda x: torch.normal(3.0, x - 2),
    "of two tensors": lambda x: torch.normal(x, x - 2),
    "of two numbers": lambda x: torch.normal(3.0, 1.0, x.shape, device=x.device),
    "into a tensor": lambda x: torch.normal(x, 1.0, out=torch.empty_like(x)),
}


@pytest.mark.parametrize("name", NORMALS)
def test_each_form_of_normal_has_its_mean_and_deviation(name):
    drawn = torch.compile(NORMALS[name], backend="tfuse", fullgraph=True)(torch.full((4096,), 3.0, device=DEVICE))
    assert torch.std_mean(drawn.cpu()) == pytest.approx((1, 3), abs=0.1)
