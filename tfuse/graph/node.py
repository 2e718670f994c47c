"""The immutable node, and the graph of them.

| op         | args                      | attr                                                        |
|------------|---------------------------|-------------------------------------------------------------|
| `input`    |                           | position among the arguments                                |
| `constant` |                           | a number or a sympy expression; 0-d                         |
| `iota`     |                           | the row-major position of each element                      |
| `map`      | operands, broadcast       | a row of `pointwise.OPS`; `random` is one, of seed and iota |
| `reshape`  | source                    |                                                             |
| `permute`  | source                    | dimensions                                                  |
| `expand`   | source                    |                                                             |
| `slice`    | source                    | `Span`                                                      |
| `window`   | source, background        | `Slide`; its taps are a new first dimension                 |
| `pad`      | source, background        | the `Span` of the background that the source covers         |
| `cat`      | pieces                    | dim                                                         |
| `gather`   | source, indices           | `Indexing`                                                  |
| `scatter`  | target, source, indices   | `Indexing`; updates the target's buffer in place            |
| `fold`     | operands                  | `Fold`; folded dimensions keep extent 1                     |
| `part`     | a fold over tuples        | position in the tuple                                       |
| `scan`     | source                    | `Scan`                                                      |
| `cut`      | source                    | an identity that no segment crosses                         |
| `write`    | input, value              | overwrites the input after all its readers                  |
| `call`     | operands                  | `Call`: an opaque ATen call on the host                     |
| `result`   | a call                    | `Result`                                                    |

The result of a matrix product has a second form, which a kernel can compute. Those nodes are not in the graph, and
never get a buffer: they are the result's `operands`.

A buffer's contents are overwritten at most once, by a node that comes after all their direct readers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import networkx as nx
import sympy
import torch

from tfuse.graph.extents import Extent, Shape, dense_strides, hint, symbols_in
from tfuse.graph.order import post_order

Op: TypeAlias = Literal[
    "input", "constant", "iota", "map", "reshape", "permute", "expand", "slice", "window", "pad", "cat",
    "gather", "scatter", "fold", "part", "scan", "cut", "write", "call", "result",
]  # fmt: skip
Attr: TypeAlias = (
    "str | float | sympy.Expr | tuple[int, ...] | Span | Slide | Fold | Scan | Indexing | Call | Result | None"
)
Serial: TypeAlias = int | Fraction  # a place in the program's order. A fraction fits nodes in between two.
Kind = TypeVar("Kind")

VIEWS = frozenset(["reshape", "permute", "expand", "slice"])
OUT_OF_RANGE = "index out of range"
RETURNED_VIEW = "the output is a view"  # the reason of the call that makes it
ALLOCATES = "it allocates"


class Origin(NamedTuple):
    """The ATen op that a node was made from, and the user's line that called it."""

    op: str = ""
    line: str = ""
    recomputed: bool = False  # whether forward and backward both compute it
    fleeting: bool = False  # whether it costs less to compute again than to store
    rounded: bool = False  # whether all its readers see it rounded to its dtype, though it is not stored
    label: str = ""  # what the user calls an input
    chunk: int | None = None  # which it belongs to, if the op runs in chunks


class Span(NamedTuple):
    """Along `dim`, every `step`-th element from `start`. A negative step flips."""

    dim: int
    start: Extent
    step: Extent


class Slide(NamedTuple):
    """Along the source's `dim`, a tap of a window is at `position * step - before + tap * dilation`."""

    dim: int
    step: int
    before: Extent
    dilation: int


class Fold(NamedTuple):
    monoid: str  # a key of `sched.monoids.MONOIDS`
    dims: tuple[int, ...]


class Scan(NamedTuple):
    op: str  # a row of `pointwise.OPS`
    dim: int


class View(NamedTuple):
    """A reshape, a permute or a slice, apart from its source."""

    op: Op
    attr: Span | tuple[int, ...] | None
    shape: Shape

    @staticmethod
    def of(node: Node) -> View:
        return View(node.op, None if node.op == "reshape" else node.attr_as(tuple), node.shape)


