"""Random programs that update views of inputs and of products in place, and read them before and after."""

import os
import random

import pytest
import torch
from harness import DEVICE, compare, rand

SEEDS = int(os.environ.get("TFUSE_TEST_SEEDS", "4"))
# Each takes 2 x 6 elements of a 6 x 6 tensor.
VIEWS = ["[1:3]", "[::3]", "[2:4]", ".t()[3:5]", ".view(3, 2, 6)[1]", "[1:][1:3]", ".view(-1)[3:15].view(2, 6)"]


@torch.library.custom_op("tests::halve_and_add", mutates_args=["total"])
def halve_and_add(total: torch.Tensor, x: torch.Tensor) -> None:
    total.mul_(0.5).add_(x)


def program(seed):
    pick = random.Random(seed).choice
    targets, values, lines = ["a", "b"], ["b[:2].sin()"], []
    for n in range(pick(range(3, 9))):
        whole, part, value = pick(targets), pick(targets) + pick(VIEWS), pick(values)
        updates = [
            f"{part}.copy_({value})",
            f"{part}.add_({value})",
            f"{whole}[rows] = {value}",
            f"{whole}.t().index_put_((rows,), {value}, accumulate=True)",
            f"{part}[:, rows] = {value}[:, :2]",
            f"halve_and_add({part}, {value})",
            f"halve_and_add({whole}, {value}[0])",
            f"{whole}.mul_(0.5)",
        ]
        reads = [f"{part}.clone()", f"{part} * 2", f"{part} @ {whole} / 4", f"{whole}[rows]", f"{part}.softmax(1)"]
        copies = [f"{whole}.clone()", f"{whole} @ {pick(targets)} / 4", f"{whole}.index_copy(0, rows, {value})"]
        lines += pick([[pick(updates)]] * 4 + [[f"{whole}.copy_({pick(copies)})"], []])
        names, made = pick([(values, reads)] * 2 + [(targets, copies)])
        lines.append(f"x{n} = {pick(made)}")
        names.append(f"x{n}")
    return "\n    ".join(["def fn(a, b, rows):", *lines, f"return {pick(values)} + {values[-1]}, {pick(targets)}"])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_matches_eager(seed):
    namespace = {"halve_and_add": halve_and_add}
    print(source := program(seed))
    exec(source, namespace)
    compiled = torch.compile(namespace["fn"], backend="tfuse", fullgraph=True)
    compare(compiled, namespace["fn"], rand(6, 6), rand(6, 6), torch.tensor([4, 1], device=DEVICE))
