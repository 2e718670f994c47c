"""Names the arguments of launchers and kernels after what they hold, as in `in_weight`, `out_mul` and `x_size_1`.

A kernel's own name is a hash of its source before this, so equal kernels stay one in memory and in the cache.
"""

from __future__ import annotations

import re
from collections.abc import Container, Hashable

import sympy

from tfuse.graph.extents import Extent
from tfuse.graph.node import Node
from tfuse.graph.variants import Variant
from tfuse.triton_gen.kernel import Kernel


def word_for(node: Node) -> str:
    """The user's name for an input, or else the op that made the value."""
    words = re.findall(r"[A-Za-z][A-Za-z0-9]*", node.storage.origin.label or node.origin.op)
    return "_".join(word for word in words if word != "native")[:24].rstrip("_") or "value"


def fresh(name: str, taken: Container[str]) -> str:
    return next(own for n in range(1, 1 << 30) if (own := name if n == 1 else f"{name}_{n}") not in taken)


def with_names(kernel: Kernel, variant: Variant) -> Kernel:
    """A pointer keeps its first word, which says how the kernel uses it."""
    _, _, rest = kernel.source.partition(f"def {kernel.name}(")
    old, taken = rest.partition(")")[0].split(", "), set(re.findall(r"\w+", rest))
    new = [_pointer(name.partition("_")[0], key) for name, key in zip(old, kernel.tensors, strict=False)]
    sizes = _sizes([key for key in kernel.tensors if isinstance(key, Node)], variant)
    new += [sizes.get(value) or _role(value) for value in kernel.scalars]
    names = {}
    for before, name in zip(old, new, strict=False):
        names[before] = fresh(name, taken) if name != before else name
        taken.add(names[before])
    renamed = re.sub(r"(?<![\w.])\w+", lambda word: names.get(word[0], word[0]), kernel.source)
    return kernel._replace(source=renamed)


def _pointer(use: str, key: Hashable) -> str:
    return f"{use}_{word_for(key)}" if isinstance(key, Node) else f"{use}_results"


def _sizes(nodes: list[Node], variant: Variant) -> dict[Extent, str]:
    """A kernel takes an extent without its constant factor."""
    found: dict[Extent, str] = {}
    for what, node in ((what, node) for what in ("size", "stride") for node in nodes):
        for dim, extent in enumerate(variant.shape(node.shape if what == "size" else node.layout)):
            if isinstance(extent, sympy.Expr):
                factor, rest = extent.as_content_primitive()
                found.setdefault(rest, f"{word_for(node)}_{what}_{dim}" + f"_by_{factor}" * (factor != 1))
    return {extent: name for extent, name in found.items() if name.isidentifier()}


def _role(value: Extent) -> str:
    expression = sympy.sympify(value)
    if not expression.is_integer or expression.is_Symbol:
        return "number"
    return "tiles" if expression.has(sympy.floor) else "bound"
