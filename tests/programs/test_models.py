import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ROOT, assert_matches, compile_for_the_gpu

import tfuse


def loss_and_gradients(model, run, tokens):
    output = run(input_ids=tokens, labels=tokens, use_cache=False)
    loss = output.loss
    if model.dtype == torch.float64:  # transformers computes its loss in float32 whatever the model's dtype.
        loss = F.cross_entropy(output.logits[0, :-1], tokens[0, 1:])
    return [output.logits, loss, *torch.autograd.grad(loss, list(model.parameters()))]


def check_language_model(model, tokens):
    wide = copy.deepcopy(model).double()
    exact, eager = loss_and_gradients(wide, wide, tokens), loss_and_gradients(model, model, tokens)
    options = {} if tokens.is_cuda else {"products": "library"}  # The interpreter takes minutes over real weights.
    with tfuse.record() as plans:
        actual = loss_and_gradients(model, torch.compile(model, backend="tfuse", options=options), tokens)
    assert sum(plan.launches for plan in plans) > 0
    assert not [op for plan in plans for op in plan.fallbacks]
    for name, *results in zip(["logits", "loss", *dict(model.named_parameters())], actual, eager, exact, strict=True):
        assert_matches(*results, name)
    compile_for_the_gpu(plans)


@pytest.mark.long
@pytest.mark.pretrained
def test_pretrained_distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)("A compiler should never give a wrong number.", return_tensors="pt")
    check_language_model(AutoModelForCausalLM.from_pretrained(name).to(DEVICE).eval(), tokens.input_ids.to(DEVICE))


def test_the_demo(capsys):
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    screen = capsys.readouterr().out
    assert "% of the roofline" in screen
    assert "Nothing fuses across" not in screen


@pytest.mark.parametrize(("kind", "sizes"), [("gpt2", {}), ("qwen3", {"num_key_value_heads": 1})])
def test_a_decoder_with_no_cache_passes_no_mask_to_attention(kind, sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, **sizes)
    model, tokens = AutoModelForCausalLM.from_config(config).to(DEVICE).eval(), torch.ones(2, 24, device=DEVICE).long()
    with torch.no_grad():
        (plan,) = tfuse.explain(lambda: model.base_model(tokens, use_cache=False)[0], products="library").plans
    assert not any("where" in segment.ops for segment in plan.segments)
