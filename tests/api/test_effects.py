"""What a fused function does besides computing, and what its caller does around its calls."""

import copy
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, as_in_eager, compare, either_entry, param, rand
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


def retains(x):
    (y := x * 2).retain_grad()
    return y


def catches(x):
    try:
        return x * 2 if x.abs().max() > 0 else x
    except Exception:
        return x * 0


ON_A_LEAF = {
    "assigns to .data": assigns_data,
    "assigns to .grad": assigns_grad,
    "reads .grad": lambda x: x * 1 if x.grad is None else x - x.grad,
    "retains a gradient": retains,
    "reads a storage offset": lambda x: x.as_strided((2,), (1,), x.storage_offset() + 1) * 2,
    "draws from a generator": lambda x: x + torch.rand(3, device=DEVICE, generator=torch.Generator(DEVICE)),
    "seeds": lambda x: (torch.manual_seed(5), x + torch.rand(3, device=DEVICE))[1],
    "calls backward": lambda x: x.square().sum().backward(),
    "starts a gradient": lambda x: x.detach().requires_grad_() * 2,
    "returns a set": lambda x: list({x + 1}),
}


@pytest.mark.parametrize("fn", ON_A_LEAF.values(), ids=ON_A_LEAF)
def test_what_a_graph_cannot_hold_still_happens(fn):
    def story(wrap):
        f, x = wrap(fn), param(3)
        first = f(x), copy.copy(x.grad)
        x.grad = rand(3)
        return first, f(x), x.grad

    as_in_eager(story)


def test_an_optimizers_step():
    def story(wrap):
        weight = param(3)
        step = wrap(torch.optim.SGD([weight], lr=0.1, momentum=0.9).step)
        for _ in range(3):
            weight.grad = rand(3)
            step()
        return weight

    as_in_eager(story)


@pytest.mark.parametrize("fn", [catches, nn.BatchNorm1d(2, momentum=None, device=DEVICE)], ids=["caught", "in a layer"])
def test_a_branch_on_data_is_refused_with_its_line(fn):
    with pytest.raises(tfuse.TraceError, match=r"(test_effects|batchnorm)\.py"):
        tfuse.fuse(fn)(rand(3, 2))


@either_entry
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_pythons_random_numbers_are_drawn_in_each_call(dtype, entry):
    def story(wrap):
        f, x = wrap(lambda x: x * random.uniform(1, 2) + random.randint(0, 9)), rand(3, dtype=dtype)
        random.seed(0)
        return [f(x) for _ in range(3)]

    as_in_eager(story, entry)


class Replayed(torch.autograd.Function):
    """It draws its mask again, as reversible layers do."""

    @staticmethod
    def forward(context, x):
        context.states = torch.get_rng_state(), x.is_cuda and torch.cuda.get_rng_state()
        return F.dropout(x)

    @staticmethod
    def backward(context, gradient):
        with torch.random.fork_rng():
            torch.set_rng_state(context.states[0])
            if gradient.is_cuda:
                torch.cuda.set_rng_state(context.states[1])
            return F.dropout(gradient)


@either_entry
def test_a_random_state_that_is_restored_draws_the_same_mask(entry):
    x = torch.ones(99, device=DEVICE, requires_grad=True)
    y = entry(lambda x: Replayed.apply(x))(x)
    assert torch.equal(y, *torch.autograd.grad(y.sum(), x))


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, device=DEVICE))
        self.log, self.steps, self.update = [], 0, update

    def forward(self, x):
        self.update(self, x)
        return x * self.steps + self.total


def rebinds(module, x):
    module.total = module.total + x


def remembers(module, x):
    module.log.append(x * 2)


def registers(module, x):
    module.register_buffer("total", x * 2)


def accumulates(module, x):
    module.total += x


def counts(module, x):
    module.steps += 1


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("update", [rebinds, remembers, registers, accumulates, counts])
def test_a_module_changes_itself_once_a_call(update, is_captured):
    def story(wrap):
        module = Stateful(update)
        first, f = module.total, wrap((lambda x: module(x)) if is_captured else module)
        return [f(rand(3)) for _ in range(3)], module.total, module.total is first, module.log, module.steps

    as_in_eager(story)


def test_a_counter_does_not_cost_a_trace_for_each_step():
    fused, x = tfuse.fuse(Stateful(counts)), rand(3)
    with tfuse.record() as plans:
        for step in range(1, 9):
            torch.testing.assert_close(fused(x), x * step)
    assert len(plans) <= 2


def test_a_hook_collects_one_real_tensor_a_call():
    def story(wrap):
        seen, model = [], nn.Sequential(nn.Tanh(), nn.ReLU())
        model[0].register_forward_hook(lambda module, args, y: seen.append(y))
        f = wrap(model)
        return f(rand(3)), f(rand(3)), seen

    as_in_eager(story)


def test_a_list_that_only_grows_stops_costing_traces(monkeypatch):
    monkeypatch.setattr("tfuse.api.traces.MAX_TRACES_WITH_EFFECTS", 2)
    fused = tfuse.fuse(Stateful(remembers))
    with tfuse.record() as plans:
        for _ in range(5):
            fused(rand(3))
    assert (len(plans) <= 2, len(fused.log)) == (True, 5)


def test_check_refuses_a_function_that_would_train():
    weight = param(3)
    with pytest.raises(tfuse.TraceError, match="backward"):
        tfuse.check(lambda x: (x * weight).sum().backward(), rand(3))
    assert weight.grad is None


def test_plan_explain_and_check_have_no_effect():
    module, x = Stateful(counts), rand(3)
    fused = tfuse.fuse(module)
    fused.plan(x), tfuse.explain(fused, x), tfuse.check(fused, x), tfuse.check(module, x)
    assert module.steps == 0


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
def test_a_hook_of_torchs_sets_a_real_weight():
    def story(wrap):
        layer = nn.utils.weight_norm(nn.Linear(3, 2, device=DEVICE))
        layer.weight_g.data.mul_(2)
        return wrap(layer)(rand(4, 3)), layer.weight

    as_in_eager(story)


CHANGES = {
    "adds": lambda state: state.update(y=state["x"] * 2),
    "replaces": lambda state: state.update(x=state["x"] * 2) or state["x"],
    "counts": lambda state: state.update(step=state["step"] + 1) or state["x"] * 2,
    "takes": lambda state: state["x"].add_(state["stack"].pop()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_arguments_container_changes(change):
    def story(wrap):
        f, state = wrap(change), {"x": rand(3), "step": 2, "stack": [rand(3), rand(3)]}
        return f(state), f(state), state

    as_in_eager(story)


def test_a_table_that_the_function_caches():
    def story(wrap):
        tables = {}

        def fn(x):
            if x.dtype not in tables:
                tables[x.dtype] = torch.rand(1, device=DEVICE) * 0 + 3
            return x * tables[x.dtype]

        f = wrap(fn)
        return f(torch.ones(4, device=DEVICE)), f(torch.ones(4, device=DEVICE)), tables

    as_in_eager(story)


def test_a_subclass_is_refused():
    class Doubling(torch.Tensor):
        pass

    odd = rand(3).as_subclass(Doubling)
    with pytest.raises(tfuse.ArgumentError, match="x is a Doubling"):
        tfuse.fuse(wave)(odd)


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


@pytest.mark.sampled(3)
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
