"""A case: a random program, and one of the many ways to compile it. All must give eager's numbers."""

import dataclasses
import random
from collections import OrderedDict
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import NamedTuple
from unittest import mock

import torch
from fuzz_products import random_product_program
from fuzz_programs import Program, gradients, is_fit, random_program
from fuzz_schedules import any_legal_schedule
from harness import DEVICE, TINY, compile_for_the_gpu, significant_strides
from torch._decomp import decomposition_table
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

import tfuse
from tfuse.frontend.backend import compile_graph
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import python_dispatcher
from tfuse.runtime import ledger, torch_cuda
from tfuse.sched.cost import Cost
from tfuse.sched.device import H100
from tfuse.sched.estimate import Estimate
from tfuse.sched.nest import lower
from tfuse.sched.schedule import Schedule
from tfuse.sched.search import Stage, best_stages
from tfuse.segment import pricing
from tfuse.segment.merging import Search

# What fuses, and what loops or splits, follows from the device.
DEVICES = {"h100": H100, "tiny": TINY, "greedy": dataclasses.replace(H100, launch_seconds=1.0, max_tile=32)}
DEVICES["slow"] = dataclasses.replace(
    TINY, max_tile=4096
)  # Tiny tiles of a product would take the interpreter minutes.


class Case(NamedTuple):
    program: Program
    entry: str = "static"  # or "fuse", whose sizes are symbolic, or "compile", which goes through Dynamo
    device: str = "h100"
    schedules: int | None = None  # the seed of random ones
    cuts: int | None = None  # likewise
    options: tuple = ()
    large: tuple = ()  # sizes for which `fuzz_large` compiles it
    products: str = "library"

    @property
    def keywords(self):
        return dict.fromkeys(self.options, True) | {"products": self.products}


def random_case(rng):
    entry = rng.choices(["static", "fuse", "compile"], [89, 10, 1])[0]
    program = random_program(rng, calls=1 if entry == "static" else 3, grad=rng.random() < 0.2)
    seed = rng.randrange(1000)
    schedules, cuts = rng.choices([(None, None), (seed, None), (seed, seed)], [25, 5, 70])[0]
    options = rng.choices([(), ("batch_invariant",), ("eager_rounding",)], [18, 1, 1])[0]
    return Case(program, entry, rng.choice(["h100", "tiny", "greedy"]), schedules, cuts, options)


def random_product_case(rng):
    entry = rng.choices(["static", "fuse", "compile"], [91, 8, 1])[0]
    program = random_product_program(rng, calls=1 if entry == "static" else 3, grad=rng.random() < 0.2)
    seed = rng.randrange(1000)
    schedules, cuts = rng.choices([(None, None), (seed, None), (seed, seed)], [12, 10, 78])[0]
    device = rng.choices(["h100", "slow"], [3, 1])[0]
    options = rng.choices([(), ("batch_invariant",), ("eager_rounding",)], [17, 1, 2])[0]
    products = rng.choices(["generated", "auto"], [4, 1])[0]
    return Case(program, entry, device, schedules, cuts, options, products=products)


@contextmanager
def _any_legal_cuts(rng):
    """Every kernel is free, so each legal move that is tried is made. Random shares are not tried, or are unmade."""
    tried, doubted, propose = rng.choice([0, 0.3, 0.6, 1]), rng.choice([0, 0, 0.5]), Search._propose

    def free(domain, device):
        try:
            nest = lower(reduce(lambda own, axis: own.parallelize(axis.name, "lane"), domain.axes, Schedule.of(domain)))
        except tfuse.ScheduleError:
            return best_stages(domain, device)
        return (Stage(nest, Cost(*[0] * len(Cost._fields))),)

    with (
        mock.patch.object(pricing, "best_stages", free),
        mock.patch.object(pricing, "estimate", return_value=Estimate(0, 0, 0)),
        mock.patch.object(pricing.Pricer, "_memo", OrderedDict()),
        mock.patch.object(Search, "_may_beat", side_effect=lambda *_: rng.random() < doubted),
        mock.patch.object(Search, "_is_at_the_floor", side_effect=lambda _: rng.random() >= doubted),
        mock.patch.object(Search, "_propose", lambda self, move: rng.random() < tried and propose(self, move)),
        mock.patch.object(Search, "_regions", Search._regions if rng.random() < 0.6 else lambda self: []),
    ):
        yield


def _fake_mode():
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def _calling(function, count):
    """A graph that has the whole function as one node."""
    graph = torch.fx.Graph()
    graph.output(graph.call_function(function, tuple(graph.placeholder(f"x{n}") for n in range(count))))
    return torch.fx.GraphModule({}, graph)


