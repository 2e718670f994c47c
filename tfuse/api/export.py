"""`plan.export`: the function that an exported file offers, with the checks of its arguments and its backward."""

from __future__ import annotations

import builtins
import keyword
import os
import re
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tfuse.api.arguments import Call, is_number, positional_names
from tfuse.api.numbers import literal
from tfuse.api.tracer import Trace
from tfuse.errors import ExportError
from tfuse.frontend.torch_private import pytree
from tfuse.graph.extents import symbols_in
from tfuse.graph.node import Node
from tfuse.graph.variants import inner_class
from tfuse.runtime.export import HEADER, Programs
from tfuse.runtime.triton_standalone import outline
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


class _Code(str):
    """Python, where a value would be."""


def exporter(found: Trace, call: Call) -> Exporter:
    """The one that the trace's plans export by, which is made on first use."""
    known = found.plans[0]._export
    made = known if isinstance(known, Exporter) else Exporter(found, call)
    for plan in found.plans:
        plan._export = made
    return made


class Exporter:
    """It keeps the form of the call that was traced, and none of its tensors."""

    def __init__(self, found: Trace, call: Call) -> None:
        self._found, self._fn, self._positional = found, call.fn, len(call.args)
        self._named = pytree.tree_map_only(torch.Tensor, lambda _: torch.Tensor, call.named)
        self._state = {
            module: (outline(module), list(own)) for module, own in zip(call.modules, call.state, strict=True)
        }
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
        if found.captured:
            shape = tuple(found.captured[0].shape)
            raise ExportError(
                f"the function captures a tensor of shape {shape}; pass it, or its module, as an argument"
            )
        if not found.wiring.is_direct:
            raise ExportError(
                "autograd would have to follow a result that is a view, an update of an argument or a side effect; "
                "return a clone and leave the argument as it is, or plan under torch.no_grad()"
            )
        if len({layout.device for layout in found.layouts if layout.device.type != "cpu"}) > 1:
            raise ExportError("the function's tensors are on several GPUs, but an exported file runs on one")
        programs = Programs(list(self._calls.values()))
        for name, plan in zip(("_forward", "_backward"), found.plans, strict=False):
            programs.add(name, plan)
        parts = ["\n    ".join(self._checked()) + "\n", *[self._function()] * (len(found.plans) > 1)]
        parts += programs.parts(parts[0])
        name = getattr(self._fn, "__name__", "")
        taken = {
            *dir(builtins),
            "tl",
            *re.findall(r"^(?:def |class |import )?(\w+)", "\n".join([HEADER, *parts]), re.M),
        }
        signature, body = self._entry(
            "fused" if not name.isidentifier() else f"fused_{name}" if name in taken else name
        )
        entry = "\n    ".join([f"def {signature}:", *body]) + "\n"
        return "\n\n".join([_DOCSTRING.format(signature=signature) + "\n" + HEADER, entry, *parts])

    def _entry(self, name: str) -> tuple[str, list[str]]:
        """The signature and the body of the function that users call. It takes the arguments apart."""
        named = {re.sub(r"^args\[(\d+)\]$", r"arg_\1", label): value for label, value in self._named.items()}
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
        results = self._found.rebuild([_Code(f"_results[{n}]") for n in self._found.wiring.results])
        body += [
            f"_results = _run([{', '.join(tensors)}], [{', '.join(numbers)}])",
            f"return {_printed(results, 'a result')}",
        ]
        return f"{name}({', '.join(parameters)})", body

    def _checked(self) -> Iterator[str]:
        """The function that holds a call to what the trace assumed, and then runs it."""
        found, tape, labels = self._found, self._found.tape, self._labels
        names = [f"tensors[{n}]" for n in range(len(found.layouts))]
        symbols = found.symbols | symbols_in(found.guards)
        places = dict(line.split(" = ", 1) for line in found.reads(labels, symbols))
        number_labels = (label for item in self._named.items() for label, x in _walk(*item) if is_number(x))
        places |= {number.name: label for number, label in zip(tape.given, number_labels, strict=True)}

        def worded(text: str) -> str:
            return re.sub(r"\w+", lambda word: places.get(word[0], word[0]), text)

        for text, made in tape.steps.items():
            places |= {} if made is None else {made.name: f"({worded(text)})"[:80]}

        def requiring(condition: str) -> str:
            return f"if not ({condition}):\n        raise _unserved({worded(condition)!r})"

        yield "def _run(tensors, numbers):"
        for name, label, layout in zip(names, labels, found.layouts, strict=True):
            device = "DEVICE" if layout.device == found.plans[0].device else repr(layout.device.type)
            learns = layout.requires_grad and self._learns
            yield f"_expect({name}, {label!r}, {layout.dtype}, {len(layout.shape)}, {device}, may_learn={learns})"
        for line in found.reads(names, symbols):
            yield from (line, requiring(f"{line.partition(' ')[0]} >= 2"))
        for name, label, layout in zip(names, labels, found.layouts, strict=True):
            shape, strides = (as_tuple(map(python, extents)) for extents in (layout.shape, layout.strides))
            yield f"_expect_layout({name}, {label!r}, {shape}, {strides})"
        for n, number in enumerate(tape.given):
            yield from (
                f"{number.name} = numbers[{n}]",
                requiring(f"type({number.name}) is {type(number.value).__name__}"),
            )
        typed = {requiring(f"type({number.name}) is {type(number.value).__name__}") for number in tape.given}
        yield from (line for line in tape.source(requiring) if line not in typed)
        yield from (requiring(python(guard)) for guard in found.guards)
        if found.mutated:
            yield f"if pair := overlapping(tensors, {found.mutated}):"
            yield f"    a, b = ({labels}[n] for n in pair)"
            yield '    raise ValueError(f"{a} and {b} overlap in memory, and one is updated in place")'
            yield f"torch.autograd.graph.increment_version([tensors[n] for n in {found.mutated}])"
        inputs = ", ".join(["*tensors", *tape.operands])
        if len(found.plans) > 1:
            yield f"return _Differentiable.apply({inputs})"
        else:
            yield "with torch.no_grad():"
            yield f"    return _without_autocast(_forward, [{inputs}])"

    def _function(self) -> str:
        wiring, outputs = self._found.wiring, self._found.plans[0]._graph.outputs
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
    if isinstance(value, _Code):
        return value
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if type(value) in (type(None), bool, int, float, str, torch.dtype):
        return literal(value)
    raise ExportError(
        f"{label} is a {type(value).__name__}, but an exported function takes and returns only tensors, numbers, "
        "strings, dtypes, None, and lists, tuples and dicts of those"
    )
