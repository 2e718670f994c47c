"""Turns a functional ATen graph into a graph of primitives.

Each op is lowered, or else run through torch's decomposition and lowered piece by piece, or else
left to PyTorch as a call. Either way its results keep the shapes, dtypes and strides that were traced.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import sympy
import torch
from torch import fx

from tfuse.frontend import ops, torch_private
from tfuse.frontend.autograd import torch_wiring
from tfuse.frontend.autograd.fleeting import FLEETING
from tfuse.frontend.autograd.rounding import ROUNDED
from tfuse.frontend.autograd.saving import RECOMPUTED
from tfuse.frontend.custom_ops import SEED_RANGE, is_seed
from tfuse.frontend.importing import checks, higher_order, rehearsal
from tfuse.frontend.importing.calls import Calls, Traced
from tfuse.frontend.importing.decomposing import Decomposer, Tape
from tfuse.frontend.importing.in_place import in_place
from tfuse.frontend.importing.products import product_of
from tfuse.frontend.importing.restricted import Restricted
from tfuse.frontend.labels import LABEL
from tfuse.frontend.lines import line_of
from tfuse.frontend.ops import norms
from tfuse.frontend.ops.lowering import LOWERINGS, Context, Expected, Unsupported
from tfuse.frontend.ops.products import PRODUCTS
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import leaves_of, map_leaves, pytree
from tfuse.frontend.torch_shapes import SYMBOLIC, may_overlap, rounded_floats
from tfuse.frontend.torch_tracing import note_on
from tfuse.graph.build import identity
from tfuse.graph.node import RETURNED_VIEW, Graph, Node, Origin
from tfuse.graph.pointwise import DTYPES, NARROW_FLOATS, compute_dtype
from tfuse.planning.pipeline import compile_program
from tfuse.planning.plan import Plan
from tfuse.runtime import torch_cuda
from tfuse.sched.device import VECTOR_BYTES

aten = torch.ops.aten
# The first architecture with instructions for each of these dtypes.
_NEEDS_ARCHITECTURE = {torch.float8_e4m3fn: 89}


def import_graph(
    module: fx.GraphModule, options: Options, names: Mapping[sympy.Symbol, str], is_backward: bool = False
) -> Graph:
    """The graph, before `in_place` has spared its copies. `names` replaces torch's names for symbols."""
    importer = _Importer(module, options, names, is_backward)
    if is_backward:  # Gradients come in any layout, and so do saved tensors that a hook has copied.
        return importer.run(inputs_may_move=True)
    return importer.checked(importer.run(False, torch_wiring.outputs_that_alias_inputs(), torch_wiring.first_saved()))


