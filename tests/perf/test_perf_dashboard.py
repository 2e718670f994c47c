"""The dashboard in headless Chromium, on a synthetic history."""

import os
import shlex
import shutil
from urllib.parse import urlencode

import pytest
from perf_support import header, result, write
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from perf import analysis, history, suites
from perf.cli import main, parser
from perf.dashboard import browser, page
from perf.records import Planning

MARKUP = "<b id=planted>x</b></script><a href='#'>&amp;"
VIEWS = ["overview", "workloads", "history", "compare", "sweeps", "cost"]


def run_id(number, **fields):
    return f"{header(number, **fields).name} on {header(number, **fields).environment}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Six runs. `stepped` slows at the fourth; in the last, `slipped` slows and `broken` goes wrong."""
    folder = tmp_path_factory.mktemp("history")
    for number in range(6):
        last = number == 5
        times = {"stepped": 130.0 if number >= 3 else 100.0, "slipped": 115.0 if last else 100.0, MARKUP: 100.0}
        times["broken"] = "wrong" if last else 100.0
        source = f"load()\n{'slow' if number >= 3 else 'fast'}()\n# {MARKUP}"
        results = [result(name, us, source=source) for name, us in times.items()]
        results += [result(name, 80.0, "copy", bytes=10**8) for name in times]
        if number == 0:
            results += [result(name, 2 * (130 * 115 * 100) ** (1 / 3), "inductor") for name in times]
            for backend in ("tfuse", "copy"):
                results += [
                    result(f"s{n}", 90.0, backend, sweep=(MARKUP, "width", n), family="sweep") for n in (64, 127)
                ]
            for backend, scale in (("tfuse", 1), ("inductor", 2)):
                results += [result("gpt2", 5e4, backend, family="model", cold_compile_s=20.0 * scale)]
                results += [result("tiny", 5.0, backend, family="host", host_us=21.0 * scale)]
            layer = {"suite": "products", "family": "layer"}
            results += [result("mlp", 300.0, "tfuse-auto", spread=0, **layer), result("mlp", 9000.0, **layer)]
            results += [result("mlp", 20.0, "copy", flops_us=200.0, **layer)]
            results += [result("llama", us, b, spread=0, family="decoder") for b, us in (("tfuse", 125), ("copy", 100))]
            results += [Planning("layers", 4, 2.0, 10**7, 9), Planning("layers", 40, 18.0, 7 * 10**7, 90)]
        write(folder, header(number, subject=MARKUP), results)
    write(folder, header(1, device="NVIDIA H200"), [result("stepped", 60.0)])
    (folder / "damaged.jsonl").write_text("{")
    assert main(["dashboard", "--history", str(folder), "--out", str(folder / "page.html")]) == 0
    return folder


@pytest.fixture(scope="module")
def chromium():
    if not (shutil.which("chromium") and shutil.which("chromedriver")) and not os.environ.get("CI"):
        pytest.skip("chromium and chromedriver are not installed")
    with browser.chromium() as opened:
        opened.set_network_conditions(offline=True, latency=0, throughput=0)
        yield opened


@pytest.fixture
def visit(chromium, folder):
    def go(**state):
        browser.visit(chromium, folder / "page.html", urlencode(state))
        return chromium.find_element(By.TAG_NAME, "main")

    yield go
    assert chromium.get_log("browser") == []


def texts(element, selector):
    return [found.text for found in element.find_elements(By.CSS_SELECTOR, selector)]


def test_the_overview_sets_models_host_time_and_planning_beside_their_yardsticks(visit):
    text = visit().text
    for expected in ("20.0 (0.50×)", "tiny 21.0 42.0", "18.0 (9.00×)", "70 (7.00×)"):  # noqa: RUF001
        assert expected in text


def test_products_stand_against_their_floor_and_stay_out_of_the_headline(visit):
    shown = visit(run=run_id(0))
    assert "geometric mean of 4 workloads" in shown.text
    assert "llama 80%" in shown.text
    assert texts(shown.find_element(By.XPATH, "//section[starts-with(h2, 'Products')]"), "td")[-1].startswith("1.50")
    assert "200.0 µs of flops" in visit(view="workload", workload="mlp", run=run_id(0)).text


def settle(chromium):
    chromium.execute_async_script("render().then(arguments[0])")
    return chromium.find_element(By.TAG_NAME, "main")


