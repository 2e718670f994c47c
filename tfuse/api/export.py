"""`plan.export`: the function that an exported file offers, and the custom op that it calls."""

from __future__ import annotations

import builtins
import keyword
import math
import os
import re
import symtable
import tempfile
import warnings
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tfuse.api.arguments import Invocation, Sketch, is_number, positional_names
from tfuse.api.exported_trace import ExportedTrace, function
from tfuse.api.interface import Code
from tfuse.api.tracer import Trace
from tfuse.errors import ExportError
from tfuse.frontend.capture.torch_capture import Opaque
from tfuse.frontend.torch_private import pytree
from tfuse.graph.variants import inner_class
from tfuse.planning.export import Programs, draws
from tfuse.runtime.expecting import outline
from tfuse.triton_gen.launcher import as_tuple

_DOCSTRING = '''\
"""`{signature}`, as a custom op that tfuse generated. This file needs only torch and Triton.

A call takes the first plan that serves it. Each step then picks the first variant that fits: those for the sizes that
were planned, then for any number of rows, and last a slower one for any sizes. With no GPU, set TRITON_INTERPRET=1.
"""
'''
MAX_PARAMETERS = 64  # of an op, in PyTorch's dispatcher. Lists of tensors cost autograd about 70 us of host time.
_NAME = "function_that_is_exported"  # stands in until the file's own names are known


