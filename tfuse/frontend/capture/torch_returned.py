"""Adapts what Dynamo's graph returns, where AOTAutograd would not give the caller eager's results.

Each function changes the graph if it has to, and then gives what turns the new graph's results into the old one's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tfuse.frontend.torch_private import pytree

Finish = Callable[[Any], Any]


def results_of(module: fx.GraphModule) -> list[Any]:
    return list(pytree.tree_leaves(module.graph.output_node().args))


def set_results(module: fx.GraphModule, results: Sequence[Any]) -> None:
    module.graph.output_node().args = (tuple(results),)
    module.recompile()


def example_of(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def restore_grad_mode(module: fx.GraphModule) -> Finish | None:
    """AOTAutograd runs the graph several times, each in the mode that the last has left."""
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if not switches or (mode := switches[-1].args[0]) == torch.is_grad_enabled():
        return None
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(torch._C._set_grad_enabled, (not mode,))
    module.recompile()

    def finish(results: Any) -> Any:
        torch._C._set_grad_enabled(mode)
        return results

    return finish


def drop_repeats(module: fx.GraphModule) -> Finish | None:
    """Some results may be one tensor, as `x` and `x.float()` may be. Each would get a gradient of its own."""
    results, tensors = results_of(module), _Tensors()
    for node in filter(_is_idle_dropout, module.graph.nodes):
        tensors[id(example_of(node))] = tensors.of(node.all_input_nodes[0])
    keys = list(map(tensors.of, results))
    distinct = list(dict.fromkeys(keys))
    if len(distinct) == len(keys):
        return None
    set_results(module, [results[keys.index(key)] for key in distinct])
    return operator.itemgetter(*map(distinct.index, keys))


class _Tensors(dict[int, int]):
    """For the example that stands for a tensor, another that stands for the same one."""

    def of(self, node: Any) -> int:
        key = id(example_of(node) if isinstance(example_of(node), Tensor) else node)
        return self.get(key, key)


def _is_idle_dropout(node: fx.Node) -> bool:
    """Eager returns its argument, and torch 2.11 traces a copy."""
    if node.target not in (F.dropout, torch.dropout) or example_of(node) is None:
        return False
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    return bool(given.get("p") == 0) or given.get("training", given.get("train")) is False


def take_out_hooks(module: fx.GraphModule) -> Finish | None:
    """Inside the graph, a hook on a result would run after the caller's own hooks and `retain_grad`."""
    results, tensors = results_of(module), _Tensors()
    hooks = [hook for node in module.graph.nodes if (hook := _hook(module, node))]
    for hook in hooks:
        tensors[id(example_of(hook.result))] = tensors.of(hook.operand)
    keys, count = list(map(tensors.of, results)), len(results)
    taken = [(hook, keys.index(key)) for hook in hooks if (key := tensors.of(hook.operand)) in keys]
    if not taken:
        return None
    later = []
    for hook, position in taken:
        later.append((position, hook.run, slice(len(results), len(results) + len(hook.reads))))
        results += hook.reads
    set_results(module, results)
    for hook, _ in reversed(taken):
        hook.result.replace_all_uses_with(hook.operand)
        for node in dict.fromkeys([hook.result, hook.call]):
            module.graph.erase_node(node)
    module.recompile()

    def finish(results: Any) -> Any:
        for position, run, reads in later:
            results[position].register_hook(partial(run, results[reads]))
        return results[:count]

    return finish


def order_hooks(module: fx.GraphModule) -> None:
    """Torch 2.11 chains a tensor's hooks in the order of forward, so that backward would run the latest first."""
    chains: dict[fx.Node, list[_Hook]] = {}  # by the last result
    for node in module.graph.nodes:
        if (hook := _hook(module, node)) and hook.call is not hook.result:
            chains[hook.result] = [*chains.pop(hook.operand, ()), hook]
    for chain in (chain for chain in chains.values() if len(chain) > 1):
        operand, last = chain[0].operand, chain[-1].result
        last.replace_all_uses_with(chain[0].result)
        for hook in reversed(chain):
            hook.call.replace_input_with(hook.operand, operand)
            if hook is not chain[-1]:
                operand.append(hook.call)
                hook.call.append(hook.result)
            operand = hook.result
        module.recompile()


class _Hook(NamedTuple):
    call: fx.Node
    operand: Any
    result: fx.Node  # which stands for the operand from then on
    reads: Sequence[Any]
    run: Callable[[Sequence[Any], Tensor | None], Any]  # takes what it reads, and the gradient


def _hook(module: fx.GraphModule, node: fx.Node) -> _Hook | None:
    """That of a tensor which is not updated, and so still has it at the end."""
    args: Any = node.args
    name = getattr(node.target, "__name__", None) if node.op == "call_function" else None
    if name == "register_hook" and getattr(example_of(node), "_version", None) == 0:
        return _Hook(node, args[0], node, args[2:], partial(_run, getattr(module, args[1].target), None))
    if name != "autograd_function_apply" or len(node.users) != 1:
        return None
    # Torch 2.11 makes a hook into a function of its own, whose forward only takes a view.
    forward, backward = (getattr(module, body.target) for body in args[:2])
    outputs, saved = forward.graph.output_node().args[0]
    if [own.target for own in outputs] != ["view_as"] or not _is_torchs(outputs[0]):
        return None
    given = dict(zip(forward.graph.find_nodes(op="placeholder"), args[2:], strict=True))
    if not all(own in given for own in saved):
        return None
    operand, reads = given[outputs[0].args[0]], [given[own] for own in saved]
    return _Hook(node, operand, next(iter(node.users)), reads, partial(_run, backward, args[2:].index(operand)))


def _is_torchs(node: fx.Node) -> bool:
    """Dynamo leaves its own frames out of a stack."""
    return (node.stack_trace or "").rstrip().endswith("orig_fwd(*args, **kwargs)")


def _run(body: fx.GraphModule, position: int | None, reads: Sequence[Any], gradient: Tensor | None) -> Any:
    if gradient is None:
        return None
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # The body switches it.
        found = body(gradient, *reads)
    return found if position is None else found[position]
