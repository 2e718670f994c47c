"""Adapts Dynamo's record of a frame, to find what it has followed otherwise than Python does."""

from __future__ import annotations

import logging
import os
import re
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from traceback import FrameSummary
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch._dynamo import symbolic_convert
from torch._dynamo.exc import SkipFrame

from tfuse.errors import TraceError
from tfuse.frontend.capture.torch_failures import NotWhole
from tfuse.frontend.capture.torch_returned import Finish, example_of
from tfuse.frontend.torch_private import nodes_in, pytree

log = logging.getLogger(__name__)
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_OF_VALUES = "CONSTANT_MATCH", "EQUALS_MATCH", "TYPE_MATCH", "TENSOR_MATCH"


def may_break_the_graph() -> bool:
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and not (tracer.one_graph or tracer.error_on_graph_break)


def names_in(codes: Iterable[CodeType]) -> set[str]:
    """Of globals and attributes."""
    return {name for code in codes for name in code.co_names}


def leave_if_misread(module: fx.GraphModule | None, output: Any = None, is_fused: bool = True) -> None:
    """`output` is by default the current one. `fuse` corrects some of this while it captures."""
    if (output := output or _current_output()) and (what := next(_misread(module, output, is_fused), None)):
        leave_to_python(what)


def leave_to_python(what: str) -> NoReturn:
    """It then runs the function, and those that it calls are compiled."""
    if not may_break_the_graph():
        raise NotWhole(f"one graph cannot hold {what}")
    name = _current_output().root_tx.f_code.co_name
    log.warning("%s is left to PyTorch, because one graph cannot hold %s", name, what)
    raise SkipFrame(what)


def watch_reads_of_backward() -> Finish | None:
    """A hook or a custom backward is traced with the globals of forward's time, so it raises if they have changed."""
    guards = output.guards if (output := _current_output()) else ()
    late = (g for g in guards if g.name.startswith("G[") and _is_in_backward(g.user_stack or []))
    names = sorted({g.name for g in late if g.create_fn_name() in _OF_VALUES and _is_a_value(g.name, output)})
    if not names:
        return None
    read = eval(f"lambda: [{', '.join(names)}]", {"G": output.global_scope})

    def check(before: list[Any], _: Any) -> None:
        for name, old, new in zip(names, before, read(), strict=True):
            if new is not old and not (isinstance(old, int | float | str) and type(new) is type(old) and new == old):
                name = re.sub(r"G\['(__\w+'\](\.|\['))?|'\]", "", name)
                raise TraceError(f"a hook or a custom backward reads {name}, which has changed since the call")

    def finish(results: Any) -> Any:
        hook = partial(check, read())
        for node in {getattr(result, "grad_fn", None) for result in results} - {None}:
            node.register_prehook(hook)  # type: ignore[union-attr]
        return results

    return finish


def _is_in_backward(stack: Sequence[FrameSummary]) -> bool:
    return any(own.name == "backward" for own in stack) or any("register_hook(" in str(own.line) for own in stack[:-1])


def _is_a_value(name: str, output: Any) -> bool:
    with suppress(NameError):  # It needs a local, or a helper of Dynamo's.
        return isinstance(eval(name, {"G": output.global_scope}), int | float | str | Tensor | None)
    return False


def _current_output() -> Any:
    return getattr(getattr(symbolic_convert.tls, "current_tx", None), "output", None)


def _misread(module: fx.GraphModule | None, output: Any, is_fused: bool) -> Iterator[str]:
    names, effects = names_in(output.tracing_context.traced_code), output.side_effects
    for value in effects.keepalive:
        if isinstance(value, deque | OrderedDict) and (variable := effects.id_to_variable.get(id(value))) is not None:
            is_changed = effects.is_modified(variable)
            if isinstance(value, OrderedDict) and is_changed and "move_to_end" in names:
                yield "the order of an OrderedDict"
            if (is_changed or "maxlen" in names) and _has_lost_its_bound(value, variable):
                yield "a deque with a maxlen"
    if module and "set_materialize_grads" in names and any(map(_has_several_gradients, module.graph.nodes)):
        yield "an autograd.Function that takes None for the gradient of one of its results"
    own = (code for code in output.tracing_context.traced_code if not code.co_filename.startswith(_TORCH))
    may_be_stale = not is_fused and "requires_grad" in names_in(own)
    if module and may_be_stale and any(map(_has_gained_a_gradient, nodes_in(module))):
        yield "a read of requires_grad beside an update that gives a gradient to a tensor with views"


def _has_gained_a_gradient(node: fx.Node) -> bool:
    """Whether it is a view of a tensor that had none before its updates. Dynamo tells only the one that was updated."""
    view = example_of(node)
    if not isinstance(view, Tensor) or view._base is None or (step := view._base.grad_fn) is None:
        return False
    for _ in range(view._version):
        step = step and next(iter(step.next_functions), (step,))[0]
    return step is None


def _has_lost_its_bound(value: Any, variable: Any) -> bool:
    bound = getattr(variable, "maxlen", None)
    return getattr(value, "maxlen", None) is not None and bound is not None and bound.as_python_constant() is None


def _has_several_gradients(node: fx.Node) -> bool:
    """Its backward was traced with all of them given."""
    if getattr(node.target, "__name__", None) != "autograd_function_apply":
        return False
    return sum(getattr(x, "requires_grad", False) for x in pytree.tree_leaves(node.meta.get("example_value"))) > 1
