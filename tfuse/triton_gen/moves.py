"""Which values a nest only moves from a load to a store, and so keeps in their buffers' dtype.

Narrow floats are computed in float32 and bools in one bit. The way there and back would change the payload of a NaN,
or a byte that is neither 0 nor 1, and under a view of another dtype those are somebody's data.
"""

from __future__ import annotations

import torch

from tfuse.graph.pointwise import NARROW_FLOATS
from tfuse.sched.nest import Nest
from tfuse.sched.values import Value

Move = tuple[Value, torch.dtype]


def choices(value: Value, dtype: torch.dtype) -> tuple[Value, ...]:
    """The operands of which a tensor of `dtype` gets one unchanged."""
    if value.op == "map" and value.arg == "where":
        return value.sources[1:]
    return value.sources if value.op == "round" and value.arg == dtype else ()


class Moves:
    def __init__(self, nest: Nest) -> None:
        steps = list(dict.fromkeys(value for value, _ in nest.body.walk()))
        stores = [step for step in steps if step.op == "store" and not step.atomic]
        dtypes = {store.dtype for store in stores} & {*NARROW_FLOATS, torch.bool}
        from_memory: set[Move] = set()
        for dtype in dtypes:
            for value in steps:
                is_loaded = value.op == "load" and value.buffer.dtype == dtype
                if is_loaded or any((choice, dtype) in from_memory for choice in choices(value, dtype)):
                    from_memory.add((value, dtype))

        self.stores = {store for store in stores if (store.sources[0], store.dtype) in from_memory}
        self.kept: dict[Value, list[torch.dtype]] = {}  # the dtypes in which each is moved
        self.computed: set[Value] = set()  # what is needed in its usual dtype, moved or not
        wanted = {(store.sources[0], store.dtype) for store in self.stores}
        for value in reversed(steps):
            needs = list(value.needs)
            if own := sorted((dtype for dtype in dtypes if (value, dtype) in wanted), key=str):
                self.kept[value] = own
                passed = {(choice, dtype) for dtype in own for choice in choices(value, dtype)}
                wanted |= passed & from_memory
                self.computed.update(choice for choice, _ in passed - from_memory)
                needs = needs if value in self.computed else needs[: len(needs) - len(choices(value, own[0]))]
            self.computed.update(needs[value in self.stores :])

    def is_only_moved(self, value: Value) -> bool:
        return value in self.kept and value not in self.computed