def _compiled(case):
    function, options = case.program.function(), case.keywords
    if case.schedules is not None:
        options["schedule"] = any_legal_schedule(random.Random(case.schedules), DEVICES[case.device])
    if case.entry == "fuse":
        return tfuse.fuse(function, **options)
    if case.entry == "compile":
        torch._dynamo.reset()
        return torch.compile(function, backend="tfuse", options=options)

    def static(*args):
        """The step that both entries share, which spares most of their time."""
        mode = _fake_mode()
        with tracing(TracingContext(mode)):
            fakes = [mode.from_tensor(arg, static_shapes=True) for arg in args]
            run = compile_graph(_calling(function, len(args)), fakes, Options.parse(options), {}).run
        return run(*args)

    return static


def _observe(function, program, sizes, device=DEVICE):
    args, storages = program.arguments(sizes, device)
    outputs = function(*args)
    groups = {"output": outputs, "storage of input": storages, "gradient": gradients(outputs, args)}
    return {f"{role} {n}": x for role, tensors in groups.items() for n, x in enumerate(tensors)}


def _refuses_a_view(program, sizes):
    """Whether Dynamo does, having given a result other strides than eager's before any backend can correct them."""
    mode = _fake_mode()
    args = [mode.from_tensor(arg, static_shapes=True) for arg in program.arguments(sizes)[0]]
    try:
        with mode, python_dispatcher():
            program.function()(*args)
    except (ValueError, RuntimeError) as error:
        return "Cannot view a tensor" in str(error)
    return False


class _LayerNormByItsFormula(TorchDispatchMode):
    """The CPU's backward regroups the terms, so an infinite gradient gives NaN where the formula has an infinity."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_backward = op is torch.ops.aten.native_layer_norm_backward.default
        return (decomposition_table[op] if is_backward else op)(*args, **kwargs or {})


def _assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def check(case, also_compile=False):
    """Returns the plans that ran, or None for a program that PyTorch cannot trace with any backend."""
    compiled, eager = _compiled(case), case.program.function()
    cuts = nullcontext() if case.cuts is None else _any_legal_cuts(random.Random(case.cuts))
    with mock.patch.object(torch_cuda, "describe", return_value=DEVICES[case.device]), cuts, tfuse.record() as plans:
        for sizes in case.program.sizes:
            try:
                expected = _observe(eager, case.program, sizes)
            except NotImplementedError:  # CUDA lacks some ops for some dtypes, and every value is exact on either.
                expected = _observe(eager, case.program, sizes, "cpu")
            try:
                with ledger.complete_writes():
                    actual = _observe(compiled, case.program, sizes)
            except Exception as error:
                if case.entry == "compile" and "Cannot view" in str(error) and _refuses_a_view(case.program, sizes):
                    return None
                raise
            try:
                _assert_equal(actual, expected)
            except AssertionError:
                if "layer_norm(" not in " ".join(case.program.lines) or not case.program.special:
                    raise
                with _LayerNormByItsFormula():
                    _assert_equal(actual, _observe(eager, case.program, sizes))
            for name in (name for name in expected if name.startswith("output")):
                assert significant_strides(actual[name]) == significant_strides(expected[name]), f"strides of {name}"
    if also_compile:
        compile_for_the_gpu(plans)
    return plans


def uses(plans):
    source = "".join(segment.source for plan in plans for segment in plan.segments if segment.launches)
    return [name for name, call in {"dot": "tl.dot(", "descriptor": "tensordesc"}.items() if call in source]


def shrunk(case, fails):
    """The case less whatever it still `fails` without."""
    for smaller in _smaller(case):
        if (
            smaller != case
            and all(is_fit(smaller.program, sizes) for sizes in smaller.program.sizes)
            and fails(smaller)
        ):
            return shrunk(smaller, fails)
    return case


def _smaller(case):
    program = case.program
    yield from (case._replace(**{field: value}) for field, value in Case._field_defaults.items())
    changes = [{"special": False}, *({"sizes": (sizes,)} for sizes in program.sizes)]
    for n, line in reversed(list(enumerate(program.lines))):
        name, rest = line.split(" = ")[0], program.lines[:n] + program.lines[n + 1 :]
        changes += [
            {"lines": program.lines[: n + 1], "outputs": (name,)},
            {"lines": rest, "outputs": tuple(other for other in program.outputs if other != name)},
        ]
    for n, spec in enumerate(program.inputs):
        plain = (spec._replace(**{field: value}) for field, value in spec._field_defaults.items())
        changes += [{"inputs": (*program.inputs[:n], other, *program.inputs[n + 1 :])} for other in plain]
    yield from (case._replace(program=program._replace(**change)) for change in changes if change.get("outputs", True))
