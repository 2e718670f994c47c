"""The models of perf/suites/zoo.py at their tiny size."""

import re

import pytest
import torch
from harness import DEVICE

import tfuse
from perf.suites.zoo import MODELS
from perf.zoo.__main__ import main
from perf.zoo.trial import Trial

# Routing tokens to experts sorts them, and in float32 transformers multiplies the groups in an op of its own.
ROUTING = ("aten.topk.", "aten.sort.", "aten.histc.", "transformers.grouped_mm_fallback")
NEW_TOKENS = 6


def cases(*by_default):
    return [pytest.param(name, marks=[pytest.mark.long] * (name not in by_default)) for name in MODELS]


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def check_model(name, training, compile_it):
    trial = Trial(MODELS[name], training, False, DEVICE, torch.float32)
    with tfuse.record() as plans:
        assert not trial.complaints(compile_it(trial.module))
    assert len(plans) >= 1 + training
    assert not [
        op for plan in plans for op in plan.fallbacks if not op.startswith(ROUTING if "mixtral" in name else ())
    ]


@pytest.mark.parametrize("name", cases())
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
def test_compiled_whole(name, training):
    check_model(name, training, lambda module: torch.compile(module, backend="tfuse"))


@pytest.mark.long
@pytest.mark.parametrize("name", cases("llama"))
def test_compiled_block_by_block(name):
    def each_block(module):
        for block in MODELS[name].blocks_of(module):
            block.compile(backend="tfuse")
        return module

    check_model(name, True, each_block)


def generated(model, prompt, cache, **settings):
    settings |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    result = model.generate(prompt, cache_implementation=cache, **settings)
    return result.sequences, result.logits


@pytest.mark.long
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_generate(name, cache):
    model, inputs = MODELS[name].build(False)
    model, prompt = model.to(DEVICE).eval(), inputs["input_ids"][:1, :5].to(DEVICE)
    expected = generated(model, prompt, cache, disable_compile=True)
    model.forward = torch.compile(model.forward, backend="tfuse")
    with tfuse.record() as plans:
        torch.testing.assert_close(generated(model, prompt, cache, disable_compile=True), expected)
    assert 2 <= len(plans) <= 3
    assert not [op for plan in plans for op in plan.fallbacks]


@pytest.mark.long
def test_generate_replays_each_step_of_decoding(monkeypatch):
    from transformers import CompileConfig

    model, inputs = MODELS["llama"].build(False)
    model, prompts = model.to(DEVICE).eval(), inputs["input_ids"][:, None, :5].to(DEVICE)
    config = CompileConfig(fullgraph=True, backend="tfuse", mode="reduce-overhead")
    config._compile_all_devices = True
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    expected = [generated(model, prompt, "static", disable_compile=True) for prompt in prompts]
    with tfuse.record() as plans:
        actual = [generated(model, prompt, "static", compile_config=config) for prompt in prompts]
    torch.testing.assert_close(actual, expected)
    (plan,) = plans
    assert not plan.fallbacks
    # The prompt gives the first token, and a new cache takes up to two steps to warm up and record.
    assert DEVICE == "cpu" or len(replays) >= 2 * (NEW_TOKENS - 3)


@pytest.mark.long
def test_a_wrong_gradient_is_noticed():
    trial = Trial(MODELS["gpt2"], True, False, DEVICE, torch.float32)
    trial.module.transformer.ln_f.bias.register_hook(lambda gradient: gradient * 1.001)
    (complaint,) = trial.complaints(trial.module)
    assert complaint.startswith("the gradient of transformer.ln_f.bias errs")


@pytest.mark.long
def test_the_command_prints_a_line_for_each_mode(capfd):
    assert main(["^vit$"]) == 0
    assert re.findall(r"^vit +(\w+) +ok ", capfd.readouterr().out, re.MULTILINE) == ["training", "inference"]


def test_the_command_goes_on_after_a_failure(capfd):
    assert main(["resnet", "--timeout", "0.01", "--jobs", "1"]) == 1
    assert capfd.readouterr().out.count("FAILED it took over") == 2
