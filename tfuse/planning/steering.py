"""Who may replace an automatic schedule, in this order: the tuner, a recipe, and the `schedule` function."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import sympy

from tfuse.errors import Error, ScheduleError
from tfuse.graph.node import Graph, Node
from tfuse.planning.fitting import require_room
from tfuse.planning.recipe import Bound, Recipe
from tfuse.planning.segment import Segment
from tfuse.planning.stopwatch import Stopwatch
from tfuse.planning.tuning import may_time, tuned
from tfuse.sched.device import Device
from tfuse.sched.schedule import Schedule
from tfuse.sched.search import Stages, stages_of
from tfuse.segment.directed import Directions, Products, refusing
from tfuse.segment.memory import Room
from tfuse.segment.pricing import Pricer, Scheduled
from tfuse.segment.steps import Reschedule, Step, segment

ScheduleHook = Callable[[Segment], Schedule | None]
Sizes = Mapping[sympy.Symbol, int]


class Settings(NamedTuple):
    """The options that concern a plan."""

    hook: ScheduleHook | None = None
    autotune: bool = False
    contract: bool = True  # whether a product and a sum may be rounded only once
    batch_invariant: bool = False
    recipes: tuple[Recipe, ...] = ()
    backward: bool = False
    products: Products = "library"
    memory_limit: float = math.inf
    shuns_fleeting: bool = False  # as `Directions` has it


_Stored = tuple[Settings, Mapping[Node, str], ScheduleError | None]
_accepted: WeakSet[Recipe] = WeakSet()


class Steering:
    def __init__(self, settings: Settings, names: Mapping[Node, str]) -> None:
        self._settings, self._recipe = settings, Bound(settings.recipes, names)
        self._refusal: ScheduleError | None = None

    def __getstate__(self) -> _Stored:
        return self._settings, self.directions.names, self._refusal

    def __setstate__(self, state: _Stored) -> None:
        """A plan from the cache takes this process's recipe, and accepts it or warns as planning did."""
        self._settings, names, self._refusal = state
        self._recipe = Bound(self._settings.recipes, names)
        if self._refusal:
            self._drop_recipe(self._refusal)
        _accepted.add(self._recipe.recipe)

    def _drop_recipe(self, refusal: ScheduleError) -> None:
        _warn(refusal)
        self._recipe, self._refusal = Bound((), self.directions.names), refusal

    @property
    def directions(self) -> Directions:
        is_settled = self._recipe.recipe.products is not None and self._settings.products == "auto"
        products = "library" if is_settled else self._settings.products
        return self._recipe.directions._replace(products=products, shuns_fleeting=self._settings.shuns_fleeting)

    def steps(self, graph: Graph, price: Pricer, reschedule: Reschedule, room: Room) -> list[Step]:
        """A recipe that was accepted once never stops a call, as one with a size of 1 might: it has other axes."""
        is_timed = self._settings.autotune and may_time(room.device)
        timer = Stopwatch(graph, price, self._settings.contract) if is_timed else None
        try:
            steps = segment(graph, price, self.directions._replace(timer=timer), reschedule, room)
        except ScheduleError as refusal:
            if self._recipe.recipe not in _accepted:
                raise
            self._drop_recipe(refusal)
            return self.steps(graph, price, reschedule, room)
        _accepted.add(self._recipe.recipe)
        return steps

    def __call__(
        self, price: Pricer, sizes: Sizes, show: Callable[[Step], Segment], one: Scheduled, reason: str
    ) -> Scheduled:
        """The hook sees each domain as a segment of its own."""
        settings, (fragment, domains) = self._settings, one
        gpu = fragment.roots[0].device
        with refusing(f"the schedule for {self.directions.label(fragment.roots)} is refused"):
            steered = []
            for stages, rewrite in zip(domains, self._recipe.rewrites(fragment.roots, len(domains)), strict=False):
                if rewrite:
                    stages = _replaced(stages, partial(rewrite, stages[0].nest.schedule), price.device, settings)
                # Only the sizes of a real call are known to keep every address inside its buffer.
                elif settings.autotune and gpu.type == "cuda" and fragment.size_symbols <= sizes.keys():
                    stages = tuned(stages, price.device, gpu, price.variant.hints(sizes), settings.contract)
                if settings.hook:
                    alone = Step((Scheduled(fragment, (stages,)),), None, fragment.roots, fragment.loads, reason)
                    stages = _replaced(stages, partial(settings.hook, show(alone)), price.device, settings)
                steered.append(stages)
        return Scheduled(fragment, tuple(steered))

    def lenient(
        self, price: Pricer, sizes: Sizes, show: Callable[[Step], Segment]
    ) -> Callable[[Scheduled, str], Scheduled]:
        """For a later class of sizes. The plan is running by then, and must finish."""
        strict = partial(self, price, sizes, show)

        def steer(one: Scheduled, reason: str) -> Scheduled:
            try:
                return strict(one, reason)
            except ScheduleError as refusal:
                _warn(refusal)
                return one

        return steer


def _warn(refusal: ScheduleError) -> None:
    warnings.warn(f"the automatic schedule serves these sizes, for which {refusal}", stacklevel=2)


def _replaced(stages: Stages, users: Callable[[], object], device: Device, settings: Settings) -> Stages:
    try:
        schedule = users()
    except Error:
        raise
    except Exception as error:
        mistaken = isinstance(error, AttributeError) and isinstance(error.obj, Segment)
        advice = "; it is given a Segment, whose schedule is segment.schedule" * mistaken
        raise ScheduleError(f"its function raised {error!r}{advice}") from error
    if schedule is None:
        return stages
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"a schedule function must return a Schedule or None, not {type(schedule).__name__}")
    if schedule.reset() != stages[0].nest.schedule.reset():
        raise ScheduleError("it belongs to another segment; derive it from the one that is given")
    stages = stages_of(schedule, device)
    require_room(stages[0], device, settings.contract)
    return stages
