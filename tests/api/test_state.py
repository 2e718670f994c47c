"""Whatever a function reads may change between its calls."""

import collections
import copy
import dataclasses
import functools
import math
import os
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, as_in_eager, either_entry, param, rand
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tfuse

GAIN = 1.0


def around(changes, call):
    """The result before the changes, and after each."""
    results = [call()]
    for change in changes:
        change()
        results.append(call())
    return results


@either_entry
def test_a_global(entry, monkeypatch):
    def story(wrap):
        bind = functools.partial(monkeypatch.setattr, sys.modules[__name__], "GAIN")
        bind(1.0)
        f, x = wrap(lambda x: 1 / (x * GAIN)), rand(3)
        values = 0.0, -0.0, 2.5, 3, rand(3), rand(3), param(1)
        return around([functools.partial(bind, value) for value in values], lambda: f(x))

    as_in_eager(story, entry)


@pytest.mark.parametrize("module", [__name__, "never_imported"])
def test_the_globals_of_a_function_that_is_not_its_modules(module):
    scope = {"__name__": module, "GAIN": 2}
    exec("def fn(x): return x * GAIN", scope)
    f, x = tfuse.fuse(scope["fn"]), rand(3)
    torch.testing.assert_close(around([lambda: scope.update(GAIN=5)], lambda: f(x)), [x * 2, x * 5])


def test_a_closure_a_default_and_a_function():
    def story(wrap):
        table, step = rand(3), torch.sin

        def fn(x, shift=1):
            return step(x) * table + shift

        def rebind():
            nonlocal table, step
            table, step = rand(3), torch.cos

        f, x = wrap(fn), rand(3)
        return around([rebind, lambda: table.mul_(2), lambda: setattr(fn, "__defaults__", (5,))], lambda: f(x))

    as_in_eager(story)


def test_the_attributes_of_an_argument():
    def story(wrap):
        batch, weight = types.SimpleNamespace(x=rand(3)), nn.Parameter(rand(3))
        f = wrap(lambda batch, weight: batch.x * weight * getattr(weight, "gain", 1.0))
        changes = [(batch, "x", rand(3)), (weight, "gain", 4.0), (weight, "gain", 7.0)]
        return around([functools.partial(setattr, *change) for change in changes], lambda: f(batch, weight))

    as_in_eager(story)


def test_equal_constants_of_other_types():
    def story(wrap):
        settings, x = dataclasses.make_dataclass("Settings", ["gain"], frozen=True), torch.arange(3, device=DEVICE)
        f = wrap(lambda x, given: x * given.gain)
        return [f(x, settings(gain)) for gain in (1.0, 1, True)]

    as_in_eager(story)


@either_entry
def test_a_changing_float_that_turns_infinite(entry):
    def story(wrap):
        f, x = wrap(lambda x, cap: x if cap == math.inf else cap * (x / cap).tanh()), rand(3)
        return [f(x, cap) for cap in (30.0, 20.0, math.inf)]

    as_in_eager(story, entry)


def test_the_order_of_keywords():
    def story(wrap):
        f, a, b = wrap(lambda **parts: torch.cat(list(parts.values()))), rand(2), rand(2)
        return f(a=a, b=b), f(b=b, a=a)

    as_in_eager(story)


def test_whether_two_arguments_are_one():
    def story(wrap):
        f, a, b = wrap(lambda a, b: a + b if a is b else a - b), rand(3), rand(3)
        return f(a, b), f(a, a), f(b, a)

    as_in_eager(story)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU()).to(DEVICE)


def with_another_layout(model):
    model[0].weight.data = model[0].weight.data.t()


MODULE_CHANGES = {
    "an attribute": lambda model: setattr(model[1], "eps", 3.0),
    "a hook": lambda model: model[2].register_forward_hook(lambda module, args, y: y + 1),
    "a hook before": lambda model: model.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "a forward": lambda model: setattr(model[2], "forward", torch.tanh),
    "a weight's layout": with_another_layout,
    "what learns": lambda model: model.requires_grad_(False),
    "a bias": lambda model: setattr(model[0], "bias", None),
}


@pytest.mark.sampled(3)
@either_entry
@pytest.mark.parametrize("change", MODULE_CHANGES.values(), ids=MODULE_CHANGES)
def test_a_module(change, entry):
    def story(wrap):
        model, x = layers(), rand(2, 4)
        f = wrap(lambda x: model(x))
        return f(x), around([lambda: change(model)], lambda: f(x))

    as_in_eager(story, entry)


@either_entry
def test_the_dtype_of_a_weight(entry):
    def story(wrap):
        model, x = nn.PReLU(device=DEVICE), rand(4)
        f = wrap(lambda x: x * model.weight)
        return f(x), around([model.double], lambda: f(x))

    as_in_eager(story, entry)


@pytest.mark.sampled(2)
@either_entry
def test_what_every_module_of_a_class_does(entry):
    class Layer(nn.Module):
        def forward(self, x):
            return x * 2

    def story(wrap):
        layer, x, usual = Layer(), rand(3), Layer.forward
        f = wrap(lambda x: layer(x) + 1)
        results = around([lambda: setattr(Layer, "forward", lambda self, x: x * 3)], lambda: f(x))
        Layer.forward = usual
        with nn.modules.module.register_module_forward_hook(lambda module, args, y: -y):
            return results, f(x)

    as_in_eager(story, entry)


def test_the_keys_of_a_modules_parameters():
    def story(wrap):
        table, x = nn.ParameterDict({"first": nn.Parameter(rand(3))}), rand(3)
        f = wrap(lambda table, x: x * table["first"] if "first" in table else -x)
        return around([lambda: table.update({"second": table.pop("first")})], lambda: f(table, x))

    as_in_eager(story)


