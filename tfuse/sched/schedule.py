"""The schedule: immutable data that factors each axis into grid x loop x unroll x lane."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from tfuse.errors import ScheduleError
from tfuse.graph.extents import Extent, bounds, canonical, ceil_divide, power_of_two
from tfuse.graph.index import ZERO, Axis, Index
from tfuse.sched.domain import Domain
from tfuse.sched.peeling import peeled
from tfuse.sched.values import Op

Role = Literal["grid", "loop", "unroll", "lane"]

MAX_LANES = 1 << 20  # Triton's limit on the elements of a tile
MAX_UNROLL = 64
MAX_STAGES = 16


class Leaf(NamedTuple):
    """An axis of the loop nest that a schedule has arrived at."""

    axis: Axis
    roots: frozenset[Axis]  # the domain's axes that it is made from
    role: Role = "loop"
    stages: int = 1
    explicit: bool = False
    limited: bool = True  # whether running past its extent breaks one of the schedule's limits


class Limit(NamedTuple):
    """Whatever varies along one of `roots` is masked unless `index < extent`."""

    index: Index  # type: ignore[assignment]
    extent: Extent
    roots: frozenset[Axis]


@dataclass(frozen=True, repr=False)
class Schedule:
    """How one kernel walks its axes. Each primitive returns a new schedule, or raises `ScheduleError`.

    An axis that is given no role is a loop. Axes are listed from the outermost to the innermost.
    """

    domain: Domain
    leaves: tuple[Leaf, ...]
    coordinates: tuple[Index, ...]  # each of the domain's axes, in terms of the leaves
    limits: tuple[Limit, ...]
    warp_count: int = 4
    unswitched: str | None = None
    dots: frozenset[str] = frozenset()  # the lanes along which tensor cores add
    copied: frozenset[Op] = frozenset()  # "load" and "store", if the copy engine makes those that it can
    skipped: str | None = None
    programs: int = 0  # if any, they take the tiles of the grid in turns
    flatten: bool = False
    calls: tuple[str, ...] = ()

    @staticmethod
    def of(domain: Domain) -> Schedule:
        leaves = tuple(Leaf(axis, frozenset([axis])) for axis in domain.axes)
        limits = tuple(Limit(Index.of(leaf.axis), leaf.axis.extent, leaf.roots) for leaf in leaves)
        return Schedule(domain, leaves, tuple(map(Index.of, domain.axes)), limits)

    def __repr__(self) -> str:
        return "schedule.reset()" + "".join(self.calls)

    @property
    def axes(self) -> dict[str, Extent]:
        """The extent of each axis, by name."""
        return {leaf.axis.name: leaf.axis.extent for leaf in self.leaves}

    @property
    def roles(self) -> dict[str, Role]:
        return {leaf.axis.name: leaf.role for leaf in self.leaves}

    def reset(self) -> Schedule:
        """The schedule that no primitive was applied to: one program, and a loop for each axis."""
        return Schedule.of(self.domain.unpeeled or self.domain)

    def peel(self, axis: str) -> Schedule:
        """Start `axis` where its largest tensor reaches a 16-byte boundary, so that rows of any length load as vectors.

        j < 1001   ->   j.edge < 9,  j < 992
        """
        if self.calls:
            raise ScheduleError(f"cannot peel {axis!r} after other primitives; start from schedule.reset()")
        return replace(Schedule.of(peeled(self.domain, self._leaf(axis).axis)), calls=(f".peel({axis!r})",))

    def split(self, axis: str, factor: int, *, inner: bool = True) -> Schedule:
        """Split `axis` in two. `factor` is the extent of the inner part, or else of the outer one.

        i < n   ->   i.outer < ceil(n / factor),  i.inner < factor
        """
        leaf = self._plain_leaf(axis, "split")
        if type(factor) is not int or factor < 1:
            raise ScheduleError(f"cannot split {axis!r} by {factor!r}: the factor must be a positive int")
        rest = ceil_divide(leaf.axis.extent, factor)
        outer = Axis(f"{axis}.outer", rest if inner else factor)
        within = Axis(f"{axis}.inner", factor if inner else rest)
        parts = [Leaf(outer, leaf.roots), Leaf(within, leaf.roots, limited=False)]
        index = Index.sum([(Index.of(outer), within.extent), (Index.of(within), 1)])
        step = f".split({axis!r}, {factor}{'' if inner else ', inner=False'})"
        return self._limiting(leaf)._replacing({leaf: parts}, {leaf.axis: index}, step)

    def merge(self, outer: str, inner: str, name: str | None = None) -> Schedule:
        """Merge two axes into one, which takes the place of the inner. It is called `name`, or by both names.

        i < m,  j < n   ->   i*j < m * n
        """
        a, b = self._plain_leaf(outer, "merge"), self._plain_leaf(inner, "merge")
        if a is b:
            raise ScheduleError(f"cannot merge {outer!r} with itself")
        # An axis of one element adds nothing, and must not lend the other's extent to its own folds and stores.
        units = [leaf for leaf in (a, b) if leaf.axis.extent == 1 and all(root.extent == 1 for root in leaf.roots)]
        roots = b.roots if a in units else a.roots if b in units else a.roots | b.roots
        binders = {self.domain.binders(root) for root in roots}
        if len(binders) > 1:
            raise ScheduleError(f"cannot merge {outer!r} and {inner!r}: a fold or a store runs over only one of them")
        merged = Axis(name or f"{outer}*{inner}", canonical(a.axis.extent * b.axis.extent))
        if merged.name in self.axes.keys() - {outer, inner}:
            raise ScheduleError(f"cannot merge into {merged.name!r}: there is such an axis already")
        quotient, remainder = (ZERO, Index.of(merged)) if a in units else Index.of(merged).divmod(b.axis.extent)
        step = f".merge({outer!r}, {inner!r}{f', {name!r}' if name else ''})"
        # Past its end the outer coordinate overruns, and the inner one, a remainder, stays in range.
        leaves = {a: [], b: [Leaf(merged, roots, limited=a.limited and bool(quotient.terms))]}
        return self._replacing(leaves, {a.axis: quotient, b.axis: remainder}, step)

    def reorder(self, *axes: str) -> Schedule:
        """Put the named axes in this order, in the places that they hold among the others.

        i, j, k   ->   reorder("k", "i")   ->   k, j, i
        """
        if len(set(axes)) != len(axes):
            raise ScheduleError(f"cannot reorder {axes}: an axis is named twice")
        moved = iter([self._leaf(axis) for axis in axes])
        leaves = tuple(next(moved) if leaf.axis.name in axes else leaf for leaf in self.leaves)
        return replace(self, leaves=leaves, calls=(*self.calls, f".reorder({', '.join(map(repr, axes))})"))

    def reverse(self, axis: str) -> Schedule:
        """Walk a grid axis from its end, so that its last programs start first.

        i < n   ->   n - 1 - i
        """
        leaf = self._leaf(axis)
        if leaf.role != "grid":
            raise ScheduleError(f"cannot reverse {axis!r}: it is {leaf.role}, and not a grid axis")
        backwards = Index({leaf.axis: -1}, canonical(leaf.axis.extent - 1))
        return self._replacing({}, {leaf.axis: backwards}, f".reverse({axis!r})")

    def parallelize(self, axis: str, role: Role) -> Schedule:
        """Give `axis` its role: programs of the `"grid"`, a `"loop"`, copies of the code (`"unroll"`), or `"lane"`s.

        Lanes are padded to a power of two, and masked.
        """
        leaf = self._leaf(axis)
        if role not in get_args(Role):
            raise ScheduleError(f"{role!r} is not a role; the roles are {', '.join(get_args(Role))}")
        if axis in self.dots and role != "lane":
            raise ScheduleError(f"cannot make {axis!r} {role}: a dot runs along it")
        if leaf.stages > 1 and role != "loop":
            raise ScheduleError(f"cannot make {axis!r} {role}: it is pipelined")
        step = f".parallelize({axis!r}, {role!r})"
        extent = leaf.axis.extent
        if role in ("lane", "unroll"):
            most, limit = bounds(extent)[1], MAX_LANES if role == "lane" else MAX_UNROLL
            if most > limit:
                size = "has no known bound" if most == math.inf else f"may reach {most}"
                raise ScheduleError(f"cannot make {axis!r} {role}: its extent {size}, over {limit}; split it first")
            extent = power_of_two(int(most)) if role == "lane" else max(int(most), 1)
        padded = Axis(axis, extent)
        limited = self if extent == leaf.axis.extent else self._limiting(leaf)
        indices = {} if padded == leaf.axis else {leaf.axis: Index.of(padded)}
        return limited._replacing({leaf: [leaf._replace(axis=padded, role=role)]}, indices, step)

    def unswitch(self, axis: str) -> Schedule:
        """For each value of `axis`, test once whether any tile inside it overhangs, and if none does, drop the masks.

        for i.outer: body(masked)   ->   for i.outer: body(unmasked) if interior(i.outer) else body(masked)
        """
        self._leaf(axis)
        return replace(self, unswitched=axis, calls=(*self.calls, f".unswitch({axis!r})"))

    def pipeline(self, axis: str, stages: int = 2, *, explicit: bool = False) -> Schedule:
        """Run the loads of loop `axis` `stages - 1` iterations ahead.

        Triton does so through shared memory. With `explicit`, the kernel itself does, in registers.
        """
        leaf = self._leaf(axis)
        if leaf.role != "loop":
            raise ScheduleError(f"cannot pipeline {axis!r}: it is {leaf.role}, not a loop")
        if type(stages) is not int or not 1 <= stages <= MAX_STAGES:
            raise ScheduleError(f"cannot pipeline {axis!r} in {stages!r} stages: give an int from 1 to {MAX_STAGES}")
        step = f".pipeline({axis!r}, {stages}{', explicit=True' if explicit else ''})"
        return self._replacing({leaf: [leaf._replace(stages=stages, explicit=explicit)]}, {}, step)

    def dot(self, axis: str) -> Schedule:
        """Give tensor cores the products that are summed along the lanes of `axis`.

        The factor whose lanes come first gives the rows. Neither may have a lane that the other has too.

        sum(a[i, k] * b[j, k], k)   ->   tl.dot(a, b.T)
        """
        leaf = self._leaf(axis)
        if not any(leaf.roots & product.depth for product in self.domain.products.values()):
            raise ScheduleError(
                f"cannot use a dot along {axis!r}: no product that tensor cores take is summed along it"
            )
        if leaf.role != "lane":
            raise ScheduleError(f"cannot use a dot along {axis!r}: it is {leaf.role}, and must be lanes")
        return replace(self, dots=self.dots | {axis}, calls=(*self.calls, f".dot({axis!r})"))

    def skip(self, axis: str) -> Schedule:
        """Find first, in a sweep of its own, where masks on data open and close along a loop, and run only that part.

        Masks on positions bound a loop without this.
        """
        self._require_a_dot("skip")
        if (role := self._leaf(axis).role) != "loop":
            raise ScheduleError(f"cannot skip along {axis!r}: it is {role}, not a loop")
        return replace(self, skipped=axis, calls=(*self.calls, f".skip({axis!r})"))

    def tma(self, *, stores: bool = True) -> Schedule:
        """Let the copy engine load the operands of dots, and store tiles, where those are boxes in aligned matrices.

        Every other access uses pointers, as all do before sm_90.
        """
        self._require_a_dot("tma")
        copied = frozenset[Op](["load", "store"] if stores else ["load"])
        return replace(self, copied=copied, calls=(*self.calls, ".tma()" if stores else ".tma(stores=False)"))

    def persist(self, programs: int, *, flatten: bool = False) -> Schedule:
        """Start at most this many programs, which take the tiles of the grid in turns.

        With `flatten`, one pipeline spans them, so that a tile's first loads overlap the end of the one before.
        """
        self._require_a_dot("persist")
        if type(programs) is not int or not 0 < programs < 2**16:
            raise ScheduleError(f"cannot persist in {programs!r} programs: give a positive int below 65536")
        step = f".persist({programs}{', flatten=True' if flatten else ''})"
        return replace(self, programs=programs, flatten=bool(flatten), calls=(*self.calls, step))

    def warps(self, count: int) -> Schedule:
        """Run each program on `count` warps."""
        if type(count) is not int or count not in (1, 2, 4, 8, 16, 32):
            raise ScheduleError(f"cannot use {count!r} warps: give a power of two up to 32")
        return replace(self, warp_count=count, calls=(*self.calls, f".warps({count})"))

    def _leaf(self, name: str) -> Leaf:
        for leaf in self.leaves:
            if leaf.axis.name == name:
                return leaf
        advice = ". To start anew, use schedule.reset()" * (name in self.reset().axes)
        raise ScheduleError(f"there is no axis {name!r}; the axes are {', '.join(self.axes) or 'none'}{advice}")

    def _require_a_dot(self, primitive: str) -> None:
        if not self.dots:
            raise ScheduleError(f"{primitive} is for kernels with tensor cores; apply dot first")

    def _plain_leaf(self, name: str, verb: str) -> Leaf:
        leaf = self._leaf(name)
        if leaf.role != "loop" or leaf.stages > 1 or name == self.unswitched:
            state = leaf.role if leaf.role != "loop" else "pipelined" if leaf.stages > 1 else "unswitched"
            raise ScheduleError(f"cannot {verb} {name!r}: it is {state} already; start from schedule.reset()")
        return leaf

    def _limiting(self, leaf: Leaf) -> Schedule:
        """Prepare for the leaf to run past its extent."""
        limit = Limit(Index.of(leaf.axis), leaf.axis.extent, leaf.roots)
        return self if leaf.limited else replace(self, limits=(*self.limits, limit))

    def _replacing(self, leaves: Mapping[Leaf, list[Leaf]], indices: Mapping[Axis, Index], step: str) -> Schedule:
        def new(index: Index) -> Index:
            if index.axes.isdisjoint(indices):
                return index
            return index.substitute(lambda leaf: indices.get(leaf) if isinstance(leaf, Axis) else None)

        return replace(
            self,
            leaves=tuple(part for leaf in self.leaves for part in leaves.get(leaf, [leaf])),
            coordinates=tuple(map(new, self.coordinates)) if indices else self.coordinates,
            limits=tuple(Limit(new(own.index), own.extent, own.roots) for own in self.limits)
            if indices
            else self.limits,
            calls=(*self.calls, step),
        )
