"""What a fused function does besides computing, and what its caller does around its first call."""

import copy

import pytest
import torch
from harness import DEVICE, compare, param, rand
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tfuse


def assigns_data(x):
    y = x.clone()
    y.data = x.data.sign()
    return y


def assigns_grad(x):
    x.grad = x.detach() * 2


REFUSED = {
    "assigns to a tensor's .data": assigns_data,
    "assigns to a tensor's .grad": assigns_grad,
    "reads a tensor's .grad": lambda x: x if x.grad is None else x - x.grad,
    "calls retain_grad": lambda x: (x * 2).retain_grad(),
    "calls backward": lambda x: x.sum().backward(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_trace_would_leave_out_is_refused_with_its_line(message):
    with pytest.raises(tfuse.TraceError, match=f"{message}.*\n.*test_effects.py"):
        tfuse.fuse(REFUSED[message])(param(3))


def test_an_optimizers_step_is_refused():
    weight = param(3)
    weight.grad = torch.ones_like(weight)
    with pytest.raises(tfuse.TraceError, match=r"reads a tensor's \.grad"):
        tfuse.fuse(torch.optim.SGD([weight], lr=0.1).step)()


def test_an_lstm_is_refused():
    with pytest.raises(tfuse.TraceError, match="use LSTMCell"):
        tfuse.fuse(nn.LSTM(3, 2, device=DEVICE))(rand(2, 2, 3))


def test_a_branch_inside_a_layer_of_torchs_shows_that_layer():
    with pytest.raises(tfuse.TraceError, match=r"batchnorm\.py"):
        tfuse.fuse(nn.BatchNorm1d(2, momentum=None, device=DEVICE))(rand(3, 2))


def test_the_advised_straight_through_estimator_works():
    def sign(x):
        y = x.clone()
        with torch.no_grad():
            y.copy_(x.sign())
        return y * x

    compare(tfuse.fuse(sign), sign, param(5))


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, device=DEVICE))
        self.last, self.update = None, update

    def forward(self, x):
        self.update(self, x)
        return x + self.total


def rebinds(module, x):
    module.total = module.total + x


def remembers(module, x):
    module.last = [x * 2]


def registers(module, x):
    module.register_buffer("total", x * 2)


def accumulates(module, x):
    module.total += x


WAYS = {"itself": tfuse.fuse, "captured": lambda module: tfuse.fuse(lambda x: module(x))}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("update", [rebinds, remembers, registers])
def test_a_tensor_that_is_assigned_to_a_module_is_refused_and_not_kept(update, way):
    module = Stateful(update)
    total = module.total
    with pytest.raises(tfuse.TraceError, match=r"assigns a tensor to Stateful\.(total|last).*\n.*test_effects.py"):
        WAYS[way](module)(rand(3))
    assert module.total is total
    assert module.last is None


@pytest.mark.parametrize("way", WAYS)
def test_an_augmented_assignment_updates_a_buffer(way):
    module, x = Stateful(accumulates), rand(3)
    total, fused = module.total, WAYS[way](module)
    for count in (1, 2, 3):
        torch.testing.assert_close(fused(x), x * (count + 1))
    assert module.total is total


def test_a_module_may_be_made_inside():
    class Scale(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return x * self.factor

    def fn(x, weight):
        return nn.BCEWithLogitsLoss(weight=weight)(Scale(weight.exp())(x), weight.sigmoid())

    compare(tfuse.fuse(fn), fn, param(4), rand(4))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_a_hook_of_torchs_leaves_no_traced_tensor_behind():
    layer, x = nn.utils.weight_norm(nn.Linear(3, 2, device=DEVICE)), rand(4, 3)
    weight, result = layer.weight, tfuse.fuse(layer)(x)
    assert layer.weight is weight
    torch.testing.assert_close(result, layer(x))


def test_a_tensor_put_in_a_container_must_be_returned():
    def keeps(batch):
        batch["y"] = batch["x"] * 2

    def returns(batch):
        keeps(batch)
        return batch

    batch = {"x": rand(3)}
    with pytest.raises(tfuse.TraceError, match="puts a tensor in a list or a dict"):
        tfuse.fuse(keeps)(batch)
    torch.testing.assert_close(tfuse.fuse(returns)(batch), returns(copy.copy(batch)))


def wave(x):
    return x.sin() * x


def test_the_first_call_may_be_checkpointed():
    fused = tfuse.fuse(wave)
    compare(lambda x: checkpoint(fused, x, use_reentrant=False), wave, param(5))


def test_the_callers_hooks_see_only_real_tensors():
    x, packed = param(5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: packed.append(saved.tolist()) or saved, lambda s: s):
        tfuse.fuse(wave)(x)
    assert packed == [x.tolist()]


def test_the_callers_mode_sees_one_run():
    with FlopCounterMode(display=False) as counter:
        tfuse.fuse(lambda x: (x @ x).tanh())(rand(4, 4))
    assert counter.get_total_flops() == 2 * 4**3
