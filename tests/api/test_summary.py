"""The screen that an explanation opens with, and plans on meta tensors."""

import functools
import re

import pytest
import torch
from harness import DEVICE, meta, rand

import tfuse


def section(text, heading):
    return next(part for part in text.split("\n\n") if part.startswith(heading))


def layers(x, w):
    for _ in range(6):
        x = (x @ w).view(64, -1, 1024).softmax(-1).view(x.shape)
    return x.median(-1).values


@pytest.fixture(scope="module")
def explanation():
    return tfuse.explain(layers, meta(8192, 1024), meta(1024, 1024), products="library")


def test_equal_layers_are_shown_once_and_views_not_at_all(explanation):
    text, (plan,) = str(explanation), explanation.plans
    seconds = sum(segment.predicted_seconds for segment in plan.segments)
    time, launches, calls = re.search(r"forward +([\d.]+) us +[\d.]+ MB +(\d+) +(\d+)", text).groups()
    assert (float(time), int(launches), int(calls)) == (pytest.approx(seconds * 1e6, abs=0.1), 6, 7)
    _, row, shapes, line = section(text, "Kernels").splitlines()
    assert re.search(r"6x  forward normalization, \d+% of the roofline: _softmax$", row)
    assert shapes.split() == ["bf16[8192,1024]", "->", "bf16[64,128,1024]"]
    assert re.search(r"test_summary.py:\d+ x = \(x @ w\)", line)
    assert re.search(
        r"1x  median: tfuse has no lowering.*\n.*\n.*6x  mm: its library", section(text, "Left to PyTorch")
    )
    assert re.search(r"across median at test_summary.py:\d+", section(text, "What you could change"))


def test_a_kernel_is_shown_with_the_line_of_its_largest_work():
    def weighted(x):
        positions = torch.arange(x.size(0), device=x.device)
        rows = x.exp().sum(-1)
        return rows * positions

    assert section(str(tfuse.explain(weighted, meta(4096, 4096))), "Kernels").endswith("rows = x.exp().sum(-1)")


@pytest.mark.parametrize("call", [tfuse.explain, tfuse.check])
def test_a_keyword_that_is_no_option_is_told_where_to_go(call):
    with pytest.raises(tfuse.OptionError, match=r"unknown option 'other'.*functools.partial\(fn, other=\.\.\.\)"):
        call(torch.add, rand(3), other=rand(3))


@pytest.mark.parametrize("columns", [60, 80])
def test_lines_fit_the_terminal(explanation, columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    assert columns - 15 < max(map(len, str(explanation).splitlines())) <= columns


def noisy(x):
    y = x.exp()
    print(end="")
    return y.sum(1, keepdim=True)


def looping(x):
    for _ in range(3):
        x = x - noisy(x)
    return x


def test_breaks_have_dynamos_reason_and_graphs_count_as_often_as_they_run():
    text = str(tfuse.explain(looping, rand(8, 8)))
    breaks = " ".join(section(text, "Graph breaks: 2").split())
    assert re.search(r'test_summary.py:\d+ print\(end=""\) .*builtin operator', breaks)
    assert re.search(r"test_summary.py:\d+ def looping Dynamo cannot resume after a break in a loop", breaks)
    assert re.search(r"^2 graphs.*\n.*\nforward .* 6 +0 +\d+ B$", text, re.MULTILINE)


def test_a_branch_on_meta_tensors_is_refused_at_its_line():
    def branching(x):
        return x + 1 if x.sum() > 0 else x

    with pytest.raises(tfuse.ArgumentError, match=r"meta tensors have none.*\n.*x \+ 1 if x.sum"):
        tfuse.explain(branching, meta(8))


@pytest.mark.parametrize("entry", [tfuse.fuse, lambda fn: fn], ids=["fused", "plain"])
def test_captured_meta_tensors_are_planned_as_real_ones(entry):
    def source(device):
        x = torch.empty(8, 16, device=device)
        return tfuse.explain(entry(lambda: (x + torch.arange(16, device=x.device)).tril())).plans[0].source

    assert source("meta") == source(DEVICE)


def test_a_call_on_real_tensors_may_make_a_meta_one():
    x = rand(4)
    assert tfuse.fuse(lambda x: (-x, torch.empty(3, device="meta")))(x)[1].is_meta


@pytest.mark.long
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_llama_has_one_plan_on_meta_tensors_and_real_ones(use_cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}

    def sources(device):
        with torch.device(device):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes))
            call = functools.partial(model, input_ids=torch.zeros(2, 16, dtype=torch.long), use_cache=use_cache)
        explanation = tfuse.explain(call)
        assert len(str(explanation).splitlines()) <= 45
        return [plan.source for plan in explanation.plans]

    assert sources("meta") == sources(DEVICE)
