"""The hooks that AOTAutograd lacks."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx
from torch._functorch._aot_autograd.graph_compile import aot_graphs_log, aot_joint_log
from torch._logging._internal import trace_log

from tfuse.frontend.patches import torch_tangents

ChooseSaved = Callable[[fx.Graph, set[fx.Node], set[fx.Node], float], list[fx.Node]]


class Hooks(NamedTuple):
    recorded: Callable[[fx.GraphModule], None]  # changes each graph before its dead code goes
    finished: Callable[[Any, Any, Any], Any]  # takes and gives the wrapper, what it calls, and what tracing found
    is_replayed: bool  # as a CUDA graph

    def create_graph(self, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.recorded(module := usual(*args, **kwargs))
        return module

    def post_compile(self, usual: Any, wrapper: Any, run: Any, config: Any, *, runtime_metadata: Any) -> Any:
        wrapper, run, runtime_metadata = self.finished(wrapper, run, runtime_metadata)
        return usual(wrapper, run, config, runtime_metadata=runtime_metadata)

    def gradient_layout(self, usual: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        return torch_tangents.layout(x, usual(x, *args, **kwargs), self.is_replayed)


def saved_values(choose: ChooseSaved, _: Any, graph: fx.Graph, info: Any, memory_budget: float = 1) -> list[fx.Node]:
    return choose(graph, set(info.required_fw_nodes), set(info.required_bw_nodes), memory_budget)


def configured(usual: Any, **settings: Any) -> Any:
    is_read = bool(trace_log.handlers) or any(log.isEnabledFor(logging.INFO) for log in (aot_graphs_log, aot_joint_log))
    return usual(**settings if is_read else settings | {"enable_log": False})
