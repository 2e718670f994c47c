"""The tests bite: each fault here, planted in a copy of tfuse, makes the test that is named with it fail."""

import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
from harness import ROOT, environment


class Plant(NamedTuple):
    file: str
    right: str
    wrong: str
    test: str


PROGRAMS = "fuzz/test_fuzz_programs.py::test_a_random_program_gives_eagers_numbers"
REWRITES, ALGEBRA = "fuzz/test_fuzz_rewrites.py::", "fuzz/test_index_algebra.py::"
PLANTS = {
    "a load loses its mask": Plant(
        "sched/tiles.py", 'value.op in ("load", "checked")', 'value.op == "checked"', PROGRAMS
    ),
    "a store loses its mask": Plant("sched/tiles.py", "self.mask(value.over) | self.first", "self.first", PROGRAMS),
    "padded lanes join a fold": Plant(
        "sched/tiles.py", "values.select(mask, value, identity(op, value.dtype))", "value", PROGRAMS
    ),
    "a wrong identity": Plant(
        "sched/monoids.py",
        "else torch.iinfo(dtype).min",
        "else 0",
        REWRITES + "test_an_identity_leaves_every_integer_and_bool_alone",
    ),
    "the last of equals wins": Plant(
        "sched/monoids.py",
        'best, apply("minimum", position(a',
        'best, apply("maximum", position(a',
        REWRITES + "test_a_monoid_gives_one_result_however_it_is_bracketed",
    ),
    "unswitching forgets the run-ahead": Plant(
        "sched/nest.py",
        "conjunction(conditions.values()), frozenset(conditions)",
        "conjunction(c for g, c in conditions.items() if any(g in v.guards for v, _ in block.walk())), {*conditions}",
        "programs/test_founding.py::test_no_prefetch_leaves_the_tensor",
    ),
    "a mod counts as monotonic": Plant(
        "sched/nest.py",
        "Index(constant=ends[upwards])",
        "term.substitute(lambda a: Index(constant=(a.extent - 1) * upwards))",
        ALGEBRA + "test_substitution_and_the_bounds_that_unswitching_uses",
    ),
    "32-bit offsets": Plant(
        "triton_gen/kernel.py",
        "any(map(_needs_64_bits, nests))",
        "False",
        "planning/test_limits.py::test_offsets_beyond_32_bits",
    ),
    "every program stores what one should": Plant(
        "sched/tiles.py", "self.mask(value.over) | self.first_program(over)", "self.mask(value.over)", PROGRAMS
    ),
    "no barrier before an input is overwritten": Plant(
        "triton_gen/body.py", 'self.writer.line("tl.debug_barrier()")', "pass", PROGRAMS
    ),
    "an input is overwritten while it is read elsewhere": Plant(
        "sched/domain.py",
        " or load.index != store.index",
        "",
        "frontend/importing/test_mutation.py::test_matches_eager",
    ),
    "a scan drops its carry": Plant("triton_gen/body.py", "if value.over == over:", "if True:", PROGRAMS),
    "an index is followed unchecked": Plant(
        "triton_gen/body.py",
        "if value.guards != NEVER:",
        "if False:",
        "api/test_bad_input.py::test_an_index_raises_just_where_eager_does",
    ),
    "a remainder is dropped too early": Plant(
        "graph/index.py",
        "if rest.below(divisor):",
        "if rest.below(divisor + 1):",
        ALGEBRA + "test_arithmetic_keeps_values_and_bounds",
    ),
    "a window is one too long": Plant(
        "graph/coordinates.py",
        'guard(index, "<", length)',
        'guard(index, "<", length + 1)',
        ALGEBRA + "test_a_window_finds_each_element_of_its_piece",
    ),
    "a one-hot is hit out of range": Plant(
        "sched/sums.py", 'values.apply("lt", k,', 'values.apply("le", k,', REWRITES + "test_the_sum_of_a_one_hot"
    ),
    "a peeled edge does not wrap around": Plant(
        "sched/peeling.py",
        "+ body.extent).divmod(axis.extent)[1]",
        "+ body.extent)",
        REWRITES + "test_a_peeled_domain_stores_the_same_once",
    ),
    "a sum is taken to need no rounding": Plant(
        "sched/values.py",
        '("abs", "neg", "maximum"',
        '("add", "abs", "neg", "maximum"',
        REWRITES + "test_a_rounding_is_skipped_only_where_it_changes_nothing",
    ),
    "the two zeros are one constant": Plant(
        "graph/node.py",
        "repr(self.attr) if isinstance(self.attr, float) else self.attr",
        "self.attr",
        REWRITES + "test_only_subexpressions_that_are_equal_are_shared",
    ),
}


@pytest.mark.parametrize("plant", PLANTS.values(), ids=list(PLANTS))
def test_a_plant_still_applies(plant):
    assert (ROOT / "tfuse" / plant.file).read_text().count(plant.right) == 1


@pytest.mark.long
@pytest.mark.parametrize("plant", PLANTS.values(), ids=list(PLANTS))
def test_a_planted_fault_is_caught(plant, tmp_path):
    for name in ("tfuse", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    path = tmp_path / "tfuse" / plant.file
    assert path.read_text().count(plant.right) == 1
    compile(planted := path.read_text().replace(plant.right, plant.wrong), path, "exec")
    path.write_text(planted)
    command = [sys.executable, "-m", "pytest", "--quiet", "--exitfirst", "--tb=line", f"tests/{plant.test}"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
    assert "1 failed" in done.stdout
