"""The rewrites of the ATen graph before it is split into forward and backward, in their order."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import fx

from tfuse.frontend.autograd import library, long_scans, pointwise_convolution, tables
from tfuse.frontend.autograd.advancing import Advance, advance_gradients
from tfuse.frontend.autograd.alignment import aligned
from tfuse.frontend.autograd.columns import split_columns
from tfuse.frontend.autograd.depthwise import depthwise
from tfuse.frontend.autograd.editing import Rule, apply_rules
from tfuse.frontend.autograd.exchange import exchanged_gradient, exchanged_sum
from tfuse.frontend.autograd.extremes import find_extremes_again
from tfuse.frontend.autograd.fleeting import fleeting_scores, mark_fleeting
from tfuse.frontend.autograd.layouts import plan_layouts
from tfuse.frontend.autograd.repeats import merge_repeats
from tfuse.frontend.autograd.rounding import round_deciding_quotients, round_for_all_readers
from tfuse.frontend.autograd.scattered import copy_scattered_operands
from tfuse.frontend.autograd.shifts import drop_shifts
from tfuse.frontend.autograd.spans import bound_spans
from tfuse.frontend.autograd.thrift import equate_rows
from tfuse.frontend.options import Options
from tfuse.frontend.torch_tracing import nodes_of_backward

aten = torch.ops.aten


def rewrite_joint_graph(module: fx.GraphModule, options: Options, advance: Advance) -> None:
    graph = module.graph
    if options.may_recompute_products:
        drop_shifts(graph, options)
        split_columns(graph, options)
        mark_fleeting(graph, options)
        copy_scattered_operands(graph, scores := fleeting_scores(graph))
        bound_spans(graph, scores)
        find_extremes_again(graph, scores)
        if scores:  # The gradient of a quotient divides again, and `exchange.py` must see that it is the same.
            merge_repeats(graph)
    rules: dict[Any, Rule] = {
        aten.convolution.default: library.convolution,
        aten.convolution_backward.default: library.convolution_backward,
        aten._softmax_backward_data.default: exchanged_gradient,
        aten.sum.dim_IntList: exchanged_sum,
        aten.clone.default: library.clone,
        aten.sort.default: library.sort,
        aten.sort.stable: library.sort,
    }
    if options.form != "generated":
        rules |= dict.fromkeys([aten.mm.default, aten.bmm.default, aten.addmm.default], partial(aligned, {}))
    apply_rules(graph, rules, options)
    if not options.has_a_recipe_in_format_1:
        plan_layouts(graph, options)
        rules = {
            aten.convolution.default: pointwise_convolution.convolution,
            aten.convolution_backward.default: pointwise_convolution.convolution_backward,
        }
        apply_rules(graph, rules if options.form != "library" else {}, options)
        rules = {
            aten.topk.default: library.topk,
            aten.embedding_dense_backward.default: tables.table_gradient,
            aten.index_put.default: tables.added_rows,
            aten.avg_pool2d.default: library.average_pool,
            aten.convolution.default: partial(depthwise, options),
            aten.convolution_backward.default: partial(depthwise, options),
        }
        if options.settings().contract:
            rules[aten.cumsum.default] = long_scans.cumulative_sum
        apply_rules(graph, rules, options)
    equate_rows(graph, options)
    advance_gradients(graph, options, advance)
    if nodes_of_backward(graph) or not options.has_a_recipe_in_format_1:
        merge_repeats(graph)
    round_for_all_readers(graph, options)
    round_deciding_quotients(graph)
    module.recompile()