class _Importer(Calls):
    def __init__(
        self, module: fx.GraphModule, options: Options, names: Mapping[sympy.Symbol, str], is_late: bool
    ) -> None:
        super().__init__(names)
        self.module, self.options = module, options
        self.is_late = is_late  # whether it runs in backward, after the guards were checked
        self.seeds: dict[torch.device, Iterator[Traced]] = {}
        self.writes: dict[Traced, Traced] = {}  # each updated input, by its new value
        self.coarse = False
        self.reason: str | None = None  # why the latest op is a library call, if tracing has decided that
        self.lookups: list[Node] = []  # the gathers and scatters of the latest op
        self.checked_lookups: list[Node] = []  # all those whose indices eager checks
        self.bounded: set[tuple[Any, torch.dtype]] = set()  # the numbers that the host checks
        self.tapes: dict[Hashable, Tape] = {}

    def run(self, inputs_may_move: bool, aliases: Container[int] = (), first_saved: int | None = None) -> Graph:
        """The outputs among `aliases` are views of inputs in eager."""
        values: dict[fx.Node, Any] = {}
        inputs: list[Any] = []
        exposed = ops.with_exposed_storage(self.module.graph)
        for node in self.module.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            fake = node.meta.get("val")
            name = ops.name(node.meta.get("original_aten") or node.target)
            self.origin = Origin(name, line_of(node), node.meta.get(RECOMPUTED, False), FLEETING in node.meta)
            self.reason = note_on(node, "reason")
            if node.op == "placeholder":
                self.origin = self.origin._replace(label=node.meta.get(LABEL, ""))
                values[node] = self.input(fake, len(inputs))
                inputs.append(values[node].node if isinstance(values[node], Traced) else self.number(fake))
            elif node.op == "get_attr":
                values[node] = self.attribute(operator.attrgetter(node.target)(self.module), fake)
            elif node.op == "output":
                returned, sources = pytree.tree_leaves(args[0]), pytree.tree_leaves(node.args[0])
                if aliases:
                    placeholders = self.module.graph.find_nodes(op="placeholder")
                    for n, position in torch_wiring.inputs_updated_afterwards(reshaped=False).items():
                        self.note_write(returned[n], values[placeholders[position]])
                views = (self.of_its_input(sources[n], values) if n in aliases else x for n, x in enumerate(returned))
                detached = [n < (first_saved or 0) and _is_detached(source) for n, source in enumerate(sources)]
                outputs = list(map(self.output, views, detached))
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]]
            elif node.target is checks.keep:
                continue
            elif higher_order.handles(node.target):
                values[node] = higher_order.Use(self, self, node, values).imported()
            elif isinstance(fake, (*SYMBOLIC, int, float)) and not self.unknown(fake):
                values[node] = fake  # Arithmetic on sizes is in their expressions.
            elif node in exposed:
                reason = "as_strided can see the storage that lies outside its result"
                values[node] = self.call(node.target, args, kwargs, fake, "fallback", reason)
            else:
                values[node] = self.operation(node.target, args, kwargs, fake)
            if ROUNDED in node.meta and isinstance(values[node], Traced):
                values[node] = _rounded_for_all(values[node])
            if isinstance(values.get(node), Traced):  # By this `tfuse.check` finds eager's value for a buffer.
                node.meta["tfuse_serial"] = values[node].node.serial
        return Graph(inputs, outputs, self.effects, self.defined, self.hints, inputs_may_move, first_saved)

    def checked(self, graph: Graph) -> Graph:
        """The graph, made to check the indices that it would skip. Backward has only those that forward had."""
        more = checks.of_unread_indices(graph, self.checked_lookups) if self.checked_lookups else []
        return graph.with_effects(more) if more else graph

    @cached_property
    def uses_a_gpu(self) -> bool:
        return any(getattr(node.meta.get("val"), "is_cuda", False) for node in self.module.graph.nodes)

    def plan(self, module: fx.GraphModule) -> Plan:
        """For a branch or a loop's body, whose arguments no guard holds to their strides."""
        importer = _Importer(module, self.options, self.names, self.is_late)
        graph = in_place(importer.checked(importer.run(inputs_may_move=True)))
        with torch_private.real_tensors():
            return Plan(compile_program(graph, self.options.settings()._replace(recipes=())))

    # Inputs and outputs

    def input(self, fake: Any, position: int) -> Any:
        for part in rounded_floats(fake):  # Backward is given such a size, but not its float.
            self.names = {part: f"size_{len(self.names)}_rounded", **self.names}
        if not isinstance(fake, torch.Tensor):
            self.known |= self.unknown(fake)
            if isinstance(fake, (*SYMBOLIC, int, float)):
                return fake
            device = fake.device if isinstance(fake, torch.Generator) else torch.device("cpu")
            return Traced(Node("input", (), position, (), torch.bool, device), fake)
        node = self.described("input", (), position, fake)
        self.known |= node.symbols
        return Traced(node, fake)

    def attribute(self, value: Any, fake: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return self.call(partial(identity, value), (), {}, fake, "no_op", "it is a constant")

    def of_its_input(self, output: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """A view of an input's new value, taken of the input instead. That needs no buffer, and has eager's strides."""
        node, views = output, []
        while not (isinstance(values[node], Traced) and values[node] in self.writes):
            if not ops.is_alias(node.target):
                return values[output]
            views.append(node)
            node = node.all_input_nodes[0]
        written = self.writes[values[node]]
        fake = written.fake
        with torch_private.faking([fake]):
            for view in reversed(views):
                args, kwargs = fx.map_arg((view.args[1:], view.kwargs), lambda size: size.meta["val"])
                fake = view.target(fake, *args, **kwargs)  # type: ignore[operator]
        return Traced(values[output].node, fake, written)

    def output(self, value: Any, is_detached: bool) -> Any:
        """A view that autograd knows of would require grad once its base does."""
        if not isinstance(value, Traced):
            return self.number(value)
        if value.base is None and not is_detached:
            return value.node
        self.origin = Origin("alias") if value.node is (value.base or value).node else value.node.origin
        op = aten.detach.default if is_detached else identity
        return self.call(op, (value,), {}, value.fake, "no_op", RETURNED_VIEW, aliases=True).node

    # Ops

    def operation(self, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
        if is_seed(op, args) and self.options.fuses_on(fake.device):
            return self.seed(fake)
        if ops.is_library(op):
            return self.library(op, args, kwargs, fake)
        results = leaves_of(torch.Tensor, fake)
        self.coarse = bool(results) and results[0].dtype in NARROW_FLOATS
        try:
            if any(self.unknown(size) for result in results for size in (*result.shape, result.storage_offset())):
                raise Unsupported("the size of its result depends on data")
            if op is not aten.copy_.default and not ops.is_view(op) and any(map(may_overlap, results)):
                raise Unsupported("elements of its result share memory")
            if op is aten.as_strided_scatter.default and self.may_start_anywhere(*args):
                raise Unsupported("where an input starts in its storage is not known")
            if op is aten.copy_.default:
                return self.write(*args[:2])
            made = self.checked_as_in_eager(op, args, kwargs, fake)
            if ops.name(op).startswith(("empty", "new_empty")):
                self.uninitialized.add(made.node)
                return made
            return map_leaves(Traced, self.rounded, made) if self.options.eager_rounding else made
        except Unsupported as refusal:
            if ops.is_view(op):
                return self.call(op, args, kwargs, fake, "no_op", "it is a view", aliases=True)
            if op is aten.lift_fresh_copy.default and fake.is_cpu:
                return self.call(op, args, kwargs, fake, "no_op", "it is a constant")
            tensors = [arg.fake for arg in leaves_of(Traced, args)]
            reads = not results and (not tensors or (op is aten._local_scalar_dense.default and tensors[0].is_cpu))
            if reads or (self.uses_a_gpu and _is_scalar_arithmetic(op, [*tensors, *results])):
                return self.call(op, args, kwargs, fake, "no_op", "it only concerns numbers on the host")
            return self.call(op, args, kwargs, fake, "fallback", str(refusal))

    def library(self, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
        tensors, traits = [own.fake for own in leaves_of(Traced, (args, kwargs))], {}
        if op in PRODUCTS and all(own.device == fake.device and not self.obstacle(own) for own in (*tensors, fake)):
            traits = product_of(self, op, args, kwargs, fake, self.options.eager_rounding, self.is_late)
        reason = "its library is faster than a generated kernel" if traits else "its library serves these arguments"
        return self.call(op, args, kwargs, fake, "library", self.reason or reason, **traits)

    def checked_as_in_eager(self, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
        """The fused op, with eager's checks of its indices and numbers. One that eager refuses is left to raise."""
        traced = map_leaves(Traced, lambda tensor: tensor.fake, (args, kwargs))
        if ops.is_fusible(op) and rehearsal.is_refused(op, *traced):
            raise Unsupported("eager refuses its arguments")
        self.lookups = []
        made = self.fused(op, args, kwargs, fake)
        self.checked_lookups += self.lookups if ops.checks_values(op, fake) else []
        for number, dtype in rehearsal.bounded_numbers(op, *traced):
            if (self.number(number), dtype) not in self.bounded:
                self.bounded.add((self.number(number), dtype))
                like = {"dtype": dtype, "device": torch.device("cpu")}  # Eager checks no fill of a single element.
                self.call(aten.full.default, ([2], number), like, None, "no_op", "it checks that a number fits")
        return made

    def may_start_anywhere(self, x: Traced, source: Traced, shape: Any, strides: Any, offset: Any = None) -> bool:
        """Whether an offset counts from the start of a storage in which no guard holds the tensor's place."""
        node = (x.base or x).node
        if offset is None:
            return False
        if node.op == "input":
            return not torch_wiring.is_shared_base(self.module.graph.find_nodes(op="placeholder")[node.attr])
        return node.op == "result"

    def rounded(self, result: Traced) -> Traced:
        if result.base or result.node.op != "map" or result.node.dtype not in NARROW_FLOATS:
            return result
        return Traced(self.described("map", (result.node,), "cast", result.fake), result.fake)

    def obstacle(self, tensor: torch.Tensor) -> str | None:
        """Why no generated kernel can touch the tensor."""
        if not self.options.fuses_on(tensor.device):
            return f"work on {tensor.device} is left to PyTorch"
        return _lacks_kernels(tensor, tensor.device)

    def write(self, target: Traced, value: Traced) -> Traced:
        if target.node.op != "input":
            raise Unsupported("it overwrites something other than an input")
        new = self.fused(aten.copy.default, (target, value), {}, target.fake)
        self.effects.append(self.described("write", (target.node, new.node), None, target.fake))
        self.note_write(value, Traced(self.effects[-1], target.fake))
        return target

    def note_write(self, value: Traced, updated: Traced) -> None:
        if (value.base or value).node.op != "input":
            self.writes[value] = updated

    def seed(self, fake: torch.Tensor) -> Traced:
        """One call draws the seeds of all of a graph's random ops.

        Each is an aligned buffer of its own, so that layers which differ only in their seeds share their kernels.
        """
        if fake.device not in self.seeds:
            nodes = (n for n in self.module.graph.nodes if is_seed(n.target, n.args))
            size = [sum(n.meta["val"].device == fake.device for n in nodes), VECTOR_BYTES // fake.element_size()]
            drawn = self.call(
                aten.randint.low, (*SEED_RANGE, size), {"device": fake.device}, fake.new_empty(size),
                "library", "it draws seeds from PyTorch's generator",
            )  # fmt: skip
            column = Traced(drawn.node, drawn.fake[:, 0], drawn)
            views = self.call(
                aten.unbind.int, (column,), {}, column.fake.unbind(), "no_op", "it is a view", aliases=True
            )
            self.seeds[fake.device] = iter(views)
        return next(self.seeds[fake.device])

    def fused(self, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
        """Raises `Unsupported` if the op, or any piece of it, has no lowering."""
        if not ops.is_fusible(op):
            raise Unsupported(f"tfuse has no lowering for {op}")
        results, operands = leaves_of(torch.Tensor, fake), leaves_of(Traced, (args, kwargs))
        if not results:
            raise Unsupported("it gives no tensor")
        device = results[0].device
        if obstacle := self.obstacle(results[0]):
            raise Unsupported(obstacle)
        for tensor in (*results, *(operand.fake for operand in operands)):
            if obstacle := _lacks_kernels(tensor, device):
                raise Unsupported(obstacle)
            if tensor.device != device and (tensor.dim() or tensor.device.type != "cpu"):
                raise Unsupported("it moves data between devices")
        if op in LOWERINGS:
            expected = [Expected(self.shape(result.shape), result.dtype) for result in results]
            context = Restricted(device, self.origin, expected, self.coarse, self.options)
            given, named = map_leaves(object, partial(self.operand, context), (args, kwargs))
            made = LOWERINGS[op](context, *given, **named)
            self.lookups += context.lookups
        else:
            made = Decomposer(self.fused, self.tapes).run(op, args, kwargs)
            if op not in norms.TABLE:
                made = map_leaves(Traced, lambda tensor: tensor.node, made)
        base = operands[0].base or operands[0] if ops.is_view(op) else None
        nodes = made if isinstance(made, list | tuple) else [made]
        if isinstance(fake, torch.Tensor):
            return self.finished(nodes[0], fake, base)
        return [own if own is None else self.finished(new, own, base) for new, own in zip(nodes, fake, strict=True)]

    def operand(self, context: Context, value: Any) -> Any:
        if isinstance(value, complex):
            raise Unsupported("tfuse has no kernels for complex numbers")
        if not isinstance(value, Traced):
            number = self.number(value)
            return sympy.Piecewise((1, number), (0, True)) if isinstance(number, sympy.Rel) else number
        if value.fake.device == context.device:
            return value.node
        # A CPU scalar in a GPU op becomes an argument of the kernel.
        dtype = value.fake.dtype
        return context.convert(context.constant(self.item(value), compute_dtype(dtype)), dtype)

    def finished(self, node: Node | Traced | None, fake: torch.Tensor, base: Traced | None) -> Traced:
        """A norm's result is its last piece, as where tracing took the norm apart, so that recipes name it alike."""
        if isinstance(node, Traced):
            is_alike = str((node.fake.dtype, node.fake.stride())) == str((fake.dtype, fake.stride()))
            return Traced(node.node, fake, node.base) if is_alike else self.finished(node.node, fake, base)
        if node is None:
            raise Unsupported("its decomposition leaves out a result")
        if base is not None:
            return Traced(node, fake, base)
        # Any other result is new memory: never a node that stands for another tensor too.
        own = self.described("map", (node,), "copy", fake)
        if node.strides is None and node.op in ("map", "cut") and (node.shape, node.dtype) == (own.shape, own.dtype):
            own = replace(node, strides=own.strides, serial=own.serial)
        elif node.op == "scatter" and node.args[0].strides is None and node.dtype == own.dtype:
            target = replace(node.args[0], strides=own.strides)
            own = replace(node, args=(target, *node.args[1:]), strides=own.strides)
        return Traced(own, fake)


def _rounded_for_all(value: Traced) -> Traced:
    node = value.node
    if value.base or not (node.op == "map" or (node.op == "result" and node.args[0].pattern)):
        return value
    return Traced(replace(node, origin=node.origin._replace(rounded=True)), value.fake)


def _is_detached(node: Any) -> bool:
    while isinstance(node, fx.Node) and ops.is_alias(node.target):
        if node.target is aten.detach.default:
            return True
        node = node.all_input_nodes[0]
    return False


def _is_scalar_arithmetic(op: Any, tensors: list[torch.Tensor]) -> bool:
    """On 0-d CPU tensors, as an optimizer does with its rate."""
    return ops.is_elementwise(op) and all(tensor.is_cpu and not tensor.dim() for tensor in tensors)


def _lacks_kernels(tensor: torch.Tensor, device: torch.device) -> str | None:
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided or tensor.is_neg():
        return f"tfuse has no kernels for {tensor.dtype} tensors of layout {tensor.layout}"
    least = _NEEDS_ARCHITECTURE.get(tensor.dtype)
    if least and torch_cuda.describe(device).architecture < least:
        return f"kernels for {tensor.dtype} need sm_{least}"
    return None
