"""Spares imports of Inductor, which AOTAutograd makes for a few small helpers and which take seconds."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

from torch import fx
from torch._functorch.compile_utils import fx_graph_cse

from tfuse.frontend.ops import is_alias
from tfuse.frontend.patches.torch_tracing import CUSTOM_BACKWARD
from tfuse.frontend.torch_private import is_mutable


@contextmanager
def _standing_in(name: str, *deferred: str, **replaced: Callable[..., Any]) -> Iterator[None]:
    """Inside, the module is loaded only by a call of a `deferred` function, or by the import of a name not given."""
    stand_in = ModuleType(name)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def real(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        withdraw()
        return getattr(import_module(name), attribute)

    def call(function: str, *args: Any) -> Any:
        return real(function)(*args)

    vars(stand_in).update({own: partial(call, own) for own in deferred}, **replaced, __getattr__=real)
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        withdraw()


def without_debugging() -> AbstractContextManager[None]:
    return _standing_in("torch._inductor.debug", enable_aot_logging=nullcontext)


@contextmanager
def without_code_generation() -> Iterator[None]:
    """The cache's key needs it only for a user's Triton kernels, and for a setting that only Inductor reads."""
    helpers = "user_defined_triton_kernel_transitive_closure_source_code", "user_defined_triton_kernel_specialization"
    with (
        _standing_in("torch._inductor.codegen.wrapper", *helpers),
        _standing_in("torch._inductor.choices", inductor_choices_cache_key=repr),
    ):
        yield


def merged_without_patterns(graph: fx.Graph, **options: Any) -> fx.Graph:
    """Torch's merging of equal nodes, which asks the pattern matcher only whether an update lies between two.

    A node whose memory is returned stays apart, since the caller may update it.
    """
    updates, pending = 0, list(graph.output_node().all_input_nodes)
    while pending:
        (node := pending.pop()).meta["tfuse_returned"] = True
        pending += node.all_input_nodes[:1] if node.target is operator.getitem or is_alias(node.target) else []
    for node in graph.nodes:
        updates += is_mutable(node.target)
        node.meta["tfuse_updates"] = updates
    name = "torch._inductor.pattern_matcher"
    own: dict[str, Any] = {"compute_mutation_region_ids": lambda _: None, "same_mutation_regions": _may_merge}
    with mock.patch.multiple(name, **own) if name in sys.modules else _standing_in(name, **own):
        return fx_graph_cse(graph, **options)


def _may_merge(a: fx.Node, b: fx.Node) -> bool:
    is_alike = all(a.meta.get(key) == b.meta.get(key) for key in ("tfuse_updates", CUSTOM_BACKWARD))
    return is_alike and "tfuse_returned" not in a.meta | b.meta
