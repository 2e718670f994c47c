"""The host program: straight-line Python that reads extents, runs each step, and frees what is done with."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from tfuse.graph.build import identity
from tfuse.graph.extents import Extent, canonical, dense_strides, exact_quotient, hint, product, symbols_in
from tfuse.graph.node import VIEWS, Call, Graph, Named, Node, Operand, Result
from tfuse.segment.steps import Step
from tfuse.triton_gen import launcher
from tfuse.triton_gen.launcher import as_tuple
from tfuse.triton_gen.torch_sympy import python

MAX_QUOTED_LINES = 4
_AN_INPUT = "a saved tensor, a gradient or an operand of a body"
MANY_INPUTS = 8  # to check them in one call
# These take the op's own arguments, and half the host time that `torch.ops` does.
_BOUND = {f"aten.{name}.default": f"torch.{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "convolution")}
_CONTIGUOUS = {f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm")}  # Their results always are.


def is_reserved(name: str) -> bool:
    """Whether host programs use the name themselves, so that a symbol cannot have it."""
    words = "args|result|call|constants|variants|tensors|math|torch|triton|tl|max|min|int|conform|empty|strided"
    numbered = r"(arg|buffer|device|in|out|partial|size|stride|item)_\d.*|.*_by_\d+|u\d+|__.*"
    return re.fullmatch(rf"{words}|{numbered}|(inner|outer)_class|(run|tfuse|unless|peeled)_.*", name) is not None


def source_lines(step: Step) -> list[str]:
    """The user's lines that a step came from."""
    return list(dict.fromkeys(n.origin.line for n in sorted(step.nodes, key=lambda n: n.serial) if n.origin.line))


def main_line(step: Step) -> str:
    """That of its largest work. Its first line may only have made positions or a mask, far earlier."""
    working = [node for node in step.nodes if node.origin.line]
    node = min(working, key=lambda node: (node.op in VIEWS, -hint(product(node.shape)), node.serial), default=None)
    return " ".join(node.origin.line.split()) if node else ""


