"""A program that resembles attention, and one of the ways to compile it. Each must match eager."""

import dataclasses
import math
import random
import warnings
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple
from unittest import mock

import sympy
import torch
from fuzz_attention import Attention, random_attention, simpler_attentions
from fuzz_check import uses
from harness import compare, compile_for_the_gpu, kernels

import tfuse
from tfuse.frontend.autograd import exchange, spans
from tfuse.graph.extents import bounds, hint
from tfuse.planning.fitting import require_room
from tfuse.runtime import torch_cuda
from tfuse.sched import search
from tfuse.sched.device import H100
from tfuse.sched.dot_structure import dot_structures
from tfuse.sched.search import best_stages, stages_of

MOST_STEPS = 130  # programs times iterations; the interpreter takes ten milliseconds for each
# To the slow one a small program is as much work as a real one is to an H100, so it takes the same cuts.
DEVICES = {"slow": dataclasses.replace(H100, processors=2, bandwidth=5e7, clock=1.75e6), "h100": H100}


class AttentionCase(NamedTuple):
    program: Attention
    entry: str = "compile"  # or "fuse", whose sizes are symbolic
    products: str = "generated"
    schedules: int | None = None  # the seed of random ones
    device: str = "slow"


def random_attention_case(rng):
    entry = rng.choices(["compile", "fuse"], [4, 1])[0]
    program = random_attention(rng, calls=2 if entry == "fuse" else 1)
    schedules = rng.randrange(1000) if rng.random() < 0.65 else None
    device = "h100" if not program.learned and rng.random() < 0.3 else "slow"
    return AttentionCase(program, entry, rng.choice(["generated", "generated", "auto"]), schedules, device)


def _searched_tiles(rng, schedule):
    """One of the search's structures, with tiles as small as it allows or twice that."""
    structures = list(dot_structures(schedule.domain, H100))
    structure = rng.choice([own for own in structures if own.looped] or structures)
    lanes = (
        min(n * rng.choice([1, 1, 2]), most) for n, most in zip(structure.narrowest, structure.widest, strict=True)
    )
    return structure.schedule(structure.seed()._replace(lanes=tuple(lanes), copied=rng.choice([0, 0, 1, 2]), warps=4))


def _own_tiles(rng, schedule):
    domain, roles = schedule.domain, {}
    folded = {axis.name for fold in domain.folds for axis in fold.over}
    depths = {axis.name for own in domain.products.values() for axis in own.depth}
    for name, extent in schedule.axes.items():
        if bounds(extent)[1] <= 32 or hint(extent) <= 4:
            roles[name] = "lane" if hint(extent) > 4 else "loop" if name in folded else "grid"
            continue
        schedule, outer = schedule.split(name, rng.choice([16, 16, 32])), f"{name}.outer"
        roles[f"{name}.inner"] = "lane"
        if rng.random() < 0.25:
            schedule = schedule.split(outer, rng.choice([2, 3]), inner=rng.random() < 0.5)
            roles |= dict(zip([f"{outer}.outer", f"{outer}.inner"], rng.sample(["grid", "loop"], 2), strict=True))
        else:
            roles[outer] = "loop" if name in folded else "grid"
    for name, role in roles.items():
        schedule = schedule.parallelize(name, role)
        schedule = schedule.dot(name) if role == "lane" and name.partition(".")[0] in depths else schedule
    for name, role in roles.items():
        if role == "grid" and rng.random() < 0.3:
            schedule = schedule.reverse(name)
        if role == "loop" and rng.random() < 0.7:
            schedule = schedule.skip(name)
        if role == "loop" and rng.random() < 0.3:
            schedule = schedule.pipeline(name, rng.randint(2, 3), explicit=rng.random() < 0.4)
        if role != "lane" and rng.random() < 0.15:
            schedule = schedule.unswitch(name)
    if rng.random() < 0.4:
        schedule = schedule.tma(stores=rng.random() < 0.6)
    return schedule.persist(rng.choice([1, 3, 132]), flatten=rng.random() < 0.5) if rng.random() < 0.3 else schedule


def _steps(schedule):
    return math.prod(hint(leaf.axis.extent) for leaf in schedule.leaves if leaf.role != "lane")


def _schedules(seed):
    """With a seed the tiles are small, so that loops have several iterations, of which a mask can skip some."""
    rng = random.Random(seed)

    def schedule(segment):
        plain = segment.schedule.reset()
        for _ in range(8 if seed is not None and plain.domain.products else 0):
            with suppress(tfuse.ScheduleError):
                if _steps(candidate := rng.choice([_searched_tiles, _own_tiles])(rng, plain)) <= MOST_STEPS:
                    require_room(stages_of(candidate, H100)[0], H100, contract=True)
                    return candidate
        if _steps(segment.schedule) <= MOST_STEPS:
            return None
        return best_stages(plain.domain, DEVICES["slow"])[0].nest.schedule

    return schedule


@contextmanager
def _planning_for(device):
    """Fewer structures are priced for the slow one, since that is where a backward's time goes."""
    with (
        mock.patch.object(torch_cuda, "describe", return_value=DEVICES[device]),
        mock.patch.multiple(search, DESCENTS=1, MAX_STRUCTURES=4) if device == "slow" else nullcontext(),
        mock.patch.multiple(spans, LEAST_LENGTH=1, LEAST_SHARING=1),
        mock.patch.object(exchange, "SHORT_ROW", 32),
    ):
        yield


def check_attention(case, also_compile=False):
    """Returns what the kernels used."""
    function, options = case.program.function(), {"products": case.products, "schedule": _schedules(case.schedules)}
    torch._dynamo.reset()
    if case.entry == "fuse":
        compiled = tfuse.fuse(function, **options)
    else:
        compiled = torch.compile(function, backend="tfuse", fullgraph=True, dynamic=False, options=options)
    with _planning_for(case.device), tfuse.record() as plans, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*its function raised")  # At a later class of sizes that is only a warning.
        for lengths in case.program.lengths:
            compare(compiled, function, *case.program.arguments(lengths))
    if also_compile:
        compile_for_the_gpu(plans)
    sources = [segment.source for plan in plans for segment in kernels(plan)]
    found = {
        "bounded": any("stop_0" in source or "start_0" in source for source in sources),
        "recomputed": any(_recomputes(plan, case.program) for plan in plans),
        "compiled": also_compile,
    }
    return uses(plans) + [name for name in found if found[name]]


def _recomputes(plan, program):
    """Whether it is a backward that is given nothing as large as the scores."""
    graph, scores = plan._program.planner.graph, math.prod((*program.heads, *program.lengths[0]))
    sizes = (sympy.sympify(math.prod(node.shape)).subs(graph.hints) for node in graph.nodes if node.op == "input")
    return plan._program.planner.settings.backward and all(size < scores for size in sizes)


def shrunk_attention(case, fails):
    simpler = [case._replace(**{field: value}) for field, value in AttentionCase._field_defaults.items()]
    simpler += [case._replace(program=program) for program in simpler_attentions(case.program)]
    least = next((own for own in simpler if own != case and fails(own)), None)
    return shrunk_attention(least, fails) if least else case
