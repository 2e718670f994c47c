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
