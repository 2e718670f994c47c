"""`autotune` times the forms of a product whose prices are close. A stand-in decides here which is the faster."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, check_fused, ids, meta, rand

import tfuse
from tfuse.planning import steering, tuning
from tfuse.planning.stopwatch import Stopwatch
from tfuse.segment import rivals


class Referee:
    """Takes the place of the GPU's timings. A way is slow if it has the `slow` form."""

    def __init__(self, monkeypatch):
        self.slow, self.contests, self._monkeypatch = "library", 0, monkeypatch
        for module in (tuning, steering):
            monkeypatch.setattr(module, "tuned", lambda stages, *_: stages)
            if DEVICE == "cpu":
                monkeypatch.setattr(module, "may_time", lambda _: not torch.are_deterministic_algorithms_enabled())
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "stand-in")
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        self._measured = Stopwatch._measured
        monkeypatch.setattr(Stopwatch, "_measured", lambda _, ways, gpu: self._seconds(ways))

    def _seconds(self, ways):
        self.contests += 1
        calls = [sum(bool(group.call) for group in way) for way in ways]
        return [1e-3 + 1e-4 * (own if self.slow == "library" else -own) for own in calls]

    def run_them(self):
        """Every part is then close, and each of its ways runs. Returns the results of each contest's ways."""
        results = []

        def once(runs, *_, **__):
            results.append([run() for run in runs])
            return [1.0] * len(runs)

        def measured(stopwatch, ways, gpu):
            assert self._measured(stopwatch, ways, gpu)
            return self._seconds(ways)

        self._monkeypatch.setattr(rivals, "DOUBT", 100)
        self._monkeypatch.setattr(tuning, "median_seconds", once)
        self._monkeypatch.setattr(Stopwatch, "_measured", measured)
        return results


@pytest.fixture
def referee(monkeypatch):
    return Referee(monkeypatch)


def plan_of(fn, *args, **options):
    return tfuse.explain(fn, *args, **options).plans[0]


def kinds(plan):
    return [own.kind for own in plan.segments if own.kind != "no_op"]


def layer(x, w):
    return (x @ w).relu()


# The model generates the first by a small margin, and leaves the second to the library.
NARROW_WIN, NARROW_LOSS = (layer, meta(8192, 2048), meta(2048, 8192)), (torch.mm, meta(8192, 8192), meta(8192, 8192))


@pytest.mark.parametrize(
    ("call", "untuned", "slow", "expected", "says"),
    [
        (NARROW_WIN, ["product"], "library", ["product"], "1000.0 us when timed, and 1100.0 us with the library"),
        (NARROW_WIN, ["product"], "generated", ["library", "pointwise"], "neighbours when timed, and 1000.0 us gener"),
        (NARROW_LOSS, ["library"], "library", ["product"], "it takes 1000.0 us when timed, and 1100.0 us with the lib"),
        (NARROW_LOSS, ["library"], "generated", ["library"], "it takes 900.0 us when timed, and 1000.0 us generated"),
    ],
)
def test_the_faster_form_is_kept_explained_and_printed(call, untuned, slow, expected, says, referee):
    referee.slow = slow
    assert kinds(plan_of(*call)) == untuned
    plan = plan_of(*call, autotune=True)
    assert kinds(plan) == expected
    assert all(says in segment.reason for segment in plan.segments)
    referee.slow = "generated" if slow == "library" else "library"
    for autotune in (False, True):
        assert plan_of(*call, recipe=eval(plan.recipe), autotune=autotune).source == plan.source
    assert referee.contests == 1


def test_a_gain_that_may_be_noise_changes_nothing(referee, monkeypatch):
    monkeypatch.setattr(referee, "_seconds", lambda ways: [1e-3, 0.99e-3])
    assert kinds(plan_of(*NARROW_LOSS, autotune=True)) == ["library"]


def test_a_clear_winner_is_not_timed(referee):
    plan = plan_of(lambda x, w: (x @ w).relu().sum(1), meta(1 << 18, 64), meta(64, 1024), autotune=True)
    assert (kinds(plan), referee.contests) == (["product"], 0)


def test_equal_layers_are_timed_once_whichever_graph_they_are_in(referee):
    def layers(x, *weights):
        for w in weights:
            x = x @ w
        return x

    for count in (3, 2):
        plan = plan_of(layers, *(meta(8192, 8192) for _ in range(count + 1)), autotune=True)
        assert (kinds(plan), referee.contests) == (["product"] * count, 1)
    plan_of(layers, meta(4096, 8192), meta(8192, 8192), autotune=True)
    assert referee.contests == 2


