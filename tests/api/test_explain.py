import re
import sys
from xml.etree import ElementTree

import pytest
import torch
from harness import DEVICE, meta, needs_dot
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import tfuse


def block(x, w):
    h = tfuse.cut(x.exp()).softmax(-1)  # "quoted" <b> & \N
    return (h @ w).median(-1).values * 2


@pytest.fixture(scope="module")
def explanation():
    return tfuse.explain(tfuse.fuse(block, products="library"), meta(16384, 4096), meta(4096, 64))


def test_the_listing_has_lines_schedules_figures_and_reasons(explanation):
    text, segments = explanation.listing(), explanation.plans[0].segments
    assert [segment.kind for segment in segments] == ["pointwise", "normalization", "library", "fallback", "pointwise"]
    assert all(segment.reason in text and repr(segment.schedule or "").strip("'") in text for segment in segments)
    assert "tfuse.cut forces it" in text
    assert "no lowering for aten.median.dim" in text
    assert re.search(r"test_explain.py:\d+   h = tfuse.cut", text)
    size, time, share = map(
        float, re.search(r"([\d.]+) MB; predicted ([\d.]+) us, (\d+)% of the roofline", text).groups()
    )
    assert size == pytest.approx(2 * 16384 * 4096 * 2 / 1e6, rel=0.01)
    assert time == pytest.approx(segments[0].predicted_seconds * 1e6, abs=0.1)
    assert share == pytest.approx(100 * size / segments[0]._device.bandwidth * 1e12 / time, abs=1)


def test_a_fused_function_is_explained_at_the_sizes_that_are_given():
    fused = tfuse.fuse(torch.exp)
    sizes = [tfuse.explain(fused, meta(n)).plans[0].segments[0].bytes for n in (1 << 20, 1 << 26)]
    assert sizes == pytest.approx([4 << 20, 4 << 26], rel=0.01)


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(4), lambda: spectral_norm(nn.Linear(4, 4))])
def test_explaining_leaves_a_modules_buffers_as_they_are(make):
    x, module = torch.randn(5, 4, device=DEVICE) + 10, make().to(DEVICE)
    tfuse.explain(nn.GRU(4, 4, device=DEVICE), x)  # Dynamo gives up on this one.
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    assert len(tfuse.explain(module, x).plans) == 2
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@needs_dot
def test_the_picture_has_a_box_of_its_own_colour_for_each_segment(explanation, tmp_path):
    explanation.save(tmp_path / "plan.svg")
    groups = ElementTree.parse(tmp_path / "plan.svg").findall(".//{*}g")

    def texts(kind):
        return [" ".join(text.text for text in g.findall(".//{*}text")) for g in groups if g.get("class") == kind]

    fills = [g.find(".//{*}path").get("fill") for g in groups[2:] if g.get("class") == "cluster"]
    assert len(set(fills)) == len(fills) == 5
    assert "tfuse.cut forces it" in " ".join(" ".join(texts("node")).split())
    assert {"cut_0", "mm.product_0", "median", "mul_0"} <= set(texts("node"))
    assert [text.strip() for text in texts("edge")].count("bfloat16[16384, 4096]") == 2
    explanation.save(tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(tfuse.ArgumentError, match=r"end the name in \.svg, \.png or \.pdf"):
        explanation.save(tmp_path / "plan.txt")


def test_a_reason_tells_what_is_saved_from_what_is_returned():
    forward, _ = tfuse.explain(lambda x: x / x.sum(1, keepdim=True), meta(64, 4096, grad=True)).plans
    assert "div_0 because it is an output" in str(forward)
    assert "because backward needs it" in str(forward)


@needs_dot
def test_a_notebook_gets_the_picture_and_the_text(explanation):
    forms = explanation._repr_mimebundle_()
    assert forms["text/plain"] == str(explanation)
    assert forms["text/html"].startswith("<svg")
    assert "&lt;b&gt;" in forms["text/html"]
    assert "<b>" not in forms["text/html"]


@pytest.mark.parametrize("missing", ["package", "program"])
def test_without_graphviz(missing, explanation, monkeypatch, tmp_path):
    if missing == "package":
        monkeypatch.setitem(sys.modules, "graphviz", None)
    else:
        monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tfuse.ExportError, match="pip install graphviz"):
        explanation.save(tmp_path / "plan.svg")
    assert not (tmp_path / "plan.svg").exists()
    assert list(explanation._repr_mimebundle_()) == ["text/plain"]


@pytest.mark.skipif(DEVICE == "cuda", reason="needs a machine with no GPU")
def test_only_a_gpu_measures(explanation):
    with pytest.raises(tfuse.ArgumentError, match="only a GPU can time kernels"):
        explanation.measured()


@pytest.mark.parametrize("entry", [tfuse.fuse, lambda fn: fn], ids=["fused", "plain"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.to(x.device, torch.float64) * x,
        lambda x: x.to(device=x.device.type).float() * x,
        lambda x: x.to("meta") * x,
        lambda x: torch.arange(64, device=x.device.type) * x,
    ],
)
def test_a_function_may_name_the_device_of_meta_tensors(fn, entry):
    (plan,) = tfuse.explain(entry(fn), meta(8, 64)).plans
    assert (plan.device.type, plan.launches, plan.fallbacks) == (DEVICE, 1, ())


def test_the_kernels_that_are_timed_are_those_that_run():
    def fn(a, b):
        return a.sum(0), b.sum(0), a + 1

    for segment in tfuse.explain(fn, meta(65536, 512), meta(32768, 256)).plans[0].segments:
        timed, real = segment._apart(), segment._launcher.kernels
        assert [made.name.rpartition("_")[2] for made in timed] == [made.name.rpartition("_")[2] for made in real]
        assert len({key for made in timed for key in made.tensors}) == len(
            {key for made in real for key in made.tensors}
        )
