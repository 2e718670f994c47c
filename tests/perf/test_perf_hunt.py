"""The hunt for cliffs: cutting models into pieces, the file that holds them, and the ranking of its run."""

import random

import pytest
import torch
import torch.nn.functional as F
from perf_support import header, result, write
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import tfuse
from perf import suites
from perf.cli import main
from perf.hunt import collect, models, source, torch_graphs
from perf.measure.accuracy import Reference, observe
from perf.suites.inputs import integers, strided
from perf.workload import Step, tensors

aten = torch.ops.aten


def written(folder, sources):
    path = folder / "pieces.py"
    path.write_text(source.suite("Pieces.", collect.sample({"tiny": dict.fromkeys(sources, "Made up")}, 100, 0)))
    return list(suites.load(str(path)).values())


def cut(fn, *args):
    return list(collect.sources(make_fx(fn, tracing_mode="fake")(*args).graph, least_bytes=0))


def complaint(workload, fn):
    args = workload.arguments("cpu")
    return Reference(workload, "cpu", workload.fn).judge(observe(workload, args, *Step(fn, args, False)())).complaint


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(11, 8), nn.LayerNorm(8), nn.Linear(8, 11)

    def forward(self, tokens):
        x = self.norm(self.embed(tokens))[:, None]
        logits = self.head(F.gelu(F.scaled_dot_product_attention(x, x, x, is_causal=True)))
        return F.cross_entropy(logits.flatten(0, 2).float(), tokens.flatten())


@pytest.fixture(scope="module")
def tiny_pieces(tmp_path_factory):
    with torch.device("meta"):
        vision = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 1))
        images = torch.empty(3, 3, 7, 9, memory_format=torch.channels_last)
        seeing = models.Call("", vision, images, lambda run, x: run(x).sum())
        reading = models.Call("", Language(), torch.empty(3, 5, dtype=torch.int64), lambda run, x: run(x))
    modes = (seeing, True, False), (seeing, False, False), (reading, True, True)
    graphs = [graph for mode in modes for graph in torch_graphs.graphs(*mode)]
    assert len(graphs) == 5
    sources = [each for graph in graphs for each in collect.sources(graph, least_bytes=0)]
    return written(tmp_path_factory.mktemp("hunt"), sources)


def test_a_models_pieces_run_in_eager_with_its_strides(tiny_pieces):
    assert len(tiny_pieces) >= 10
    for workload in tiny_pieces:
        assert all(x.isfinite().all() for x in workload.fn(*workload.arguments("cpu"))), workload.name
    layouts = {(x.shape, x.stride(), x.dtype) for each in tiny_pieces for x in each.arguments("meta")}
    assert ((3, 4, 5, 7), (140, 1, 28, 4), torch.bfloat16) in layouts


@pytest.mark.sampled(4)
@pytest.mark.parametrize("part", range(4))
def test_a_models_pieces_match_under_tfuse_with_no_fallback(tiny_pieces, part):
    for workload in tiny_pieces[part::4]:
        with tfuse.record() as plans:
            assert not complaint(workload, torch.compile(workload.fn, backend="tfuse", fullgraph=True)), workload.name
        assert not {"fallback", "library"} & {segment.kind for plan in plans for segment in plan.segments}


def test_pieces_end_at_library_calls_and_equal_ones_are_drawn_once():
    def layers(x, weight):
        for _ in range(3):
            x = (x @ weight).t().sin().cos()
        return x

    found = cut(layers, torch.empty(4, 4), torch.empty(4, 4))
    assert (len(found), len(set(found))) == (3, 1)
    assert "mm" not in found[0].body


def test_unrelated_ops_are_pieces_of_their_own_and_what_is_read_later_is_returned(tmp_path):
    def fn(x, y):
        kept = x.sin()
        return y.tanh(), kept.cos() @ kept.t()

    pieces = written(tmp_path, cut(fn, torch.empty(2, 3), torch.empty(5)))
    assert sorted([x.shape for x in each.fn(*each.arguments("cpu"))] for each in pieces) == [[(2, 3)] * 2, [(5,)]]


def test_indices_are_in_range_and_roots_are_of_positive_numbers(tmp_path):
    def fn(table, index, variance):
        return F.embedding(index.t(), table) * (variance + 1e-5).rsqrt()

    (piece,) = written(tmp_path, cut(fn, torch.empty(7, 64), torch.empty(50, 4, dtype=torch.int64), torch.empty(64)))
    (index,) = [x for x in piece.arguments("cpu") if x.dtype == torch.int64]
    assert index.unique().tolist() == list(range(7))
    assert piece.fn(*piece.arguments("cpu"))[0].isfinite().all()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, index: x[index * 3],
        lambda x, index: x[x[0].long()],
        lambda x, index: (x - 1).log(),
        lambda x, index: x.index_put((index,), x.sin()),
        lambda x, index: aten.max_pool2d_with_indices_backward(
            x[None], x[None], [1, 1], [1, 1], [0, 0], [1, 1], False, index.expand(1, 4, 4)
        ),
    ],
)
def test_a_piece_with_no_valid_random_inputs_is_left_out(fn):
    assert not cut(fn, torch.empty(4, 4), torch.empty(4, dtype=torch.int64))


