"""`plan.export`: the function that an exported file offers, with the checks of its arguments and its backward."""

from __future__ import annotations

import builtins
import keyword
import math
import os
import symtable
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import nn

from tfuse.api.arguments import Invocation, is_number, positional_names
from tfuse.api.interface import Code
from tfuse.api.tracer import Trace
from tfuse.errors import ExportError
from tfuse.frontend.capture.torch_capture import Opaque
from tfuse.frontend.torch_private import pytree
from tfuse.graph.extents import symbols_in
from tfuse.graph.node import Node
from tfuse.graph.variants import inner_class
from tfuse.planning.export import HEADER, Programs
from tfuse.runtime.expecting import outline
from tfuse.triton_gen.launcher import as_tuple
from tfuse.triton_gen.torch_sympy import python

_DOCSTRING = '''\
"""`{signature}`, as Triton kernels that tfuse generated. This file needs only torch and Triton.

Where sizes may vary, each step picks the first variant that fits: those for the sizes that were planned, then for
any number of rows, and last a slower one for any sizes. With no GPU, set TRITON_INTERPRET=1 to check it on the CPU.
"""
'''
_FUNCTION = """\
class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context, *inputs):
        outputs = _without_autocast(_forward, list(inputs))
        context.save_for_backward(*[outputs[n].detach() for n in {tensors}])
        context.numbers = [outputs[n] for n in {numbers}]
        context.mark_non_differentiable(*[outputs[n] for n in {fixed}])
        return tuple(outputs[:{count}])

    @staticmethod
    def backward(context, *gradients):
        if torch.is_grad_enabled():
            raise RuntimeError("this file has no second derivative, so it refuses create_graph=True")
        inputs = [*context.numbers, *context.saved_tensors, *[gradients[n] for n in {learning}]]
        return tuple(_without_autocast(_backward, inputs))
"""


