"""Prints a loop nest as Triton statements. All of a nest's tiles have one rank, and broadcast against each other."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import sympy
import torch

from tfuse.graph.extents import canonical, hint, product
from tfuse.graph.index import ALWAYS, NEVER, Atom, Axis, Div, Guards, Index, Loaded
from tfuse.graph.pointwise import OPS
from tfuse.sched.monoids import MONOIDS, identity
from tfuse.sched.nest import Block, Bound, Nest, accumulator, is_recurrence
from tfuse.sched.values import Buffer, Check, Field, Join, Value
from tfuse.triton_gen.moves import Moves, choices
from tfuse.triton_gen.prelude import combiner
from tfuse.triton_gen.triton_layout import (
    INNERMOST_FIRST,
    tile_scan,
    with_small_loads_first,
    without_its_layout,
    would_spread_its_layout,
)
from tfuse.triton_gen.writer import Writer

_RENAMED = {torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}
# Ops whose expression takes a Python number in the place of a float32 tensor.
_TAKE_LITERALS = frozenset(
    ["add", "sub", "mul", "div", "where", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"]
)
# The names of pointers tell the interpreter what to allow. Only a store by index may meet one element twice.
READ_ONLY, SCATTERED = "in", "scattered"

Lanes = frozenset[Axis] | None  # the dimensions of a tile that are not 1, or None for a scalar


class Term(NamedTuple):
    text: str
    lanes: Lanes = None


def type_name(dtype: torch.dtype) -> str:
    return f"tl.{_RENAMED.get(dtype, str(dtype).removeprefix('torch.'))}"


def _joined(terms: Iterable[Term]) -> Lanes:
    tiles = [term.lanes for term in terms if term.lanes is not None]
    return frozenset().union(*tiles) if tiles else None


def _literal(number: float) -> str:
    return repr(int(number) if isinstance(number, bool) else number) if math.isfinite(number) else f'float("{number}")'


def _is_plain_float32(value: Value) -> bool:
    """Triton takes a subnormal literal for a float64, and -0.0 for 0."""
    is_number = value.op == "const" and value.dtype == torch.float32 and isinstance(value.arg, float)
    return is_number and (repr(value.arg) == "0.0" or abs(value.number) >= torch.finfo(torch.float32).tiny)


def narrowed(text: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{text}.to(tl.int8)"
    return (
        f"to_{str(dtype).removeprefix('torch.')}({text})" if dtype.itemsize == 1 else f"{text}.to({type_name(dtype)})"
    )


def _widened(text: str, held: torch.dtype, dtype: torch.dtype) -> str:
    return f"from_float8_e5m2({text})" if held == torch.float8_e5m2 else f"{text}.to({type_name(dtype)})"


class Printer:
    keeps_dims = True  # whether a reduction leaves its tile's rank as it is

    def __init__(self, writer: Writer, nest: Nest, tensor: Callable[[Buffer], Hashable]) -> None:
        self.writer, self.nest, self.tensor = writer, nest, tensor
        self.terms: ChainMap[Hashable, Term] = ChainMap()  # of values, axes and text that is already in a variable
        self.proven: Guards = ALWAYS
        self.moves = Moves(nest)
        self.stored = {value.buffer for value, _ in nest.body.walk() if value.op == "store"}
        self.eviction = ""  # the cache policy of the access being printed
        self.rank = max(nest.depths.values(), default=-1) + 1
        self.dims = {axis: depth if INNERMOST_FIRST else self.rank - 1 - depth for axis, depth in nest.depths.items()}
        self.widen = ".to(tl.int64)" * writer.wide

    def print(self, program: str) -> None:
        grid = self.nest.grid
        for position, axis in enumerate(grid):
            inner = product(other.extent for other in grid[position + 1 :])
            text = program if inner == 1 else f"{program} // {self.writer.size(inner)}"
            self.terms[axis] = self.let(axis.name, f"{text} % {self.writer.size(axis.extent)}" if position else text)
        for axis in self.nest.lanes:
            self.terms[axis] = self.variable(axis.name, Term(self.arange(axis), frozenset([axis])))
        self.block(self.nest.body)

    # Scopes and loops

    @contextmanager
    def scope(self, header: str, proven: Guards = ALWAYS) -> Iterator[None]:
        outer = self.terms, self.proven
        self.terms, self.proven = self.terms.new_child(), self.proven | proven
        with self.writer.indented(header):
            yield
        self.terms, self.proven = outer

    def block(self, block: Block) -> None:
        if block.interior == ALWAYS:
            self.proven |= block.implied
            self.steps(block)
            return
        with self.scope(f"if {self.condition(block.interior).text}:", block.implied):
            self.steps(block)
        with self.scope("else:"):
            self.steps(block)

    def steps(self, block: Block) -> None:
        for step in with_small_loads_first(block, self.nest):
            self.eviction = (
                f'eviction_policy="evict_{block.evict[step]}"'
                if isinstance(step, Value) and step in block.evict
                else ""
            )
            if isinstance(step, Block):
                self.loop(step)
            elif step in block.prefetched:
                ring = [self.terms[step, k] for k in range(len(block.prefetched[step].first))]
                ahead = self.expanded(self.load(block.prefetched[step].ahead, step), ring[0].lanes)
                self.loaded(step, self.variable("x", ring[0]))
                for slot, following in zip(ring, [*ring[1:], ahead], strict=True):
                    self.writer.line(f"{slot.text} = {following.text}")
            elif step.op in ("store", "update"):
                self.store(step) if step.op == "store" else self.update(step)
            elif step.op == "load":
                self.loaded(step, self.load(step, step))
            else:
                for dtype in self.moves.kept.get(step, ()):
                    self.terms[step, dtype] = self.moved(step, dtype)
                if not self.moves.is_only_moved(step):
                    self.terms[step] = self.value(step)

    def loop(self, loop: Block) -> None:
        assert loop.leaf is not None
        axis = loop.leaf.axis
        for value in loop.carried:
            if value.op == "scan":
                self.terms[value, 0] = self.filled("carry", identity(value.name, value.dtype), value.axes - value.over)
                continue
            if value.sources[0].op == "dot" and value.sources[0].sources[2:]:
                total = self.terms[value.sources[0].sources[2]]
                self.terms[value, 0] = self.variable(value.name, self.expanded(total, self.lanes(value.axes)))
                continue
            # The first component needs only its own lanes: a count is the same for every column.
            first = value.sources[0].axes.union(*(g.index.axes for g in value.guards))
            for k, start in enumerate(MONOIDS[value.name].identity(value.sources)):
                axes = value.sources[k].axes if is_recurrence(value) else value.axes if k else first
                self.terms[value, k] = self.filled(value.name, start, axes)
        for load, prefetch in loop.prefetched.items():
            for k, early in enumerate(prefetch.first):
                first_load = self.expanded(self.load(early, load), self.lanes(load.axes))
                self.terms[load, k] = self.variable("ahead", first_load)
        name = self.writer.name(axis.name)
        with self.scope(f"for {name} in tl.range({self.iterations(loop.bounds, axis)}{self.pipelining(loop)}):"):
            position = name + self.widen
            last = self.writer.size(canonical(axis.extent - 1)) if loop.backwards else ""
            self.terms[axis] = self.let(axis.name, f"{last} - {position}" if last else position)
            self.block(loop)

    def pipelining(self, loop: Block) -> str:
        assert loop.leaf is not None
        return f", num_stages={loop.leaf.stages}" * (loop.leaf.stages > 1 and not loop.leaf.explicit)

    def iterations(self, bounds: Iterable[Bound], axis: Axis) -> str:
        start, stop = "0", self.writer.size(axis.extent)
        for numerator, divisor, starts in bounds:
            text = f"tl.cdiv(tl.maximum({self.index(numerator).text}, 0), {divisor})"
            if starts:
                start = self.let("start", text if start == "0" else f"tl.maximum({start}, {text})").text
            else:
                stop = self.let("stop", f"tl.minimum({stop}, {text})").text
        return stop if start == "0" else f"{start}, {stop}"

    def update(self, update: Value) -> None:
        for state, new in zip(accumulator(update.arg_as(Value)), update.sources, strict=True):
            self.writer.line(f"{self.terms[state.arg].text} = {self.terms[new].text}")

    # Variables and shapes

    def variable(self, stem: str, term: Term) -> Term:
        name = self.writer.name(stem)
        self.writer.line(f"{name} = {term.text}")
        return Term(name, term.lanes)

    def let(self, stem: str, text: str, lanes: Lanes = None) -> Term:
        """A variable that holds `text`; an existing one if the text is in scope."""
        if text.isidentifier():
            return Term(text, lanes)
        if text not in self.terms:
            self.terms[text] = self.variable(stem, Term(text, lanes))
        return Term(self.terms[text].text, lanes)

    def lanes(self, axes: frozenset[Axis]) -> Lanes:
        return axes.intersection(self.nest.lanes) if self.nest.lanes else None

    def shape(self, lanes: Lanes) -> list[int]:
        extents = {self.dims[axis]: axis.extent for axis in lanes or ()}
        return [] if lanes is None else [extents.get(dim, 1) for dim in range(self.rank)]

    def dim(self, axis: Axis, lanes: Lanes) -> int:
        return self.dims[axis]

    def arange(self, axis: Axis) -> str:
        dims = ", ".join(":" if dim == self.dims[axis] else "None" for dim in range(self.rank))
        return f"tl.arange(0, {axis.extent}){self.widen}{f'[{dims}]' * (self.rank > 1)}"

    def spread(self, term: Term, lanes: Lanes) -> str:
        """Its text, in the rank of a tile with these lanes."""
        return term.text

    def together(self, terms: Sequence[Term]) -> tuple[list[str], Lanes]:
        lanes = _joined(terms)
        return [self.spread(term, lanes) for term in terms], lanes

    def filled(self, stem: str, number: Value, axes: frozenset[Axis]) -> Term:
        lanes = self.lanes(axes)
        return self.variable(
            stem, Term(f"tl.full({self.shape(lanes)}, {_literal(number.number)}, {type_name(number.dtype)})", lanes)
        )

    def expanded(self, term: Term, lanes: Lanes) -> Term:
        lanes = _joined([term, Term("", lanes)])
        if term.lanes == lanes:
            return term
        return Term(f"tl.broadcast_to({self.spread(term, lanes)}, {self.shape(lanes)})", lanes)

    # Indices

    def atom(self, atom: Atom) -> Term:
        if isinstance(atom, Axis | Loaded):
            return self.terms[atom if isinstance(atom, Axis) else atom.value]
        operand = self.index(atom.operand)
        stem, symbol = ("quotient", "//") if isinstance(atom, Div) else ("remainder", "%")
        return self.let(stem, f"({operand.text}) {symbol} {self.writer.size(atom.divisor)}", operand.lanes)

    def index(self, index: Index) -> Term:
        """Scalars come first, so that they are added before anything is broadcast."""
        ordered = sorted(index.terms.items(), key=lambda item: (-abs(hint(item[1])), self.sort_key(item[0])))
        terms = [(self.atom(atom), self.writer.size(coefficient)) for atom, coefficient in ordered]
        terms.sort(key=lambda item: item[0].lanes is not None)
        texts, lanes = self.together([term for term, _ in terms])
        texts = [text if scale == "1" else f"{text} * {scale}" for text, (_, scale) in zip(texts, terms, strict=True)]
        if index.constant != 0 or not texts:
            texts.insert(sum(term.lanes is None for term, _ in terms), self.writer.size(index.constant))
        return Term(" + ".join(texts).replace("+ -", "- "), lanes)

    def sort_key(self, atom: Atom) -> str:
        return self.terms[atom.value].text if isinstance(atom, Loaded) else str(atom)

    def condition(self, guards: Guards) -> Term:
        """The guards that are not proven, as one mask. The text is empty if there are none."""
        test = self.test(guards)
        return self.let("mask", *test) if test.text else test

    def test(self, guards: Guards) -> Term:
        tests = []
        for index, relation, bound, _ in sorted(guards - self.proven, key=str):
            term = self.index(index)
            tests.append(Term(f"{term.text} {relation} {self.writer.size(bound)}", term.lanes))
        texts, lanes = self.together(tests)
        text = " & ".join(f"({text})" if len(tests) > 1 and text[-1] != "]" else text for text in texts)
        return Term(text, lanes)

    def pointer(self, access: Value) -> str:
        buffer = access.buffer
        stem = "partial" if buffer.is_partial else "out" if buffer in self.stored else READ_ONLY
        by_index = access.op == "store" and access.index.is_loaded
        return self.writer.pointer(self.tensor(buffer), buffer.dtype, SCATTERED if by_index else stem)

    def address(self, access: Value, *others: Term, is_moved: bool) -> Term:
        offset, pointer = self.index(access.index), self.pointer(access)
        # Through a pointer to bools, Triton makes each byte 0 or 1.
        pointer += ".to(tl.pointer_type(tl.int8))" * (is_moved and access.buffer.dtype == torch.bool)
        text = pointer if offset.text == "0" else f"{pointer} + ({offset.text})"
        return self.expanded(Term(text, offset.lanes), _joined(others))

    # Values

    def load(self, access: Value, step: Value) -> Term:
        """The access is the step itself, or its prefetch. What is moved stays as it was in memory."""
        if access.op != "load":  # A prefetch beyond the loop's end.
            zero = self.constant(access)
            is_narrow = step in self.moves.kept or step.dtype != access.dtype
            return Term(narrowed(zero.text, step.buffer.dtype)) if is_narrow else zero
        text, lanes = self.fetched(access, is_moved := step in self.moves.kept)
        if access.dtype != access.buffer.dtype and not is_moved:
            text = _widened(text, access.buffer.dtype, access.dtype)
        if not is_moved and would_spread_its_layout(access, self.nest):
            text = without_its_layout(text, combiner("maximum", access.dtype))
        return self.variable("x", Term(text, lanes))

    def fetched(self, access: Value, is_moved: bool) -> Term:
        mask = self.condition(access.guards)
        address = self.address(access, mask, Term("", self.lanes(access.over) or None), is_moved=is_moved)
        other = _literal(access.sources[0].number) if access.sources and mask.text else ""
        arguments = filter(None, [address.text, self.spread(mask, address.lanes), other, self.eviction])
        return Term(f"tl.load({', '.join(arguments)})", address.lanes)

    def loaded(self, load: Value, term: Term) -> None:
        self.terms[(load, load.buffer.dtype) if load in self.moves.kept else load] = term
        if load in self.moves.kept and not self.moves.is_only_moved(load):
            self.terms[load] = self.let("x", _widened(term.text, load.buffer.dtype, load.dtype), term.lanes)

    def moved(self, value: Value, dtype: torch.dtype) -> Term:
        terms = [self.held(choice, dtype) for choice in choices(value, dtype)]
        if value.op == "round":
            return terms[0]
        texts, lanes = self.together([self.terms[value.sources[0]], *terms])
        return self.variable("where", Term(f"tl.where({', '.join(texts)})", lanes))

    def held(self, value: Value, dtype: torch.dtype) -> Term:
        """The value as a buffer of `dtype` holds it."""
        if (value, dtype) in self.terms:
            return self.terms[value, dtype]
        return self.terms[value]._replace(text=narrowed(self.terms[value].text, dtype))

    def store(self, store: Value) -> None:
        source, is_moved = store.sources[0], store in self.moves.stores
        value = self.held(source, store.dtype) if is_moved or source.dtype != store.dtype else self.terms[source]
        self.write(store, value, is_moved)

    def write(self, store: Value, value: Term, is_moved: bool) -> None:
        mask = self.condition(store.guards)
        address = self.address(store, mask, value, Term("", self.lanes(store.over) or None), is_moved=is_moved)
        eviction = "" if store.atomic else self.eviction
        arguments = ", ".join(filter(None, [*self.together([address, value, mask])[0], eviction]))
        if store.buffer in self.nest.schedule.domain.loaded:
            # Several warps may hold one element, and all must have read it.
            self.writer.line("tl.debug_barrier()")
        atomic = store.atomic and f'tl.atomic_{store.atomic.removesuffix("imum")}({arguments}, sem="relaxed")'
        self.writer.line(atomic or f"tl.store({arguments})")

    def value(self, value: Value) -> Term:
        if value.op in ("part", "state"):
            return self.terms[(value.sources[0], value.arg) if value.op == "part" else value.arg]
        source = self.terms[value.sources[0]] if value.sources else Term("")
        stem, lanes = str(value.op), source.lanes
        match value.op:
            case "const":
                return self.constant(value)
            case "test":
                test = self.condition(value.guards)
                return test if test.text else Term("tl.full([], 1, tl.int1)")
            case "index":
                term = self.index(value.index)
                text, lanes = f"{'as_data' * bool(term.lanes)}({term.text}).to({type_name(value.dtype)})", term.lanes
                if not value.index.terms and isinstance(value.index.constant, int):
                    text = f"tl.full([], {term.text}, {type_name(value.dtype)})"
            case "map":
                stem, (text, lanes) = value.name, self.map(value)
            case "convert" if value.sources[0].dtype == torch.bfloat16:
                text = f"widened_in_pairs({source.text})"
            case "convert":
                # A float that is out of range for a narrow integer wraps in eager, and saturates in one instruction.
                wraps = value.sources[0].dtype.is_floating_point and value.dtype in (
                    torch.uint8,
                    torch.int8,
                    torch.int16,
                )
                text = f"{source.text}{'.to(tl.int32)' * wraps}.to({type_name(value.dtype)})"
            case "narrow":
                text = narrowed(source.text, value.dtype)
            case "unpack":
                text = f"unpacked({source.text}, {', '.join(map(str, value.arg_as(Field)))}, {type_name(value.dtype)})"
            case "round" if value.arg == torch.bfloat16:
                text = f"rounded_to_bfloat16({source.text})"
            case "round":
                narrow = value.arg_as(torch.dtype)
                text = _widened(narrowed(source.text, narrow), narrow, torch.float32)
            case "checked":
                return self.checked(value, source)
            case "reduce":
                join = value.arg_as(Join)
                stem, (text, lanes) = join.op, self.reduce(join, value.dtype, source, value.over)
            case _:
                return self.scan(value, source)
        return self.variable(stem, Term(text, lanes))

    def constant(self, value: Value) -> Term:
        number, dtype = value.arg, type_name(value.dtype)
        if isinstance(number, sympy.Basic):
            return Term(f"{self.writer.scalar(number, 'i64' if number.is_integer else 'fp64')}.to({dtype})")
        if isinstance(number, float) and number == 0 and math.copysign(1, number) < 0:
            return Term(f"(tl.full([], 0, {dtype}) * -1.0)")
        return Term(f"tl.full([], {_literal(value.number)}, {dtype})")

    def map(self, value: Value) -> Term:
        if value.arg == "random_half" and value.sources[1].op == "index":  # Only so does the compiler see the pairs.
            halves = (self.index(own) for own in value.sources[1].index.divmod(2))
            (seed, pair, which), lanes = self.together([self.terms[value.sources[0]], *halves])
            return Term(f"random_half({seed}, tl.cast({pair}, tl.int64), {which})", lanes)
        texts, lanes = self.together([self.terms[source] for source in value.sources])
        if value.arg in _TAKE_LITERALS and any(source.op != "const" for source in value.sources[-2:]):
            for position, source in enumerate(value.sources):
                if _is_plain_float32(source):
                    texts[position] = _literal(source.number)
        if value.arg == "mul" and self.may_become_a_dot(value, lanes):
            texts.reverse()
        return Term(OPS[value.name].expression(value.sources[-1].dtype).format(*texts), lanes)

    def may_become_a_dot(self, product: Value, lanes: Lanes) -> bool:
        """Triton makes one of `sum(a[:, :, None] * b[None], 1)`, and rounds its factors to TF32 (its #9831)."""
        dims = ({self.dim(axis, lanes) for axis in self.terms[source].lanes or ()} for source in product.sources)
        return [own & {0, 2} for own in dims] == [{0}, {2}]

    def checked(self, value: Value, index: Term) -> Term:
        extent, wrap, complaint = value.arg_as(Check)
        size = self.writer.size(extent)
        if value.sources[0].dtype.itemsize < 4:
            index = self.let("index", f"{index.text}.to(tl.int32)", index.lanes)
        if wrap:
            index = self.let("index", f"tl.where({index.text} < 0, {index.text} + {size}, {index.text})", index.lanes)
        valid = self.let("valid", f"({index.text} >= 0) & ({index.text} < {size})", index.lanes)
        if value.guards != NEVER:
            (holds, mask), _ = self.together([valid, self.condition(value.guards)])
            self.writer.line(f'tl.device_assert({holds}{f" | ({mask} == 0)" * bool(mask)}, "{complaint}")')
        text = f"tl.where({valid.text}, {index.text}, 0).to({'tl.int64' if self.writer.wide else 'tl.int32'})"
        return self.let("index", text, index.lanes)

    def reduce(self, join: Join, dtype: torch.dtype, source: Term, over: frozenset[Axis]) -> Term:
        text, lanes = self.expanded(source, over)
        assert lanes is not None
        if join.is_pairwise:
            return self.pairwise(Term(text, lanes), next(iter(over)), combiner(join.op, dtype))
        summing = join.op == "add" and dtype.is_floating_point
        template = "tl.sum({}, {}" if summing else f"tl.reduce({{}}, {{}}, {combiner(join.op, dtype)}"
        if len(over) > 1 and lanes == over:
            # Flat, the warps exchange their results only once. A reshape that keeps the order can take Triton minutes.
            flat = f"tl.reshape({text}, [{math.prod(self.shape(lanes))}], can_reorder=True)"
            return Term(f"{template.format(flat, 0)})")
        # A long run of terms is one chain of fused multiplications, and so comes before a byte's pair of codes.
        pairs = {axis for axis in self.nest.schedule.domain.grouped if axis.extent == 2}
        for axis in sorted((axis for axis in reversed(self.nest.lanes) if axis in over), key=pairs.__contains__):
            text = f"{template.format(text, self.dim(axis, lanes))}{', keep_dims=True' * self.keeps_dims})"
            lanes -= {axis}
        return Term(text, self.lanes(lanes - over))

    def pairwise(self, tile: Term, axis: Axis, join: str) -> Term:
        """Two elements have only one order, however Triton deals the tile to threads."""
        shape, dim = self.shape(tile.lanes), self.dims[axis]
        while shape[dim] > 1:
            shape[dim] //= 2
            pairs = f"tl.reshape({tile.text}, {[*shape[: dim + 1], 2, *shape[dim + 1 :]]})"
            tile = self.variable("pairs", tile._replace(text=f"tl.reduce({pairs}, {dim + 1}, {join})"))
        return Term(tile.text, tile.lanes and tile.lanes - {axis})

    def scan(self, value: Value, source: Term) -> Term:
        running = total = source
        if over := self.lanes(value.over):
            tile, dim = self.expanded(source, over), self.dims[next(iter(over))]
            shape = self.shape(tile.lanes)
            is_narrow = any(shape[self.dims[axis]] < axis.extent for axis in self.nest.lanes)
            text = tile_scan(tile.text, dim, combiner(value.name, value.dtype), is_narrow)
            running, total = (
                self.variable("scan", Term(text, tile.lanes)),
                self.reduce(Join(value.name), value.dtype, source, over),
            )
        if value.over == over:
            return running
        carry, join = self.terms[value, 0], OPS[value.name].expression(value.dtype)
        result = self.variable("scan", Term(join.format(carry.text, running.text), _joined([carry, running])))
        self.writer.line(f"{carry.text} = {join.format(carry.text, total.text)}")
        return result
