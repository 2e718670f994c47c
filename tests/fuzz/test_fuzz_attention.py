"""Random programs that resemble attention, against eager. `fuzz_attention_run.py` checks many more."""

import random

from fuzz_attention import Attention
from fuzz_attention_check import AttentionCase, check_attention, random_attention_case, shrunk_attention

SEEDS = 81, 98, 120  # They are quick to plan.


def test_random_attention_matches_eager():
    used = {name for seed in SEEDS for name in check_attention(random_attention_case(random.Random(seed)))}
    assert {"dot", "bounded"} <= used, "these seeds no longer reach a loop that skips tiles"


def test_a_failure_shrinks_to_the_line_that_it_needs():
    case = random_attention_case(random.Random(SEEDS[-1]))
    least = shrunk_attention(case, lambda own: "masking" in own.program.lines)
    assert least == AttentionCase(Attention({"masking": case.program.lines["masking"]}))


def test_a_mask_holds_in_the_last_columns_where_its_index_is_negative():
    """On an H100, LLVM's vectors of these indices hid the keys from 96 on. See `runtime/triton_integers.py`."""
    lines = {
        "scores": "s = (q * 0.25) @ k.mT",
        "mask": "keep = j >= i + -33",
        "masking": "s = s.masked_fill(~keep, LOWEST)",
        "values": "o = (p.to(v.dtype) @ v).transpose(1, 2).flatten(2)",
        "result": "return o, s.float().logsumexp(-1)",
    }
    program = Attention(lines, lengths=((112, 101),), widths=(17, 12), heads=(1, 2), scale=30, seed=332)
    assert "dot" in check_attention(AttentionCase(program))