@pytest.mark.parametrize(
    "options",
    [
        {"products": "library"},
        {"products": "generated"},
        {"batch_invariant": True},
        {"recipe": tfuse.Recipe(generated=["mm.product_0"], format=2)},
        {"recipe": tfuse.Recipe(join=["mm.product_0"], format=2)},
    ],
    ids=["library", "generated", "batch_invariant", "listed", "joined"],
)
def test_a_form_that_is_asked_for_is_obeyed(options, referee):
    referee.slow = options.get("products", "generated")
    plan = plan_of(*NARROW_WIN, autotune=True, **options)
    assert plan.source == plan_of(*NARROW_WIN, **options).source
    assert ("library" in kinds(plan)) == (referee.slow == "library")


def test_deterministic_mode_times_nothing(referee):
    torch.use_deterministic_algorithms(True)
    try:
        assert (kinds(plan_of(*NARROW_LOSS, autotune=True)), referee.contests) == (["library"], 0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_faster_form_gives_way_to_the_limit_on_memory(referee):
    referee.slow = "generated"
    call = lambda x, w: (x @ w).amax(1), meta(4096, 4096), meta(4096, 4096)
    assert plan_of(*call, autotune=True).peak_bytes > 30e6
    assert plan_of(*call, autotune=True, memory_limit=5e6).peak_bytes <= 5e6


def test_the_model_decides_where_timing_fails(referee, monkeypatch):
    def out_of_memory(ways):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(referee, "_seconds", out_of_memory)
    (segment,) = plan_of(*NARROW_LOSS, autotune=True).segments
    assert segment.kind == "library"
    assert "timed" not in segment.reason


def looked_up(table, rows, codes, scale, bias):
    return F.linear(table[rows], (codes.to(scale.dtype) * scale)[1:], bias).relu()


@pytest.mark.parametrize("slow", ["library", "generated"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_both_ways_run_on_tensors_of_their_own_and_agree(slow, dynamic, referee):
    referee.slow, results = slow, referee.run_them()
    args = rand(9, 48), ids(9, 20), rand(25, 48, dtype=torch.int8), rand(25, 1), rand(24)
    state = torch.get_rng_state()
    (plan,) = check(looked_up, *args, dynamic=dynamic, autotune=True)
    assert ("library" in kinds(plan)) == (slow == "generated")
    assert torch.equal(state, torch.get_rng_state())
    assert results
    for ours, theirs in results:
        torch.testing.assert_close(ours[-1], theirs[-1], rtol=1e-4, atol=1e-4)


def test_a_part_may_update_an_input_under_autocast(referee):
    def fn(total, x, w):
        with torch.autocast(DEVICE, enabled=False):
            return total.add_((x @ w).sin()).sum()

    referee.slow, results = "generated", referee.run_them()
    with torch.autocast(DEVICE, torch.bfloat16):
        (plan,) = check_fused(fn, (rand(20, 24), rand(20, 48), rand(48, 24)), autotune=True)
    assert "library" in kinds(plan)
    assert {result.dtype for ways in results for way in ways for result in way} == {torch.float32}


def norm_with_sums(x, r):
    y = F.layer_norm(x + r, x.shape[-1:])
    return y, y.sum(0)


@pytest.mark.parametrize(("each", "count"), [(1e-4, 1), (-1e-4, 2)])
def test_timings_decide_whether_a_kernel_is_split(referee, each, count):
    referee._seconds = lambda ways: [1e-3 + each * len(way) for way in ways]
    args = meta(16384, 1024), meta(16384, 1024)
    plan = plan_of(norm_with_sums, *args, autotune=True)
    assert len(kinds(plan_of(norm_with_sums, *args))) == 1
    assert len(kinds(plan)) == count
    assert "cut otherwise" in plan.segments[0].reason
    assert kinds(plan_of(norm_with_sums, *args, recipe=eval(plan.recipe))) == kinds(plan)


@pytest.mark.parametrize("each", [1e-4, -1e-4])
def test_other_cuts_give_the_same_numbers(referee, monkeypatch, each):
    contests = referee.run_them()
    referee._seconds = lambda ways: [1e-3 + each * len(way) for way in ways]
    monkeypatch.setattr(rivals, "LONG_LAUNCHES", 0)
    monkeypatch.setattr(rivals, "DOUBT_OF_CUTS", 100)
    check(lambda x, r: [own.softmax(0) for own in norm_with_sums(x, r)], rand(24, 40), rand(24, 40), autotune=True)
    assert contests
