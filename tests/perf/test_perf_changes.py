"""Change points and noise bands, on made-up series and on the stored history."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from harness import ROOT
from perf_support import header, result, write

from perf import analysis, changes, history
from perf.cli import main
from perf.figures import FIGURES
from perf.history import Run


def run(head, us=100.0, **fields):
    return Run(head, {("a", "tfuse"): result("a", us, spread=0, **fields)})


def steps(runs):
    return [(shift.commits, shift.before, shift.after) for shift in changes.shifts(runs)]


def commits(last, first):
    return f"{header(last).name}..{header(first).name}"


@pytest.mark.parametrize(
    ("levels", "indices"),
    [
        ([(100, 25)], []),
        ([(100, 1)], []),
        ([(100, 1), (50, 2)], [1]),
        ([(100, 12), (110, 9)], [12]),
        ([(100, 8), (130, 5), (90, 8)], [8, 13]),
        ([(100, 3), (240, 1), (130, 1), (110, 3)], [3, 4, 5]),
        ([(100, 10), (150, 1), (100, 10)], []),
        ([(100, 10), (150, 1)], []),
        ([(100, 10), (101, 10)], []),
    ],
)
def test_a_change_point_gives_what_the_runs_on_its_two_sides_measured(levels, indices):
    for seed in range(5):
        rng = random.Random(seed)
        times = [us * (1 + rng.gauss(0, 0.007)) for us, length in levels for _ in range(length)]
        expected = [(commits(n - 1, n), times[n - 1], times[n]) for n in indices]
        assert steps([run(header(n), us) for n, us in enumerate(times)]) == expected


def test_one_run_is_enough_if_its_kernels_changed():
    runs = [run(header(0)), run(header(1), 150.0, source="other"), run(header(2))]
    assert steps(runs[:2]) == [(commits(0, 1), 100, 150)]
    assert steps(runs) == [(commits(0, 1), 100, 150), (commits(1, 2), 150, 100)]


def test_a_commits_other_runs_neither_make_a_step_nor_hide_one():
    runs = [run(header(0)), run(header(0, "edited"), 50.0), run(header(1), 50.0), run(header(2), 50.0)]
    assert steps(runs) == [(commits(0, 1), 100, 50)]


def test_history_names_commits_across_runs_without_a_time_and_for_every_figure(tmp_path, capsys):
    for number, us in enumerate([100.0, 100.0, 100.0, "failed", 120.0, 120.0]):
        write(tmp_path, header(number), [result("a", us, peak_bytes=10**7 * (number > 0))])
        write(tmp_path, header(number, device="NVIDIA H200"), [result("a", 70.0)])
    assert main(["history", "--history", str(tmp_path)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert f"a GPU time {commits(2, 4)}" in text
    assert f"a Peak memory {commits(0, 1)} 0.0 MB 10.0 MB" in text
    assert text.count("No change points") == 1


@pytest.fixture(scope="module")
def stored():
    found = history.load([ROOT / "perf" / "history"])
    assert not found.problems
    return found


def test_every_stored_change_point_lies_between_neighbours_that_differ_as_it_says(stored):
    for series in stored.series().values():
        places = {each.header: n for n, each in enumerate(series)}
        for shift in changes.shifts(series):
            last, *between, first = series[places[shift.last] : places[shift.first] + 1]
            before, after = (each.results[shift.workload, "tfuse"] for each in (last, first))
            ends = shift.commits.split("..")
            assert ends[0] != ends[1]
            measured = [each for each in between if shift.figure.of(each.results.get((shift.workload, "tfuse")))]
            assert all(each.header.commit[:7] in ends for each in measured)
            assert (shift.figure.of(before).median, shift.figure.of(after).median) == (shift.before, shift.after)
            word = shift.figure.rise if shift.after > shift.before else shift.figure.fall
            assert analysis.verdict(before, after, shift.figure) == word


def test_the_known_steps_of_the_stored_history_are_found(stored):
    shifts = changes.shifts(stored.series()[stored.find("7c460cc").header.environment])
    found = {
        (each.workload, each.figure.name, each.commits): (round(each.before), round(each.after)) for each in shifts
    }
    assert found["softmax_few_rows", "gpu", "7c460cc..1f318f2"] == (320, 13)
    assert found["group_norm_nhwc_train", "gpu", "1f318f2..885a5cf"] == (262, 637)
    assert found["sum_rows.width_50257", "gpu", "885a5cf..cb891d5"] == (50, 55)
    assert found["bert", "memory", "1f318f2..1632a35"] == (17516, 6998)


def test_one_commit_measured_twice_differs_in_no_figure(stored):
    differences = analysis.compare(stored.find("1f318f2"), stored.find("1f318f2+again"))
    assert {each.figure for each in differences} == set(FIGURES)
    assert {each.verdict for each in differences} == {"same", "not measured"}


@pytest.mark.parametrize("figure", FIGURES[1:], ids=lambda figure: figure.name)
def test_an_unchanged_inductor_raises_few_alarms(stored, figure):
    runs = [stored.find(name) for name in ("1f318f2", "4b545ba", "4030626", "e4e81cb")]
    differences = [each for a, b in pairwise(runs) for each in analysis.compare(a, b, "inductor", [figure])]
    verdicts = [each.verdict for each in differences if each.ratio]
    assert len(verdicts) > 400
    assert verdicts.count("same") >= 0.98 * len(verdicts)


@pytest.mark.parametrize(("field", "factor", "least"), [("cold_compile_s", 5, 0), ("peak_bytes", 2, 3e6)])
def test_five_times_the_compile_time_and_twice_the_memory_are_caught_in_a_stored_run(stored, field, factor, least):
    before = stored.find("e4e81cb")
    chosen = {name: each for name, each in before.of("tfuse").items() if getattr(each, field) > least}
    worse = {(name, "tfuse"): replace(each, **{field: getattr(each, field) * factor}) for name, each in chosen.items()}
    differences = analysis.compare(before, Run(before.header, worse))
    assert {each.workload for each in differences if each.verdict in analysis.REGRESSIONS} == set(chosen)
