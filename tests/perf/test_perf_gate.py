import json
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from perf_support import header, result, write

from perf import suites
from perf.cli import main
from perf.gate import baseline, planning
from perf.gate.baseline import Baseline, Figures
from perf.workload import Workload
from tfuse.sched import cost
from tfuse.sched.device import H100

FIGURES = Figures(launches=2, fallbacks=0, bytes=1000, predicted_us=100.0, spills=0, load_width=8, peak_bytes=500)
FILE = """
import torch, tfuse
from perf.workload import Workload
WORKLOADS = [Workload("scale", lambda x: {}, lambda: (torch.randn(4096, 4096),))]
"""


@pytest.mark.parametrize(
    ("moved", "worse"),
    [
        ({"bytes": 1010, "predicted_us": 99.0}, []),
        ({"launches": 3}, [True]),
        ({"launches": 1}, [False]),
        ({"fallbacks": 1}, [True]),
        ({"bytes": 1030}, [True]),
        ({"predicted_us": 90.0, "spills": 8}, [False, True]),
        ({"peak_bytes": 520}, [True]),
        ({"load_width": 4}, [True]),
        ({"load_width": 16}, [False]),
    ],
)
def test_which_changes_are_worse(moved, worse):
    assert [change.worse for change in baseline.changes(FIGURES, replace(FIGURES, **moved))] == worse


def test_a_baseline_without_peaks_judges_the_rest():
    assert baseline.changes(replace(FIGURES, peak_bytes=None), FIGURES) == []


def test_the_committed_baseline_covers_the_suite():
    assert baseline.read(baseline.DEFAULT).workloads.keys() == {e.name for e in suites.select(baseline.SUITES)}


@pytest.fixture
def gate(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the gate sets it, and this puts it back
    monkeypatch.setattr(planning, "CARDS", {name: planning.CARDS[name] for name in ("T4", "H100")})

    def call(expression, *args):
        path = tmp_path / f"version_{len(list(tmp_path.iterdir()))}.py"
        path.write_text(FILE.format(expression))
        code = main(["gate", *args, "--suite", str(path), "--baseline", str(tmp_path / "baseline.json"), "--jobs", "1"])
        return code, "".join(capsys.readouterr())

    return call


def test_a_suite_file_is_loaded_with_the_gpus_hidden(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (tmp_path / "asks.py").write_text("import os\nraise ValueError(repr(os.environ['CUDA_VISIBLE_DEVICES']))")
    assert main(["gate", "--suite", str(tmp_path / "asks.py"), "--baseline", str(tmp_path / "b.json"), "--update"]) == 2
    assert capsys.readouterr().err.split()[-1] == "''"


def test_a_lost_fusion_fails_the_gate_and_a_gain_passes(gate, tmp_path):
    fused, cut = "x * 2 + 1", "tfuse.cut(x * 2) + 1"
    assert gate(fused, "--update")[0] == 0
    figures = baseline.read(tmp_path / "baseline.json").workloads["scale"]
    assert (figures.launches, figures.bytes, figures.spills, figures.load_width) == (1, 2 * 4 * 4096**2, 0, 16)
    assert gate(fused)[0] == 0

    code, text = gate(cut)
    assert code == 1
    assert [line.split()[1] for line in text.splitlines() if "worse" in line] == ["launches", "bytes", "predicted_us"]
    gate(cut, "--update")
    code, text = gate(fused)
    assert (code, "better" in text) == (0, True)


def test_a_workload_that_is_new_or_cannot_be_planned_fails_and_no_figures_are_lost(gate, tmp_path):
    path = tmp_path / "baseline.json"
    baseline.write(path, Baseline(1, "2.11.0", "3.6.0", {"other": FIGURES}))
    code, text = gate("x * 2 + 1")
    assert (code, "not in the baseline" in text) == (1, True)
    assert gate("x.view(5)")[0] == gate("x.view(5)", "--update")[0] == 1
    assert baseline.read(path).workloads == {"other": FIGURES}
    assert gate("x * 2 + 1", "scale", "--update")[0] == 0
    assert list(baseline.read(path).workloads) == ["other", "scale"]


def test_a_kernel_that_overfills_another_cards_shared_memory_fails_the_gate(gate, monkeypatch):
    monkeypatch.setattr(cost, "_scratch", lambda *_: 0)
    monkeypatch.setattr(planning, "CARDS", {"Small": replace(H100, architecture=86, shared_bytes=100)})
    code, text = gate("x.t().contiguous()", "--update")
    assert code == 1
    assert re.search(r"for the Small \(sm_86\), .* shared bytes of 100", " ".join(text.split()))


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"format": 9}), json.dumps({"format": 1})])
def test_a_bad_baseline_is_named(gate, tmp_path, text):
    (tmp_path / "baseline.json").write_text(text)
    code, message = gate("x")
    assert (code, "baseline.json cannot be read" in message) == (2, True)


def test_the_plan_is_of_the_graph_that_cuda_gives():
    """On the CPU, group norm would keep a channels-last layout, and dropout would be a product with scaled draws."""
    images = torch.empty(2, 8, 4, 4).contiguous(memory_format=torch.channels_last)
    assert not F.group_norm(images, 2).is_contiguous()

    def fn(x):
        assert F.group_norm(x, 2).is_contiguous()
        return F.dropout(x.unflatten(1, (2, 4)), 0.1)

    workload = replace(suites.load("workloads")["bias_gelu"], fn=fn, inputs=lambda: (images.to("meta"),))
    (plan,) = planning.plans(workload)
    assert any("native_dropout" in op for segment in plan.segments for op in segment.ops)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("measured", "code", "verdict"),
    [({"launches": 2}, 0, "equal"), ({"launches": 3}, 1, "differs"), ({"us": "wrong"}, 1, "wrong")],
)
def test_launch_counts_are_held_against_a_run(tmp_path, capsys, measured, code, verdict):
    baseline.write(tmp_path / "baseline.json", Baseline(1, "2.11.0", "3.6.0", {"a": FIGURES}))
    path = write(tmp_path, header(), [result("a", **measured)])
    assert main(["gate", "--against", str(path), "--baseline", str(tmp_path / "baseline.json")]) == code
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.split()[:1] == ["a"]] == [verdict]


def test_training_with_nothing_to_train_cannot_be_planned():
    with pytest.raises(ValueError, match="no input requires a gradient"):
        planning.plans(Workload("still", torch.sin, lambda: (torch.randn(4),), train=True))
