"""Decides which large products run in chunks, by planning the graph both ways.

With no limit on memory, chunks must save much of it for little time. With one, they are as few as it allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from tfuse.graph.chunks import MOST_ROUNDINGS, chunked
from tfuse.graph.extents import hint, hinting
from tfuse.graph.naming import value_names
from tfuse.graph.node import Graph, Node
from tfuse.graph.regions import Region, regions_around
from tfuse.graph.runs import is_a_product, is_summed
from tfuse.planning.planner import Planner
from tfuse.planning.steering import Settings
from tfuse.segment.memory import LARGE_SHARE, PATIENCE, Memory, buffer_bytes
from tfuse.segment.steps import Step

LARGE_BYTES = 1 << 30  # A smaller saving is not worth planning twice, nor a library's time at other sizes.
USUAL_COUNTS, COUNTS = (MOST_ROUNDINGS, 2), (2, 3, 4, 6, 8, 12, 16, 32, 64)  # with no limit, and with one
LEAST_SHARE = 0.01  # of the peak, for a product to be looked at


@dataclass(frozen=True)
class Planned:
    planner: Planner
    steps: Sequence[Step]

    @cached_property
    def memory(self) -> Memory:
        return self.planner.memory(self.steps)

    @property
    def seconds(self) -> float:
        return sum(self.planner.shown(step).predicted_seconds for step in self.steps)


def economical(graph: Graph, settings: Settings, plan: Callable[[Graph, Settings], Planned]) -> Planned:
    """If none is within the limit, the smallest. The user's schedules and the tuner see only the chosen graph."""
    limit, plain = settings.memory_limit, settings._replace(hook=None, autotune=False, recipes=())
    with hinting(graph.hints):
        seeds = [node for node in graph.nodes if node.op == "result" and is_a_product(node.args[0])]
        seeds = [node for node in seeds if limit < math.inf or buffer_bytes(node) >= LARGE_BYTES]
    if seeds and settings.contract and settings.products != "generated" and not _has_its_recipe(graph, settings):
        search = _Search(plan(graph, plain), seeds, lambda own: plan(own, plain))
        best = search.within(limit) if limit < math.inf else search.at_little_cost()
        return best if settings == plain else plan(best.planner.graph, settings)
    return plan(graph, settings)


def _has_its_recipe(graph: Graph, settings: Settings) -> bool:
    """One that was printed for chunks has their names."""
    names = set(value_names(graph).values()) if settings.recipes else set()
    return any(recipe._names and recipe._names <= names for recipe in settings.recipes)


class _Search:
    def __init__(self, whole: Planned, seeds: Sequence[Node], plan: Callable[[Graph], Planned]) -> None:
        self._whole, self._graph, self._seeds, self._plan = whole, whole.planner.graph, seeds, plan
        self._ways = cache(lambda seed: list(regions_around(self._graph, seed)))

    def at_little_cost(self) -> Planned:
        whole = self._whole
        target = whole.memory.peak - max(LARGE_SHARE * whole.memory.peak, LARGE_BYTES)
        for count in USUAL_COUNTS:
            regions = self._regions(target, count)
            trial = self._trial(regions, count) if self._hope(regions, count) <= target else None
            if trial is None or trial.memory.peak > target:
                break
            if trial.seconds <= (1 + PATIENCE) * whole.seconds:
                return trial
        return whole

    def within(self, limit: float) -> Planned:
        """Or else the smallest."""
        best, peaks = self._whole, dict[int, int]()
        for count in COUNTS:
            if best.memory.peak <= limit:
                break
            regions = self._regions(limit, count)
            least = max(self._hope(regions, count), _extrapolated(peaks, count))
            is_a_low = count in (MOST_ROUNDINGS, COUNTS[-1]) and least < best.memory.peak
            if (is_a_low or least <= limit) and (trial := self._trial(regions, count)):
                best = min(best, trial, key=lambda own: own.memory.peak)
                peaks |= {count: trial.memory.peak} if count > MOST_ROUNDINGS else {}  # Sums then take more room.
        return best

    def _trial(self, regions: Sequence[Region], count: int) -> Planned | None:
        with hinting(self._graph.hints):
            graph = chunked(self._graph, regions, count) if regions else None
        return self._plan(graph) if graph else None

    def _hope(self, regions: Sequence[Region], count: int) -> float:
        """The peak, were chunks to cost no memory of their own."""
        memory = self._whole.memory
        held = list(map(float, memory.held))
        for life in (life for life in memory.lives if any(life.buffer in region.runs for region in regions)):
            for number in range(life.first, min(life.last + 1, len(held))):
                held[number] -= life.bytes * (1 - 1 / count)
        return max(held, default=0)

    def _regions(self, target: float, count: int) -> list[Region]:
        """Those with a buffer that is alive where more than the target is held. No two interleave."""
        memory, position, found = self._whole.memory, self._graph.position, list[Region]()
        over = [number for number, held in enumerate(memory.held) if held > target]
        guilty = {life.buffer for life in memory.lives if any(life.first <= number <= life.last for number in over)}
        taken: set[int] = set()
        with hinting(self._graph.hints):
            seeds = (seed for seed in self._seeds if buffer_bytes(seed) >= LEAST_SHARE * memory.peak)
            for seed in sorted(seeds, key=buffer_bytes, reverse=True):
                ways = self._ways(seed) if position[seed] not in taken else []
                useful = [own for own in ways if not guilty.isdisjoint(own.core.difference(own.results))]
                if free := [own for own in useful if taken.isdisjoint(_span(own, self._graph))]:
                    found.append(min(free, key=lambda own: sum(_traffic(own, count))))
                    taken.update(_span(found[-1], self._graph))
        return found


def _extrapolated(peaks: dict[int, int], count: int) -> float:
    """The least peak for more chunks than the last two trials had. What falls at all falls as `1 / count`."""
    if len(peaks) < 2:
        return 0
    (few, high), (more, low) = list(peaks.items())[-2:]
    return low - max(high - low, 0) * (1 / more - 1 / count) / (1 / few - 1 / more)


def _span(region: Region, graph: Graph) -> range:
    places = [graph.position[node] for node in (*region.core, *region.results)]
    return range(min(places), max(places) + 1)


def _traffic(region: Region, count: int) -> Iterator[float]:
    """The bytes that each chunk adds, or that a short axis leaves in a chunk."""
    yield max(map(buffer_bytes, region.core)) * count / min(hint(region.length), count)
    yield from (buffer_bytes(arg) for node in region.runs for arg, use in region.uses(node) if use is None)
    sums = (node for node in region.results if is_summed(node, region.runs[node]))
    yield from (buffer_bytes(node) * (2 if count <= MOST_ROUNDINGS else 6) for node in sums)
