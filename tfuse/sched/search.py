"""The automatic scheduler: the cheapest schedule that the primitives reach.

An arrangement merges and orders a domain's axes. A structure gives each a mode, which fixes the
loop nest. The likeliest structures are tuned, and the best few are lowered and priced exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from tfuse.errors import ScheduleError
from tfuse.graph.extents import bounds, power_of_two
from tfuse.graph.index import Axis
from tfuse.sched.arrangement import arrangements, plainly_merged
from tfuse.sched.cost import Cost, geometry_of, price
from tfuse.sched.device import WARP, Device
from tfuse.sched.domain import Domain
from tfuse.sched.dot_cost import dot_price
from tfuse.sched.dot_estimate import seconds_without_dots
from tfuse.sched.dot_structure import dot_structures
from tfuse.sched.estimate import estimate as estimated
from tfuse.sched.estimate import estimate_with
from tfuse.sched.monoids import is_pairwise
from tfuse.sched.nest import Nest, lower
from tfuse.sched.profile import floor_bytes, profile
from tfuse.sched.schedule import Schedule
from tfuse.sched.structure import LEAST_UNROLLED, Mode, Structure, Tiling, WindowStructure, unrolling
from tfuse.sched.windows import Sliding, slides, sliding

MAX_STRUCTURES = 24
SEEDED_VALUES = 1500  # in all the loop nests that are lowered for one domain
HOPELESSLY_IDLE = 4
DESCENTS = 3  # how many of the most promising structures are tuned
GOOD_ENOUGH = 1.07  # times the floor; no further structure is tried then
HOPELESS = 1.6  # times the best price so far; a structure that is estimated at more is not lowered
LAST_RESORT = 3  # times the floor, for a product on the ordinary cores
MAX_UNROLLED = 8
POORLY_FILLED = 0.75  # A row that fills no more of its lanes is first tried in unrolled pieces.
MANY_FOLDS, LONGEST_THIN = 5, 512  # With so many over so short a row, a warp's shuffles take longer than its loads.
SMALLEST_L2 = 4 << 20  # a T4's
WORTH_TUNING = 1.5  # times the best estimate


class Stage(NamedTuple):
    """One launch's worth of a domain. A fold over the grid makes a further one."""

    nest: Nest
    cost: Cost

    @staticmethod
    def of(nest: Nest, device: Device) -> Stage:
        work, geometry = profile(nest), geometry_of(nest)
        return Stage(nest, dot_price(work, geometry, device) if work.dots else price(work, geometry, device))

    @property
    def is_backwards(self) -> bool:
        """Whether its programs start from the end of the data, as those of a large map do.

        Libraries, products and folds all run forwards. So a map finds in L2 what they touched last, and leaves there
        what they will read first.
        """
        schedule = self.nest.schedule
        if self.cost.bytes <= SMALLEST_L2 or schedule.dots or self.nest.rest is not None:
            return False
        stores = [own for own in schedule.domain.heavy if own.op == "store"]
        return bool(stores) and not any(own.index.is_loaded for own in stores)


Stages = tuple[Stage, ...]  # of one domain


def seconds(stages: Stages, device: Device) -> float:
    return sum(stage.cost.seconds + device.launch_seconds for stage in stages)


def stages_of(schedule: Schedule, device: Device) -> Stages:
    """The launches that a schedule takes. Finishing steps are scheduled automatically."""
    nest = lower(schedule if device.has_tma or not schedule.copied else replace(schedule, copied=frozenset()))
    return Stage.of(nest, device), *(best_stages(nest.rest, device) if nest.rest else ())


