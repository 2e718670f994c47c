"""What a fragment costs: roughly, or with each of its domains under the best schedule that `sched` finds."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar

import sympy

from tfuse.errors import ScheduleError
from tfuse.graph.node import Node
from tfuse.graph.variants import Variant
from tfuse.sched.device import Device
from tfuse.sched.domain import Domain, domains
from tfuse.sched.dot_estimate import dot_estimate, seconds_without_dots
from tfuse.sched.estimate import Estimate, estimate
from tfuse.sched.fragment import Fragment
from tfuse.sched.library_cost import library_seconds, matmul_of
from tfuse.sched.profile import floor_bytes
from tfuse.sched.search import Stage, Stages, best_stages

Found = TypeVar("Found")

# Triton's compile time grows faster than a kernel's length.
MAX_NODES = 600
MEMO_SIZE = 8192


class Scheduled(NamedTuple):
    """A fragment, and for each of its domains the stages that compute it."""

    fragment: Fragment
    domains: tuple[Stages, ...]


class Price(NamedTuple):
    seconds: float  # launches included
    bytes: float
    domains: int


class Launched(NamedTuple):
    """A stage as a range of a launch's programs, and which domain of which of the step's fragments it computes."""

    fragment: int
    domain: int
    stage: Stage


def launches(scheduled: Iterable[Scheduled]) -> list[list[Launched]]:
    """Stages that are equally far along, and agree on warps, share a launch. One with dots fills the GPU alone."""
    shared: dict[tuple[int, ...], list[Launched]] = defaultdict(list)
    for fragment_number, one in enumerate(scheduled):
        for domain_number, stages in enumerate(one.domains):
            for depth, stage in enumerate(stages):
                schedule, own = stage.nest.schedule, (fragment_number, domain_number)
                shared[(depth, schedule.warp_count, *(own if schedule.dots else ()))].append(Launched(*own, stage))
    return [shared[key] for key in sorted(shared)]


def predicted_seconds(scheduled: Iterable[Scheduled], device: Device) -> float:
    total = 0.0
    for launch in launches(scheduled):
        costs = [piece.stage.cost for piece in launch]
        # The domains of one launch run side by side, so all but the longest only add their traffic.
        longest = max(costs, key=lambda cost: cost.seconds)
        total += device.launch_seconds + longest.seconds + sum(c.busy_seconds for c in costs) - longest.busy_seconds
    return total


def call_seconds(call: Node, variant: Variant, device: Device) -> float:
    """Of a matrix product in its library."""
    return library_seconds(matmul_of(call, variant), device)


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us"


def in_bytes(count: int) -> str:
    units = (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")
    return next((f"{count / n:.3g} {unit}" for n, unit in units if count >= 0.9995 * n), f"{count} B")


def bytes_moved(scheduled: Iterable[Scheduled]) -> float:
    return sum(stage.cost.bytes for one in scheduled for stages in one.domains for stage in stages)


def scratch_bytes(scheduled: Iterable[Scheduled]) -> int:
    """Of the partial results of their folds."""
    domains = (stage.nest.schedule.domain for one in scheduled for stages in one.domains for stage in stages)
    return sum(domain.partial_bytes for domain in domains)


def least_bytes(scheduled: Iterable[Scheduled]) -> float:
    """What they must move whatever their schedules."""
    return sum(floor_bytes(stages[0].nest.schedule.domain) for one in scheduled for stages in one.domains)


@lru_cache(maxsize=256)
def _variant(classes: frozenset[tuple[sympy.Symbol, tuple[int, int, int]]]) -> Variant:
    return Variant(dict(classes))


class Pricer:
    """Schedules fragments for one device and one class of sizes. Equal fragments are scheduled once."""

    _memo: ClassVar[OrderedDict[tuple[Any, ...], Any]] = OrderedDict()

    def __init__(self, device: Device, classes: Mapping[sympy.Symbol, tuple[int, int, int]]) -> None:
        self.device, self.classes = device, classes
        self.variant = _variant(frozenset(classes.items()))

    def variant_for(self, symbols: Iterable[sympy.Symbol]) -> Variant:
        """The variant that knows only these symbols."""
        return _variant(frozenset((s, self.classes[s]) for s in symbols if s in self.classes))

    def __call__(self, fragment: Fragment) -> Scheduled:
        """Raises `ScheduleError` if no kernel can compute the fragment."""
        return Scheduled(fragment, self._once(_scheduled, fragment, fragment.key))

    def exactly(self, fragment: Fragment) -> Price:
        return self._once(_priced, fragment, fragment.outline)

    def roughly(self, fragment: Fragment) -> Price:
        """Found without scheduling. It accepts a few fragments that no kernel can compute."""
        return self._once(_estimated, fragment, fragment.outline)

    def _once(self, find: Callable[[Fragment, Variant, Device], Found], fragment: Fragment, key: Hashable) -> Found:
        if len(fragment.body) > MAX_NODES and sum(node.op == "map" for node in fragment.body) > MAX_NODES:
            raise ScheduleError(f"a kernel holds at most {MAX_NODES} operations")
        classes = frozenset((s, self.classes[s]) for s in fragment.size_symbols if s in self.classes)
        found: Found | str | None = self._memo.get(whole := (find, key, classes, self.device))
        if found is None:
            try:
                found = find(fragment, _variant(classes), self.device)
            except ScheduleError as refusal:
                found = str(refusal)
            self._memo[whole] = found
            if len(self._memo) > MEMO_SIZE:
                self._memo.popitem(last=False)
        if isinstance(found, str):
            raise ScheduleError(found)
        return found


def _scheduled(fragment: Fragment, variant: Variant, device: Device) -> tuple[Stages, ...]:
    return tuple(best_stages(domain, device) for domain in domains(fragment, variant))


def _priced(fragment: Fragment, variant: Variant, device: Device) -> Price:
    one = Pricer(device, variant.classes)(fragment)
    return Price(predicted_seconds([one], device), bytes_moved([one]), len(one.domains))


def _estimated(fragment: Fragment, variant: Variant, device: Device) -> Price:
    def least(domain: Domain) -> Estimate:
        if not (domain.products and device.has_dots):
            return estimate(domain, device)
        dotted = dot_estimate(domain, device)
        if dotted.seconds < seconds_without_dots(domain, device):
            return dotted
        return min(estimate(domain, device), dotted, key=lambda own: own.total(device))

    found = list(map(least, domains(fragment, variant, named=False)))
    launches = max((own.launches for own in found), default=0)
    together = Estimate(sum(own.seconds for own in found), launches, sum(own.bytes for own in found))
    return Price(together.total(device), together.bytes, len(found))
