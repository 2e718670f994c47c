"""Gives convolutions channels-last tensors, and carries that layout through the fused ops between them.

cuDNN converts any other layout before and after each call, which can take as long as the convolution. Here the
neighbouring kernels do that. A node gets a twin in the new layout. What can see strides still reads the node itself.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from tfuse.frontend import ops, torch_private, torch_tracing
from tfuse.frontend.autograd.torch_wiring import GRADIENT_OF
from tfuse.frontend.options import Options
from tfuse.frontend.torch_shapes import KEEP_STORAGE, hint_of, likely
from tfuse.frontend.torch_tracing import fake_of

aten = torch.ops.aten
LEAST_BYTES = 1 << 20  # Converting less takes cuDNN no longer than a launch of ours would.
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS: dict[Any, int] = {aten.convolution.default: 2, aten.convolution_backward.default: 3}  # images it takes
# The views that any strides allow, and the fused ops that depend on them.
_VIEWS = "alias detach expand permute select slice split split_with_sizes squeeze transpose unsqueeze".split()  # noqa: SIM905
_SEEING = "as_strided", "empty", "new_empty"
# In the `meta` of a converted input. Backward converts it again, so that autograd still sees an update of it.
OF_AN_INPUT = "tfuse_of_an_input"


def plan_layouts(graph: fx.Graph, options: Options) -> None:
    """Other kernels of cuDNN may give other bits, and a converted tensor takes memory beside the original."""
    is_free = options.settings().contract and options.memory_limit is None
    if is_free and any(graph.find_nodes(op="call_function", target=op) for op in _CONVOLUTIONS):
        _Twins(graph, options).run()


def _strides(x: Tensor) -> list[str]:
    return list(map(str, x.stride()))


def _is_laid_out(x: Any, order: tuple[int, ...]) -> bool:
    """Whether it is dense, with the dimensions in that order from the outermost."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.dim() != len(order):
        return False
    reach = 1
    for size, stride in ((hint_of(x.size(dim)), hint_of(x.stride(dim))) for dim in reversed(order)):
        if not size or (size != 1 and stride != reach):
            return False
        reach *= size
    return True


def has_channels_last(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() in _FORMATS and _is_laid_out(x, (0, *range(2, x.dim()), 1))


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and _is_laid_out(x, tuple(range(x.dim())))


def is_of_an_input(node: fx.Node) -> bool:
    return node.op == "placeholder" or (ops.is_view(node.target) and is_of_an_input(node.all_input_nodes[0]))


class _Twins:
    def __init__(self, graph: fx.Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._twins: dict[fx.Node, fx.Node] = {}
        self._converted: dict[fx.Node, fx.Node] = {}
        self._spare: set[fx.Node] = set()  # what goes unless it is read

    def run(self) -> None:
        for node in list(self._graph.nodes):
            with self._graph.inserting_before(node):
                if node.target in _CONVOLUTIONS:
                    self._convolve(node)
                elif any(own in self._twins for own in node.all_input_nodes) and self._follows(node):
                    self._follow(node)
        for node in reversed(self._graph.nodes):
            if node in self._spare and not node.users:
                self._graph.erase_node(node)

    def _call(self, like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        self._spare.add(node := torch_tracing.add_call(self._graph, like, op, *args, **kwargs))
        return node

    def _convolve(self, node: fx.Node) -> None:
        """cuDNN's kernels for groups of several channels can be slower in this layout."""
        count = _CONVOLUTIONS[node.target]
        images: Any = node.args[:count]
        fakes = [*map(fake_of, images), *torch_private.leaves_of(Tensor, fake_of(node))]
        weight, groups = fakes[count - 1], node.args[count + 6]
        on_tensor_cores = _is_on_tensor_cores(weight.dtype)
        is_large = max(likely(own.numel()) * own.itemsize for own in fakes) >= LEAST_BYTES
        is_worth_it = (is_large or any(own in self._twins for own in images)) and (
            groups == 1 or hint_of(weight.size(1)) == 1
        )
        is_traced_plain = all(map(_is_plain, fakes[count:])) and all(map(hint_of, (own.numel() for own in fakes)))
        if (
            weight.dim() in _FORMATS
            and on_tensor_cores
            and is_worth_it
            and is_traced_plain
            and self._options.fuses_on(weight.device)
        ):
            operands = [self._with_channels_last(own, node) for own in images]
            self._replace(node, self._call(node, node.target, *operands, *node.args[count:]))

    def _with_channels_last(self, node: fx.Node, reader: fx.Node) -> fx.Node:
        source = self._twins.get(node, node)
        if has_channels_last(fake_of(source)):
            return source
        if source not in self._converted:
            layout = _FORMATS[fake_of(source).dim()]
            self._converted[source] = self._call(reader, aten.clone.default, source, memory_format=layout)
            self._converted[source].meta[OF_AN_INPUT] = is_of_an_input(source)
        return self._converted[source]

    def _follows(self, node: fx.Node) -> bool:
        op, results = node.target, torch_private.leaves_of(Tensor, fake_of(node))
        if op is operator.getitem or (ops.is_view(op) and ops.name(op) in _VIEWS):
            return True
        if not ops.is_fusible(op) or ops.is_view(op) or op in KEEP_STORAGE or ops.name(op).startswith(_SEEING):
            return False
        is_a_total = op is aten.add.Tensor and GRADIENT_OF in node.meta
        is_fused = all(_is_plain(own) and self._options.fuses_on(own.device) for own in results)
        return is_fused and torch_tracing.is_repeatable(node) and not is_a_total

    def _follow(self, node: fx.Node) -> None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda own: self._twins.get(own, own))
        source: Any = node.all_input_nodes[0]
        twin = self._call(node, node.target, *args, **kwargs)
        if ops.is_view(node.target) or (node.target is operator.getitem and ops.is_view(source.target)):
            self._twins[node] = twin
            self._spare.add(node)
        else:
            self._replace(node, twin)

    def _replace(self, node: fx.Node, twin: fx.Node) -> None:
        """The node becomes a copy of its twin."""
        old, new = fake_of(node), fake_of(twin)
        self._spare.add(node)
        if not isinstance(old, Tensor):
            self._twins[node] = twin
        elif _strides(old) != _strides(new):
            copy = self._call(node, aten.clone.default, twin, memory_format=torch.contiguous_format)
            node.replace_all_uses_with(copy)
            self._twins[copy] = twin
        else:
            node.replace_all_uses_with(twin)
            images = [
                own for own in map(fake_of, twin.all_input_nodes) if has_channels_last(own) and not _is_plain(own)
            ]
            if any(
                (own.dim(), hint_of(own.size(1))) == (new.dim(), hint_of(new.size(1)))
                for own in images
                if new.dim() > 1
            ):
                self._twins[twin] = self._with_channels_last(twin, node)


def _is_on_tensor_cores(dtype: torch.dtype) -> bool:
    is_rounded = dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return bool(torch.backends.cudnn.enabled and (dtype.itemsize == 2 or is_rounded))
