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
        op for plan in plans for op in plan.fallbacks if not op.startswith(ROUTING if name == "mixtral" else ())
    ]


@pytest.mark.parametrize("name", cases())
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
def test_compiled_whole(name, training):
    check_model(name, training, lambda module: torch.compile(module, backend="tfuse"))


@pytest.mark.parametrize("name", cases("llama"))
def test_compiled_block_by_block(name):
    def each_block(module):
        for block in MODELS[name].blocks_of(module):
            block.compile(backend="tfuse")
        return module

    check_model(name, True, each_block)


@pytest.mark.long
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_generate(name, cache):
    model, inputs = MODELS[name].build(False)
    model, prompt = model.to(DEVICE).eval(), inputs["input_ids"][:1, :5].to(DEVICE)

    def generated():
        settings = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False, "disable_compile": True}
        wanted = {"return_dict_in_generate": True, "output_logits": True}
        result = model.generate(prompt, cache_implementation=cache, **settings, **wanted)
        return result.sequences, result.logits

    expected = generated()
    model.forward = torch.compile(model.forward, backend="tfuse")
    with tfuse.record() as plans:
        torch.testing.assert_close(generated(), expected)
    assert 2 <= len(plans) <= 3
    assert not [op for plan in plans for op in plan.fallbacks]


def test_a_wrong_gradient_is_noticed():
    trial = Trial(MODELS["vit"], True, False, DEVICE, torch.float32)
    trial.module.norm.bias.register_hook(lambda gradient: gradient * 1.001)
    (complaint,) = trial.complaints(trial.module)
    assert complaint.startswith("the gradient of norm.bias errs")


@pytest.mark.long
def test_the_command_prints_a_line_for_each_mode(capfd):
    assert main(["^vit$"]) == 0
    assert re.findall(r"^vit +(\w+) +ok ", capfd.readouterr().out, re.MULTILINE) == ["training", "inference"]


def test_the_command_goes_on_after_a_failure(capfd):
    assert main(["resnet", "--timeout", "0.01", "--jobs", "1"]) == 1
    assert capfd.readouterr().out.count("FAILED it took over") == 2
