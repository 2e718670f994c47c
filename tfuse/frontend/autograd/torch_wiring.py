"""Adapts what AOTAutograd knows of the graph that it is compiling: the roles of its inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch._guards import TracingContext

from tfuse.frontend.torch_shapes import may_overlap

GRADIENT_OF = "tfuse_gradient_of"  # in a node's `meta`, the results whose whole gradient it is; ~n for input n


class Wiring(NamedTuple):
    """How AOTAutograd joins a forward plan to the function and to backward, by positions among forward's outputs.

    Those are the inputs that are updated afterwards, the results, the bases of results, and what is saved.
    Backward takes the saved numbers, the saved tensors, and then the gradients.
    """

    results: range
    saved: int  # the first of them
    differentiated: list[int]
    is_direct: bool  # whether the results are the outputs as they are, and no input is updated afterwards


def wiring(about: Any) -> Wiring:
    updated = about.num_mutated_inp_runtime_indices
    results = range(updated, updated + len(about.output_info))
    learning = [n for n, info in zip(results, about.output_info, strict=True) if info.requires_grad]
    is_direct = not (updated or about.tokens) and set(learning) <= set(differentiated(about))
    return Wiring(results, results.stop + about.num_intermediate_bases, differentiated(about), is_direct)


def differentiated(about: Any) -> list[int]:
    """The outputs of forward whose gradients backward takes."""
    updated = [about.input_info[n] for n in about.mutated_inp_runtime_indices]
    own, bases = ("non_alias", "unsafe_view_alias", "custom_function_view"), len(updated) + len(about.output_info)
    results = enumerate(about.output_info, len(updated))
    return [
        *(n for n, info in enumerate(updated) if info.mutates_data and info.requires_grad),
        *(n for n, info in results if info.requires_grad and info.output_type.name in own),
        *range(bases, bases + about.num_intermediate_bases),
    ]


def gradients(
    backward: torch.fx.Graph, twins: Mapping[int, int]
) -> tuple[list[torch.fx.Node], dict[torch.fx.Node, int], list[int]]:
    """The gradients that the graph takes, and the sums that complete each, with its position. Last, the twins'."""
    about: Any = TracingContext.get().fw_metadata
    given = [node for node in backward.find_nodes(op="placeholder") if re.fullmatch(r"tangents_\d+", node.name)]
    roles = (getattr(node.meta.get("desc"), "output", None) for node in given)
    positions = {role.idx: n for n, role in enumerate(roles) if isinstance(role, PlainAOTOutput)}
    hidden = {view: positions.pop(twin) for view, twin in twins.items() if twin in positions}
    updated = about.mutated_inp_runtime_indices
    positions = (
        hidden | positions | {~updated[at]: n for n, at in enumerate(differentiated(about)) if at < len(updated)}
    )
    sums = backward.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    totals = {node: positions[n] for node in sums for n in node.meta.get(GRADIENT_OF, ()) if n in positions}
    return given, totals, list(hidden.values())


def written_inputs(about: Any, module: torch.nn.Module, count: int) -> list[int] | None:
    """Which of its `count` inputs a graph updates, or None if AOTAutograd has merged some that share memory."""
    own = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    infos = about.input_info[len(own) :]
    return [n for n, info in enumerate(infos) if info.mutates_data] if len(infos) == count else None


def updates_soundly(about: Any, inputs: Sequence[Any], is_merged: bool) -> bool:
    """AOTAutograd cannot copy into an expanded input. Having merged inputs, it takes views and gradients wrongly."""
    expanded = {n for n, x in enumerate(inputs) if isinstance(x, torch.Tensor) and may_overlap(x)}
    if not is_merged:
        first = len(about.input_info) - len(inputs)
        return not any(
            n - first in expanded for n in about.mutated_inp_runtime_indices if about.input_info[n].mutates_data
        )
    is_viewed = any(info.base_idx is not None for info in about.output_info)
    is_recorded = any(about.input_info[n].requires_grad for n in about.mutated_inp_runtime_indices)
    return not (expanded or is_viewed or is_recorded)