class Host:
    """`source` defines `name(args)`, which empties the list that it is given. It also uses `constants`."""

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        function: Callable[[Step], str],
        name: str = "call",
        spell: Callable[[Any], str] | None = None,
    ) -> None:
        """`function` gives the expression for a fused step's launcher, and `spell` that for what has no literal."""
        self._spell, self._stands_alone = spell or self._constant, spell is not None
        self._is_late = graph.inputs_may_move  # Nobody then asks whether a result is a view.
        self._table = ""  # of what many inputs must be
        self.constants: list[Any] = []
        self.texts: list[str] = []  # of each step
        self._names: dict[Node, str] = {}
        self._devices: dict[torch.device, int] = {}
        self._unread, self._addressed = _unread(graph), _addressed(steps)
        lines = self._unpack(graph)
        kept = {_home(output) for output in graph.outputs if isinstance(output, Node)}
        last_use = {_home(node): n for n, step in enumerate(steps) for node in (*step.roots, *_used(step))}
        finished: list[list[Node]] = [[] for _ in steps]
        for node, number in last_use.items():
            finished[number] += [node] * (node not in kept)
        for step, done in zip(steps, finished, strict=True):
            quoted = ["".join(filter(str.isprintable, line)) for line in source_lines(step)[:MAX_QUOTED_LINES]]
            own = [f"# {line}" for line in quoted]
            own += self._call(step, step.call) if step.call else self._launch(step, function(step))
            self.texts.append("\n".join(own) + "\n")
            freed = [self._names[node] for node in done if node in self._names]
            lines += [*own, *[f"del {', '.join(freed)}"] * bool(freed)]
        lines.append(f"return [{', '.join(self._argument(output, None) for output in graph.outputs)}]")
        devices = [f"device_{n} = {self._spell(device)}" for device, n in self._devices.items()]
        outside, inside = ([*devices, self._table], []) if self._table else ([], devices)
        self.source = "\n".join([*outside, "\n    ".join([f"def {name}(args):", *inside, *lines])]) + "\n"

    def _name(self, node: Node) -> str:
        return self._names.setdefault(_home(node), f"buffer_{len(self._names)}")

    def _unpack(self, graph: Graph) -> list[str]:
        names = [f"arg_{n}" for n in range(len(graph.inputs))]
        written = {old.storage for node in graph.nodes for old in node.overwrites}
        moving = [node for node in graph.nodes if node.op == "input" and graph.inputs_may_move]
        moving = [node for node in moving if node.shape or node in self._addressed]
        fixed = {node for node in moving if not node.symbols and node not in written and not self._stands_alone}
        lines = [f"{as_tuple(names)} = args", "args.clear()"]
        if len(fixed) >= MANY_INPUTS:
            table = (f"    {n}: ({self._expected(own)}),\n" for n, own in enumerate(graph.inputs) if own in fixed)
            self._table = f"tfuse_conform = Conformer({{\n{''.join(table)}}})\n\n"
            lines, moving = ["tfuse_conform(args)", *lines], [node for node in moving if node not in fixed]
        known: list[tuple[Extent, str]] = []
        for name, given in zip(names, graph.inputs, strict=True):
            if isinstance(given, Node):
                self._names[given] = name
                known += [(n, f"{name}.shape[{dim}]") for dim, n in enumerate(given.shape)]
                known += [(n, f"{name}.stride({dim})") for dim, n in enumerate(given.layout)]
            elif given is not None:
                known.insert(0, (given, name))
        needed = symbols_in(graph.outputs).union(*(node.symbols for node in graph.nodes)) - graph.defined.keys()
        lines += [f"{symbol.name} = {text}" for symbol, text in bind_symbols(known, needed).items()]
        unread = [name for node, name in self._names.items() if node not in graph.position]
        lines += [f"del {', '.join(unread)}"] * bool(unread)
        for node in moving:
            name = self._names[node]
            conformed = f"conform({name}, {self._expected(node)})"
            lines.append(_in_place(name, conformed) if node in written else f"{name} = {conformed}")
        return lines

    def _expected(self, node: Node, source: str = _AN_INPUT, is_checked: bool = False) -> str:
        """The arguments of `conform`. If a kernel addresses it, all is checked, and an error names the `source`."""
        strides = as_tuple(map(python, node.layout))
        if not is_checked and node not in self._addressed:
            return f"{strides}, ()"
        device = f"device_{self._devices.setdefault(node.device, len(self._devices))}"
        return f"{strides}, ({as_tuple(map(python, node.shape))}, {node.dtype}, {device}, {source!r})"

    def _launch(self, step: Step, function: str) -> list[str]:
        arguments = [*map(self._name, launcher.parameters(step)), *map(python, launcher.symbols(step))]
        names = [self._name(node) for node in launcher.results(step)]
        return [f"{as_tuple(names) + ' = ' if names else ''}{function}({', '.join(arguments)})"]

    def _call(self, step: Step, node: Node) -> list[str]:
        call = node.attr_as(Call)
        arguments = [self._argument(arg, node) for arg in call.args]
        arguments += [f"{name}={self._argument(arg, node)}" for name, arg in call.kwargs]
        if call.target is identity:
            text = self._name(node.args[0]) if self._is_late and _shows_it_as_it_is(node) else arguments[0]
        elif call.target is torch.ops.aten._local_scalar_dense.default:  # Each changing float comes so.
            text = f"{arguments[0]}.item()"
        else:
            text = f"{self._spell(call.target)}({', '.join(arguments)})"
        roots = [root for root in step.roots if root.previous is None]
        is_foreign = _is_foreign(call)
        source = f"what {call.target if _is_op(call.target) else node.origin.op} returned"
        source += " (see its fake implementation)" * is_foreign
        if not roots:
            return [text]
        simple = len(roots) == 1 and not roots[0].attr_as(Result).defines
        lines = [] if simple else [f"result = {text}"]
        values = {
            root: (text if simple else "result") + "".join(f"[{n}]" for n in root.attr_as(Result).path)
            for root in roots
        }
        lines += [
            f"{s.name} = {how.format(value)}"
            for root, value in values.items()
            for s, how in root.attr_as(Result).defines
        ]
        for root, value in values.items():
            if root.attr_as(Result).is_tensor:
                # PyTorch's kernels do not always give the strides that were traced.
                is_checked = root in self._addressed or (is_foreign and root.strides is not None)
                is_free = call.kind == "no_op" or call.transfer == "starts"
                is_known = str(call.target) in _CONTIGUOUS and root.layout == dense_strides(root.shape)
                as_it_is = is_free or is_known or (not is_checked and (not root.shape or root in self._unread))
                conformed = value if as_it_is else f"conform({value}, {self._expected(root, source, is_checked)})"
                lines.append(f"{self._name(root)} = {conformed}")
        return lines + ["del result"] * (not simple)

    def _argument(self, value: Any, call: Node | None) -> str:
        if isinstance(value, Operand):
            assert call is not None
            return launcher.viewed(self._name(call.args[value.position]), value, call.attr_as(Call))
        if isinstance(value, Node):
            return self._name(value)
        if isinstance(value, Named):
            return f"{{{', '.join(f'{name!r}: {self._argument(item, call)}' for name, item in value.items)}}}"
        if isinstance(value, list | tuple):
            items = [self._argument(item, call) for item in value]
            return f"[{', '.join(items)}]" if isinstance(value, list) else as_tuple(items)
        if isinstance(value, sympy.Basic):
            return python(value)
        plain = value is None or type(value) in (bool, int, str, torch.dtype, torch.layout, torch.memory_format)
        return repr(value) if plain or (type(value) is float and math.isfinite(value)) else self._spell(value)

    def _constant(self, value: Any) -> str:
        if text := in_torch(value):
            return text
        self.constants.append(value)
        return f"constants[{len(self.constants) - 1}]"


