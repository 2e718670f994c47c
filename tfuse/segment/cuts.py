"""The cuts of a graph as they stand, and the moves that change them. A move that is not legal is refused."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass

import networkx as nx

from tfuse.errors import ScheduleError
from tfuse.graph.extents import hint, product, symbols_in
from tfuse.graph.node import VIEWS, Graph, Node
from tfuse.graph.order import post_order
from tfuse.sched.fragment import Fragment, target
from tfuse.segment.groups import Group, Partition, needs_of, outliving
from tfuse.segment.pricing import Price, Pricer
from tfuse.segment.seeds import initially_stored, is_free

SHORT_CHAIN = 8  # of views and copies; a longer one that is refused is cut in half
# Cuts also serve the larger sizes to come. So where sizes are symbolic, bytes count as if a tensor had this many.
GROWN_BYTES = 16 << 20
WORTH_A_LAUNCH = 64 << 20  # bytes of memory. The launch is a twentieth of the time that they take to copy.

Quote = Callable[[Fragment], Price]


@dataclass
class Move:
    old: tuple[Group, ...]
    recomputed: Node | None = None  # in each of its readers; or else the old groups become one
    new: tuple[Group, ...] = ()  # once priced
    dropped: frozenset[Node] = frozenset()  # the nodes that lose their buffers


class Cuts:
    def __init__(
        self,
        graph: Graph,
        nodes: list[Node],
        pinned: set[Node],
        given: set[Node],
        price: Pricer,
        generated: Container[Node],
        forced: Collection[Node] = (),
        unstored: Collection[Node] = (),
    ) -> None:
        """Of `nodes`. Those `given` have buffers already, the `pinned` must get them, and no kernel spans `forced`.

        A product starts between buffers: as a kernel if its call is `generated`, or else as that call. The `unstored`
        nodes start in each of their readers.
        """
        self.graph, self.pinned, self.price, self.forced, self._generated = graph, pinned, price, forced, generated
        self.partition = Partition(graph)
        self.fixed: set[Group] = set()  # no move touches these
        self.refusals: dict[Node, str] = {}  # why a buffer was not fused away
        self.verdicts: dict[Group, str] = {}  # why a product has its form
        self._sizes: dict[Node, int] = {}
        open_ended = (self.bytes([node]) for node in nodes if symbols_in(price.variant.shape(node.shape)))
        self.growth = max(GROWN_BYTES / (max(open_ended, default=0) or GROWN_BYTES), 1)
        first = pinned.union(*(node.args for node in nodes if node.pattern))
        self._seeds = given | initially_stored(graph.dag.subgraph(nodes) if given else graph.dag, nodes, first)
        self._seeds.difference_update(unstored)
        self._seeds |= outliving(graph, nodes, self._seeds)
        self._stored = set(given)
        self._plant(nodes, price.roughly)

    def bytes(self, nodes: Iterable[Node]) -> int:
        total = 0
        for node in nodes:
            if node not in self._sizes:
                self._sizes[node] = hint(self.price.variant(product(node.shape))) * node.buffer_dtype.itemsize
            total += self._sizes[node]
        return total

    def seconds_to_move(self, count: float) -> float:
        return count * self.growth / self.price.device.bandwidth

    def would_spoil_reuse(self, one: Group, other: Group) -> bool:
        """Whether one picks at a large buffer that the other could overwrite, were it the last to read it."""
        picking, sweeping = sorted((one, other), key=lambda group: group.price.bytes)
        shared = (self.bytes([node]) for node in picking.needs if node in sweeping.needs and node.op != "input")
        stored = {self.bytes([root]) for root in sweeping.roots}
        return any(own in stored and own >= max(WORTH_A_LAUNCH, 16 * picking.price.bytes) for own in shared)

    def dag(self) -> nx.DiGraph[Group]:
        """What must run before what. A kernel that picks at a buffer also precedes one that could overwrite it."""
        dag = self.partition.dag()
        for node, readers in self.partition.readers.items():
            kernels = [own for own in readers if own.fragment] if self.bytes([node]) >= WORTH_A_LAUNCH else []
            for picking, sweeping in itertools.combinations(sorted(kernels, key=lambda own: own.price.bytes), 2):
                if self.would_spoil_reuse(picking, sweeping) and not nx.has_path(dag, sweeping, picking):
                    dag.add_edge(picking, sweeping)
        return dag

    def group(self, fragment: Fragment, quote: Quote) -> Group:
        price = quote(fragment)
        grown = price.seconds + (self.growth - 1) * price.bytes / self.price.device.bandwidth
        return Group(fragment.roots, needs_of(self.graph, fragment), fragment, price=price._replace(seconds=grown))

    def fix(self, fragment: Fragment) -> None:
        self._check_barriers(fragment)
        group = self.group(fragment, self.price.exactly)
        self._exchange([], [group])
        self.fixed.add(group)

    def force(self, move: Move) -> None:
        """Make a merge whatever it costs."""
        move.new = tuple(self.group(fragment, self.price.exactly) for fragment in self.fragments(move))
        self.make(move)

    def make(self, move: Move) -> None:
        self._exchange(move.old, move.new)
        self._stored -= move.dropped
        self._stored.update(root for group in move.new for root in group.roots)

    def unmake(self, groups: Sequence[Group]) -> None:
        """Put the seeds that they grew from in their place, with exact prices.

        A value that gets its buffer back is loaded by all its readers, so groups that recompute one go too.
        """
        sharing: nx.Graph[Group | Node] = nx.Graph()
        free = (group for group in self.partition.groups if group not in self.fixed)
        sharing.add_edges_from((group, node) for group in free for node in self._seeds.intersection(group.body))
        reached = set(groups).union(*(own for own in nx.connected_components(sharing) if not own.isdisjoint(groups)))
        gone = [group for group in self.partition.groups if group in reached]
        self.partition.exchange(gone, [])
        nodes = {node for group in gone for node in group.body if node not in self.partition.maker}
        self._plant(self.graph.in_order(nodes), self.price.exactly)

    def dropped(self, move: Move) -> frozenset[Node]:
        roots = [move.recomputed] if move.recomputed else [root for group in move.old for root in group.roots]
        readers = self.partition.readers
        return frozenset(r for r in roots if r not in self.pinned and all(g in move.old for g in readers[r]))

    def spared(self, groups: tuple[Group, ...]) -> int:
        """The bytes that the groups would no longer move as one kernel."""
        made = {root for group in groups for root in group.roots}
        needed = [node for group in groups for node in group.needs]
        return self.bytes([*needed, *self.dropped(Move(groups))]) - self.bytes(set(needed) - made)

    def still_holds(self, move: Move) -> bool:
        """Whether other moves have left the buffers around a priced one as they were."""
        return move.dropped == self.dropped(move) and all(self._stored.issuperset(group.needs) for group in move.new)

    def fragments(self, move: Move) -> list[Fragment]:
        """What the move would make."""
        move.dropped = dropped = self.dropped(move)
        if move.recomputed and not dropped:
            raise ScheduleError("its readers changed")
        each = [[root for root in group.roots if root not in dropped] for group in move.old]
        each = each if move.recomputed else [sorted(itertools.chain(*each), key=self.graph.position.__getitem__)]
        fragments = [Fragment(roots, lambda n: n in self._stored and n not in dropped) for roots in each if roots]
        for fragment in fragments:
            self._check_barriers(fragment)
        return fragments

    def check_order(self, old: Sequence[Group], fragments: Sequence[Fragment]) -> None:
        """Looking for a cycle is cheaper than pricing."""
        unpriced = [Group(fragment.roots, needs_of(self.graph, fragment), fragment) for fragment in fragments]
        self._exchange(old, unpriced)
        self.partition.exchange(unpriced, old)

    def _exchange(self, old: Sequence[Group], new: Sequence[Group]) -> None:
        self.partition.exchange(old, new)
        if any(map(self.partition.on_a_cycle, new)):
            self.partition.exchange(new, old)
            raise ScheduleError("other work must run between its producer and its reader")

    def _check_barriers(self, fragment: Fragment) -> None:
        if len({root.device for root in fragment.roots}) > 1:
            raise ScheduleError("its results are on different devices")
        ends = {root for root in fragment.roots if root.op in ("cut", "scatter") or root in self.forced}
        if any(_slides_over_work(node, fragment) for node in fragment.body if node.op == "window"):
            raise ScheduleError("each window would compute it again")
        if any(root.op == "cut" and root.origin.chunk is not None for root in ends):
            largest = max((self.bytes([node]) for node in fragment.loads), default=0)
            if largest >= WORTH_A_LAUNCH and any(self.bytes([root]) == largest for root in fragment.roots):
                raise ScheduleError("a chunk that it gathers from could not be overwritten")
        for node in fragment.body if ends else ():
            for operand in ends.intersection(node.operands):
                raise ScheduleError("a scatter must finish first" if operand.op == "scatter" else "a cut is forced")
            if node.op == "scatter" and target(node) in fragment.roots:
                raise ScheduleError("a scatter's target must be filled first")

    def _plant(self, nodes: list[Node], quote: Quote) -> None:
        """Give each call a group, and each of the nodes that starts with a buffer."""
        self._stored |= self._seeds.intersection(nodes)
        seeds: dict[Node, list[Node]] = {}
        for node in nodes:
            if node.op == "call":
                seeds[node] = []
            elif node in self._stored and node.op != "input":
                seeds.setdefault(node.args[0] if node.op in ("result", "part") else node, []).append(node)
        for node, roots in seeds.items():
            if node.op == "call" and not (node in self._generated and self.graph.dag.succ[node]):
                needs = tuple(dict.fromkeys([*node.args, *self.graph.definitions(node)]))
                self.partition.add(Group(tuple(roots), needs, call=node))
            elif roots:
                self._seed(roots, quote)

    def _seed(self, roots: list[Node], quote: Quote) -> None:
        fragment = Fragment(roots, self._stored.__contains__)
        try:
            self.partition.add(self.group(fragment, quote))
        except ScheduleError:
            unstored = [node for node in fragment.body if node not in self._stored and node in self.graph.position]
            inside = [node for node in unstored if not is_free(node)]
            free = [node for node in unstored if node.op in (*VIEWS, "map")]
            inside = inside or ([free[len(free) // 2]] if len(free) > SHORT_CHAIN else [])
            # Only a write can be refused on its own, when it reads its own target through views.
            inside = inside or [arg for root in roots for arg in root.operands if arg in unstored]
            if not inside:
                raise
            self._stored.update(inside)
            self._seeds.update(inside)
            for alone in (*([node] for node in inside), roots):
                self._seed(alone, quote)


def _slides_over_work(window: Node, fragment: Fragment) -> bool:
    """Along two dimensions, and over more than a load. That hardly ever pays, and takes long to price."""
    below = post_order([window], lambda node: node.args[:1] if is_free(node) and node not in fragment.loads else ())
    return sum(node.op == "window" for node in below) > 1 and below[0] not in fragment.loads and bool(below[0].args)
