import random

import pytest
from perf_support import header, result, write

from perf import analysis, noise
from perf.cli import main
from perf.history import Run


def noisy_run(seed, slow=None):
    """Fifty workloads whose samples scatter by 1%, around a level that drifts by 0.7% between runs."""
    rng = random.Random(seed)
    levels = {f"w{n}": 20.0 * (n + 1) * (1 + rng.gauss(0, 0.007)) for n in range(50)}
    results = [result(name, us * (1.1 if name == slow else 1), spread=0.01, rng=rng) for name, us in levels.items()]
    return Run(header(), {(each.workload, each.backend): each for each in results})


@pytest.mark.parametrize("seed", range(5))
def test_noise_raises_no_alarm_and_a_tenth_is_caught(seed):
    differences = analysis.compare(noisy_run(seed), noisy_run(seed + 100, slow="w7"))
    assert {each.workload: each.verdict for each in differences if each.verdict != "same"} == {"w7": "slower"}


def test_the_band_is_the_99_percent_interval_of_the_median_and_the_drift():
    # Of 25 samples, the 6th from either end bound the median with a confidence of 99.6%.
    assert noise.band([1000.0 + n for n in range(25)], tolerance=0) == noise.Band(1004.5, 1012, 1019.5)
    assert noise.band([100.0] * 5) == noise.Band(97.5, 100, 102.5)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ({"us": 100.0}, {"us": 80.0}, "faster"),
        ({"us": 100.0, "spread": 0.2}, {"us": 110.0, "spread": 0.2}, "same"),
        ({"us": 5.0}, {"us": 5.8}, "same"),
        ({"us": 100.0}, {"us": "wrong"}, "broke"),
        (None, {"us": "failed"}, "broke"),
        ({"us": "failed"}, {"us": "wrong"}, "still broken"),
        ({"us": "failed"}, {"us": 100.0}, "fixed"),
        (None, {"us": 100.0}, "new"),
        ({"us": 100.0}, None, "not measured"),
    ],
)
def test_verdicts(before, after, verdict):
    assert analysis.verdict(before and result("a", **before), after and result("a", **after)) == verdict


@pytest.fixture
def perf(tmp_path, capsys):
    write(tmp_path, header(0), [result("steady"), result("a|b"), result("steady", 50.0, "copy")])
    write(tmp_path, header(1), [result("steady"), result("a|b", 120.0, source="z", launches=2)])

    def call(*args):
        code = main([*args, "--history", str(tmp_path)])
        return code, "".join(capsys.readouterr())

    return call


def test_compare_exits_with_1_on_a_regression_and_says_why(perf):
    code, text = perf("compare", "previous", "latest")
    assert code == 1
    assert all(part in text for part in ("a|b", "+20.0%", "launches 1 -> 2", "kernels changed", "1 slower, 1 same"))
    assert "steady" not in text
    assert "steady" in perf("compare", "previous", "latest", "--all")[1]
    assert perf("compare", "latest", "previous")[0] == 0
    assert perf("compare", "previous", "latest", "--tolerance", "25")[0] == 0


def test_markdown_is_a_table(perf):
    rows = [line for line in perf("compare", "previous", "latest", "--markdown")[1].splitlines() if line[:1] == "|"]
    assert [row.replace(r"\|", "").count("|") for row in rows] == [8, 8, 8]


def test_show_gives_the_time_over_a_copys(perf):
    assert "| norm | 1 | 2.00 |" in perf("show", "previous", "--markdown")[1]


def test_runs_that_cannot_be_compared_are_refused(perf, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    other_device = write(elsewhere, header(2, device="NVIDIA H200"), [result("steady")])
    other_workloads = write(elsewhere, header(3), [result("other")])
    cases = {
        other_device: "different devices",
        other_workloads: "share no workload",
        elsewhere: "holds 2",
        "f00": "neither",
    }
    for name, complaint in cases.items():
        code, text = perf("compare", "latest", str(name))
        assert code == 2
        assert complaint in text


USUAL = {"host_us": 50.0, "cold_compile_s": 0.5, "warm_compile_s": 4.0, "peak_bytes": 10**8}


@pytest.mark.parametrize(
    ("moved", "row"),
    [
        ({"cold_compile_s": 2.5}, "Cold compile time 0.50 s 2.50 s +400.0% slower"),
        ({"warm_compile_s": 20.0}, "Warm compile time 4.00 s 20.00 s +400.0% slower"),
        ({"host_us": 110.0}, "Host time 50.0 us 110.0 us +120.0% slower"),
        ({"peak_bytes": 2 * 10**8}, "Peak memory 100.0 MB 200.0 MB +100.0% larger"),
        ({"host_us": 85.0, "cold_compile_s": 1.2, "warm_compile_s": 8.0, "peak_bytes": 102 * 10**6}, None),
        ({"host_us": None, "peak_bytes": 0}, None),
    ],
)
def test_compare_judges_the_other_figures(tmp_path, capsys, moved, row):
    write(tmp_path, header(0), [result("a", **USUAL)])
    write(tmp_path, header(1), [result("a", **USUAL | moved)])
    command = ["compare", "previous", "latest", "--history", str(tmp_path)]
    assert main(command) == bool(row)
    assert (row or "No regression") in " ".join(capsys.readouterr().out.split())
    assert main([*command, "--figures", "gpu"]) == 0


def test_a_workload_that_broke_is_a_regression_whichever_figures_are_judged(tmp_path):
    write(tmp_path, header(0), [result("a", **USUAL)])
    write(tmp_path, header(1), [result("a", "wrong")])
    assert main(["compare", "previous", "latest", "--figures", "memory", "--history", str(tmp_path)]) == 1


def test_an_unknown_figure_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "previous", "latest", "--figures", "gpu,speed"])
    assert "unknown figure 'speed'" in capsys.readouterr().err