def in_torch(value: Any) -> str | None:
    """Python for a device or an op."""
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if _is_op(value) and str(value) in _BOUND:
        return _BOUND[str(value)]
    return f"torch.ops.{value}" if _is_op(value) else None


def _is_op(value: Any) -> bool:
    return hasattr(value, "overloadpacket") and all(map(str.isidentifier, str(value).split(".")))


def _unread(graph: Graph) -> set[Node]:
    """The nodes whose strides nothing in the graph relies on. Marking a tensor as conjugated takes any."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = [r for r in graph.dag.successors(node) if node in r.args]  # Others only need a size of it.
        marking = all(
            r.op == "result" or (r.op == "call" and str(r.attr_as(Call).target) == "aten._conj.default")
            for r in readers
        )
        if marking and found.issuperset(readers):
            found.add(node)
    return found


def _addressed(steps: Sequence[Step]) -> set[Node]:
    """The tensors whose memory is used as tracing described it. PyTorch's own ops look at what they are given."""
    found: set[Node] = set()
    for step in reversed(steps):
        if step.call is None or _is_foreign(step.call.attr_as(Call)) or step.call.attr_as(Call).mutates:
            found.update(map(_home, _used(step)))
            continue
        operands = (leaf for leaf in _leaves(step.call.attr_as(Call).arguments) if isinstance(leaf, Operand))
        passes_on = step.call.attr_as(Call).kind == "no_op" and not found.isdisjoint(step.roots)
        found.update(_home(step.call.args[own.position]) for own in operands if own.view or passes_on)
    return {node for node in found if node.strides is not None}


def _leaves(tree: Any) -> list[Any]:
    is_nested = isinstance(tree, list | tuple) and not isinstance(tree, Operand)
    return [leaf for item in tree for leaf in _leaves(item)] if is_nested else [tree]


def _shows_it_as_it_is(view: Node) -> bool:
    """As a weight's gradient does, which is transposed twice. A dimension of 1 may have come with any stride."""
    (base,), (operand,) = view.args, view.attr_as(Call).args
    return operand.view == (base.shape, base.strides, 0) and 1 not in base.shape


def _is_foreign(call: Call) -> bool:
    """Whether it is a custom op."""
    return call.kind == "fallback" and getattr(call.target, "namespace", "aten") not in ("aten", "prims", "tfuse")


def _in_place(name: str, conformed: str) -> str:
    """A copy would take the update that is meant for the tensor."""
    complaint = f"{_AN_INPUT} is updated, and has other strides than traced"
    return f"if {conformed} is not {name}: raise RuntimeError({complaint!r})"


def _home(node: Node) -> Node:
    while node.previous is not None:
        node = node.previous
    return node


def _used(step: Step) -> list[Node]:
    return list(step.call.args) if step.call else launcher.parameters(step)


def bind_symbols(known: Sequence[tuple[Extent, str]], needed: set[sympy.Symbol]) -> dict[sympy.Symbol, str]:
    """Python that computes each needed symbol from earlier ones, given Python for some expressions of them."""
    found: dict[sympy.Symbol, tuple[str, set[sympy.Symbol]]] = {}
    expressions = [(e, text) for e, text in known if isinstance(e, sympy.Expr)]
    for expression, text in expressions:
        if expression.is_Symbol:
            found.setdefault(expression, (text, set()))
    while not needed <= found.keys():
        before = len(found)
        for expression, text in expressions:
            unknown = expression.free_symbols - found.keys()
            if len(unknown) == 1:
                (symbol,) = unknown
                rest = canonical(expression.xreplace({symbol: sympy.S.Zero}))
                scale = exact_quotient(canonical(expression - rest), symbol)
                if scale is not None and symbol not in symbols_in(scale):
                    found[symbol] = f"({text} - ({python(rest)})) // ({python(scale)})", symbols_in(rest, scale)
        assert len(found) > before, f"the inputs do not give {needed - found.keys()}"
    wanted = set(needed)
    for symbol in reversed(found):
        wanted |= found[symbol][1] if symbol in wanted else set()
    return {symbol: text for symbol, (text, _) in found.items() if symbol in wanted}
