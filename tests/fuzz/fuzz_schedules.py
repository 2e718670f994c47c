"""Random legal schedules, with tensor cores and without."""

import math
from contextlib import suppress

import tfuse
from tfuse.graph.extents import hint
from tfuse.planning.fitting import require_room
from tfuse.sched.dot_structure import dot_structures
from tfuse.sched.search import best_stages, stages_of

MOST_STEPS = 16  # programs times iterations of a random schedule; the interpreter takes a millisecond for each
MOST_TILES = 40  # likewise, with a dot
MOST_PER_WARP = 2048  # elements of a tile; Triton takes minutes to compile much larger ones


def random_schedule(rng, schedule):
    if schedule.axes and rng.random() < 0.6:
        with suppress(tfuse.ScheduleError):
            schedule = schedule.peel(rng.choice(list(schedule.axes)))
    for _ in range(rng.randint(0, 3)):
        names = list(schedule.axes)
        if len(names) > 1 and rng.random() < 0.4:
            schedule = schedule.merge(*rng.sample(names, 2))
        elif names:
            schedule = schedule.split(rng.choice(names), rng.choice([1, 2, 3, 4, 8]), inner=rng.random() < 0.7)
    schedule = schedule.reorder(*rng.sample(list(schedule.axes), len(schedule.axes)))
    steps = 1
    for name, extent in schedule.axes.items():
        size = max(hint(extent), 1)
        roles = ["grid", "loop", "lane", *["unroll"] * (size <= 3)] if steps * size <= MOST_STEPS else ["lane"]
        schedule = schedule.parallelize(name, role := rng.choice(roles))
        steps *= 1 if role == "lane" else size
    return _with_random_loops(rng, schedule)


def _with_random_loops(rng, schedule, explicit=0.8):
    for name, role in schedule.roles.items():
        if role == "loop" and rng.random() < 0.5:
            schedule = schedule.pipeline(name, rng.randint(2, 3), explicit=rng.random() < explicit)
        if role in ("loop", "grid") and rng.random() < 0.4:
            schedule = schedule.unswitch(name)
    return schedule.warps(rng.choice([1, 4, 4, 8]))


def _with_random_tiles(rng, schedule):
    """The roles that it gives by name, and the schedule with its axes split for them."""
    products, roles = schedule.domain.products, {}
    batch = {axis for fold, own in products.items() for axis in fold.axes - own.rows - own.columns}
    depth = {axis for own in products.values() for axis in own.depth}
    for leaf in schedule.leaves:
        name, size = leaf.axis.name, hint(leaf.axis.extent)
        if not (leaf.roots & batch and rng.random() < 0.9) and rng.random() < (0.6 if size <= 4 else 0.95):
            if size <= 128 and rng.random() < 0.3:
                roles[name] = "lane"
                continue
            lanes = rng.choice([16, 16, 32, 32, 64, 24] + [2, 4, 8] * (not leaf.roots & depth or size < 16))
            schedule, name, inner = schedule.split(name, lanes), f"{name}.outer", f"{name}.inner"
            if rng.random() < 0.1:
                schedule = schedule.split(inner, rng.choice([2, 4, 8]))
            roles |= {own: "lane" for own in schedule.axes if own.startswith(inner)}
        if rng.random() < 0.2:
            schedule = schedule.split(name, rng.choice([2, 3]), inner=rng.random() < 0.7)
        for own in (own for own in schedule.axes if own not in roles and f"{own}.".startswith(f"{name}.")):
            usual, is_short = "loop" if leaf.roots & depth else "grid", hint(schedule.axes[own]) <= 3
            roles[own] = rng.choice([usual, usual, "grid", "loop", *["unroll"] * is_short])
    return roles, schedule


def random_dot_schedule(rng, schedule):
    if rng.random() < 0.05:
        schedule = schedule.peel(rng.choice(list(schedule.axes)))
    if rng.random() < 0.3 and len(schedule.axes) > 1:
        with suppress(tfuse.ScheduleError):
            schedule = schedule.merge(*rng.sample(list(schedule.axes), 2))
    roles, schedule = _with_random_tiles(rng, schedule)
    schedule = schedule.reorder(*rng.sample(list(schedule.axes), len(schedule.axes)))
    for name, role in roles.items():
        schedule = schedule.parallelize(name, role)
    if math.prod(hint(leaf.axis.extent) for leaf in schedule.leaves if leaf.role != "lane") > MOST_TILES:
        raise tfuse.ScheduleError("it would take too long")
    for product in schedule.domain.products.values():
        lanes = [leaf.axis.name for leaf in schedule.leaves if leaf.role == "lane" and leaf.roots & product.depth]
        if lanes and (not schedule.dots or rng.random() < 0.9):
            schedule = schedule.dot(rng.choice(lanes))
    if not schedule.dots:
        raise tfuse.ScheduleError("no sum has lanes")
    if rng.random() < 0.85:
        schedule = schedule.tma(stores=rng.random() < 0.7)
    if rng.random() < 0.35:
        schedule = schedule.persist(rng.choice([1, 2, 3, 132]), flatten=rng.random() < 0.5)
    return _with_random_loops(rng, schedule, explicit=0.4)


def _searched_dot_schedule(rng, domain, device):
    """One that the search could reach, and would choose at other sizes."""
    structure = rng.choice(list(dot_structures(domain, device)))
    tiling = structure.seed()._replace(copied=rng.randrange(3))
    for _ in range(rng.randrange(8)):
        tiling = rng.choice(list(structure.neighbours(tiling)))
    return structure.schedule(tiling)


def _is_modest(stage, device):
    nest = stage.nest
    tiles = (math.prod(lane.extent for lane in nest.lanes if lane in value.axes) for value, _ in nest.body.walk())
    return (
        max(tiles, default=1) <= MOST_PER_WARP * nest.schedule.warp_count and stage.cost.shared <= device.shared_bytes
    )


def any_legal_schedule(rng, device):
    def schedule(segment):
        plain = segment.schedule.reset()
        draws = [lambda: random_schedule(rng, plain)] * 20
        if plain.domain.products and rng.random() < 0.97:
            searched = [lambda: _searched_dot_schedule(rng, plain.domain, device)] * 3
            dotted = [lambda: random_dot_schedule(rng, plain)] * 40
            draws = (searched + dotted if rng.random() < 0.2 else dotted + searched) + draws
        for draw in draws:
            with suppress(tfuse.ScheduleError):
                if _is_modest(stage := stages_of(candidate := draw(), device)[0], device):
                    require_room(stage, device, contract=True)
                    return candidate
        with suppress(tfuse.ScheduleError):  # Under random cuts the segment's own has only lanes, however many.
            return best_stages(plain.domain, device)[0].nest.schedule
        return None

    return schedule