@lru_cache(maxsize=4096)
def best_stages(domain: Domain, device: Device) -> Stages:
    """Raises `ScheduleError` if no structure computes the domain."""
    dotted = _with_dots(domain, device) if domain.products else ()
    is_a_chain = sum(map(all, domain.products.values())) > 1  # Without dots it would have tiles of four dimensions.
    if dotted and seconds(dotted, device) < seconds_without_dots(domain, device):
        return dotted
    if dotted and (is_a_chain or estimated(domain, device).total(device) > seconds(dotted, device) * WORTH_TUNING):
        return dotted
    try:
        # Where tensor cores cannot take a chain or a large product, any schedule is only a last resort.
        is_large = domain.products and seconds_without_dots(domain, device) > LAST_RESORT * _floor(domain, device)
        plain = _without_dots(domain, device, 1 if (is_a_chain or is_large) and device.has_dots else None)
    except ScheduleError:
        if dotted:
            return dotted
        raise
    return min(plain, dotted or plain, key=lambda found: seconds(found, device))


def _with_dots(domain: Domain, device: Device) -> Stages:
    """Empty if no schedule with tensor cores computes the domain."""
    seeded: list[tuple[float, Structure, Tiling]] = []
    floor = floor_bytes(domain) / device.bandwidth
    for structure in sorted(dot_structures(domain, device), key=lambda own: own.idleness > 1):
        with suppress(ScheduleError):
            if structure.idleness == 1 or all(floor * structure.idleness < hope for hope, *_ in seeded):
                seeded.append((structure.estimate(seed := structure.seed()), structure, seed))
    seeded.sort(key=lambda entry: entry[0])
    tuned = [own.descend(seed) for hope, own, seed in seeded[:DESCENTS] if hope <= seeded[0][0] * WORTH_TUNING]
    best: Stages = ()
    for hope, structure, tiling in sorted(tuned, key=lambda entry: entry[0]):
        with suppress(ScheduleError):
            stages = stages_of(structure.schedule(tiling), device) if not best or hope < seconds(best, device) else ()
            if stages and stages[0].cost.shared <= device.shared_bytes:
                best = min(best or stages, stages, key=lambda found: seconds(found, device))
    return best


def _floor(domain: Domain, device: Device) -> float:
    return floor_bytes(domain) / device.bandwidth + device.launch_seconds


