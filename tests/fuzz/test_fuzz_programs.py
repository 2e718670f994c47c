"""Random programs against eager. `fuzz_run.py` checks many more."""

import random
import subprocess
import sys

import pytest
from fuzz_check import DEVICES, Case, check, random_case, random_product_case, shrunk, uses
from fuzz_large import check_kernels, random_large_case, random_large_product_case
from fuzz_programs import Program, Tensor, random_program
from fuzz_settings import for_all
from harness import environment
from hypothesis import note
from hypothesis import strategies as st

PRIMITIVES = "input constant iota map reshape permute expand slice pad cat gather scatter fold part scan cut write call"


def random_seeds():
    """Hypothesis picks the seeds and no more: its own examples of a long program are mostly variations of a few."""
    return st.integers(0, 1 << 32).map(random.Random)


def check_or_shrink(case, also_compile):
    def fails(smaller):
        try:
            check(smaller, also_compile)
        except Exception:
            return True
        return False

    if fails(case):
        note(repr(case := shrunk(case, fails)))
        check(case, also_compile)
        pytest.fail(f"{case} fails only now and then")


@for_all(random_seeds(), quick=40, long=1000, shrink=False)
def test_a_random_program_gives_eagers_numbers(rng):
    check_or_shrink(random_case(rng), also_compile=rng.random() < 0.15)


@pytest.mark.long
@for_all(random_seeds(), quick=12, long=100, shrink=False)
def test_the_cuts_and_schedules_of_one_program_all_agree(rng):
    program = random_program(rng, grad=rng.random() < 0.3)
    for device in DEVICES:
        check_or_shrink(Case(program, device=device), also_compile=False)
        check_or_shrink(Case(program, "static", device, rng.randrange(1000), rng.randrange(1000)), also_compile=False)


@pytest.mark.long
@for_all(random_seeds(), quick=20, long=300, shrink=False)
def test_a_random_program_compiles_at_large_sizes(rng):
    note(repr(case := random_large_case(rng)))
    assert check_kernels(case) is not None


@for_all(random_seeds(), quick=4, long=200, shrink=False)
def test_a_random_program_with_products_gives_eagers_numbers(rng):
    check_or_shrink(random_product_case(rng), also_compile=rng.random() < 0.1)


@pytest.mark.long
@for_all(random_seeds(), quick=3, long=20, shrink=False)
def test_a_random_program_with_products_compiles_at_large_sizes(rng):
    note(repr(case := random_large_product_case(rng)))
    assert check_kernels(case) is not None


@pytest.mark.long
def test_the_programs_with_products_reach_tensor_cores_and_the_copy_engine():
    runs = [check(random_product_case(random.Random(seed))) for seed in range(30)]
    used = [name for plans in runs for name in uses(plans)]
    assert used.count("dot") > len(runs) / 2
    assert "descriptor" in used
    schedules = [own for plans in runs for plan in plans for segment in plan.segments for own in segment.schedules]
    for step in ("'unroll'", ".unswitch(", "explicit=True", "stores=False", ".persist(", "flatten=True"):
        assert any(step in repr(schedule) for schedule in schedules if schedule.dots), step


def test_a_large_case_compiles_forward_and_backward_for_its_own_sizes():
    program = Program((Tensor("ij", grad=True),), ("v0 = x0.softmax(1)",), ("v0",), ((2, 3, 1),))
    forward, backward = check_kernels(Case(program, "compile", large=(2**20, 4096, 1)))
    assert forward.segments[0].bytes >= 2 * 4 * 2**32
    assert backward.launches == 1


@pytest.mark.long
def test_the_programs_reach_every_primitive_and_every_role():
    plans = [plan for seed in range(30) for plan in check(random_case(random.Random(seed)))]
    schedules = [schedule for plan in plans for segment in plan.segments for schedule in segment.schedules]
    assert {node.op for plan in plans for node in plan._program.graph.nodes} >= set(PRIMITIVES.split())
    for step in ("'grid'", "'loop'", "'unroll'", "'lane'", ".merge(", ".peel(", ".unswitch(", "explicit=True"):
        assert any(step in repr(schedule) for schedule in schedules), step


def test_a_failure_shrinks_to_what_it_needs():
    lines = "v0 = x0 + 1", "v1 = x0.sum(0)", "v2 = v1 * v0"
    case = Case(Program((Tensor("ij", "float16", gap=3),), lines, ("v2",), ((2, 3, 1),)), device="tiny")
    expected = Case(Program((Tensor("ij"),), lines[1:2], ("v1",), ((2, 3, 1),)))
    assert shrunk(case, lambda smaller: lines[1] in smaller.program.lines) == expected


@pytest.mark.long
def test_shards_of_a_run_add_up_and_a_second_run_resumes(tmp_path):
    def run(*options):
        command = [sys.executable, "-m", "fuzz_run", tmp_path, "--programs=6", *options]
        return subprocess.run(command, env=environment(), check=True, capture_output=True, text=True).stdout

    assert run("--shard=2/2").startswith("3 programs: 3 passed")
    assert run().startswith("6 programs: 6 passed")
    assert (tmp_path / "1-of-1.jsonl").read_text().count("passed") == 3
