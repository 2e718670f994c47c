"""What the options forbid a lowering to build, and a record of the indices that it uses."""

from collections.abc import Sequence

import torch

from tfuse.frontend.ops.lowering import Context, Expected, Unsupported
from tfuse.frontend.ops.pointwise import normal
from tfuse.frontend.options import Options
from tfuse.graph.build import Scalar
from tfuse.graph.extents import Shape
from tfuse.graph.node import Attr, Node, Op, Origin


class Restricted(Context):
    def __init__(
        self, device: torch.device, origin: Origin, results: Sequence[Expected], coarse: bool, options: Options
    ) -> None:
        super().__init__(device, origin, results, coarse)
        self.options = options
        self.lookups: list[Node] = []  # the gathers and scatters that it has made

    def node(self, op: Op, args: Sequence[Node], attr: Attr, shape: Shape, dtype: torch.dtype | None = None) -> Node:
        node = super().node(op, args, attr, shape, dtype)
        if op in ("gather", "scatter"):
            self.lookups.append(node)
        return node

    def map(self, op: str, *operands: Node | Scalar) -> Node:
        """Under `eager_rounding` there are no fast forms, and division is correctly rounded."""
        if op == "fast_normal" and (self.options.eager_rounding or self.options.has_a_recipe_in_format_1):
            return normal(self, *operands)  # Such a recipe numbers the values of this form.
        if not self.options.eager_rounding:
            return super().map(op, *operands)
        if op in ("sigmoid", "fast_sigmoid"):
            return self.map("reciprocal", self.map("add", self.map("exp", self.map("neg", *operands)), 1))
        if op == "reciprocal":
            return self.map("div", 1, *operands)
        return super().map({"fast_exp": "exp", "div": "exact_div"}.get(op, op), *operands)

    def scan(self, op: str, source: Node, dim: int) -> Node:
        if self.options.batch_invariant and source.dtype.is_floating_point and op not in ("maximum", "minimum"):
            raise Unsupported("batch_invariant is on, and the bits of a generated scan depend on its tiles")
        return super().scan(op, source, dim)
