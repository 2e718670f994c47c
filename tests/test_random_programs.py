"""Random graphs and random schedules against eager. Integer-valued data makes every comparison exact."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, compile_for_the_gpu, duplicate

import tfuse

SEEDS = range(int(os.environ.get("TFUSE_TEST_SEEDS", "40")))


def random_step(rng, pool):
    """A function of the tensors so far. It depends on their shapes only through plain Python."""
    a = rng.randrange(max(len(pool) - 3, 0), len(pool))
    shape = pool[a].shape
    dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    n, order = shape[dim], rng.sample(range(len(shape)), len(shape))
    b = rng.choice([k for k, t in enumerate(pool) if broadcasts(t.shape, shape)])
    start, step = rng.randrange(-n, n) if n else 0, rng.choice([1, 1, 2, 3])
    left, right = rng.randrange(-min(n, 1), 4), rng.randrange(3)
    factor = rng.choice([f for f in (1, 2, 3, 4) if n % f == 0])
    at = (slice(None),) * dim
    steps = [
        lambda p: p[a] + p[b],
        lambda p: torch.maximum(p[a], p[b]) - 1,
        lambda p: torch.where(p[a] > p[b], p[a], -p[b]),
        lambda p: p[a].permute(order),
        lambda p: p[a].flip(dim),
        lambda p: p[a][(*at, slice(start, None, step))],
        lambda p: F.pad(p[a].transpose(dim, -1), (left, right), value=2.0),
        lambda p: torch.cat([p[a], p[a][(*at, slice(start, None))] * 2], dim),
        lambda p: torch.stack([p[a], p[a] + 1], dim),
        lambda p: p[a].unflatten(dim, (n // factor, factor)),
        lambda p: p[a].flatten(min(dim, other), max(dim, other)),
        lambda p: p[a].sum(dim, keepdim=True),
        lambda p: p[a] - p[a].sum((dim, other) if dim != other else dim, keepdim=True),
        lambda p: p[a].cumsum(dim),
        lambda p: p[a].slice_scatter(p[a][(*at, slice(start, None, step))] + 1, dim, start, None, step),
        lambda p: tfuse.cut(p[a]),
    ]
    if n:
        steps += [
            lambda p: p[a] - p[a].amax(dim, keepdim=True),
            lambda p: p[a].argmax(dim, keepdim=True).to(p[a].dtype),
            lambda p: p[a].gather(dim, p[a].long() % p[a].shape[dim]),
            lambda p: p[a].scatter_add(dim, p[a].long() % p[a].shape[dim], p[a]),
            lambda p: torch.cat(p[a].chunk(2, dim)[::-1], dim),
        ]
    if len(shape) > 1:
        steps += [lambda p: p[a].sum(dim)] * 2
    return rng.choice(steps)


def broadcasts(a, b):
    return len(a) <= len(b) and all(x in (1, y) for x, y in zip(a[::-1], b[::-1], strict=False))


def random_program(rng):
    sizes = [rng.choice([1, 2, 3, 4, 6, 7, 12, 17]) for _ in range(2)]
    shape = [rng.choice(sizes) for _ in range(rng.randint(1, 3))]
    generator = torch.Generator().manual_seed(rng.randrange(1 << 30))
    inputs = [
        torch.randint(-3, 4, s, generator=generator).double().to(DEVICE) for s in (shape, shape[::-1], shape[-1:])
    ]
    inputs[1] = inputs[1].permute(*reversed(range(len(shape))))
    rng.shuffle(inputs)
    pool, steps = list(inputs), []
    while len(steps) < 7:
        step = random_step(rng, pool)
        if (result := step(pool)).numel() <= 3000 and result.dim() <= 5:
            pool.append(result)
            steps.append(step)
    kept, overwritten = rng.sample(range(3, len(pool) - 1), 2), rng.randrange(9)

    def program(*args):
        pool = list(args)
        for step in steps:
            pool.append(step(pool))
        results = [pool[k] + 1 for k in (*kept, -1)]
        if overwritten < 3:
            same = next(t for t in reversed(pool) if t.shape == args[overwritten].shape)
            args[overwritten].copy_(same * 2)
        return results

    return program, inputs


def random_schedule(rng, schedule):
    if schedule.axes and rng.random() < 0.7:
        schedule = schedule.peel(rng.choice(list(schedule.axes)))
    for _ in range(rng.randint(0, 3)):
        names = list(schedule.axes)
        if len(names) > 1 and rng.random() < 0.4:
            schedule = schedule.merge(*rng.sample(names, 2))
        elif names:
            schedule = schedule.split(rng.choice(names), rng.choice([1, 2, 3, 4, 8]), inner=rng.random() < 0.7)
    schedule = schedule.reorder(*rng.sample(list(schedule.axes), len(schedule.axes)))
    for name, extent in schedule.axes.items():
        small = isinstance(extent, int) and extent <= 3
        schedule = schedule.parallelize(name, rng.choice(["grid", "loop", "lane", "lane", *["unroll"] * small]))
    for name, role in schedule.roles.items():
        if role == "loop" and rng.random() < 0.5:
            schedule = schedule.pipeline(name, rng.randint(2, 3), explicit=rng.random() < 0.8)
        if role in ("loop", "grid") and rng.random() < 0.4:
            schedule = schedule.unswitch(name)
    return schedule


def assert_equals_eager(compiled, program, inputs):
    ours, theirs = ([duplicate(tensor) for tensor in inputs] for _ in range(2))
    with tfuse.record() as plans:
        actual = compiled(*ours)
    torch.testing.assert_close([actual, ours], [program(*theirs), theirs], rtol=0, atol=0)
    assert not plans[0].fallbacks
    compile_for_the_gpu(plans)


def compiled_with(seed, program, **options):
    """Symbolic shapes for every other seed."""
    if seed % 2:
        return tfuse.fuse(program, **options)
    return torch.compile(program, backend="tfuse", fullgraph=True, dynamic=False, options=options)


@pytest.mark.parametrize("seed", SEEDS)
def test_automatic_schedules(seed, request):
    if seed % 4 > 1:
        request.getfixturevalue("tiny_device")
    program, inputs = random_program(random.Random(seed))
    assert_equals_eager(compiled_with(seed, program), program, inputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_schedule_that_is_accepted_is_right(seed):
    from tfuse.sched.nest import lower

    rng = random.Random(-1 - seed)
    program, inputs = random_program(rng)
    accepted = []

    def schedule(segment):
        for _ in range(60):
            try:
                candidate = random_schedule(rng, segment.schedule.reset())
                lower(candidate)
            except tfuse.ScheduleError:
                continue
            accepted.append(candidate)
            return candidate
        return None

    assert_equals_eager(compiled_with(seed, program, schedule=schedule), program, inputs)
    assert accepted
