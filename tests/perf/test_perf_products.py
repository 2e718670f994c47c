"""The suites with matrix products, and what is reported of them."""

import re
from dataclasses import replace

import pytest
import torch
from perf_support import CountingInstruments, header, result, write
from torch.utils.flop_counter import FlopCounterMode

from perf import suites
from perf.calibrate import attention
from perf.cli import main
from perf.errors import UsageError
from perf.measure import backends
from perf.measure.bench import Bench, Job
from perf.suites import decoder, sdpa
from perf.suites.product_functions import int4_linear
from perf.workload import Step
from tfuse.frontend.ops.attention import Arguments, work_of
from tfuse.frontend.ops.attention_cost import generated_seconds, library_seconds
from tfuse.sched.device import H100

SMALL = decoder.Sizes(layers=1, width=128, hidden=256, head=32, cached_heads=2, capacity=16, vocabulary=64)


def test_the_floor_counts_the_flops_that_eager_does():
    for workload in suites.load("products").values():
        args = workload.arguments("meta")
        with FlopCounterMode(display=False) as counter:
            output = workload.fn(*args)
            assert output.requires_grad == workload.train
            if workload.train:
                output.sum().backward()
        assert workload.flops == (0 if workload.family == "decode" else counter.get_total_flops()), workload.name


def test_attention_counts_no_more_flops_than_eager_does():
    for workload in suites.load("attention").values():
        with FlopCounterMode(display=False) as counter:
            assert workload.fn(*workload.arguments("meta")).requires_grad == workload.train
        assert 0 < workload.flops <= counter.get_total_flops() * (3 if workload.train else 1), workload.name


def test_a_bytes_low_bits_are_the_first_weight():
    pairs = torch.full((1, 64), 0xF0, dtype=torch.uint8)
    assert int4_linear(torch.eye(128)[:2], pairs, torch.tensor([[0.5]])).tolist() == [[-4.0], [3.5]]


def sizes(suite):
    return {tuple(map(int, name.partition("_")[0].split("x"))) for name in suites.load(suite)}


def test_shapes_cover_their_range_and_seeds_share_none():
    judged, fitted = sizes("shapes"), sizes("shapes:1")
    assert (len(judged), len(fitted), judged & fitted) == (200, 200, set())
    assert sizes("shapes:0") == judged
    assert (min(judged)[0], max(judged)[0]) == (1, 65536)
    assert all(sum(size % 2 for size in column) > 20 for column in zip(*judged, strict=True))
    kinds = {name.partition("_")[2]: workload for name, workload in suites.load("shapes").items()}
    assert len(kinds) == 12
    for kind, workload in kinds.items():
        a, b, *_ = args = workload.arguments("meta")
        assert all((x if how == "n" else x.t()).is_contiguous() for x, how in zip((a, b), kind, strict=False))
        assert 2 * workload.fn(*args).numel() * len(b) == workload.flops


@pytest.mark.parametrize("seed", ["16", "-1", "x", ""])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(UsageError, match="from 0 to 15"):
        suites.load(f"shapes:{seed}")


@pytest.mark.parametrize("name", decoder.FORMATS)
def test_a_decoder_repeats_itself_and_its_copy_moves_the_weights(name):
    workload = decoder.decoding(name, SMALL)
    model, *_ = args = workload.arguments("cpu")
    assert workload.bytes == sum(own.nbytes for path, own in model.named_parameters() if ".stored." in path)
    before, step = model.layers[0].keys.clone(), Step(workload.fn, args, train=False)
    torch.testing.assert_close(step(), step(), rtol=0, atol=0)
    assert (model.layers[0].keys != before).any(-1).nonzero()[:, 2].unique().tolist() == [15]


@pytest.mark.long
def test_a_decoder_is_measured_with_generated_products(tmp_path, monkeypatch):
    monkeypatch.setitem(suites._loaded, "small", {"int8": decoder.decoding("int8", SMALL)})
    monkeypatch.setattr(backends, "use_caches", lambda *_: None)
    job = Job(suites.Entry("small", "int8"), "tfuse-generated")
    measured = Bench(CountingInstruments(), tmp_path, samples=5).measure(job, None)
    assert (measured.status, measured.message) == ("ok", "")
    assert not {segment.kind for segment in measured.segments} & {"library", "fallback"}


def test_a_form_reaches_the_compiler_beside_cuda_graphs(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda fn, **settings: settings)
    settings = backends.compiled(decoder.WORKLOADS[0], "tfuse-auto")
    assert (settings["options"], "mode" in settings) == ({"products": "auto", "cudagraphs": True}, False)


def report(command, results, folder):
    return main([command, str(write(folder, header(), results)), "--history", str(folder)])


def printed(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_products_and_decoders_are_groups_of_their_own(tmp_path, capsys):
    def pair(name, us, flops_us=None, **fields):
        return result(name, us, spread=0, **fields), result(name, 100, "copy", spread=0, flops_us=flops_us, **fields)

    results = [*pair("a", 100), *pair("b", 400, family="softmax"), *pair("llama", 125, family="decoder")]
    results += pair("mlp", 600, 400.0, suite="products", family="layer")
    results += pair("int4", 300, 10.0, suite="products", family="decode")
    assert report("show", results, tmp_path) == 0
    assert {"all 2 2.00", "layer 1 1.50", "decode 1 3.00", "llama 1 80%"} <= set(printed(capsys))


def forms(name, library, generated, auto, chosen):
    for form, us in (("library", library), ("generated", generated), ("auto", auto)):
        segment = replace(result(name).segments[0], kind=chosen if form == "auto" else form, predicted_us=99.0)
        yield replace(result(name, us, f"tfuse-{form}", spread=0), segments=[segment])


def test_the_choice_is_judged_against_the_better_form_and_the_library(tmp_path, capsys):
    results = [*forms("right", 100, 80, 81, "generated"), *forms("noisy", 100, 200, 107, "library")]
    results += [*forms("rash", 100, 120, 121, "generated"), *forms("broken", 100, "wrong", 100, "library")]
    assert report("choice", results, tmp_path) == 1
    lines = printed(capsys)
    assert "rash 99.0 100.0 99.0 120.0 99.0 121.0 generated +21.0%" in lines
    own, twin = (line for line in lines if line.startswith("By "))
    assert own.endswith("on 1 of 4 (25.0%), and at worst +21.0% against the library (rash).")
    assert twin.endswith("on 2 of 4 (50.0%), and at worst +20.0% against the library (rash).")
    assert "broken (tfuse-generated) wrong: it went wrong" in lines


def test_a_run_without_the_three_forms_cannot_be_judged(tmp_path, capsys):
    assert report("choice", [result("a")], tmp_path) == 2
    assert "tfuse-library,tfuse-generated,tfuse-auto" in capsys.readouterr().err


def test_the_rates_of_attention_are_fitted_to_both_forms(capsys):
    works = [
        work_of(Arguments(*own.arguments("meta"), **own.fn.keywords, enable_gqa=True)) for own in sdpa.drawn(2)[:30]
    ]
    calls = [attention.Timed(own, 2 * library_seconds(own, H100), generated_seconds(own, H100)) for own in works]
    attention.print_fit(calls, steps=20)
    before, after = map(float, re.findall(r"median error ([\d.]+)%", capsys.readouterr().out))
    assert after < before / 3
