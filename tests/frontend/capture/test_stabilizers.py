"""A row's maximum loses its gradient exactly where that is 0."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, rand

from tfuse.frontend.capture.stabilizers import detach_stabilizers
from tfuse.frontend.options import Options


def total(e):
    return e.sum(-1, keepdim=True)


def without_a_gradient(e):
    with torch.no_grad():
        return total(e)


def viewed_without_a_gradient(sums):
    with torch.no_grad():
        return sums[:, None]


# Each is given the values, their rows' maxima, and the exponentials of the difference. All are square.
CANCELLING = {
    "a quotient": lambda s, m, e: e / total(e),
    "a column added later": lambda s, m, e: e * e.sum(-1)[:, None].reciprocal(),
    "a product": lambda s, m, e: torch.einsum("ij, jk -> ik", e.tril(), s) / total(e),
    "a logarithm": lambda s, m, e: m.squeeze(-1) + e.sum(dim=[1]).log(),
    "one more term": lambda s, m, e: e / (total(e) + (-m).exp()),
    "another base": lambda s, m, e: (own := (s - m).exp2()) / total(own),
    "a scaled softmax": lambda s, m, e: F.softmax(2 * (s - m) / 3, dim=-1),
    "a square": lambda s, m, e: e * e / total(((s - m) * 2).exp()),
}
REMAINING = {
    "a detached sum": lambda s, m, e: e / total(e).detach(),
    "a sum with no gradient": lambda s, m, e: e / without_a_gradient(e),
    "a view with no gradient": lambda s, m, e: e / viewed_without_a_gradient(e.sum(-1)),
    "an epsilon": lambda s, m, e: e / (total(e) + 1),
    "a sum of columns": lambda s, m, e: e / e.sum(-2, keepdim=True),
    "sums along the columns": lambda s, m, e: e / e.sum(-1),
    "a row added later": lambda s, m, e: e / e.sum(-1)[None],
    "a sum of squares": lambda s, m, e: e / total(e * e),
    "a product over the rows": lambda s, m, e: torch.einsum("ij,ik->jk", e, s) / total(e),
    "a transposed product": lambda s, m, e: torch.einsum("ij,jk->ki", e, s) / total(e),
    "the second factor": lambda s, m, e: s @ e / total(e),
    "two bases": lambda s, m, e: e / total((s - m).exp2()),
    "a filled mask": lambda s, m, e: e.masked_fill(s > 0, 1) / total(e),
    "a softmax of columns": lambda s, m, e: (s - m).softmax(0),
    "the wrong sign": lambda s, m, e: m - total(e).log(),
    "a returned maximum": lambda s, m, e: (e / total(e), m),
    "a number over it": lambda s, m, e: (2 / (s - m - 1)).softmax(-1),
    "a sum of sums": lambda s, m, e: e.sum(-1).sum(-1) / e.sum(-1),
}


@pytest.mark.parametrize("name", CANCELLING | REMAINING)
def test_the_maximum_is_detached_only_if_it_cancels(name):
    finish, detached = (CANCELLING | REMAINING)[name], []

    def fn(s):
        m = s.amax(-1, keepdim=True)
        return finish(s, m, (s - m).exp())

    def backend(module, _):
        detach_stabilizers(module, Options())
        detached.extend(own.args[0].target for own in module.graph.find_nodes(op="call_method", target="detach"))
        return module

    s = rand(6, 6, grad=True)
    torch.compile(fn, backend=backend, fullgraph=True)(s)
    assert ("amax" in detached) == (name in CANCELLING)
    check(fn, s)
