"""Rows of any length are peeled into an aligned body and an edge."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_fused, ids, kernels, meta, rand

import tfuse

PROGRAMS = {
    "softmax": lambda x, w: x.softmax(1),
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "argmax": lambda x, w: x.argmax(1),
    "entropy": lambda x, w: (x.float().softmax(1) * x.float().log_softmax(1)).sum(1),
    "total": lambda x, w: (x.float() * w).sum(),
    "update": lambda x, w: x.mul_(w),
}


def peeling(body):
    def schedule(segment):
        rows = segment.schedule.reset().peel("j").parallelize("i", "grid").parallelize("j.edge", "lane")
        return rows.split("j", 16).parallelize("j.inner", "lane").parallelize("j.outer", body)

    return schedule


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_peeled_row_gives_the_same_result(name):
    x, w = rand(9, 43, dtype=torch.bfloat16), rand(43, dtype=torch.bfloat16)
    (plan,) = check(PROGRAMS[name], x, w, schedule=peeling("grid" if name == "total" else "loop"))
    assert plan.segments[0].schedule.axes["j.edge"] == 16


def test_rows_of_symbolic_length_are_peeled():
    calls = [(rand(5, n), rand(n)) for n in (33, 34, 39, 63)]
    check_fused(PROGRAMS["softmax"], *calls, schedule=peeling("loop"))


@pytest.mark.parametrize(
    ("fn", "width", "reason"),
    [
        (lambda x: (x.sum(0), x.sum(1)), 43, "same columns"),
        (lambda x: x.cumsum(1), 43, "scan"),
        (lambda x: x.sum(1), 64, "aligned already"),
        (lambda x: x.sum(1), 5, "too short"),
        (lambda x: x[:, ::2].sum(1), 43, "contiguous"),
    ],
)
def test_what_cannot_be_peeled_says_why(fn, width, reason):
    (segment,) = kernels(tfuse.explain(fn, meta(4096, width)).plans[0])
    with pytest.raises(tfuse.ScheduleError, match=reason):
        segment.schedule.reset().peel("j")


def test_peeling_comes_first():
    (segment,) = kernels(tfuse.explain(lambda x: x.sum(1), meta(64, 43)).plans[0])
    with pytest.raises(tfuse.ScheduleError, match="after other primitives"):
        segment.schedule.reset().split("i", 2).peel("j")


def test_a_loss_over_an_odd_vocabulary_moves_vectors():
    logits, labels = meta(4096, 30011, grad=True), ids(8, 4096).to("meta")
    for plan in tfuse.explain(lambda x, y: F.cross_entropy(x.float(), y), logits, labels).plans:
        assert 16 in kernels(plan)[0].compile().kernels[0].load_widths


def test_an_edge_of_one_element_may_be_merged_with_its_body():
    def merged(segment):
        return segment.schedule.reset().peel("i").merge("i.edge", "i", "both").parallelize("both", "lane")

    check(lambda x: x.sum(), rand(9), schedule=merged)
