"""A compiled graph is one node for autograd, and must act as eager's many nodes do."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, as_in_eager, either_entry, param, rand
from torch import nn
from torch.utils.checkpoint import checkpoint

import tfuse

pytestmark = either_entry
SCALE = 1
WEIGHTS = torch.arange(6.0, device=DEVICE)


def heads(a, b, c):
    return a * b, b.abs().sqrt().sum(0), (a @ c.t()).tanh()


def test_only_results_that_are_used_give_gradients(entry):
    def story(wrap):
        f, args = wrap(heads), (param(3, 4), (rand(3, 4) * 0).requires_grad_(), param(2, 4))
        picks = [pick for count in (1, 2, 3) for pick in itertools.combinations(range(3), count)]
        losses = (sum(results[n].sum() for n in pick) for pick in picks for results in [f(*args)])
        return [torch.autograd.grad(loss, args, allow_unused=True) for loss in losses]

    as_in_eager(story, entry)


def test_a_call_may_read_the_expanded_gradient_of_an_unused_result(entry):
    def story(wrap):
        x = param(3, 3)
        used, _ = wrap(lambda x: (x.sin(), x.sum()))(x)
        return torch.autograd.grad(used.sum(), x)

    as_in_eager(story, lambda fn: entry(fn, cpu="eager") if entry is tfuse.fuse else entry(fn))


def test_backward_does_no_work_for_an_unused_result(entry):
    args = param(3, 4), param(3, 4), param(2, 4)
    results = entry(heads)(*args)
    with tfuse.record() as plans:
        results[0].sum().backward()
    assert [segment.kind for segment in plans[0].segments] == ["pointwise"]


def test_the_hook_of_an_unused_result_does_not_run(entry):
    used, unused = entry(lambda x: (x.sin(), x.cos()))(param(3))
    seen = []
    used.register_hook(seen.append), unused.register_hook(seen.append)
    used.sum().backward()
    assert [gradient.tolist() for gradient in seen] == [[1, 1, 1]]


def test_the_hooks_of_leaves_behind_an_unused_result_are_given_no_none(entry):
    def story(wrap):
        leaves = param(3), param(3), param(3)
        for leaf in leaves:
            leaf.register_hook(lambda gradient: gradient.clamp(-1, 1))
        wrap(lambda a, b, c: (a * 2, b * c))(*leaves[:2], leaves[2].sin())[0].sum().backward()
        return [leaf.grad for leaf in leaves]

    as_in_eager(story, entry)


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(context, a, b):
        return a * 2, b * 3

    @staticmethod
    def backward(context, first, second):
        return first * 2, second * 3 + 1


@pytest.mark.parametrize("used", range(3))
def test_a_custom_backward_runs_whole_or_not_at_all(used, entry):
    def story(wrap):
        args = param(3), param(3), param(3)
        result = wrap(lambda a, b, c: (*Pair.apply(a, b), c.sin()))(*args)[used]
        return torch.autograd.grad(result.sum(), args, allow_unused=True)

    as_in_eager(story, entry)


class Sparing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(context, first, second):
        return first * 7 if second is None else first + second


def test_a_custom_backward_that_asks_for_none_gets_it(entry):
    def story(wrap):
        return torch.autograd.grad(wrap(lambda x: Sparing.apply(x.sin()))(x := param(3))[0].sum(), x)

    as_in_eager(story, entry)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * SCALE


def scaled_by_a_hook(x):
    y = x + 1
    y.register_hook(lambda gradient: gradient * SCALE)
    return y


@pytest.mark.parametrize("values", [(2.0, 3.0), (False, True), (rand(3), rand(3))], ids=["float", "bool", "tensor"])
@pytest.mark.parametrize("scaled", [Scaled.apply, scaled_by_a_hook], ids=["function", "hook"])
def test_a_global_that_backward_reads_must_not_change_after_the_call(scaled, values, entry, monkeypatch):
    f, x = entry(lambda x: scaled(x).sum()), param(3)
    for value in values:
        monkeypatch.setitem(globals(), "SCALE", value)
        torch.testing.assert_close(torch.autograd.grad(f(x), x)[0], torch.ones_like(x) * value)
    loss = f(x)
    monkeypatch.setitem(globals(), "SCALE", values[0])
    with pytest.raises(tfuse.TraceError, match="reads SCALE, which has changed"):
        loss.backward()


def test_an_input_that_was_cloned_may_be_updated_before_backward(entry):
    def story(wrap):
        queue, x = rand(4), param(4)
        loss = wrap(lambda x: (x * queue.clone()).sum())(x)
        queue.zero_()
        return torch.autograd.grad(loss, x)

    as_in_eager(story, entry)


def test_a_view_of_a_leaf_is_updated_through_detach(entry):
    def story(wrap):
        leaf = param(3, 4)
        return wrap(lambda x: x.detach().mul_(2).sum())(leaf[1:]), leaf

    as_in_eager(story, entry)


def test_an_unused_parameter_is_left_alone_by_weight_decay(entry):
    def story(wrap):
        model = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]).to(DEVICE)
        wrap(lambda x: [layer(x) for layer in model])(rand(2, 3))[0].sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=1).step()
        return list(model.parameters())

    as_in_eager(story, entry)


SECOND = {
    "a Hessian": lambda f, x: torch.autograd.functional.hessian(f, x),
    "a penalty": lambda f, x: (f(x) + torch.autograd.grad(f(x), x, create_graph=True)[0].square().sum()).backward(),
    "of a computed input": lambda f, x: torch.autograd.functional.hvp(lambda x: f(x * 2), x, x.detach()),
}


@pytest.mark.parametrize("second", SECOND.values(), ids=SECOND)
def test_a_second_derivative_raises(second, entry):
    weight = rand(4, 4)
    with pytest.raises(RuntimeError, match="double backward"):
        second(entry(lambda x: F.gelu(x @ weight).sum()), param(4))


def test_a_first_derivative_may_create_a_graph(entry):
    def story(wrap):
        x = param(4)
        return torch.autograd.grad(wrap(lambda x: x.sin().sum())(x), x, create_graph=True)

    as_in_eager(story, entry)


def chain(x):
    first = x.sin()
    second = first * first
    return first, second, (second * first).sum()


def retained(x, results):
    results[0].retain_grad()
    (results[2] + results[1].sum()).backward()
    return results[0].grad, x.grad


def hooked(x, results):
    seen = []
    results[1].register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
    results[2].backward()
    return seen, x.grad


def asked(x, results):
    return torch.autograd.grad(results[2], [*results[:2], x])


@pytest.mark.parametrize("look", [retained, hooked, asked, lambda x, results: torch.autograd.grad(results[2], x)])
def test_a_result_gets_the_gradient_of_those_computed_from_it(look, entry):
    def story(wrap):
        x = param(5)
        return look(x, wrap(chain)(x))

    as_in_eager(story, entry)


def views_of_an_argument(x):
    first = x.view(2, 3)
    second = first.t()
    return first, second, (second.sin() * first.t()).sum() + x.cos().sum()


def views_of_a_value(x):
    first = (value := x.exp()).view(2, 3)
    second = first[:, 1]
    return first, second, (second * first[:, 0]).sum() + value.sum()


def only_through_a_view(x):
    first = x.view(2, 3)
    return first, (second := first.t()), second.sin().sum()


def a_piece_of_a_view(x):
    first = x.view(2, 3)
    return first, (second := first.chunk(2)[1]), (second * first).sum()


def a_view_of_an_expanded_view(x):
    first = x.expand(2, 6)
    return first, (second := first[1]), (second * first).sum()


def view_of_a_result(x):
    first = x.sin()
    second = first[1:]
    return first, second, (second * second).sum() + first.sum()


def updated_argument(x):
    first = x.mul_(x.sin().detach())
    second = first[::2]
    return first, second, (second * second).sum() + first.exp().sum()


def hooks_its_results(x):
    first = x.sin()
    first.register_hook(lambda gradient: gradient * WEIGHTS)
    second = first * first
    second.register_hook(lambda gradient: gradient + 1)
    second.register_hook(lambda gradient: gradient * 5)
    return first, second, (second * first).sum()


def idle_dropout(x):
    first = x.sin()
    second = F.dropout(first, 0.5, training=False)
    return first, second, (second * first).sum()


JOINED_LATER = [views_of_an_argument, views_of_a_value, view_of_a_result, updated_argument]
JOINED_LATER += [only_through_a_view, a_piece_of_a_view, a_view_of_an_expanded_view]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fn", [*JOINED_LATER, hooks_its_results, idle_dropout])
def test_any_result_gets_that_gradient(fn, entry):
    def story(wrap):
        f, leaves = wrap(fn), [param(6) for _ in range(4)]
        looks = retained, hooked, asked, lambda x, results: torch.autograd.grad(results[2] + results[1].sum(), x)
        return [look(x, f(x * 2)) for look, x in zip(looks, leaves, strict=True)]

    as_in_eager(story, entry)


def test_an_updated_argument_that_is_not_returned_gets_that_gradient(entry):
    def story(wrap):
        y = (x := param(4)) * 2
        loss = wrap(lambda y: y.relu_().square().sum())(y)
        y.retain_grad()
        loss.backward()
        return y.grad, x.grad

    as_in_eager(story, entry)


def returns_an_earlier_view(x):
    earlier = x[:2]
    x.mul_(2)
    return earlier


def reads_an_earlier_view(x):
    return returns_an_earlier_view(x).sin() + x[1:].cos().sum()


@pytest.mark.parametrize("fn", [returns_an_earlier_view, reads_an_earlier_view])
def test_the_gradient_of_an_earlier_view_goes_past_an_updated_argument_that_is_a_view(fn, entry):
    def story(wrap):
        f, seen = wrap(fn), []
        for taken in (torch.clone, torch.ops.aten.alias):
            result = f(y := taken((x := param(4)) * 2))
            y.retain_grad()
            (result.sum() + y.sum()).backward()
            seen += [y.grad, x.grad]
        return seen

    as_in_eager(story, entry)


def test_an_update_of_a_view_goes_past_its_hook_and_is_compiled_without_one(entry):
    def story(wrap):
        f, x = wrap(lambda y: y.mul_(2)[1:].sin()), param(4)
        plain, hooked = (x * 2)[1:], (x * 2)[1:]
        hooked.register_hook(lambda gradient: gradient * 5)
        return [torch.autograd.grad(f(y).sum(), x) for y in (plain, hooked)]

    with tfuse.record() as plans:
        as_in_eager(story, entry)
    assert plans


def test_a_view_that_feeds_another_result_is_still_a_view(entry):
    def story(wrap):
        y = (x := param(6)) * 2
        rows, total = wrap(lambda y: (rows := y.view(2, 3), rows.sum()))(y)
        rows.mul_(3)
        return y, torch.autograd.grad(y.square().sum() + total, x)

    as_in_eager(story, entry)


def test_a_result_that_leads_to_no_input_that_was_asked_for_is_skipped(entry):
    def story(wrap):
        x, y = param(3), param(3)
        other, hidden, loss = wrap(lambda x, y: (x.sin(), hidden := y.exp(), hidden.sum()))(x, y)
        hidden.retain_grad()
        return torch.autograd.grad(loss + other.sum(), x), hidden.grad

    as_in_eager(story, entry)


def test_such_a_result_is_refused_if_its_gradient_comes_from_outside(entry):
    x = param(3)
    first, second = entry(lambda x, y: (x.sin(), y.exp()))(x, param(3))
    second.retain_grad()
    with pytest.raises(tfuse.TraceError, match="does not depend on the inputs that were asked for"):
        torch.autograd.grad((first + second).sum(), x)


def test_an_eager_function_behind_an_unused_result_does_not_run(entry):
    def story(wrap):
        a, b, c = param(3), param(3), param(3)
        behind = Pair.apply(b, c)[1]
        used, unused = wrap(lambda a, behind: (a * 2, behind * 3))(a, behind)
        used.sum().backward(retain_graph=True)
        first = b.grad, c.grad
        unused.sum().backward()
        return first, b.grad, c.grad

    as_in_eager(story, entry)


@pytest.mark.parametrize("fn", [lambda x, w: (x @ w) * x, lambda x, w: x * (w * 2)], ids=["saved", "recomputed"])
def test_an_input_that_is_given_other_data_before_backward(fn, entry):
    x, w = param(4, 4), rand(4, 4)
    y, expected = entry(fn)(x, w).sum(), torch.autograd.grad(fn(x, w).sum(), x)
    w.data = w.clone()
    torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True), expected)
    w.data = w + 1
    with pytest.raises(tfuse.TraceError, match=r"other \.data"):
        y.backward()


@pytest.mark.parametrize("start", [False, True])
def test_a_grad_mode_outlasts_the_call(start, entry):
    def fn(x):
        before = x * 2
        torch.set_grad_enabled(not start)
        return before, x * 3

    def story(wrap):
        with torch.set_grad_enabled(start):
            return wrap(fn)(param(3)), torch.is_grad_enabled()

    as_in_eager(story, entry)


@pytest.mark.parametrize("fn", [chain, views_of_a_value])
def test_results_that_nobody_watches_take_one_backward(fn, entry):
    results = entry(fn)(param(6))
    with tfuse.record() as plans:
        (results[2] + results[0].sum()).backward()
    assert len(plans) == 1


def hooks_its_argument(x):
    x.register_hook(lambda gradient: gradient * 5)
    return x.sin()


def hooks_a_view(x):
    (view := x.view(2, 3)).register_hook(lambda gradient: gradient * 5)
    return view.t()


def hooks_a_value(x):
    (y := x.exp()).register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return y * y


def hooks_a_value_thrice(x):
    (y := x.exp()).register_hook(lambda gradient: gradient + 1)
    y.register_hook(lambda gradient: gradient * WEIGHTS)
    y.register_hook(lambda gradient: gradient.sin())
    return y * y


@pytest.mark.parametrize(
    "fn", [hooks_its_argument, hooks_a_view, hooks_a_value, hooks_a_value_thrice, lambda x: x.detach_() * 2]
)
def test_what_the_function_does_to_autograds_graph(fn, entry):
    def story(wrap):
        x = param(6)
        y = x * 2
        total = wrap(fn)(y).sum() + y.sum() + x.sum()
        return torch.autograd.grad(total, x), y.requires_grad

    as_in_eager(story, entry)


@pytest.mark.parametrize("fn", [lambda x: x.sort()[0], lambda x: x.max(0)[0], torch.sin, lambda x: x @ x])
def test_equal_results_have_their_own_memory(fn, entry):
    first, second = entry(lambda x: (fn(x), fn(x)))(param(3, 3))
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()


def test_results_that_are_one_tensor_stay_so(entry):
    def story(wrap):
        first, second, last = wrap(lambda x: ((y := x.sin()).float(), y, y.exp()))(x := param(3))
        second.register_hook(lambda gradient: gradient * 2)
        return first is second, torch.autograd.grad((first + last).sum(), x)

    as_in_eager(story, entry)


def test_an_island_of_float32_has_a_float32_backward(entry):
    def fn(x, w):
        with torch.autocast(DEVICE, enabled=False):
            return x @ w

    def story(wrap):
        x, w = param(8, 8), rand(8, 8)
        with torch.autocast(DEVICE, torch.bfloat16):
            y = wrap(fn)(x, w)
        return torch.autograd.grad(y.sum(), x)

    as_in_eager(story, entry)


def test_autocast_around_backward_changes_nothing(entry):
    x, w = param(16, 32), rand(32, 32)
    y = entry(lambda x: (x.sin() @ w).tanh())(x).sum()
    expected = torch.autograd.grad(y, x, retain_graph=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(*torch.autograd.grad(y, x), *expected)


def test_a_checkpoint_saves_only_its_inputs(entry):
    args, saved = (param(16, 4), param(4, 64), param(64, 4)), []
    f = entry(lambda *args: checkpoint(lambda x, up, down: F.gelu(x @ up) @ down, *args, use_reentrant=False))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        y = f(*args)
    assert max(saved) == 4 * 64
    expected = F.gelu(args[0] @ args[1]) @ args[2]
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), args) for z in (y, expected)), rtol=1e-4, atol=1e-4)


def two_layers(x, up, down):
    hidden = F.gelu(x @ up)
    return hidden, F.linear(hidden, down)


@pytest.mark.parametrize("changed", ["result", "argument"])
def test_other_data_for_what_a_saved_view_shows_changes_no_gradient(entry, changed):
    def story(wrap):
        x, down = torch.ones(3, 5, 8, device=DEVICE), torch.ones(6, 7, device=DEVICE, requires_grad=True)
        x.requires_grad_(changed == "argument")
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            hidden, y = wrap(two_layers)(x, torch.ones(8, 7, device=DEVICE), down)
        tensor = hidden if changed == "result" else down
        tensor.data = torch.zeros_like(tensor)
        y.sum().backward()
        return x.grad, down.grad

    as_in_eager(story, entry)


@pytest.mark.parametrize(
    ("shape", "fn"),
    [
        ((4, 6), lambda a, b, x: (a.t() + b.t()).sin()),
        ((4, 6), lambda a, b, x: F.linear(x, a.t().t() + b.t().t())),
        ((24,), lambda a, b, x: F.linear(x, a.view(4, 6) + b)),
        ((3, 6), lambda a, b, x: F.linear(x, torch.cat([a, x[:1]]) + b)),
    ],
)
def test_gradients_accumulate_in_memory_of_their_own(entry, shape, fn):
    f, a, b, x = entry(fn), param(*shape), param(4, 6), rand(5, 6)
    for _ in range(2):
        y = f(a, b, x)
        y.backward(torch.ones(y.shape, device=DEVICE))
    torch.testing.assert_close((a.grad, b.grad), torch.autograd.grad(2 * fn(a, b, x).sum(), (a, b)))


def test_the_pieces_of_one_gradient_are_not_copied(entry):
    a, b = param(8, 8), param(16, 8)
    y = entry(lambda a, b, x: F.linear(x, torch.cat([a, b])))(a, b, rand(8, 8))
    first, second = torch.autograd.grad(y.sum(), (a, b))
    assert first.untyped_storage() is second.untyped_storage()


def test_autocast_casts_a_weight_as_it_is_now(entry):
    def story(wrap):
        f, weight, seen = wrap(lambda x: x @ weight), torch.ones(2, 2, device=DEVICE, requires_grad=True), []
        with torch.autocast(DEVICE, cache_enabled=wrap is entry):
            for _ in range(2):
                seen.append(f(torch.ones_like(weight)))
                weight.detach().add_(1)
        return seen

    as_in_eager(story, entry)
