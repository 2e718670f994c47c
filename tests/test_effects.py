"""What a fused function does besides computing, and what its caller does around its calls and between them."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import DEVICE, compare, param, rand
from torch import nn
from torch.autograd import forward_ad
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
    "reads a storage offset": lambda x: x.as_strided((2,), (1,), x.storage_offset() + 1),
    "draws from a generator": lambda x: x + torch.rand(3, device=DEVICE, generator=torch.Generator(DEVICE)),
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


CHANGES = {
    "adds": lambda state: state.update(y=state["x"] * 2),
    "replaces": lambda state: state.update(x=state["x"] * 2) or state["x"],
    "counts": lambda state: state.update(step=state["step"] + 1) or state["x"] * 2,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_container_that_is_changed_must_be_returned(change):
    def returns(state):
        CHANGES[change](state)
        return [state]

    state = {"x": rand(3), "step": 2}
    with pytest.raises(tfuse.TraceError, match="changes a list or a dict"):
        tfuse.fuse(CHANGES[change])(state)
    torch.testing.assert_close(tfuse.fuse(returns)(state), returns(copy.copy(state)))


def test_a_container_may_be_taken_from_and_updated_in_place():
    def fn(state):
        state["total"] += state.pop("x")

    state = {"x": rand(3), "total": torch.zeros(3, device=DEVICE)}
    tfuse.fuse(fn)(state)
    assert torch.equal(state["total"], state["x"])


def test_a_tensor_that_is_cached_while_tracing_is_refused():
    @functools.cache
    def table():
        return torch.arange(4.0, device=DEVICE)

    def fn(x):
        return x * table()

    with pytest.raises(tfuse.TraceError, match="has kept a tensor that it made"):
        tfuse.fuse(fn)(rand(4))
    table.cache_clear()
    fn(rand(4))
    x = rand(4)
    torch.testing.assert_close(tfuse.fuse(fn)(x), fn(x))


def test_a_gradient_that_starts_inside_is_refused():
    with pytest.raises(tfuse.TraceError, match="a result requires grad, but no argument does"):
        tfuse.fuse(lambda x: x.requires_grad_() * 2)(rand(3))


def test_a_subclass_is_refused():
    class Doubling(torch.Tensor):
        pass

    odd = rand(3).as_subclass(Doubling)
    with pytest.raises(tfuse.ArgumentError, match="x is a Doubling"):
        tfuse.fuse(wave)(odd)
    with pytest.raises(tfuse.ArgumentError, match="captures is a Doubling"):
        tfuse.fuse(lambda x: x * odd)(rand(3))


def test_forward_mode_keeps_its_tangents_or_is_refused():
    x, fused = rand(3), tfuse.fuse(wave)
    for _ in range(3):
        fused(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        torch.testing.assert_close(*(forward_ad.unpack_dual(fn(dual)) for fn in (fused, wave)))
        try:
            result = torch.compile(wave, backend="tfuse")(dual)  # Newer releases of Dynamo run it plainly.
        except tfuse.ArgumentError as error:
            result = error
        if isinstance(result, torch.Tensor):
            torch.testing.assert_close(forward_ad.unpack_dual(result), forward_ad.unpack_dual(wave(dual)))
        else:
            assert "tangents" in str(result)


INSIDE = {
    "vmap": lambda x: torch.vmap(torch.sin)(x),
    "grad": lambda x: torch.func.grad(lambda y: y.sin().sum())(x),
    "numpy": lambda x: x * torch.from_numpy(np.arange(2, dtype="f")).to(x.device),
    "asks whether it is compiled": lambda x: x * 2 if torch.compiler.is_compiling() or bool(x.isfinite().all()) else x,
}


@pytest.mark.parametrize("name", INSIDE)
def test_what_works_inside(name):
    compare(tfuse.fuse(INSIDE[name]), INSIDE[name], rand(4, 2))


def test_numpys_scalars_are_told_apart_by_type():
    fused, x = tfuse.fuse(lambda x, n: x * n), torch.arange(3, device=DEVICE)
    assert [fused(x, n).dtype for n in (np.float32(1), np.int64(1))] == [torch.float32, torch.int64]


def linear():
    return nn.Linear(4, 4, device=DEVICE)


def test_a_layer_that_is_used_twice_keeps_its_weights():
    shared, x = linear(), rand(2, 4)
    model, weight = nn.Sequential(shared, nn.Tanh(), shared), shared.weight
    torch.testing.assert_close(tfuse.fuse(model)(x), model(x))
    tfuse.check(model, x)
    assert shared.weight is weight


def ties_another(model):
    model[2].weight = model[1].weight


MODULE_CHANGES = {
    "ties another": ties_another,
    "drops a repeated layer": lambda model: model.pop(4),
    "replaces an item": lambda model: model.__setitem__(1, linear()),
    "assigns": lambda model: model[1].load_state_dict(linear().state_dict(), assign=True),
    "evaluates": lambda model: model.eval(),
}


@pytest.mark.parametrize("change", MODULE_CHANGES)
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_module_is_watched_though_it_is_never_called(change, is_captured):
    def walk(model, x):
        for layer in model:
            x = x @ layer.weight * (1 + layer.training) if isinstance(layer, nn.Linear) else x.tanh()
        return x

    tanh, x = nn.Tanh(), rand(2, 4)
    model = nn.ModuleList([linear(), linear(), linear(), tanh, tanh])
    model[2].weight = model[0].weight
    fused = tfuse.fuse(lambda x: walk(model, x)) if is_captured else functools.partial(tfuse.fuse(walk), model)
    for _ in range(2):
        fused(x)
    MODULE_CHANGES[change](model)
    torch.testing.assert_close(fused(x), walk(model, x))


def test_threads_may_make_a_modules_first_calls_together():
    model, batches = nn.Sequential(linear(), nn.Tanh()), [rand(*shape, 4) for shape in ((), (2,), (2, 3), (2,))]
    with ThreadPoolExecutor(len(batches)) as pool:
        results = list(pool.map(tfuse.fuse(model), batches))
    torch.testing.assert_close(results, list(map(model, batches)))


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
