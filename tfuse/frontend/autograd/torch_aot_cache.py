"""Adapts AOTAutograd's cache, which spares a later process the tracing and the planning of a graph."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import sympy
import torch
import torch._functorch.config
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tfuse.frontend import torch_private
from tfuse.frontend.autograd.torch_wiring import orders_effects, updated_inputs
from tfuse.frontend.capture.sharing import shared_storages
from tfuse.frontend.capture.torch_guards import attention_switches
from tfuse.frontend.patches.torch_table import When, patched
from tfuse.frontend.torch_private import OpOverload, diverted, global_state, is_subclass, nodes_in, tensors_in
from tfuse.runtime import cache

_OF_TORCH = ("aten", "prims", "_c10d_functional", "_c10d_functional_autograd")
_LIBRARIES = ("torch", "builtins", "math", "operator", "_operator", "einops")
# In the name of each function of torch's that picks an attention kernel, or calls one that does.
_ATTENTION = re.compile("attention|transformer|sdp")
_entry: ContextVar[tuple[Sequence[object], Callable[[], bool]]] = ContextVar("entry", default=((), lambda: True))


class Key(NamedTuple):
    name: str
    left_out: Sequence[object]  # the user's objects that the name covers; each process puts its own into an entry


def assumptions(module: torch.nn.Module, inputs: Sequence[Any]) -> tuple[object, ...] | None:
    """What tracing reads and torch's key leaves out, or None if no key could cover it."""
    if not isinstance(module, torch.fx.GraphModule) or torch.compiler.config.force_disable_caches:
        return None
    nodes = nodes_in(module)
    custom = [_custom_call(node) for node in nodes]
    if unknown := [node for node, call in zip(nodes, custom, strict=True) if call is None or _calls_the_user(node)]:
        cache.log.info("a graph is not cached, since tracing runs the code of %s", unknown[0].target)
        return None
    attention = (attention_switches(), torch._C._get_sdp_priority_order()) if any(map(_may_attend, nodes)) else None
    symbols = repr(_shapes().var_to_range), _known_of_floats()
    return global_state(), _switches(), attention, shared_storages(inputs), "".join(filter(None, custom)), symbols


def _shapes() -> ShapeEnv:
    context = TracingContext.try_get()
    return (context and context.fake_mode and context.fake_mode.shape_env) or ShapeEnv()


def _known_of_floats() -> list[str]:
    """An entry keeps the guards on sizes, but none that holds a traced float. `str` would round their numbers."""
    shapes = _shapes()
    facts = [*(guard.expr for guard in shapes.guards), *starmap(sympy.Tuple, shapes.replacements.items())]
    return [sympy.srepr(fact) for fact in facts if not all(symbol.is_integer for symbol in fact.free_symbols)]


def _calls_the_user(node: torch.fx.Node) -> bool:
    """As after `allow_in_graph`. Torch 2.11 looks for such a function only in the outermost graph."""
    home = getattr(node.target, "__module__", None) or "builtins"
    return node.op == "call_function" and home.partition(".")[0] not in _LIBRARIES


def _may_attend(node: torch.fx.Node) -> bool:
    """A module that Dynamo has left whole may, and so may any op of a tensor subclass."""
    if node.op == "call_module" or any(map(is_subclass, tensors_in(node.meta.get("example_value")))):
        return True
    return node.op == "call_function" and bool(_ATTENTION.search(str(node.target)))


def _custom_call(node: torch.fx.Node) -> str | None:
    """What tracing learns of a custom op. None if it also runs the op's body or its backward, which may be edited."""
    packet = node.target.overloadpacket if isinstance(node.target, OpOverload) else node.target
    if not isinstance(packet, torch._ops.OpOverloadPacket) or packet._qualified_op_name.split("::")[0] in _OF_TORCH:
        return ""
    overloads = [getattr(packet, name) for name in packet.overloads()]
    results = tensors_in(node.meta.get("example_value"))
    if any(op._can_decompose() for op in overloads) or any(result.requires_grad for result in results):
        return None
    layouts = [(t.dtype, t.device, t.shape, t.layout == torch.strided and t.stride()) for t in results]
    return repr(([str(op._schema) for op in overloads], layouts))


def _switches() -> str:
    """They decide which kernels convolutions and norms are traced to, and an inner autocast's dtype."""
    dtypes = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    cudnn: Any = torch.backends.cudnn
    return repr((dtypes, cudnn.enabled, cudnn.conv.fp32_precision, torch.backends.mkldnn.enabled))


@contextmanager
def caching(key: Key, inputs: Sequence[Any]) -> Iterator[None]:
    """Inside, AOTAutograd looks a graph up under this key as well as its own, and keeps it in tfuse's folder."""
    known_of_floats = _known_of_floats()

    def can_be_kept() -> bool:
        # No entry keeps the wrapper that passes tokens, nor what an update assumes of the base that inputs share.
        if orders_effects() or (shared_storages(inputs) and updated_inputs()):
            return False
        return _known_of_floats() == known_of_floats  # Otherwise tracing has looked at a float's value.

    # Torch tells of hits, misses and its reasons to bypass only at the lower level.
    level = logging.INFO if cache.log.isEnabledFor(logging.DEBUG) else logging.WARNING
    token = _entry.set((key.left_out, can_be_kept))
    try:
        with (
            patched(When.CACHING, key.name),
            torch._functorch.config.patch(bundled_autograd_cache=True),
            diverted(autograd_cache.log, partial(cache.log.info, "the cache of graphs: %s"), level),
        ):
            yield
    finally:
        _entry.reset(token)


def packed(run: object) -> bytes:
    """A pass, as it goes into an entry."""
    left_out, can_be_kept = _entry.get()
    if not can_be_kept():
        raise autograd_cache.BypassAOTAutogradCache("tracing has assumed what no entry keeps")
    return torch_private.pickled(run, left_out)


def unpacked(data: bytes) -> Any:
    return torch_private.unpickled(data, _entry.get()[0])