def test_a_part_or_a_copy_of_a_fused_module_is_itself():
    def story(wrap):
        model, x = layers(), rand(2, 4)
        nn.utils.parametrizations.weight_norm(model[0])
        fused, first = wrap(model), wrap(model[0])
        fused(x), first(x)
        twins = copy.deepcopy(fused), copy.deepcopy(first)
        for bias in (twins[0][0].bias, twins[1].bias):
            bias.data.add_(1)
        return fused[:1](x), fused[1:](x), [twin(x) for twin in twins], fused(x)

    as_in_eager(story)


@either_entry
def test_a_tensor_that_only_backward_reads(entry):
    def story(wrap):
        gain = rand(3)

        class Reversed(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x + 1

            @staticmethod
            def backward(context, gradient):
                return -gain * gradient

        f, x = wrap(lambda x: Reversed.apply(x)), param(3)
        return around([lambda: gain.add_(2)], lambda: torch.autograd.grad(f(x).sum(), x))

    as_in_eager(story, entry)


class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is torch.exp else result


def test_a_mode_acts_only_while_it_is_on():
    def story(wrap):
        f, x = wrap(lambda x: torch.exp(x)), rand(3)
        with Halving():
            inside = f(x)
        return inside, f(x)

    as_in_eager(story)


def test_the_default_device_and_dtype():
    f, x = tfuse.fuse(lambda x: torch.ones(2)), rand(3)
    assert f(x).device.type == "cpu"
    with torch.device("meta"):
        assert f(x).is_meta
    torch.set_default_dtype(torch.float64)
    try:
        assert f(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@either_entry
def test_the_choice_of_attention_kernels(entry):
    f, q = entry(lambda q: F.scaled_dot_product_attention(q, q, q)), rand(1, 2, 8, 16)
    with tfuse.record() as plans:
        f(q)
        with sdpa_kernel(SDPBackend.MATH):
            f(q)
    assert ["_attention" in plan.source.replace("dot_product_attention(q", "") for plan in plans] == [True, False]


@either_entry
def test_a_replaced_method_and_new_defaults(entry):
    def story(wrap):
        class Base:
            def scale(self, x, gain=2):
                return x * gain

        class Scaler(Base):
            pass

        def shift(x, by=1):
            return x + by

        scaler, x = Scaler(), rand(3)
        f = wrap(lambda x: shift(scaler.scale(x)))
        changes = [
            lambda: setattr(shift, "__defaults__", (5,)),
            lambda: setattr(Base.scale, "__defaults__", (3,)),
            lambda: setattr(Base, "scale", lambda _, x: x.sin()),
            lambda: setattr(Scaler, "scale", lambda _, x: x.cos()),
        ]
        return around(changes, lambda: f(x))

    as_in_eager(story, entry)


@either_entry
def test_a_variable_that_is_set_later(entry, monkeypatch):
    def story(wrap):
        monkeypatch.delenv("TEST_GAIN", raising=False)
        f, x = wrap(lambda x: x * int(os.environ.get("TEST_GAIN", "2"))), rand(3)
        return around([lambda: monkeypatch.setenv("TEST_GAIN", "3")], lambda: f(x))

    as_in_eager(story, entry)


@either_entry
def test_whether_an_argument_is_a_leaf(entry):
    def story(wrap):
        f, x = wrap(lambda x: x * 2 if x.is_leaf else x * 3), param(3)
        return f(x), f(x * 1)

    as_in_eager(story, entry)


class Box:
    def __init__(self):
        self.gain = 1


def sets_one_and_reads_the_other(x, a, b):
    a.gain = 5
    return x * b.gain


@either_entry
@pytest.mark.parametrize(
    ("make", "fn"),
    [
        (Box, sets_one_and_reads_the_other),
        (Box, lambda x, a, b: x * 2 if a is b else x * 3),
        (list, lambda x, a, b: a.append(1) or x * len(b)),
        (lambda: {1: 2}, lambda x, a, b: a.update({1: 5}) or x * sum(b.values())),
        (dict, lambda x, a, b: a.update(gain=5) or x * b.get("gain", 2)),
    ],
)
def test_two_objects_that_become_one(make, fn, entry):
    def story(wrap):
        f, x = wrap(fn), rand(3)
        return f(x, make(), make()), f(x, *[make()] * 2)

    as_in_eager(story, entry)


@either_entry
def test_a_deque_keeps_its_bound(entry):
    def story(wrap):
        window = collections.deque([1, 2], maxlen=2)
        f, x = wrap(lambda x: window.append(3) or x * sum(window)), rand(3)
        return f(x), f(x), list(window)

    as_in_eager(story, entry)


@either_entry
def test_an_ordered_dict_is_reordered(entry):
    def story(wrap):
        recent = collections.OrderedDict(a=1, b=2)
        return wrap(lambda x: recent.move_to_end("a") or x * 2)(rand(3)), list(recent)

    as_in_eager(story, entry)


def test_dropout_that_is_off_gives_its_argument():
    as_in_eager(lambda wrap: wrap(lambda x: x * 2 if F.dropout(x, 0.5, False) is x else x * 3)(rand(3)))


@either_entry
@pytest.mark.parametrize("updated", [0, 1], ids=["base", "view"])
def test_a_gradient_that_was_gained_through_an_alias(updated, entry):
    def fn(x, weight):
        aliases = (y := x * 2), y[0]
        aliases[updated].add_(weight)
        return y + aliases[1] if aliases[1 - updated].requires_grad else y * aliases[1]

    as_in_eager(lambda wrap: wrap(fn)(rand(2, 3), param(3)), entry)
