"""Carries the user's names for a graph's inputs from Dynamo's graph to the ATen graphs, for kernels to use."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import fx

from tfuse.frontend.torch_private import source_of

LABEL = "tfuse_label"


def labels_of(module: fx.GraphModule) -> list[str]:
    """The last word of each input's place, as `weight` is of `self.layers[0].weight`."""
    places = (node.meta.get(LABEL) or source_of(node) for node in module.graph.find_nodes(op="placeholder"))
    return [["input", *re.findall(r"[A-Za-z]\w*", place)][-1] for place in places]


def label_inputs(aten: fx.GraphModule, labels: Sequence[str]) -> None:
    """AOTAutograd describes each input of forward, and each that backward gets from there, by its position."""
    for node in aten.graph.find_nodes(op="placeholder"):
        role: Any = node.meta.get("desc")
        if type(role).__name__ == "PlainAOTInput" and role.idx < len(labels):
            node.meta[LABEL] = labels[role.idx]
        else:
            node.meta[LABEL] = "grad" if node.name.startswith("tangents") else re.sub(r"_\d+$", "", node.name)
