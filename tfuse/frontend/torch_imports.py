"""Spares imports of Inductor, which AOTAutograd makes for a few small helpers and which take seconds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import fx
from torch._functorch.compile_utils import fx_graph_cse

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
    """Torch's merging of equal nodes, which asks the pattern matcher only whether an update lies between two."""
    updates = 0
    for node in graph.nodes:
        updates += is_mutable(node.target)
        node.meta["tfuse_updates"] = updates
    with _standing_in(
        "torch._inductor.pattern_matcher",
        compute_mutation_region_ids=lambda _: None,
        same_mutation_regions=lambda a, b: a.meta["tfuse_updates"] == b.meta["tfuse_updates"],
    ):
        return fx_graph_cse(graph, **options)