def test_the_first_screen_says_who_is_ahead_and_what_regressed(visit):
    shown = visit()
    assert texts(shown, "h1") == ["tfuse is ahead of Inductor on average. 2 workloads regressed."]
    assert texts(shown, ".figure")[0].startswith("2.0")
    attention = shown.find_element(By.XPATH, "//section[h2='Needs attention']")
    assert texts(attention, "td a") == ["broken", "slipped"]
    assert attention.rect["y"] + attention.rect["height"] < browser.HEIGHT
    assert "damaged.jsonl" in texts(shown, ".warning")[0]
    assert "gpt2" in shown.text
    assert "Nothing regressed" in visit(run=run_id(2)).text


@pytest.mark.sampled(3)
@pytest.mark.parametrize("view", [*VIEWS, "workload"])
def test_every_view_draws_and_names_stay_text(visit, chromium, view):
    shown = visit(view=view, workload=MARKUP)
    charts = shown.find_elements(By.CLASS_NAME, "chart")
    assert charts
    assert all(chart.find_elements(By.CSS_SELECTOR, ".point") for chart in charts)
    assert MARKUP in shown.text
    assert not chromium.find_elements(By.CSS_SELECTOR, "#planted, svg a")
    assert "NaN" not in shown.text
    assert "undefined" not in shown.text


def test_history_shows_a_change_point_that_leads_to_the_change_in_the_kernel(visit, chromium):
    shown = visit(view="history")
    assert texts(shown, "td code") == [f"{header(2).name}..{header(3).name}"]
    assert "+30.0%" in texts(shown, ".shape-label-text")
    assert shown.find_elements(By.CSS_SELECTOR, ".js-fill")
    shown.find_element(By.LINK_TEXT, "stepped").click()
    shown = settle(chromium)
    assert (texts(shown, ".removed"), texts(shown, ".added")) == (["- fast()"], ["+ slow()"])
    assert texts(shown, ".source") == [f"load()\nslow()\n# {MARKUP}"]
    assert f"git checkout {header(3).commit}" in texts(shown, "#command")[0]


def test_any_two_runs_compare_as_on_the_command_line(visit, chromium, folder):
    runs = history.load([folder], "H100").runs
    shown = visit(view="compare")
    for number in (0, 3):
        Select(shown.find_element(By.NAME, "base")).select_by_value(run_id(number))
        shown = settle(chromium)
        verdicts = dict(zip(texts(shown, "td:nth-child(1)"), texts(shown, "td:nth-child(5)"), strict=True))
        assert verdicts == {each.workload: each.verdict for each in analysis.compare(runs[number], runs[-1])}


def test_another_device_borrows_nothing_and_compares_with_nothing(visit):
    other = run_id(1, device="NVIDIA H200")
    assert "No peer has been measured" in visit(run=other).text
    assert "only run on NVIDIA H200" in visit(view="compare", run=other, base=run_id(0)).text
    assert texts(visit(view="history", run=other), "tbody a") == [header(1).name]


def test_the_table_sorts_and_filters(visit):
    shown = visit(view="workloads")
    shown.find_element(By.XPATH, "//th/button[.='tfuse']").click()
    assert texts(shown, "td a") == [MARKUP, "slipped", "stepped", "broken"]
    shown.find_element(By.TAG_NAME, "input").send_keys("slip")
    assert [name for name in texts(shown, "td a") if name] == ["slipped"]


def test_an_empty_history_says_how_to_fill_it(chromium, tmp_path):
    page.write(history.load([tmp_path]), tmp_path / "page.html")
    browser.visit(chromium, tmp_path / "page.html")
    assert "python -m perf run" in chromium.find_element(By.TAG_NAME, "main").text


@pytest.mark.usefixtures("chromium")
def test_the_screenshot_is_a_png(folder, tmp_path):
    files = ["--out", str(tmp_path / "page.html"), "--screenshot", str(tmp_path / "page.png")]
    assert main(["dashboard", "--history", str(folder), *files]) == 0
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "suite"), [("layer_norm", "workloads"), ("softmax.width_64", "sweep")])
def test_the_command_that_reproduces_a_workload_selects_it_alone(name, suite):
    options = parser().parse_args(shlex.split(page.reproduction(result(name, suite=suite)))[3:])
    assert suites.select(options.suite, options.pattern) == [suites.Entry(suite, name)]