class Exporter:
    """It keeps the form of the call that was traced, and none of its tensors."""

    def __init__(self, found: Trace, call: Invocation) -> None:
        self._found, self._fn, self._positional = found, call.fn, len(call.args)
        self._named = pytree.tree_map_only(torch.Tensor, lambda _: torch.Tensor, call.named)
        self._state = {
            module: (outline(module), list(own)) for module, own in zip(call.modules, call.state, strict=True)
        }
        self._numbers = {call.label(place): type(value) for place, value in call.numbers.items()}
        self._labels = call.labels
        self._learns = [tensor.requires_grad and torch.is_grad_enabled() for tensor in call.tensors]
        kinds = [(tensor.dtype, tensor.dim()) for tensor in call.tensors]
        self._form = self._fn, self._labels, kinds, self._learns, self._numbers, call.modules
        self._calls: dict[Hashable, dict[str, int]] = {}
        self._sketch: Sketch | None = None  # of the latest call that was planned
        self._family: Sequence[Exporter] = ()  # the traces that share its file

    def include(self, call: Invocation, others: Sequence[Exporter]) -> None:
        """Have the kernels for this call in the file, and in that of each other plan for calls of its form.

        A file cannot check the Python values that a trace read. So two traces share one only if both hold right now.
        """
        sizes = self._found.interface.sizes(call)
        self._calls[tuple(map(inner_class, sizes.values()))], self._sketch = sizes, Sketch(call)
        family = [own for own in others if own is self or (own._form == self._form and own._holds())]
        for own in family:
            own._family = family

    def _holds(self) -> bool:
        return self._sketch is not None and self._found.captured.accepts(self._sketch.blank().scope)

    def __call__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir() or not Path(path).parent.is_dir():
            raise ExportError(f"cannot write to {path!r}; give the path of a file in a folder that exists")
        text = self._text()
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as scratch:
            (Path(scratch) / "whole").write_text(text, encoding="utf-8")
            (Path(scratch) / "whole").replace(path)

    def _text(self) -> str:
        traces, programs = self._traces(), Programs()
        own = getattr(self._fn, "__name__", "")
        own = own if own.isidentifier() else "fused"
        functions, definitions = self._op(
            re.sub(r"\W", "_", own, flags=re.ASCII).lstrip("_") or "fused", traces, programs
        )
        signature, body = self._entry(_NAME)
        rest = programs.file("\n\n".join([function(signature, *body), *functions]), definitions)
        taken = {*dir(builtins), *symtable.symtable(rest, "<exported>", "exec").get_identifiers()}
        text = _DOCSTRING.format(signature=signature) + "\n" + rest
        return text.replace(_NAME, f"fused_{own}" if own in taken else own, 2)

    def _traces(self) -> list[ExportedTrace]:
        """Its own comes first. Of those that assume the same, as for meta and for real tensors, one serves."""
        first = self._exported()
        traces = {tuple(first.checks()): first}
        for other in (other for other in self._family if other is not self):
            try:
                if other._entry(_NAME) == self._entry(_NAME):
                    trace = other._exported()
                    if (trace.has_backward, trace.program.planner.device) != (
                        first.has_backward,
                        first.program.planner.device,
                    ):
                        raise ExportError("its plan has another device, or differs in having a backward")
                    _printed(trace.result()[1], "a result")
                    kept = traces.setdefault(tuple(trace.checks()), trace)
                    kept.calls = [*kept.calls, *trace.calls]
            except ExportError as error:
                warnings.warn(f"the file leaves out a call that was planned, since {error}", stacklevel=5)
        return list(traces.values())

    def _exported(self) -> ExportedTrace:
        return ExportedTrace(self._found, self._labels, list(self._numbers), list(self._calls.values()))

    def _op(self, name: str, traces: Sequence[ExportedTrace], programs: Programs) -> tuple[list[str], str]:
        """Its functions, and the lines that define it."""
        written = sorted({n for trace in traces for n in trace.written})
        # Autograd takes no op that updates a tensor. Such an op updates a copy, which its caller writes back.
        updated, copied = ([], written) if traces[0].has_backward else (written, [])
        for trace in traces:
            trace.copied = copied
        count = max(2, *(trace.outputs for trace in traces))  # So that the op always gives a tuple.
        is_random = any(draws(trace.program) for trace in traces)
        forwards = [trace.forward(n, count, programs) for n, trace in enumerate(traces)]
        backwards = [trace.backward(n, programs) for n, trace in enumerate(traces) if trace.has_backward]
        parameters, positions = self._signature(updated)
        lines = [
            _table("_PLANS", [plan for _, plan in forwards]),
            f"_SIGNATURE = _Signature({parameters}, {positions})",
            f"_op = _forward_op({name!r}, _SIGNATURE, {count}, _PLANS, draws={is_random})",
        ]
        if backwards:
            fixed = {n: label for n, label in enumerate(self._labels) if not self._learns[n]}
            lines += [
                _table("_GRADIENTS", [gradients for _, gradients in backwards]),
                f"_add_backward(_op, {name!r}, _SIGNATURE, _PLANS, _GRADIENTS, fixed={fixed})",
            ]
        run = function("_run(tensors, numbers)", *self._calling(traces, positions, is_random))
        return [run, *(text for texts, _ in (*forwards, *backwards) for text in texts)], "\n".join(lines) + "\n"

    def _signature(self, updated: Sequence[int]) -> tuple[list[str], list[Any]]:
        """The op's parameters, and the positions of the tensors that each of the first ones takes."""
        rest = ["Tensor? ticket", "int? plan", *(f"Scalar number_{n}" for n in range(len(self._numbers)))]
        every = list(range(len(self._labels)))
        if len(rest) + 2 > MAX_PARAMETERS:
            raise ExportError(f"the function takes over {MAX_PARAMETERS - 4} numbers; pass them in a tensor")
        if len(every) + len(rest) <= MAX_PARAMETERS:
            return [*(f"Tensor{f'(a{n}!)' * (n in updated)} tensor_{n}" for n in every), *rest], every
        lists = {"Tensor[] tensors": [n for n in every if n not in updated], "Tensor(a!)[] updated": list(updated)}
        return [*(name for name, own in lists.items() if own), *rest], [own for own in lists.values() if own]

    def _calling(self, traces: Sequence[ExportedTrace], positions: Sequence[Any], is_random: bool) -> Iterator[str]:
        """The caller's side of the op, which Dynamo traces."""
        for n, label in enumerate(self._labels):
            yield f"_expect_tensor(tensors[{n}], {label!r}, may_learn={self._learns[n]})"
        for n, (label, kind) in enumerate(self._numbers.items()):
            yield f"_expect_number(numbers[{n}], {label!r}, {kind.__name__})"
        endings = [
            (*lines, f"return {_printed(result, 'a result')}") for lines, result in map(ExportedTrace.result, traces)
        ]
        picks = len(set(endings)) > 1 or any("= sizes[" in line for line in endings[0])
        if picks:
            yield "plan, sizes = _plan_for(_PLANS, tensors, numbers)"
        given = [
            f"tensors[{n}]" + ".detach()" * (own and not traces[0].has_backward) for n, own in enumerate(self._learns)
        ]
        groups = [f"[{', '.join(given[n] for n in own)}]" if isinstance(own, list) else given[own] for own in positions]
        ticket = "torch.rand(0, device=DEVICE)" if is_random else "None"
        yield f"outputs = _op({', '.join([*groups, ticket, 'plan' if picks else 'None'])}, *numbers)"
        for position, n in enumerate(traces[0].copied):
            yield f"tensors[{n}].detach().copy_(outputs[{position}])"
        for number, ending in enumerate(endings[:-1] if len(set(endings)) > 1 else ()):
            yield from (f"if plan == {number}:", *(f"    {line}" for line in ending))
        yield from endings[-1]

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


def _table(name: str, rows: Sequence[str]) -> str:
    return "\n".join([f"{name} = [", *(f"    {row}," for row in rows), "]"])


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
