import math
from pathlib import Path

import pytest
import torch

from perf import suites
from perf.errors import UsageError
from perf.measure.accuracy import Reference, distance, observe
from perf.suites import functions
from perf.suites.inputs import arguments, data, leaf
from perf.workload import Step, Workload, least_bytes, tensors

EXAMPLES = Path(suites.__file__).parents[1] / "examples"


def moved(workload):
    args = workload.arguments("meta")
    gradients = [tensor for tensor in tensors(args) if tensor.requires_grad]
    assert bool(gradients) == workload.train
    return least_bytes(workload, args, tensors(workload.fn(*args)), gradients)


def test_the_suites_have_their_workloads():
    assert [len(suites.load(suite)) for suite in suites.SUITES] == [50, 11, 108, 6, 19, 9, 200, 96, 3, 8, 3, 20]
    assert len(suites.select(list(suites.SUITES))) == 533
    widths = {each.sweep[2] for each in suites.load("sweep").values() if each.sweep[1] == "width"}
    assert (min(widths), max(widths)) == (64, 262144)
    assert any(width % 2 for width in widths)


def test_every_workload_takes_its_inputs_and_the_copy_moves_the_least_bytes():
    found = {name: moved(each) for suite in ("workloads", "sweep") for name, each in suites.load(suite).items()}
    matrix, vector = 16384 * 4096 * 2, 4096 * 2
    assert found["bias_gelu"] == 2 * matrix + vector
    assert found["bias_gelu_train"] == 5 * matrix + 3 * vector
    assert found["qkv_rope_train"] == 4 * (2 * 8192 * 6144 * 2) + 2 * (8192 * 128 * 2)
    assert found["adamw_50_tensors"] == 7 * 4 * 67_735_296


def test_the_examples_load_and_the_planted_slowdown_is_a_tenth(tmp_path, monkeypatch):
    (tmp_path / "tfuse_perf").symlink_to(EXAMPLES.parent)  # as an editable install names it
    monkeypatch.syspath_prepend(tmp_path)
    (planted,) = suites.select(["workloads", str(EXAMPLES / "planted_slowdown.py")], "softmax_4096")
    assert moved(planted.load()) / moved(suites.load("workloads")["softmax_4096"]) == pytest.approx(1.1, abs=1e-3)
    assert moved(suites.load(str(EXAMPLES / "own_workloads.py"))["geglu_train"]) == 4 * 8192 * 8192 * 2


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "neither a file nor"),
        ("def broken(:", "SyntaxError"),
        ("x = 1", "must define WORKLOADS"),
        ("WORKLOADS = [print]", "must define WORKLOADS"),
        ("from perf.workload import Workload\nWORKLOADS = [Workload('a', abs, tuple)] * 2", "more than one"),
    ],
)
def test_a_bad_workload_file_is_named(tmp_path, text, complaint):
    path = tmp_path / "mine.py"
    if text:
        path.write_text(text)
    with pytest.raises(UsageError, match=f"mine.py.*{complaint}"):
        suites.select([str(path)])


@pytest.mark.parametrize(("pattern", "complaint"), [("(", "not a regular expression"), ("nothing", "no workload")])
def test_a_bad_pattern_is_refused(pattern, complaint):
    with pytest.raises(UsageError, match=complaint):
        suites.select(["workloads"], pattern)


def judge(workload, fn):
    args = workload.arguments("cpu")
    torch.manual_seed(7)
    outputs, gradients = Step(fn, args, workload.train)()
    exact = workload.replay(outputs, gradients) if workload.replay else workload.fn
    return Reference(workload, "cpu", exact).judge(observe(workload, args, outputs, gradients))


NORM = Workload("norm", functions.rms_norm, arguments(leaf(64, 256), leaf(256)), train=True)


def in_float32(x, weight):
    return functions.rms_norm(x.float(), weight.float()).bfloat16()


def test_more_precision_than_eagers_is_right():
    verdict = judge(NORM, in_float32)
    assert not verdict.complaint
    assert 0 < verdict.error < verdict.eager_error < 0.01


@pytest.mark.parametrize(
    ("fn", "complaint"),
    [
        (lambda x, w: in_float32(x, w) * 1.02, "output 0 errs"),
        (lambda x, w: in_float32(x, w.detach()), "gradient 1 errs"),
        (lambda x, w: in_float32(x, w).index_fill(0, torch.tensor(3), math.nan), "output 0 errs by inf"),
        (lambda x, w: in_float32(x, w).float(), "float32"),
        (lambda x, w: in_float32(x, w)[1:], "(63, 256)"),
        (lambda x, w: (in_float32(x, w), x.detach()), "output 1"),
    ],
)
def test_a_wrong_result_is_caught(fn, complaint):
    assert complaint in judge(NORM, fn).complaint


def test_updates_in_place_are_checked():
    workload = Workload("adamw", functions.adamw, lambda: tuple([torch.rand(50)] for _ in range(4)))
    assert not judge(workload, functions.adamw).complaint
    assert "argument 0" in judge(workload, lambda *lists: None).complaint


def test_a_cast_to_float_does_not_blunt_the_reference():
    workload = Workload("sum", functions.sum_of_squares, arguments(data(999, dtype=torch.float32)))
    assert 0 < judge(workload, workload.fn).eager_error < 1e-6


def test_dropout_is_checked_with_the_mask_that_it_drew():
    inputs = arguments(leaf(256, 256), leaf(256, 256), leaf(256), leaf(256))
    workload = Workload("d", functions.dropout_add_layer_norm, inputs, train=True, replay=functions.replay_dropout)
    verdict = judge(workload, workload.fn)
    assert not verdict.complaint
    assert verdict.error < 0.02

    def unscaled(x, residual, *affine):
        return functions.layer_norm(x * (torch.rand(x.shape) > 0.1) + residual, *affine)

    assert "errs" in judge(workload, unscaled).complaint
    with pytest.raises(ValueError, match=r"dropped 0\.00"):
        judge(workload, lambda x, residual, *affine: functions.layer_norm(x + residual, *affine))


def test_a_model_with_dropout_passes_and_one_with_wrong_gradients_does_not():
    def inputs():
        layers = torch.nn.Linear(64, 512), torch.nn.Dropout(0.1), torch.nn.Linear(512, 64)
        return torch.nn.Sequential(*layers).bfloat16(), data(512, 64)()

    def loss(model, x):
        return model(x).float().square().mean()

    workload = Workload("model", loss, inputs, train=True, model=True)
    assert not judge(workload, loss).complaint
    assert "norms" in judge(workload, lambda *args: 2 * (value := loss(*args)) - value.detach()).complaint


def test_distance_of_special_values():
    exact = torch.tensor([math.inf, math.nan, 3.0, 4.0])
    assert distance(exact.clone(), exact) == 0
    assert distance(torch.tensor([math.inf, math.nan, 3.0, 5.0]), exact) == pytest.approx(0.2)
    assert distance(torch.tensor([1.0, math.nan, 3.0, 4.0]), exact) == math.inf
    assert distance(torch.tensor([1, 2]), torch.tensor([1, 3])) == 0.5
    assert distance(torch.zeros(3), torch.zeros(3)) == 0