class Indexing(NamedTuple):
    """For each dimension of the indexed tensor: the dimension that it follows, or None for the next index."""

    dims: tuple[int | None, ...]
    wrap: bool  # whether a negative index counts from the end
    combine: str | None = None  # of a scatter: the pointwise op that joins old and new
    through: tuple[View, ...] = ()  # of a scatter: the views that lead from its target to the indexed tensor
    complaint: str = OUT_OF_RANGE  # the message of its assertion


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Op
    args: tuple[Node, ...]
    attr: Attr
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    origin: Origin = field(default_factory=Origin)
    strides: Shape | None = None  # what eager gives, where the node is the result of an ATen op
    widened: bool = False  # whether a buffer for it holds float32, though it is a narrow float
    serial: Serial = field(default_factory=itertools.count().__next__)

    def __repr__(self) -> str:
        return f"<{self.op} {self.attr} {self.shape} {self.dtype}>"

    def attr_as(self, kind: type[Kind]) -> Kind:
        """The attribute, where the op is known to have one of this type."""
        assert isinstance(self.attr, kind), f"{self} has no {kind.__name__}"
        return self.attr

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        """The arguments whose values it reads. The target of a write or a scatter is only a place."""
        if self.op == "result" and (pattern := self.args[0].pattern):
            return (self._generated(pattern),)
        return self.args[1:] if self.op in ("write", "scatter") else self.args

    @property
    def product(self) -> Product | None:
        return self.attr.product if isinstance(self.attr, Call) else None

    @property
    def pattern(self) -> Node | None:
        return self.attr.pattern if isinstance(self.attr, Call) else None

    @property
    def must_be_generated(self) -> bool:
        """A fleeting product that backward has. Rounded, it would not fit the sums of a softmax that forward made."""
        return self.pattern is not None and self.origin.fleeting and self.origin.recomputed

    def _generated(self, pattern: Node) -> Node:
        made: dict[Node, Node] = {}
        for node in post_order([pattern], lambda node: node.args):
            if node.op == "input":
                made[node] = self.args[0].args[node.attr_as(int)]
            else:
                args = tuple(made[arg] for arg in node.args)
                made[node] = replace(node, args=args, origin=self.origin, serial=self.serial)
        return made[pattern]

    @cached_property
    def layout(self) -> Shape:
        """The strides of the node's buffer, should it get one."""
        if self.strides is not None:
            return self.strides
        if self.op == "scatter":
            return self.args[0].layout
        like = next((arg for arg in self.args if arg.strides and len(arg.shape) == len(self.shape)), None)
        if like is None:
            return dense_strides(self.shape)
        return dense_strides(self.shape, sorted(range(len(self.shape)), key=lambda d: -hint(like.layout[d])))

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """Equal for nodes that compute the same from the same arguments. A repr tells 0.0 from -0.0."""
        return self.op, repr(self.attr) if isinstance(self.attr, float) else self.attr, self.shape, self.dtype

    @cached_property
    def outline(self) -> tuple[Any, ...]:
        """The signature, less the digits of a number that no rewrite treats otherwise than the next."""
        if self.op == "constant" and isinstance(self.attr, int) and 2**31 < self.attr < 2**32 - 1:
            return self.op, "a threshold for random bits", self.dtype
        is_ordinary = isinstance(self.attr, float) and 1e-12 < abs(self.attr) < 1e12 and abs(self.attr) != 1
        return (self.op, self.attr_as(float) > 0, self.dtype) if is_ordinary else self.signature

    @property
    def buffer_dtype(self) -> torch.dtype:
        return torch.float32 if self.widened else self.dtype

    @cached_property
    def symbols(self) -> frozenset[sympy.Symbol]:
        attr = self.attr.arguments if isinstance(self.attr, Call) else self.attr
        inside = post_order([self.pattern], lambda node: node.args) if self.pattern else ()
        return frozenset(symbols_in(self.shape, self.strides, attr)).union(*(node.symbols for node in inside))

    @property
    def previous(self) -> Node | None:
        """If the node updates a buffer in place, what that held before."""
        if isinstance(self.attr, Result) and self.attr.updates is not None:
            return self.args[0].args[self.attr.updates]
        return self.args[0] if self.op in ("write", "scatter") else None

    @cached_property
    def contents(self) -> Node:
        """The node that last filled the memory of this node's buffer."""
        return self.args[0].args[0].contents if self.op == "result" and self.args[0].attr_as(Call).aliases else self

    @cached_property
    def storage(self) -> Node:
        """The node that owns the memory of this node's buffer."""
        previous = self.contents.previous
        return self.contents if previous is None else previous.storage

    @property
    def overwrites(self) -> list[Node]:
        """The contents that are gone once the node has run."""
        if isinstance(self.attr, Call):
            return list(dict.fromkeys(self.args[position].contents for position in self.attr.mutates))
        return [self.args[0].contents] if self.op in ("write", "scatter") else []

    def viewed(self, views: Iterable[View]) -> Node:
        node = self
        for op, attr, shape in views:
            node = Node(op, (node,), attr, shape, self.dtype, self.device, self.origin, serial=self.serial)
        return node


class Operand(NamedTuple):
    """A tensor that a call takes: its argument at `position`, or a strided view of that."""

    position: int
    view: tuple[Shape, Shape, Extent] | None = None  # shape, strides, offset from the buffer's start


class Named(NamedTuple):
    """A dict among a call's arguments."""

    items: tuple[tuple[str, Any], ...]


