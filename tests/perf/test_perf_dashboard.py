"""The dashboard in headless Chromium, on a synthetic history."""

import itertools
import os
import shlex
import shutil
from urllib.parse import urlencode

import pytest
from harness import ROOT
from perf_support import header, result, write
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from perf import analysis, changes, history, suites
from perf.cli import main, parser
from perf.dashboard import browser, page
from perf.figures import GPU
from perf.records import Planning

MARKUP = "<b id=planted>x</b></script><a href='#'>&amp;"
VISITS = itertools.count()
VIEWS = ["overview", "workloads", "history", "compare", "sweeps", "cost"]


def run_id(number, **fields):
    return f"{header(number, **fields).name} on {header(number, **fields).environment}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Six runs. `stepped` slows at the fourth; in the last, `slipped` slows and swells, and `broken` goes wrong."""
    folder = tmp_path_factory.mktemp("history")
    for number in range(6):
        last = number == 5
        times = {"stepped": 130.0 if number >= 3 else 100.0, "slipped": 115.0 if last else 100.0, MARKUP: 100.0}
        times["broken"] = "wrong" if last else 100.0
        source = f"load()\n{'slow' if number >= 3 else 'fast'}()\n# {MARKUP}"
        results = [result(name, us, source=source, peak_bytes=10**8 * (1 + (us == 115))) for name, us in times.items()]
        results += [result(name, 80.0, "copy", bytes=10**8) for name in times]
        if number == 0:
            results += [result(name, 2 * (130 * 115 * 100) ** (1 / 3), "inductor", host_us=77.0) for name in times]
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
            results += [result("c", us, b, spread=0, family="cliff") for b, us in (("tfuse", 700), ("copy", 100))]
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
        # A new address, so that the page is drawn afresh.
        browser.visit(chromium, folder / "page.html", urlencode(state | {"visit": next(VISITS)}))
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


def test_cliffs_have_a_mean_of_their_own(visit, folder, capsys):
    shown = visit(run=run_id(0))
    assert "geometric mean of 4 workloads" in shown.text
    assert texts(shown.find_element(By.XPATH, "//section[starts-with(h2, 'Other')]"), "td")[-1].startswith("7.00")
    assert main(["show", header(0).name, "--history", str(folder), "--markdown"]) == 0
    headline, _, others = capsys.readouterr().out.partition("geometric mean:")[2].partition("Other suites")
    assert ("cliff" in headline, "7.00" in others) == (False, True)


def settle(chromium):
    chromium.execute_async_script("render().then(arguments[0])")
    return chromium.find_element(By.TAG_NAME, "main")


def test_the_first_screen_says_who_is_ahead_and_what_regressed(visit):
    shown = visit()
    assert texts(shown, "h1") == ["tfuse is ahead of Inductor on average. 2 workloads regressed."]
    assert texts(shown, ".figure")[0].startswith("2.0")
    attention = shown.find_element(By.XPATH, "//section[h2='Needs attention']")
    assert texts(attention, "td a") == ["broken", "slipped", "slipped"]
    assert "Peak memory 100.0 MB 200.0 MB +100.0% larger" in attention.text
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
        listed = set(zip(*(texts(shown, f"td:nth-child({column})") for column in (1, 2, 6)), strict=True))
        expected = [
            each for each in analysis.compare(runs[number], runs[-1]) if each.figure is GPU or each.verdict != "same"
        ]
        assert listed == {(each.workload, each.figure.title, each.verdict) for each in expected}


def test_another_device_borrows_nothing_and_compares_with_nothing(visit):
    other = run_id(1, device="NVIDIA H200")
    assert "No peer has been measured" in visit(run=other).text
    assert "only run on NVIDIA H200" in visit(view="compare", run=other).text
    assert texts(visit(view="history", run=other), "tbody a") == [header(1).name]


