"""Prints a nest with products on tensor cores. Each of its tiles has only the dimensions that it varies along."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from tfuse.graph.extents import product
from tfuse.graph.index import NEVER, Axis, Guards, conjunction
from tfuse.sched.nest import Block, throughout
from tfuse.sched.tma import Box
from tfuse.sched.values import NO_AXES, Value
from tfuse.triton_gen.body import Lanes, Printer, Term, narrowed, type_name
from tfuse.triton_gen.prelude import combiner
from tfuse.triton_gen.triton_layout import without_its_layout, would_be_put_off

THIN_UNROLLING = 8


class DotPrinter(Printer):
    keeps_dims = False

    def print(self, program: str) -> None:
        schedule = self.nest.schedule
        for access, box in self.nest.boxes.items():
            self.terms[access, "descriptor"] = self.descriptor(access, box)
        if not schedule.programs:
            return super().print(program)
        tiles, name = self.writer.size(product(axis.extent for axis in self.nest.grid)), self.writer.name("tile")
        with self.scope(
            f"for {name} in tl.range({program}, {tiles}, {schedule.programs}, flatten={schedule.flatten}):"
        ):
            return super().print(name + self.widen)

    def pipelining(self, loop: Block) -> str:
        """A sweep over a few keys at a time only waits for them, unless many loads are under way."""
        is_thin = all(len(self.lanes(value.axes) or ()) < 2 for value, _ in loop.walk())
        return f", loop_unroll_factor={THIN_UNROLLING}" if is_thin else super().pipelining(loop)

    # Shapes

    def ordered(self, lanes: Lanes) -> list[Axis]:
        return [lane for lane in self.nest.lanes if lane in (lanes or ())]

    def lanes(self, axes: frozenset[Axis]) -> Lanes:
        return axes.intersection(self.nest.lanes) or None

    def shape(self, lanes: Lanes) -> list[int]:
        return [lane.extent for lane in self.ordered(lanes)]

    def dim(self, axis: Axis, lanes: Lanes) -> int:
        return self.ordered(lanes).index(axis)

    def arange(self, axis: Axis) -> str:
        return f"tl.arange(0, {axis.extent}){self.widen}"

    def spread(self, term: Term, lanes: Lanes) -> str:
        if not term.lanes or term.lanes == lanes:
            return term.text
        dims = ", ".join(":" if lane in term.lanes else "None" for lane in self.ordered(lanes))
        return f"{term.text if term.text.isidentifier() else f'({term.text})'}[{dims}]"

    def permuted(self, text: str, old: Sequence[Axis], new: Sequence[Axis]) -> str:
        dims = [old.index(lane) for lane in new]
        if dims == sorted(dims):
            return text
        return f"tl.trans({text})" if len(dims) == 2 else f"tl.permute({text}, {dims})"

    # Values

    def value(self, value: Value) -> Term:
        match value.op:
            case "narrow":
                (source,) = value.sources
                term = self.expanded(self.terms[source], value.over or None)
                if value.dtype == torch.float32:
                    return self.let("factor", f"rounded_to_tf32({term.text})", term.lanes)
                text = term.text if source.dtype == value.dtype else self.narrowed(term.text, value.dtype)
                return self.let("factor", text, term.lanes)
            case "test" if (test := self.test(value.guards)).text:  # Printed where it is used, which may be a branch.
                return Term(f"({test.text})", test.lanes)
            case "map" if value.arg == "where" and (interior := self.interior(value)):
                return self.masked_on_its_edge(value, interior)
            case "dot":
                return self.variable("dot", self.dot(value))
            case "regroup":
                return self.variable("tile", self.regrouped(value))
            case "reduce" if self.lanes(value.axes) and would_be_put_off(value, self.nest):
                total, join = super().value(value), combiner("maximum", value.dtype)
                return self.variable("total", total._replace(text=without_its_layout(total.text, join)))
        return super().value(value)

    def interior(self, choice: Value) -> Guards | None:
        """Where a mask on positions lets a whole tile through. Most of a loop's tiles are such."""
        test, kept, _ = choice.sources
        lanes, looped = self.terms[kept].lanes or NO_AXES, test.axes.difference(self.nest.lanes, self.nest.grid)
        if test.op != "test" or not looped or len(lanes) < 2 or not lanes >= (self.lanes(choice.axes) or NO_AXES):
            return None
        later = itertools.dropwhile(lambda own: own is not choice, (own for own, _ in self.nest.body.walk()))
        if any(kept in own.sources for own in later if own is not choice):  # A branch would hold the tile twice.
            return None
        found = conjunction([throughout(own, test.axes.difference(self.nest.lanes)) for own in test.guards])
        return None if found == NEVER or not self.test(found).text else found

    def masked_on_its_edge(self, choice: Value, interior: Guards) -> Term:
        """The branch holds no load, so the loop stays one pipeline."""
        result = self.variable("masked", self.terms[choice.sources[1]])
        with self.scope(f"if not ({self.test(interior).text}):"):
            self.writer.line(f"{result.text} = {self.map(choice).text}")
        return result

    def map(self, value: Value) -> Term:
        """Triton keeps a join in registers. A choice between two broadcasts it takes through shared memory."""
        test, *pair = (self.terms[source] for source in value.sources)
        if value.arg == "where" and value.sources[0].op == "test" and len(value.sources[0].guards) == 1:
            ((index, relation, bound, _),), lanes = value.sources[0].guards, pair[0].lanes
            last = self.ordered(self.together([test, *pair])[1])[-1:]
            is_pair = [index.atom] == last and last[0].extent == 2 and relation == "==" and bound in (0, 1)
            if is_pair and lanes and lanes == pair[1].lanes and lanes.isdisjoint(last):
                return Term(f"tl.join({pair[bound].text}, {pair[1 - bound].text})", lanes.union(last))
        return super().map(value)

    def narrowed(self, text: str, dtype: torch.dtype) -> str:
        return narrowed(text, dtype) if dtype.is_floating_point else f"{text}.to({type_name(dtype)})"

    def dot(self, value: Value) -> Term:
        (depth,), (a, b, *total) = value.over, (self.terms[source] for source in value.sources)
        (rows,), (columns,) = (self.ordered(own.lanes - value.over) for own in (a, b) if own.lanes)
        arguments = [
            self.permuted(a.text, self.ordered(a.lanes), [rows, depth]),
            self.permuted(b.text, self.ordered(b.lanes), [depth, columns]),
            *(own.text for own in total),
        ]
        dtype = value.sources[0].dtype
        if dtype == torch.float32:
            arguments.append('input_precision="tf32"')
        elif dtype == torch.int8:
            arguments.append("out_dtype=tl.int32")
        elif dtype.itemsize == 1:  # Hopper adds float8 products with about 14 bits, so only those of one tile.
            arguments.append(f"max_num_imprecise_acc={depth.extent}")
        return Term(f"tl.dot({', '.join(arguments)})", frozenset([rows, columns]))

    def regrouped(self, value: Value) -> Term:
        source = self.expanded(self.terms[value.sources[0]], value.over)
        old, new = self.ordered(value.over), self.ordered(value.index.axes)
        have = self.ordered(source.lanes)
        before = [lane for lane in have[: have.index(old[-1])] if lane not in old]
        after = have[have.index(old[-1]) + 1 :]
        made = [*before, *new, *after]
        text = f"tl.reshape({self.permuted(source.text, have, [*before, *old, *after])}, {[n.extent for n in made]})"
        return Term(self.permuted(text, made, self.ordered(frozenset(made))), frozenset(made))

    # The copy engine

    def descriptor(self, access: Value, box: Box) -> Term:
        """The host makes it. Made in the kernel, each costs every program over a microsecond."""
        block = [lane.extent for lane in box.lanes]
        numbers = ", ".join(map(self.writer.size, (box.start, *box.shape, box.stride)))
        return Term(self.writer.matrix(f"({self.pointer(access)}, {numbers}, {block})", access.buffer.dtype, block))

    def corner(self, box: Box) -> str:
        texts = (self.index(index).text for index in box.corner)
        return f"[{', '.join(f'tl.cast({text}, tl.int32)' if self.writer.wide else text for text in texts)}]"

    def fetched(self, access: Value, is_moved: bool) -> Term:
        if (box := self.nest.boxes.get(access)) is None:
            return super().fetched(access, is_moved)
        text, lanes = f"{self.terms[access, 'descriptor'].text}.load({self.corner(box)})", frozenset(box.lanes)
        return Term(self.permuted(text, box.lanes, self.ordered(lanes)), lanes)

    def write(self, store: Value, value: Term, is_moved: bool) -> None:
        if (box := self.nest.boxes.get(store)) is None:
            return super().write(store, value, is_moved)
        value = self.expanded(value, frozenset(box.lanes))
        tile = self.permuted(value.text, self.ordered(value.lanes), box.lanes)
        return self.writer.line(f"{self.terms[store, 'descriptor'].text}.store({self.corner(box)}, {tile})")
