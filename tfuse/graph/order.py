"""The one walk of nodes and of values. It needs no recursion, however long a chain is."""

from collections.abc import Callable, Container, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def post_order(
    roots: Iterable[Item], needs: Callable[[Item], Iterable[Item]], known: Container[Item] = ()
) -> list[Item]:
    """The roots and all that they need, each after what it needs. The walk stops at `known` items."""
    order: dict[Item, None] = {}
    path: list[Item] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in order and item not in known:
                path.append(item)
                pending.append(iter(needs(item)))
                break
        else:
            pending.pop()
            if path:
                order[path.pop()] = None
    return list(order)
