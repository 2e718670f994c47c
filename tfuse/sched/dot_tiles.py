"""Applies a schedule that has dots. Its products go to tensor cores, and its carries learn which iterations matter."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial, reduce

import torch

from tfuse.errors import ScheduleError
from tfuse.graph.extents import canonical
from tfuse.graph.index import ALWAYS, ZERO, Axis, Guard, Guards, Index, Loaded, conjunction, guard
from tfuse.graph.invariance import IN_ORDER
from tfuse.graph.pointwise import INTEGERS
from tfuse.sched import values
from tfuse.sched.dots import Dots, Factor
from tfuse.sched.masks import data_masks, provisos, support
from tfuse.sched.monoids import MONOIDS, WEIGHTED, State, identity, is_pairwise
from tfuse.sched.products import rebalanced
from tfuse.sched.schedule import Schedule
from tfuse.sched.tiles import Tiler, listed, reducer
from tfuse.sched.values import NO_AXES, Value

# For a comparison, and whether it is negated: 0 if it bounds its first operand from above, and 1 if from below.
_BOUNDS: dict[object, tuple[int, ...]] = {
    ("eq", False): (0, 1),
    ("ne", True): (0, 1),
    ("le", False): (0,),
    ("ge", False): (1,),
}


class DotTiler(Tiler):
    def __init__(self, schedule: Schedule, keep_units: bool) -> None:
        super().__init__(schedule, keep_units)
        self.dots = Dots(self.lanes, self.flats)
        self.dotted = NO_AXES.union(*(leaf.roots for leaf in schedule.leaves if leaf.axis.name in schedule.dots))
        self.skipped = next((leaf.axis for leaf in self.leaves if leaf.axis.name == schedule.skipped), None)

    def lower(self, value: Value) -> None:
        if value.op == "scan" or is_pairwise(value):
            kind = "scan" if value.op == "scan" else "batch-invariant sum"
            raise ScheduleError(f"the {kind} along {listed(value.over)} cannot share a kernel with a dot")
        if value.op == "map" and value.arg == "add" and (total := self.in_one_accumulator(value)):
            self.new[value] = total
        else:
            super().lower(value)

    def lower_now(self, wanted: Iterable[Value]) -> None:
        """Ahead of their turn."""
        for value in values.in_order(wanted, self.states.keys() | self.new.keys()):
            self.lower(value)

    def fold(self, fold: Value) -> State:
        if fold.over & self.dotted and fold in self.domain.products:
            mask = self.mask(fold.over)
            return self.weighted(fold, mask) if fold.arg in WEIGHTED else (self.product(fold, mask),)
        if fold.arg == "exponentials" and (weighted := self.having_statistics(fold)):
            self.lower_now([weighted])
            return self.states[weighted][:2]
        return super().fold(fold)

    def reduces_each_tile(self, state: State, lanes: frozenset[Axis]) -> bool:
        """A dot's accumulator leaves no room for another."""
        return True

    def product(self, fold: Value, mask: Guards) -> Value:
        factors, lanes = self.factors(fold)
        if fold.arg == IN_ORDER and not self.in_order(fold.over, "loop"):
            raise ScheduleError(f"a product that adds in order needs a loop around lanes along {listed(fold.over)}")
        total = reducer(self.parts(fold.over, "unroll"), ALWAYS)("add", self.dots.product(factors, lanes, mask))
        if self.parts(fold.over, "loop"):
            total = values.part(self.carry(fold, "add", (total,)), 0)
        return self.dots.unflattened(total)

    def weighted(self, fold: Value, mask: Guards) -> State:
        """Each tile's weights are taken relative to the highest exponent so far, so its dot adds to the sum at once."""
        ((own, dtype), other), lanes = self.factors(fold)
        if self.parts(fold.over, "unroll"):
            raise ScheduleError(f"a dot that a softmax weights cannot be unrolled along {listed(fold.over)}")
        loops, join = self.parts(fold.over, "loop"), reducer(lanes, ALWAYS)
        x = values.select(mask, self.new[fold.sources[0]], identity("maximum", fold.dtype))
        highest, old = join("maximum", x), MONOIDS[fold.name].identity(fold.sources)[0]
        old = Value("running", fold.dtype, 0, over=highest.axes | loops) if loops else old
        shift = values.apply("maximum", old, highest)
        weight, decay = (values.apply("fast_exp", values.apply("sub", y, shift)) for y in (x, old))
        exact = values.apply("mul", own, weight)
        dot = self.dots.product([Factor(exact, dtype), other], lanes, mask)
        exact = exact if exact is weight else values.select(mask, exact, identity("add", fold.dtype))
        kept = (exact, values.rounded(exact, dtype)) if fold.arg == "balanced" else ()
        terms = [weight, dot, *(term for term in kept if term is not weight)]
        state = shift, *(term if term is dot else join("add", term) for term in terms)
        if loops:
            state = shift, *(self.after_decay(own, k, decay, loops) for k, own in enumerate(state[1:], 1))
            carry = self.carry(fold, fold.name, state)
            lacking = carry.axes.intersection(self.lanes)
            state = tuple(values.part(carry, k, lacking - own.axes) for k, own in enumerate(state))
        shift, *sums = map(self.dots.unflattened, state)
        total = dict(zip(terms, sums, strict=True))
        return shift, total[weight], rebalanced(total[dot], total[exact], total[kept[1]], dtype) if kept else total[dot]

    def after_decay(self, tile: Value, component: int, decay: Value, loops: frozenset[Axis]) -> Value:
        """A tile's sum, added to that of the tiles before it."""
        so_far = Value("running", tile.dtype, component, over=tile.axes | loops)
        if tile.op != "dot":
            return values.apply("add", values.apply("mul", so_far, decay), tile)
        so_far = values.apply("mul", so_far, self.dots.along(decay, tile))
        return Value("dot", tile.dtype, None, (*tile.sources, so_far), over=tile.over)

    def having_statistics(self, fold: Value) -> Value | None:
        """A weighted dot that computes these exponentials anyway, in no further loop."""
        for own in self.domain.products if fold.over & self.dotted else ():
            is_alike = own.arg in WEIGHTED and (own.sources[0], own.over) == (fold.sources[0], fold.over)
            if is_alike and not self.parts(own.axes - fold.axes, "loop", "unroll"):
                return own
        return None

    def factors(self, fold: Value) -> tuple[list[Factor], frozenset[Axis]]:
        """With the lanes that they are summed along."""
        if not (lanes := self.parts(fold.over, "lane")):
            raise ScheduleError(f"a dot along {listed(fold.over)} needs more than one lane there")
        return [Factor(self.new[own], own.arg_as(torch.dtype)) for own in fold.sources[-1].sources], lanes

    def carry(self, fold: Value, monoid: str, state: State, mask: Guards = ALWAYS) -> Value:
        """Its index only makes it wait for the bounds that data give its loop."""
        loops, ends = self.parts(fold.over, "loop"), ZERO
        guards = values.rebuild(values.test(support(fold)), lambda own: own, self.coordinates).guards
        if self.skipped in loops and (opens := data_masks(fold, self.domain.products.values())):
            first, last = (self.end(op, fold, opens, guards) for op in ("minimum", "maximum"))
            at, ends = Index.of(self.skipped), first + last
            guards |= {Guard(at + first * -1, ">=", 0), Guard(at + last * -1, "<", 0)}
        if guards and (fails := self.any_failing(fold, self.shared_provisos(fold))):
            guards, ends = conjunction(_unless(fails, own) for own in guards), ends + fails
        carry = Value("carry", fold.dtype, monoid, state, ends, mask, loops)
        self.supports[carry] = guards
        return carry

    def shared_provisos(self, fold: Value) -> list[Value]:
        """Also those of the folds that may share its loop, which only the guards that all have can bound."""
        siblings = (own for own in self.domain.folds if own.over == fold.over and own.op == "fold")
        found = (own for sibling in siblings for own in provisos(sibling, self.domain.products.values()))
        within = (own for own in dict.fromkeys(found) if own.axes <= fold.axes | fold.over)
        mine = provisos(fold, self.domain.products.values())
        return [own for own in within if own in mine or not any(v.op == "fold" for v in values.in_order([own]))]

    def any_failing(self, fold: Value, conditions: list[Value]) -> Index | None:
        """1 if one of them is false anywhere in the tile or along the fold, and else 0."""
        if not conditions:
            return None
        self.lower_now(conditions)
        holds = reduce(partial(values.apply, "bitwise_and"), map(self.new.__getitem__, conditions))
        roots = NO_AXES.union(*(own.axes for own in conditions))
        fails = values.convert(values.apply("bitwise_not", holds), torch.int32)
        fails = values.select(self.mask(roots), fails, values.const(0, torch.int32))
        fails = reducer(self.parts(roots & fold.over, "unroll"), ALWAYS)("maximum", fails)
        if loops := self.parts(roots & fold.over, "loop"):
            fails = values.part(Value("carry", torch.int32, "maximum", (fails,), over=loops), 0)
        return Index.of(Loaded(reducer(self.parts(roots, "lane"), ALWAYS)("maximum", fails), 2))

    def end(self, op: str, fold: Value, conditions: list[Value], guards: Guards) -> Index:
        """The first iteration in which the conditions hold anywhere, or the one after the last."""
        assert self.skipped is not None
        self.lower_now(conditions)
        holds = reduce(partial(values.apply, "bitwise_and"), (self.relaxed(own, fold) for own in conditions))
        lanes, along = holds.axes.intersection(self.lanes), self.parts(fold.over, "lane")
        varying = (root for own in conditions for root in own.axes if self.parts(frozenset([root]), "lane") & lanes)
        holds = reducer(lanes - along, self.mask(frozenset(varying)))("maximum", holds)
        at = Value("index", torch.int32, index=Index.of(self.skipped) + int(op == "maximum"))
        never = values.const(self.skipped.extent if op == "minimum" else 0, torch.int32)
        state = values.apply("where", holds, at, never)
        carry = Value("carry", torch.int32, op, (state,), over=self.parts(fold.over, "loop"))
        self.supports[carry] = guards & self.supports.get(carry, guards)  # Folds with other guards may share it.
        found = reducer(lanes & along, ALWAYS)(op, values.part(carry, 0))
        found = values.apply(op, found, never)
        return Index.of(Loaded(found, self.skipped.extent + 1))

    def relaxed(self, condition: Value, fold: Value) -> Value:
        """Compares a key with the least or the greatest of the rows', which needs no tile of pairs."""
        negated = condition.arg == "bitwise_not"
        test = condition.sources[0] if negated else condition
        bounds = _BOUNDS.get((test.arg, negated)) if test.op == "map" and test.sources[0].dtype in INTEGERS else None
        for order, (rows, key) in enumerate(itertools.permutations(test.sources) if bounds else ()):
            if bounds and (lanes := self.parts(rows.axes - key.axes, "lane")) and rows.axes.isdisjoint(fold.over):
                join = reducer(lanes, self.mask(rows.axes - key.axes))
                ends = ((("le", "minimum"), ("ge", "maximum"))[side != order] for side in bounds)
                within = (values.apply(op, join(end, self.new[rows]), self.new[key]) for op, end in ends)
                return reduce(partial(values.apply, "bitwise_and"), within)
        return self.new[condition]

    def in_one_accumulator(self, addition: Value) -> Value | None:
        """`x + product`, where `x` holds another product: its loop starts from `x` and not from 0."""
        for x, other in itertools.permutations(addition.sources):
            start = self.new[x]
            if any(own.op == "dot" for own in values.in_order([start])) and (total := self.starting(other, start)):
                return total
        return None

    def starting(self, value: Value, start: Value) -> Value | None:
        if sum(value in own.needs for own in self.domain.values) > 1:
            return None
        if value.op == "map" and value.arg == "add" and value.sources[0] is not value.sources[1]:
            total = self.starting(value.sources[0], start)
            return total and values.apply("add", total, self.new[value.sources[1]])
        total = self.new[value]
        carry = total.sources[0] if total.op == "part" else total
        if carry.op != "carry" or (dot := carry.sources[0]).op != "dot" or dot.sources[2:] or start.axes != total.axes:
            return None
        dot = Value("dot", dot.dtype, None, (*dot.sources, start), over=dot.over)
        started = Value("carry", carry.dtype, carry.arg, (dot,), carry.index, over=carry.over)
        self.supports[started] = self.supports[carry]
        return values.part(started, 0)


def _unless(flag: Index, condition: Guard) -> Guards:
    """Holds where the condition does, and everywhere if the flag is 1."""
    if condition.index.range is None or condition.relation == "==":
        return ALWAYS
    least, most = condition.index.range
    reach = condition.bound - (most + 1 if condition.relation == "<" else least)
    return guard(condition.index + flag * canonical(reach), condition.relation, condition.bound)