class Exporter:
    """It keeps the form of the call that was traced, and none of its tensors."""

    def __init__(self, found: Trace, call: Invocation) -> None:
        self._found, self._fn, self._positional = found, call.fn, len(call.args)
        self._named = pytree.tree_map_only(torch.Tensor, lambda _: torch.Tensor, call.named)
        self._state = {
            module: (outline(module), list(own)) for module, own in zip(call.modules, call.state, strict=True)
        }
        self._numbers = [(call.label(place), type(value)) for place, value in call.numbers.items()]
        self._labels, self._learns = call.labels, torch.is_grad_enabled()
        self._calls: dict[Hashable, dict[str, int]] = {}

    def include(self, sizes: dict[str, int]) -> None:
        """Have the kernels for these sizes in the file."""
        self._calls[tuple(map(inner_class, sizes.values()))] = sizes

    def __call__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir() or not Path(path).parent.is_dir():
            raise ExportError(f"cannot write to {path!r}; give the path of a file in a folder that exists")
        text = self._text()
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as scratch:
            (Path(scratch) / "whole").write_text(text, encoding="utf-8")
            (Path(scratch) / "whole").replace(path)

    def _text(self) -> str:
        found = self._found
        about, plans = found.interface, found.compiled.plans
        readable = {symbol.name for symbol in about.reads(self._labels)}
        readable |= {f"number_{n}" for n in range(len(self._numbers))}
        if None in about.inputs:
            what = about.labels[about.inputs.index(None)]
            raise ExportError(f"the function captures {what}; pass it, or its module, as an argument")
        if any(symbol.name not in readable for symbol in symbols_in(about.guards, plans[0]._program.graph.inputs)):
            raise ExportError("the function captures a number that has changed; pass it as an argument")
        if found.has_effects:
            raise ExportError("the function changes a Python object, which a file would not do; return the value")
        if found.compiled.written is None:
            raise ExportError("the function updates a tensor that shares memory with another; clone that one")
        if not found.compiled.wiring.is_direct:
            raise ExportError(
                "autograd would have to follow a result that is a view, an update of an argument or a side effect; "
                "return a clone and leave the argument as it is, or plan under torch.no_grad()"
            )
        if len({layout.device for layout in about.layouts.values() if layout.device.type != "cpu"}) > 1:
            raise ExportError("the function's tensors are on several GPUs, but an exported file runs on one")
        programs = Programs(list(self._calls.values()))
        for name, plan in zip(("_forward", "_backward"), plans, strict=False):
            programs.add(name, plan._program)
        parts = ["\n    ".join(self._checked()) + "\n", *[self._function()] * (len(plans) > 1)]
        rest = "\n\n".join([*parts, *programs.parts()])
        name = getattr(self._fn, "__name__", "")
        taken = {*dir(builtins), *symtable.symtable(HEADER + rest, "<exported>", "exec").get_identifiers()}
        name = "fused" if not name.isidentifier() else f"fused_{name}" if name in taken else name
        signature, body = self._entry(name)
        entry = "\n    ".join([f"def {signature}:", *body]) + "\n"
        return "\n\n".join([_DOCSTRING.format(signature=signature) + "\n" + HEADER, entry, rest])

    def _entry(self, name: str) -> tuple[str, list[str]]:
        """The signature and the body of the function that users call. It takes the arguments apart."""
        named = {
            f"arg_{n}" if own == f"args[{n}]" else own: value for n, (own, value) in enumerate(self._named.items())
        }
        if odd := [label for label in named if not label.isidentifier() or keyword.iskeyword(label)]:
            raise ExportError(f"the keyword {odd[0]!r} cannot be the name of a parameter; rename it")
        parameters, in_order = list(named), positional_names(self._fn)
        late = (n for n in range(self._positional, len(named)) if parameters[n : n + 1] != in_order[n : n + 1])
        for position in list(late)[:1]:
            parameters.insert(position, "*")
        owner = getattr(self._fn, "__self__", self._fn)
        if isinstance(owner, nn.Module):
            own = "module_" if "module" in named else "module"
            named, parameters = {own: owner} | named, [own, *parameters]
        body, tensors, numbers, modules = [], [], [], {}
        for label, value in (part for item in named.items() for part in _walk(*item)):
            if value is torch.Tensor:
                tensors.append(label)
            elif is_number(value):
                numbers.append(label)
            elif isinstance(value, nn.Module):
                modules[value] = label
            else:
                wanted = f"range({len(value)})" if _is_nested(value) else _printed(value, label)
                body.append(f"_expect_value({label}, {label!r}, {wanted})")
                if isinstance(value, dict):
                    body.append(
                        f"_expect_value(list({label}), {f'the keys of {label}'!r}, {_printed(list(value), label)})"
                    )
        for module, (expected, held) in self._state.items():
            body.append(f"_expect_module({modules[module]}, {modules[module]!r}, {expected!r})")
            tensors += [f"operator.attrgetter({path!r})({modules[module]})" for path in held]
        body.append(f"return _run([{', '.join(tensors)}], [{', '.join(numbers)}])")
        return f"{name}({', '.join(parameters)})", body

    def _checked(self) -> Iterator[str]:
        """The function that holds a call to what the trace assumed, and then runs it."""
        about, compiled, labels = self._found.interface, self._found.compiled, self._labels
        names = [f"tensors[{n}]" for n in range(len(labels))]
        numbers = [label for label, _ in self._numbers]
        places = {symbol.name: text for symbol, text in about.reads(labels).items()}
        places |= {f"number_{n}": label for n, label in enumerate(numbers)}

        def requiring(condition: str, worded: str) -> str:
            return f"if not ({condition}):\n        raise _unserved({worded!r})"

        yield "def _run(tensors, numbers):"
        for n, layout in about.layouts.items():
            device = "DEVICE" if layout.device == compiled.plans[0].device else repr(layout.device.type)
            learns = layout.requires_grad and self._learns
            wanted = f"{layout.dtype}, {len(layout.shape)}, {device}, may_learn={learns}"
            yield f"_expect({names[n]}, {labels[n]!r}, {wanted})"
        layouts = about.layouts.values()
        offsets = {own.offset for own in layouts} - {n for own in layouts for n in (*own.shape, *own.strides)}
        for symbol, text in about.reads(names).items():
            yield f"{symbol.name} = {text}"
            if symbol not in offsets:
                yield requiring(f"{symbol.name} >= 2", f"{places[symbol.name]} >= 2")
        for n, layout in about.layouts.items():
            shape, strides = (as_tuple(map(python, extents)) for extents in (layout.shape, layout.strides))
            yield f"_expect_layout({names[n]}, {labels[n]!r}, {shape}, {strides})"
        for n, (label, kind) in enumerate(self._numbers):
            yield f"number_{n} = numbers[{n}]"
            yield requiring(*(f"type({own}) is {kind.__name__}" for own in (f"number_{n}", label)))
        for n, value in about.constants.items():  # A repr tells 0.0 from -0.0, and matches NaN.
            yield requiring(*(f"repr({own}) == {repr(value)!r}" for own in (f"number_{n}", numbers[n])))
        for guard in about.guards:
            worded = {s: sympy.Symbol(places[s.name], **s.assumptions0) for s in symbols_in(guard)}
            yield requiring(python(guard), python(guard.xreplace(worded)))
        if written := [names.index(str(about.inputs[n])) for n in compiled.written or ()]:
            yield f"if pair := overlapping(tensors, {written}):"
            yield f"    a, b = ({labels}[n] for n in pair)"
            yield '    raise ValueError(f"{a} and {b} overlap in memory, and one is updated in place")'
            yield f"torch.autograd.graph.increment_version([tensors[n] for n in {written}])"
        inputs = ", ".join(map(str, about.inputs))
        if len(compiled.plans) > 1:
            yield f"outputs = _Differentiable.apply({inputs})"
        else:
            yield "with torch.no_grad():"
            yield f"    outputs = _without_autocast(_forward, [{inputs}])"
        yield f"return {_printed(about.result, 'a result')}"

    def _function(self) -> str:
        wiring, outputs = self._found.compiled.wiring, self._found.compiled.plans[0]._program.graph.outputs
        tensors = [n for n, output in enumerate(outputs) if isinstance(output, Node)]
        return _FUNCTION.format(
            tensors=[n for n in tensors if n >= wiring.saved],
            numbers=[n for n in range(wiring.saved, len(outputs)) if n not in tensors],
            fixed=[n for n in tensors if n < wiring.saved and n not in wiring.differentiated],
            count=wiring.saved,
            learning=wiring.differentiated,
        )


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and not pytree.tree_is_leaf(value)


def _walk(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value and all that is nested in it, each with the Python that reaches it."""
    yield label, value
    if _is_nested(value):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(f"{label}[{_printed(key, f'a key of {label}')}]", item)


def _printed(value: Any, label: str) -> str:
    if isinstance(value, torch.Size):
        return f"torch.Size({_printed(list(value), label)})"
    if isinstance(value, list | tuple):
        items = [_printed(item, label) for item in value]
        return f"[{', '.join(items)}]" if isinstance(value, list) else as_tuple(items)
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_printed(key, label)}: {_printed(item, label)}' for key, item in value.items())}}}"
    if isinstance(value, Code):
        return value
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if type(value) in (type(None), bool, int, float, str, torch.dtype):
        return f"float({str(value)!r})" if isinstance(value, float) and not math.isfinite(value) else repr(value)
    kind = value.kind if isinstance(value, Opaque) else type(value)
    raise ExportError(
        f"{label} is a {kind.__name__}, but an exported function takes and returns only tensors, numbers, "
        "strings, dtypes, None, and lists, tuples and dicts of those"
    )