def test_a_sort_and_a_filter_outlast_back_another_run_and_a_link(visit, chromium):
    def listed():
        return [name for name in texts(settle(chromium), "td a") if name]

    shown = visit(view="workloads")
    title = shown.find_element(By.XPATH, "//th/button[.='tfuse µs']")
    title.click()
    assert listed() == [MARKUP, "slipped", "stepped", "broken"]
    shown.find_element(By.ID, "filter").send_keys("PPED")
    assert listed() == ["slipped", "stepped"]
    title.click()
    address = chromium.current_url
    shown.find_element(By.LINK_TEXT, "slipped").click()
    assert texts(settle(chromium), "h1") == ["slipped"]
    chromium.back()
    assert (listed(), chromium.current_url) == (["stepped", "slipped"], address)
    Select(chromium.find_element(By.NAME, "run")).select_by_value(run_id(5))
    assert listed() == ["stepped", "slipped"]
    chromium.find_element(By.LINK_TEXT, "Compare").click()
    assert listed() == ["slipped", "slipped", "stepped"]


@pytest.mark.long
def test_a_link_opens_with_its_sort_and_filter(visit, chromium):
    chromium.get("about:blank")
    shown = visit(**{"view": "compare", "filter": "gpu pped", "sort.compare": "-After"})
    assert [name for name in texts(shown, "td a") if name] == ["stepped", "slipped"]
    assert shown.find_element(By.ID, "filter").get_attribute("value") == "gpu pped"
    assert texts(shown, "[role=status]") == ["2 of 5 rows"]


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"run": "abc1234 on a T4"}, "no run abc1234 on a T4"),
        ({"view": "compare", "base": "abc1234"}, "no run abc1234"),
        ({"view": "compare", "base": run_id(1, device="NVIDIA H200")}, "from another device"),
        ({"view": "pie"}, "no view called pie"),
        ({"figure": "heat"}, "no figure called heat"),
    ],
)
@pytest.mark.sampled(3)
def test_a_link_to_what_the_page_lacks_says_so_and_shows_no_other_figures(visit, chromium, asked, reason):
    shown = visit(**asked)
    assert reason in shown.text
    assert not shown.find_elements(By.CSS_SELECTOR, "table, .figure")
    shown.find_element(By.LINK_TEXT, "Show what it has").click()
    assert settle(chromium).find_elements(By.TAG_NAME, "table")


@pytest.mark.long
def test_the_overview_of_an_older_run_says_so_and_leads_to_the_latest(visit, chromium):
    visit(view="history").find_element(By.CSS_SELECTOR, "td code").click()
    settle(chromium)
    chromium.find_element(By.LINK_TEXT, "Overview").click()
    assert f"older run: {header(3).name}, 2 runs before" in texts(settle(chromium), "#older")[0]
    chromium.find_element(By.PARTIAL_LINK_TEXT, "Go to the latest").click()
    shown = settle(chromium)
    assert (texts(shown, "#older"), header(5).name in shown.text) == ([], True)


def test_every_borrowed_figure_is_marked(visit):
    shown = visit(view="workload", workload="stepped")
    ours, theirs = (shown.find_element(By.XPATH, f"//tr[td[1]='{title}']") for title in ("tfuse", "Inductor"))
    assert texts(theirs, ".borrowed") == list(filter(None, texts(theirs, ".number")))
    assert "77.0" in texts(theirs, ".borrowed")
    assert not texts(ours, ".borrowed")
    assert f"Inductor from {header(0).name}" in shown.text


def press(chromium, *keys):
    for key in keys:
        ActionChains(chromium).send_keys(key).perform()
        settle(chromium)
    return chromium.switch_to.active_element


def test_a_picker_keeps_the_focus_from_key_to_key(visit, chromium):
    visit(view="compare")
    chromium.execute_script("document.getElementById('pick-Before').focus()")
    assert press(chromium, Keys.DOWN, Keys.DOWN).get_attribute("value") == run_id(2)
    assert texts(settle(chromium), "h2")[-1] == f"{header(2).name} → {header(5).name}"
    assert press(chromium, Keys.TAB, Keys.TAB, Keys.END).get_attribute("value") == "memory"
    assert "Peak memory, change" in settle(chromium).text