class Product(NamedTuple):
    """What the time of a library's matrix product depends on, besides its operands."""

    flops: Extent
    stored: Extent  # bytes
    factor_bytes: int  # of an element, if the library may use tensor cores; or else 0
    first: int  # the position of its first matrix among the call's tensors


class Call(NamedTuple):
    """`target(*args, **kwargs)`, run by PyTorch. The graph's tensors appear in it as `Operand`s."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    kind: Literal["library", "fallback", "no_op"]
    reason: str
    aliases: bool = False  # whether the results are views of the first operand
    mutates: tuple[int, ...] = ()  # the operands that it overwrites
    transfer: Literal["starts", "awaits"] | None = None  # between the two, a collective still uses its tensors
    product: Product | None = None
    pattern: Node | None = None  # if a kernel can compute it too: its result, from inputs that stand for its arguments

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.args, self.kwargs


class Result(NamedTuple):
    """Where a value is among what a call returns, and the data-dependent symbols that it gives."""

    path: tuple[int, ...]
    defines: tuple[tuple[sympy.Symbol, str], ...] = ()  # each with a Python template that reads it off the value
    is_tensor: bool = True
    updates: int | None = None  # or else the value is what the call leaves in this operand


class Graph:
    """A program: networkx edges run from each node's arguments to the node."""

    def __init__(
        self,
        inputs: Iterable[Node | Extent | None],
        outputs: Iterable[Any],
        effects: Iterable[Node],
        defined: Mapping[sympy.Symbol, Node],
        hints: Mapping[sympy.Symbol, int],
        inputs_may_move: bool = False,
        first_saved: int | None = None,
    ) -> None:
        self.inputs = tuple(inputs)  # tensors, sizes, and None for arguments that nothing reads
        self.outputs = tuple(outputs)  # nodes, sizes and Python constants
        self.effects = tuple(effects)  # updates of inputs, calls and checks, which run though no output needs them
        self.defined = dict(defined)  # symbols that only the result of a call gives
        self.hints = dict(hints)
        self.inputs_may_move = inputs_may_move  # whether no guard holds the inputs to their traced strides
        self.first_saved = len(self.outputs) if first_saved is None else first_saved  # of the outputs, for backward
        self.dag: nx.DiGraph[Node] = nx.DiGraph()
        wanted = [self.defined[s] for s in symbols_in(self.outputs) if s in self.defined]
        pending = [n for n in (*self.outputs, *self.effects, *wanted) if isinstance(n, Node)]
        self.dag.add_nodes_from(pending)
        while pending:
            node = pending.pop()
            for needed in (*node.args, *self.definitions(node)):
                if needed not in self.dag:
                    pending.append(needed)
                self.dag.add_edge(needed, node)
        self.nodes: list[Node] = list(nx.lexicographical_topological_sort(self.dag, key=lambda n: n.serial))
        for node in self.nodes:  # In order, so that a long chain of views or updates needs no recursion.
            node.storage  # noqa: B018
        self.position = {node: position for position, node in enumerate(self.nodes)}

    def rebuilt(self, make: Callable[[Node, tuple[Node, ...]], Node]) -> Graph:
        """The graph with `make(node, its new arguments)` in the place of each node."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = make(node, tuple(new[arg] for arg in node.args))
        return self.renamed(new)

    def renamed(self, new: Mapping[Node, Node], without: Container[Node] = ()) -> Graph:
        """The graph that ends in the `new` nodes, less some effects."""

        def renamed(value: Any) -> Any:
            return new.get(value, value) if isinstance(value, Node) else value

        defined = {symbol: renamed(node) for symbol, node in self.defined.items()}
        outputs, effects = map(renamed, self.outputs), [renamed(own) for own in self.effects if own not in without]
        return Graph(self.inputs, outputs, effects, defined, self.hints, self.inputs_may_move, self.first_saved)

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        """Those of them that it has, each once."""
        return sorted(self.position.keys() & set(nodes), key=self.position.__getitem__)

    def with_effects(self, more: Iterable[Node]) -> Graph:
        effects = (*self.effects, *more)
        return Graph(
            self.inputs, self.outputs, effects, self.defined, self.hints, self.inputs_may_move, self.first_saved
        )

    def read_too_late(self) -> set[Node]:
        """The buffers that something reads after, or while, their contents are overwritten."""
        gone: set[Node] = set()
        found = set()
        for node in self.nodes:
            if node.op == "call":
                gone.update(node.overwrites)
            read = [arg for n, arg in enumerate(node.args) if node.op != "call" or n not in node.attr_as(Call).mutates]
            found |= {arg.storage for arg in read if arg.contents in gone}
            gone.update(node.overwrites)
        return found

    def definitions(self, node: Node) -> Iterator[Node]:
        """The results of other calls that give the node's data-dependent symbols."""
        for symbol in node.symbols if self.defined else ():
            source = self.defined.get(symbol)
            if source is not None and node is not source and node.args[:1] != source.args:
                yield source