def update_views_of_leaves_unrecorded(about: Any, inputs: Sequence[Any]) -> None:
    """Such a view can only be updated through `detach`, which AOTAutograd knows of leaves alone."""
    for n, x in enumerate(inputs if len(inputs) == len(about.input_info) else ()):
        if isinstance(x, torch.Tensor) and x._base is not None and x._base.is_leaf and x._base.requires_grad:
            about.input_info[n] = replace(about.input_info[n], is_leaf=True)


def outputs_that_alias_inputs() -> set[int]:
    """While a forward graph is being compiled: the outputs that AOTAutograd makes again, as views of the inputs."""
    about: Any = TracingContext.get().fw_metadata
    infos = enumerate(about.output_info, len(about.tokens) + about.num_mutated_inp_runtime_indices)
    return {position for position, info in infos if info.output_type.name in ("is_input", "alias_of_input")}


def inputs_updated_afterwards(reshaped: bool) -> dict[int, int]:
    """Of a forward graph: the inputs into which AOTAutograd copies an output, by that output's position."""
    about: Any = TracingContext.get().fw_metadata
    infos = ((position, about.input_info[position]) for position in about.mutated_inp_runtime_indices)
    return {
        output: len(about.tokens) + position
        for output, (position, info) in enumerate(infos, len(about.tokens))
        if info.mutates_data and info.mutates_metadata == reshaped and not info.mutates_storage_metadata
    }


def updated_inputs() -> set[int]:
    """Of the graph that was just compiled. Batch norm updates its statistics and leaves their versions as they are."""
    about: Any = TracingContext.get().fw_metadata
    return {position for position, info in enumerate(about.input_info) if info.mutates_data}


def orders_effects() -> bool:
    """Whether the graph that was just compiled takes and returns tokens."""
    about: Any = TracingContext.get().fw_metadata
    return bool(about.tokens)


def first_saved() -> int:
    """While a forward graph is being compiled: the position of the first output that is only for backward."""
    about: Any = TracingContext.get().fw_metadata
    return int(about.num_forward)


def overwritten_inputs(joint: torch.fx.Graph) -> set[torch.fx.Node]:
    """Those that the graph updates, and those that AOTAutograd updates after forward since they need a gradient."""
    later = [getattr(_whole(role), "mutated_input", None) for role in joint.output_node().meta.get("desc", ())]
    inputs = (node for node in joint.find_nodes(op="placeholder") if "desc" in node.meta)
    copies = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {node for node in inputs if _whole(node.meta["desc"]) in later} | {node.args[0] for node in copies}


def is_shared_base(placeholder: torch.fx.Node) -> bool:
    """Whether it is the memory of inputs that overlap, which AOTAutograd passes in their place."""
    return type(placeholder.meta.get("desc")).__name__ in ("SyntheticBaseAOTInput", "ViewBaseAOTInput")


def _whole(role: Any) -> Any:
    """For a tensor inside a subclass, the role of the subclass."""
    return _whole(role.base) if type(role).__name__.startswith("SubclassGetAttr") else role


def needs_no_wrapper(inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd's wrapper, which takes as long as a launch, would only pass the call on."""
    about: Any = TracingContext.get().fw_metadata
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    return not (
        (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors)
        or not all(isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat) for value in inputs)
        or any(info.mutates_data or info.mutates_metadata for info in about.input_info)
        or any(info.output_type.name != "non_alias" for info in about.output_info)
        or about.grad_enabled_mutation is not None
        or about.tokens
    )


def static_inputs() -> list[int]:
    """While forward is being compiled: its parameters and buffers, whose addresses stay."""
    about: Any = TracingContext.get().fw_metadata
    return list(about.static_input_indices)