@pytest.mark.long
def test_a_picker_finds_a_name_by_several_letters(visit, chromium):
    visit(view="history", workload="broken")
    chromium.execute_script("document.getElementById('pick-Workload').focus()")
    for letter, moment in (("s", 2e9), ("l", 2e9 + 0.3)):  # typed quickly, however long the page takes to draw
        chromium.execute_cdp_cmd("Input.dispatchKeyEvent", {"type": "char", "text": letter, "timestamp": moment})
        settle(chromium)
    assert "workload=slipped" in chromium.current_url


@pytest.mark.long
def test_the_keyboard_reaches_a_sweeps_point(visit, chromium):
    visit(view="compare")
    chromium.execute_script("document.getElementById('tab-compare').focus()")
    assert press(chromium, Keys.TAB, Keys.ENTER).text == "Sweeps"
    for wanted in ("The points", "s127"):
        assert any(press(chromium, Keys.TAB).text == wanted for _ in range(8))
        press(chromium, Keys.ENTER)
    assert texts(settle(chromium), "h1") == ["s127"]
    assert chromium.switch_to.active_element.tag_name == "main"


@pytest.fixture
def phone(chromium):
    browser.resize(chromium, 390, 800)
    chromium.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})
    yield
    chromium.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
    browser.resize(chromium, browser.WIDTH, browser.HEIGHT)


CUT_OFF = """
const sticksOut = (each) => each.getBoundingClientRect().right > 390 || each.scrollWidth > each.clientWidth + 1;
const parts = [...document.querySelectorAll("html, nav a, td, th, select, #command")];
return parts.filter(sticksOut).map((each) => each.outerHTML);
"""


@pytest.mark.sampled(4)
@pytest.mark.usefixtures("phone")
@pytest.mark.parametrize("view", ["workload", *VIEWS])
def test_a_narrow_window_cuts_off_no_tab_and_no_number(visit, chromium, view):
    visit(view=view, workload="stepped")
    assert chromium.execute_script(CUT_OFF) == []


@pytest.mark.long
@pytest.mark.usefixtures("phone")
def test_a_swipe_on_a_chart_scrolls_the_page(visit, chromium):
    chart = visit(view="history").find_element(By.CLASS_NAME, "chart")
    ranges = "return [arguments[0].layout.xaxis.range, arguments[0].layout.yaxis.range]"
    before, top = chromium.execute_script(ranges, chart), chart.rect["y"] + 110
    for kind, step in [("touchStart", 0), *(("touchMove", n) for n in range(1, 9)), ("touchEnd", None)]:
        points = [] if step is None else [{"x": 200 + 4 * step, "y": top - 9 * step}]
        chromium.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert WebDriverWait(chromium, 20).until(lambda _: chromium.execute_script("return scrollY"))
    assert chromium.execute_script(ranges, chart) == before


def test_the_button_copies_the_command(visit, chromium):
    chromium.execute_cdp_cmd(
        "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
    )
    shown = visit(view="workload", workload="stepped")
    shown.find_element(By.ID, "copy").click()
    WebDriverWait(chromium, 20, 0.02).until(lambda _: texts(shown, "#copy") == ["Copied"])
    assert [chromium.execute_async_script("navigator.clipboard.readText().then(arguments[0])")] == texts(
        shown, "#command"
    )


@pytest.mark.long
def test_the_stored_history_draws_with_its_change_points_and_a_colour_for_each_family(chromium, tmp_path):
    stored = history.load([ROOT / "perf" / "history"], "H100")
    page.write(stored, tmp_path / "page.html")
    browser.visit(chromium, tmp_path / "page.html", urlencode({"view": "history"}))
    rows = (
        "return [...document.querySelectorAll('tr:has(code)')].map((r) => [0, 1, 2].map((n) => r.cells[n].innerText))"
    )
    shifts = changes.shifts(stored.series()[stored.runs[-1].header.environment])
    assert sorted(chromium.execute_script(rows)) == sorted([s.workload, s.figure.title, s.commits] for s in shifts)

    browser.visit(chromium, tmp_path / "page.html", urlencode({"view": "cost"}))
    marks = chromium.find_elements(By.CSS_SELECTOR, ".legendpoints path")
    assert len({mark.value_of_css_property("fill") for mark in marks}) == len(marks) > 10
    assert chromium.get_log("browser") == []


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