def _without_dots(domain: Domain, device: Device, most_seeded: int | None) -> Stages:
    floor = _floor(domain, device)
    tuned: list[tuple[float, Structure, Tiling]] = []
    seeded: list[tuple[float, Structure, Tiling]] = []
    refusal = ScheduleError("no tile of it fits in registers")
    roughly = cache(lambda local: estimate_with(domain, local, device).total(device))
    hope, good_enough = math.inf, floor * GOOD_ENOUGH + device.launch_seconds
    likely = estimated(domain, device).total(device) * HOPELESS if domain.folds else math.inf

    def is_unlikely(own: Structure) -> bool:
        return likely < math.inf and own.arranged.domain is domain and roughly(own.local) > likely

    for structure in _put_last(structures(domain, device), is_unlikely):
        if (floor - device.launch_seconds) * structure.idleness > hope:
            continue
        if hope < math.inf and structure.arranged.domain is domain and roughly(structure.local) > hope * HOPELESS:
            continue
        try:
            seed = structure.seed()
        except ScheduleError as error:
            refusal = error
            continue
        seeded.append((structure.estimate(seed), structure, seed))
        hope = min(hope, seeded[-1][0])
        if not tuned and hope <= good_enough * WORTH_TUNING:
            tuned.append(structure.descend(seeded.pop()[2]))
            hope = tuned[0][0]
        if hope <= good_enough or (len(seeded) + len(tuned) == most_seeded and hope < math.inf):
            break
    for rank, (estimate, structure, seed) in enumerate(sorted(seeded, key=lambda entry: entry[0])[:DESCENTS]):
        if estimate <= hope or (hope > good_enough and (rank == 0 or estimate <= hope * WORTH_TUNING**2)):
            tuned.append(structure.descend(seed))
            hope = min(hope, tuned[-1][0])
    best: Stages = ()
    for estimate, structure, tiling in sorted(tuned, key=lambda entry: entry[0]):
        if not best or estimate < seconds(best, device) * 0.98:
            try:
                stages = stages_of(structure.schedule(tiling), device)
            except ScheduleError as error:
                refusal = error
                continue
            best = min(best or stages, stages, key=lambda found: seconds(found, device))
    if not best:
        raise refusal
    if best[0].cost.shared > device.shared_bytes:  # No descent found its way out of tiles that are too large.
        return _without_dots(domain, replace(device, max_tile=device.max_tile // 2), most_seeded)
    return best


def _put_last(found: Iterable[Structure], is_unlikely: Callable[[Structure], bool]) -> Iterator[Structure]:
    """By then a better one has been priced, and rules most of them out."""
    later = []
    for structure in found:
        if is_unlikely(structure):
            later.append(structure)
        else:
            yield structure
    yield from later


def tuned_structures(domain: Domain, device: Device) -> list[tuple[float, Structure, Tiling]]:
    """Every structure with its best tiling, from the lowest estimate."""
    tuned = []
    for structure in (*(dot_structures(domain, device) if domain.products else ()), *structures(domain, device)):
        with suppress(ScheduleError):
            tuned.append(structure.descend(structure.seed()))
    return sorted(tuned, key=lambda entry: entry[0])


def best_few(domain: Domain, device: Device, count: int) -> list[Stages]:
    """The model's choice, and then the schedules that it ranks next: each structure's best, and their neighbours."""
    tuned = tuned_structures(domain, device)
    near = [
        (own.estimate(other), own, other) for _, own, tiling in tuned[:DESCENTS] for other in own.neighbours(tiling)
    ]
    found = {repr(best[0].nest.schedule): best for best in [best_stages(domain, device)]}
    for estimate, structure, tiling in (*tuned[: count // 4], *sorted(near, key=lambda entry: entry[0])):
        if len(found) < count and estimate < tuned[0][0] * WORTH_TUNING:
            with suppress(ScheduleError):
                schedule = structure.schedule(tiling)
                found.setdefault(repr(schedule), stages_of(schedule, device))
    return list(found.values())


def structures(whole: Domain, device: Device) -> Iterator[Structure]:
    """The likeliest first, and fewer for a long kernel. Most domains need only the first."""
    ranked = _ranked_structures(whole, device)
    yield next(ranked)[1]
    count = min(max(SEEDED_VALUES // len(whole.values), MAX_STRUCTURES // 2), MAX_STRUCTURES)
    yield from (structure for _, structure in sorted(ranked, key=lambda entry: entry[0])[:count])


def _ranked_structures(whole: Domain, device: Device) -> Iterator[tuple[int, Structure]]:
    switched = {axis for value in whole.values for g in value.guards if g.relation == "==" for axis in g.index.axes}
    # A finishing step that needed another is better cut into segments, which are priced once each.
    finishing = bool(whole.shares)
    for arranged, unrolled, serial in _arrangements(whole):
        domain = arranged.domain
        options: dict[object, list[Mode]] = {}
        kinds: list[object] = []
        for leaf in arranged.leaves:
            folds = frozenset(fold.over for fold in domain.folds if fold.over & leaf.roots)
            scanned = any(fold.op == "scan" and fold.over & leaf.roots for fold in domain.folds)
            members = [other.axis for other in arranged.leaves if folds and _folds_over(domain, other.roots) == folds]
            kinds.append(folds or leaf.axis)
            if leaf.axis.extent == 1 or leaf.axis == domain.edge:
                kinds[-1] = leaf.axis
                options[leaf.axis] = ["grid" if leaf.axis.extent == 1 else "edge"]
            elif leaf.axis.name in unrolled | serial:
                kinds[-1] = leaf.axis
                options[leaf.axis] = ["unroll" if leaf.axis.name in unrolled else "serial"]
            elif any(is_pairwise(fold) and fold.over & leaf.roots for fold in domain.folds):
                options[folds] = _pairwise_modes(leaf.axis, bool(leaf.roots & domain.shares), device)
            elif leaf.roots <= domain.grouped:
                kinds[-1] = leaf.axis
                options[leaf.axis] = ["resident"]
            elif len(members) > 1 and not scanned and leaf.roots & switched and _is_small(leaf.axis):
                kinds[-1] = leaf.axis  # A row's pieces, as the halves that RoPE exchanges
                options[leaf.axis] = ["unroll", "resident"]
            elif folds:
                count = sum(bool(fold.over & leaf.roots) for fold in domain.folds)
                options[folds] = _fold_modes(members, count, scanned, finishing, device)
            else:
                options[leaf.axis] = _parallel_modes(domain, leaf.axis, leaf.roots, switched)
        choices: list[tuple[tuple[int, Mode], ...]] = [()]
        for modes in options.values():
            choices = sorted(((*c, m) for c in choices for m in enumerate(modes)), key=_unlikeliness)[:MAX_STRUCTURES]
        for choice in choices:
            mode = dict(zip(options, (mode for _, mode in choice), strict=True))
            structure = (WindowStructure if unrolled else Structure)(
                arranged, tuple(mode[kind] for kind in kinds), device
            )
            yield _unlikeliness(choice) + MAX_STRUCTURES * (structure.idleness > HOPELESSLY_IDLE), structure


def _arrangements(domain: Domain) -> Iterator[Sliding]:
    """One in which windows slide is so much better that no other is tried beside it."""
    may_slide = slides(domain.values) and not any(map(is_pairwise, domain.folds))
    found = sliding(plainly_merged(domain)) if may_slide else None
    yield from [found] if found else map(Sliding, arrangements(domain))


def _unlikeliness(choice: tuple[tuple[int, Mode], ...]) -> int:
    return sum(rank for rank, _ in choice)


def _folds_over(domain: Domain, roots: frozenset[Axis]) -> frozenset[frozenset[Axis]]:
    return frozenset(fold.over for fold in domain.folds if fold.over & roots)


def _fold_modes(axes: list[Axis], folds: int, scanned: bool, finishing: bool, device: Device) -> list[Mode]:
    sizes = [bounds(axis.extent)[1] for axis in axes if axis.extent != 1]
    size = math.prod(sizes)
    modes: list[Mode] = []
    if size <= device.max_tile and math.prod(power_of_two(int(n)) for n in sizes) <= device.max_tile:
        modes.append("resident")
        if not scanned and size <= MAX_UNROLLED:
            modes.append("unroll")
        elif not scanned and unrolling(row := int(sizes[-1]))[0] > 1:
            is_wasteful = LEAST_UNROLLED["tiled"] <= row <= POORLY_FILLED * power_of_two(row)
            modes.insert(0 if is_wasteful else 1, "tiled")
        if not scanned and folds >= MANY_FOLDS and LEAST_UNROLLED["thin"] <= size <= LONGEST_THIN:
            modes.append("thin")
    if size > WARP or not modes:
        modes.append("loop")
        if not scanned and not finishing:
            modes.append("shared")
    return modes


def _pairwise_modes(axis: Axis, is_share: bool, device: Device) -> list[Mode]:
    size = bounds(axis.extent)[1]
    if size > device.max_tile:
        return ["spread"]
    return ["resident"] if size <= WARP or is_share else ["resident", "spread"]


def _is_small(axis: Axis) -> bool:
    return isinstance(axis.extent, int) and axis.extent <= 4


def _parallel_modes(domain: Domain, axis: Axis, roots: frozenset[Axis], switched: set[Axis]) -> list[Mode]:
    modes: list[Mode] = (
        ["grid"] if not _is_small(axis) else ["unroll", "grid"] if roots & switched else ["grid", "unroll"]
    )
    # A store that overwrites an input cannot be repeated along the grid.
    overwrites = any(store.buffer in domain.loaded and not store.over & roots for store in domain.stores)
    return [*modes, "loop"] if overwrites else modes
