"""One trace as the text of an exported file: what it assumes of a call, and its passes as a custom op runs them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from tfuse.api.carriers import Carrier, Outputs, Place, carriers_of
from tfuse.api.interface import Code
from tfuse.api.tracer import Trace
from tfuse.errors import ExportError
from tfuse.frontend.autograd.gradients import Case
from tfuse.frontend.torch_private import pytree
from tfuse.frontend.torch_tracing import CUSTOM_BACKWARD
from tfuse.graph.extents import symbols_in
from tfuse.graph.node import Graph, Node
from tfuse.planning.export import Calls, Programs, calls_pytorch
from tfuse.triton_gen.launcher import as_tuple
from tfuse.triton_gen.torch_sympy import python

# Up to this many results, a backward that may not be linear gets a pass for each set of them.
MAX_RESULTS_IN_SETS = 4


def function(signature: str, *lines: str) -> str:
    return "\n    ".join([f"def {signature}:", *lines]) + "\n"


def _listed(items: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, items))}]"


class ExportedTrace:
    """Its functions take the call's `tensors` and `numbers`, and the `sizes` that are read from those.

    The op's outputs are the new values of the `copied` tensors, the carriers, and then the sizes that data gives.
    """

    def __init__(self, found: Trace, labels: Sequence[str], numbers: Sequence[str], calls: Calls) -> None:
        self._about, self._compiled, self.calls = found.interface, found.compiled, calls
        self._labels, self._numbers = list(labels), numbers
        self._names = [f"tensors[{n}]" for n in range(len(labels))]
        self.program = found.compiled.plans[0]._program
        self.has_backward = len(found.compiled.passes) > 1
        self._refuse(found)
        nodes = (node for aten in found.compiled.atens[1:] for node in aten.graph.nodes)
        # PyTorch's own derivatives are linear in the gradients. The user's code need not be.
        self._is_linear = not (found.around.has_hooks or any(CUSTOM_BACKWARD in node.meta for node in nodes))
        about, wiring, graph = self._about, self._compiled.wiring, self.program.graph
        self._tensors = {n: self._names.index(own) for n, own in enumerate(about.inputs) if own in self._names}
        self.written = sorted(self._tensors[n] for n in self._compiled.written or ())
        self._differentiated = wiring.differentiated if self.has_backward else []
        self._places: dict[int, Place] = {}
        self._carriers: list[Carrier] = []
        if atens := self._compiled.atens:
            outputs = Outputs(graph, atens[0].graph, about.names, wiring.results, self._differentiated)
            self._places, self._carriers = outputs.places, outputs.carriers
        self._in_layouts = symbols_in([(own.node.shape, own.strides) for own in self._carriers])
        used = self._in_layouts.union(symbols_in(graph.outputs), *(place.symbols for place in self._places.values()))
        self._of_data = sorted((s for s in used & graph.defined.keys() if not s.name.startswith("number_")), key=str)
        self._sizes = [symbol.name for symbol in about.reads(self._names)]
        self.copied: list[int] = []  # The file sets it.

    def _refuse(self, found: Trace) -> None:
        about, compiled = self._about, self._compiled
        readable = {symbol.name for symbol in about.reads(self._labels)}
        readable |= {f"number_{n}" for n in range(len(self._numbers))}
        if None in about.inputs:
            what = about.labels[about.inputs.index(None)]
            raise ExportError(f"the function captures {what}; pass it, or its module, as an argument")
        if any(symbol.name not in readable for symbol in symbols_in(about.guards, self.program.graph.inputs)):
            raise ExportError("the function captures a number that has changed; pass it as an argument")
        if found.has_effects:
            raise ExportError("the function changes a Python object, which a file would not do; return the value")
        if compiled.written is None:
            raise ExportError("the function updates a tensor that shares memory with another; clone that one")
        if not compiled.wiring.is_direct:
            raise ExportError(
                "autograd would have to follow a result that is a view, an update of an argument or a side effect; "
                "return a clone and leave the argument as it is, or plan under torch.no_grad()"
            )
        if len({layout.device for layout in about.layouts.values() if layout.device.type != "cpu"}) > 1:
            raise ExportError("the function's tensors are on several GPUs, but an exported file runs on one")
        nodes = compiled.passes[1].plan._program.graph.nodes if self.has_backward else ()
        if any(old.storage.op == "input" for node in nodes for old in node.overwrites):
            raise ExportError("the function's backward updates a tensor in place; make that update outside")

    @property
    def outputs(self) -> int:
        return len(self.copied) + len(self._carriers) + len(self._of_data)

    def checks(self) -> Iterator[str]:
        """The body of a function that returns the sizes, or else the first condition that the call breaks."""
        about, labels, names = self._about, self._labels, self._names
        places = {symbol.name: text for symbol, text in about.reads(labels).items()}
        places |= {f"number_{n}": label for n, label in enumerate(self._numbers)}

        def worded(value: Any) -> str:
            spelled = {s: sympy.Symbol(places[s.name], **s.assumptions0) for s in symbols_in(value)}
            return python(value.xreplace(spelled) if spelled else value)

        def requiring(condition: str, words: str) -> str:
            return f"if not {condition}:\n        return {words!r}"

        for n, layout in about.layouts.items():
            kind = f"{layout.dtype}, {len(layout.shape)}, {self._device(layout.device)}"
            yield f"_expect({names[n]}, {labels[n]!r}, {kind})"
        yield from self._unpacked([])
        layouts = about.layouts.values()
        offsets = {own.offset for own in layouts} - {n for own in layouts for n in (*own.shape, *own.strides)}
        for symbol, text in about.reads(names).items():
            yield f"{symbol.name} = {text}"
            if symbol not in offsets:
                yield requiring(f"{symbol.name} >= 2", f"{places[symbol.name]} >= 2")
        for n, layout in about.layouts.items():
            (shape, strides), (said_shape, said_strides) = (
                [as_tuple(map(say, extents)) for extents in (layout.shape, layout.strides)] for say in (python, worded)
            )
            words = f"{labels[n]} of shape {said_shape} and strides {said_strides}"
            yield requiring(f"_is_laid_out({names[n]}, {shape}, {strides})", words)
        for n, value in about.constants.items():  # A repr tells 0.0 from -0.0, and matches NaN.
            condition = (
                f"number_{n} == {value}" if type(value) is int else f"repr(float(number_{n})) == {repr(value)!r}"
            )
            yield requiring(condition, f"{self._numbers[n]} = {value!r}")
        for guard in about.guards:
            yield requiring(f"({python(guard)})", worded(guard))
        yield f"return {_listed(self._sizes)}"

    def result(self) -> tuple[list[str], Any]:
        """The caller's side: the lines that read the symbols in the call's result, and that result as `Code`."""
        outputs, used = self.program.graph.outputs, set[str]()

        def taken(value: Any) -> Any:
            if not isinstance(value, Code) or value in self._names:
                return value
            if value.startswith("outputs["):
                value = self._returned(n := int(value.removeprefix("outputs[")[:-1]), outputs[n])
            used.update(compile(value, "<result>", "eval").co_names)
            return Code(value)

        result, first = pytree.tree_map(taken, self._about.result), self.outputs - len(self._of_data)
        lines = [f"{name} = sizes[{n}]" for n, name in enumerate(self._sizes) if name in used]
        lines += [f"number_{n} = numbers[{n}]" for n in range(len(self._numbers)) if f"number_{n}" in used]
        lines += [f"{s.name} = outputs[{n}].item()" for n, s in enumerate(self._of_data, first) if s.name in used]
        return lines, result

    def _returned(self, position: int, value: Any) -> str:
        if not isinstance(value, Node):
            return _number(value)
        place = self._places[position]
        if place.is_input:
            source, learns = self._names[n := self._tensors[place.position]], self._about.layouts[n].requires_grad
        else:
            source = f"outputs[{len(self.copied) + place.position}]"
            learns = place.position < len(self._differentiated) and position not in self._differentiated
        return place.template.format(source + ".detach()" * learns)

    def forward(self, number: int, count: int, programs: Programs) -> tuple[list[str], str]:
        """Functions that give `count` outputs, and the `_Plan` that names them."""
        name, padding = f"_forward_{number}", ["torch.empty(0, device='cpu')"] * (count - self.outputs)
        programs.add(
            f"{name}_program", self.program, [*(own.node for own in self._carriers), *self._of_data], self.calls
        )
        copies = [f"tensors[{n}]" for n in self.copied]
        held = [f"dtype=torch.{'int64' if s.is_integer else 'float64'}, device='cpu'" for s in self._of_data]
        apart = f"apart(tensors, {self._labels}, {self.written})"
        lines = [f"_expect_{apart}"] * bool(self.written)
        lines += [f"{own} = conform({own}.clone(), {own}.stride())" for own in copies]
        lines.append(f"outputs = {_called(f'{name}_program', self.program.graph, self._about.inputs)}")
        values = [own.returned(f"outputs[{n}]") for n, own in enumerate(self._carriers)]
        lines += [f"{s.name} = outputs[{n}]" for n, s in enumerate(self._of_data, len(values))]
        values += [f"torch.tensor({s.name}, {like})" for s, like in zip(self._of_data, held, strict=True)]
        fake = [f"_expect_fakes_{apart}"] * bool(self.written)
        fake += [
            f"{s.name} = torch.library.get_ctx().new_dynamic_size()" for s in self._of_data if s in self._in_layouts
        ]
        blanks = [f"{own}.new_empty_strided({own}.shape, {own}.stride())" for own in copies]
        blanks += [*self._blanks(self._carriers), *(f"torch.empty((), {like})" for like in held)]
        texts = self._pass(name, lines, as_tuple([*copies, *values, *padding]), fake, as_tuple([*blanks, *padding]))
        checks = function(f"_sizes_{number}(tensors, numbers)", *self.checks())
        return [checks, *texts], f"_Plan(_sizes_{number}, _Pass({name}, {name}_blank))"

    def backward(self, number: int, programs: Programs) -> tuple[list[str], str]:
        """Functions for the sets of results that get a gradient, and the `_Gradients` that names them."""
        backward, graph, first = self._compiled.passes[1], self.program.graph, len(self._names) + len(self.copied)
        saved: dict[int, str] = {}

        def kept(position: int) -> str:
            return saved.setdefault(position, f"tensors[{len(saved)}]")

        reads = [f"{s.name} = {kept(n)}.item()" for n, s in enumerate(self._of_data, first + len(self._carriers))]
        later = list(enumerate(graph.outputs))[self._compiled.wiring.saved :]
        inputs = [_number(value) for _, value in later if not isinstance(value, Node)]
        for place in (self._places[n] for n, value in later if isinstance(value, Node)):
            if not place.is_input:
                source, node = kept(first + place.position), self._carriers[place.position].node
            else:
                n, node = self._tensors[place.position], graph.inputs[place.position]  # type: ignore[assignment]
                source = kept(len(self._names) + self.copied.index(n) if n in self.copied else n)
            if place.template != "{}":  # A hook on saved tensors may have changed its strides.
                source = f"conform({source}, {as_tuple(map(python, node.layout))})"
            inputs.append(place.template.format(source))

        everything, bits = backward.flow.everything.arriving, [1 << n for n in range(len(self._differentiated))]
        sets = bits if self._is_linear or len(bits) > MAX_RESULTS_IN_SETS else range(1, 1 << len(bits))
        texts, cases = [], []
        for arriving in dict.fromkeys([everything, *sets]):
            # With `hooked` it overwrites no saved tensor, as an op that is declared pure must not.
            name, program = f"_backward_{number}_{arriving}", backward[Case(arriving, hooked=True)].plan._program
            given = [n for n, bit in enumerate(bits) if bit & arriving]
            gradients = [f"tensors[{len(saved) + given.index(n)}]" if n in given else None for n in range(len(bits))]
            known = [program.graph.inputs[backward.flow.inputs[n]] for n in given]
            wanted = {self._tensors[n]: own for n, own in enumerate(program.graph.outputs) if isinstance(own, Node)}
            made = [own for own in dict.fromkeys(wanted.values()) if own not in known]
            programs.add(f"{name}_program", program, made, self.calls)
            lines = [*reads, f"outputs = {_called(f'{name}_program', program.graph, [*inputs, *gradients])}"]
            values = _listed(own.returned(f"outputs[{n}]") for n, own in enumerate(carriers_of(made)))
            texts += self._pass(name, lines, values, [], _listed(self._blanks(carriers_of(made))))
            positions = [[*known, *made].index(wanted[n]) if n in wanted else None for n in range(len(self._names))]
            cases.append(f"{arriving}: (_Pass({name}, {name}_blank), {positions})")
        differentiated = [len(self.copied) + n for n in range(len(bits))]
        return (
            texts,
            f"_Gradients({list(saved)}, {differentiated}, {{{', '.join(cases)}}}, is_linear={self._is_linear})",
        )

    def _pass(self, name: str, lines: Sequence[str], values: str, fake: Sequence[str], blanks: str) -> list[str]:
        start = list(self._unpacked(self._sizes))
        return [
            function(f"{name}(tensors, numbers, sizes)", *start, *lines, f"return {values}"),
            function(f"{name}_blank(tensors, numbers, sizes)", *start, *fake, f"return {blanks}"),
        ]

    def _unpacked(self, sizes: Sequence[str]) -> Iterator[str]:
        numbers = [f"number_{n}" for n in range(len(self._numbers))]
        return (f"{as_tuple(names)} = {source}" for source, names in (("numbers", numbers), ("sizes", sizes)) if names)

    def _blanks(self, carriers: Sequence[Carrier]) -> list[str]:
        return [own.blank(self._device(own.node.device)) for own in carriers]

    def _device(self, device: torch.device) -> str:
        return "DEVICE" if device == self.program.planner.device else repr(device.type)


def _number(value: Any) -> str:
    return (
        python(value)
        if isinstance(value, sympy.Basic)
        else f"float('{value}')"
        if type(value) is float
        else repr(value)
    )


def _called(program: str, graph: Graph, inputs: Iterable[Any]) -> str:
    return (
        f"_without_autocast({program}, {_listed(inputs)})" if calls_pytorch(graph) else f"{program}({_listed(inputs)})"
    )