def test_a_router_is_kept():
    def route(logits):
        shares, experts = logits.exp().topk(2)
        return shares / shares.sum(-1, keepdim=True), experts

    assert len(cut(route, torch.empty(4, 8))) == 1


def test_strides_may_leave_gaps_or_be_zero():
    x = strided(integers(3, 4, 5, below=9), (100, 0, 2))()
    assert (x.shape, x.stride()) == ((3, 4, 5), (100, 0, 2))
    assert 0 <= x.min() < x.max() < 9


def test_skipping_a_pieces_inner_rounding_is_not_wrong(tmp_path):
    (piece,) = written(tmp_path, cut(lambda x: x.sin().bfloat16().float().sum(0), torch.empty(64, 64)))
    assert not complaint(piece, lambda x: x.sin().sum(0))
    assert complaint(piece, lambda x: x.sin().sum(0) * 1.02)


def test_the_sample_is_seeded_and_takes_from_each_model_in_turn():
    deep, shallow = ({source.Source("", f"{n}", ()): "" for n in numbers} for numbers in (range(50), range(49, 53)))
    first, again, other = (collect.sample({"a/Deep": deep, "b": shallow}, 8, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert [name for name, _, _ in first] == [
        *(f"{m}_{n}" for n in range(3) for m in ("a_deep", "b")),
        "a_deep_3",
        "a_deep_4",
    ]


@pytest.mark.parametrize("suite", ["cliffs", "stencils", "convolutions"])
def test_the_workloads_take_their_inputs(suite):
    for workload in suites.load(suite).values():
        assert tensors(workload.fn(*workload.arguments("meta")))[0].requires_grad == workload.train


def ranked(folder, capsys, times, *options):
    backends = "tfuse", "inductor", "copy"
    results = [
        result(name, us, b, spread=0) for name, own in times.items() for b, us in zip(backends, own, strict=False)
    ]
    code = main(["hunt", "rank", str(write(folder, header(), results)), *options])
    printed = capsys.readouterr()
    return code, printed.out + printed.err


def test_the_ranking_names_the_worst_and_sums_up(tmp_path, capsys):
    times = {"ahead": (10, 160, 1), "cliff": (200, 100, 100), "short": (2, 1.25, 1), "near": (105, 100, 100)}
    code, text = ranked(tmp_path, capsys, times, "--top", "1", "--markdown")
    assert code == 0
    assert "| ahead | 10.0 | 1.11 | 10.00 | 0.06 |" in text.partition("over the floor:")[2]
    assert "| cliff | 200.0 | 1.11 | 2.00 | 2.00 |" in text.partition("over Inductor's:")[2]
    assert f"{(16 / 2 / 1.6 / 1.05) ** 0.25:.2f} times Inductor's speed" in text
    assert "behind on 1 (25.0%), and at worst takes 2.00 times as long (cliff)" in text


@pytest.mark.parametrize(
    ("times", "code", "said"),
    [
        ({"a": ("wrong", 1, 1), "b": (1, 1, 1)}, 1, "On the 1 of 2 workloads"),
        ({"a": (1, "failed", 1)}, 0, "a (inductor) failed"),
        ({"a": (1,)}, 2, "both tfuse and inductor"),
    ],
)
def test_what_has_no_time_is_named(tmp_path, capsys, times, code, said):
    found, text = ranked(tmp_path, capsys, times)
    assert (found, said in text) == (code, True)


@pytest.mark.long
@pytest.mark.parametrize(("library", "name"), [("transformers", "CausalLM/llama"), ("timm", "timm/resnet18")])
def test_collecting_from_a_real_model(tmp_path, monkeypatch, library, name):
    pytest.importorskip(library)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    path = tmp_path / "pieces.py"
    assert main(["hunt", "collect", f"^{name}$", "--pieces", "5", "--jobs", "1", "--out", str(path)]) == 0
    assert [bool(each.fn(*each.arguments("meta"))) for each in suites.load(str(path)).values()] == [True] * 5
    assert any(models.call(name, random.Random(seed)).x.shape[-1] % 2 for seed in range(6))


@pytest.mark.long
@pytest.mark.parametrize("pattern", ["(", "no such model"])
def test_a_bad_pattern_of_models_is_refused(monkeypatch, capsys, pattern):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert main(["hunt", "collect", pattern]) == 2
    assert repr(pattern) in capsys.readouterr().err
