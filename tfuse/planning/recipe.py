"""Recipes: a user's cuts and schedules for one graph, and a plan's own as Python that can be pasted back."""

from __future__ import annotations

import difflib
import dis
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import CodeType, FunctionType
from typing import get_args

from tfuse.errors import OptionError, ScheduleError
from tfuse.graph.extents import hint
from tfuse.graph.naming import from_format_1
from tfuse.graph.node import Node
from tfuse.sched.fragment import Fragment, target
from tfuse.sched.schedule import Schedule
from tfuse.segment.directed import Directions, Products
from tfuse.segment.steps import Step
from tfuse.triton_gen.host import source_lines

# Raise it when a name or a primitive changes its meaning, and translate recipes in the older formats.
FORMAT = 2
WIDTH = 100  # of a printed recipe

Rewrite = Callable[[Schedule], Schedule] | None


@dataclass(frozen=True, eq=False)
class Recipe:
    """How one graph is cut and scheduled. What it leaves open is planned automatically."""

    kernels: Mapping[str, Rewrite | Sequence[Rewrite]] = field(default_factory=dict)  # by the values that each stores
    _: KW_ONLY
    cut: Sequence[str] = ()  # values that go through memory
    join: Sequence[str] = ()  # values that share a kernel with their readers
    generated: Sequence[str] = ()  # products that kernels compute, and not their library
    products: Products | None = None  # the option that it was printed under
    backward: bool = False
    format: int = 1

    def __post_init__(self) -> None:
        if self.format not in range(1, FORMAT + 1):
            raise OptionError(f"the recipe is in format {self.format!r}, and this release of tfuse reads 1 to {FORMAT}")
        if self.products not in (None, *get_args(Products)):
            raise OptionError(f"products={self.products!r} is not valid; give 'auto', 'generated' or 'library'")
        if not isinstance(self.kernels, Mapping) or not all(isinstance(k, str) and k.split() for k in self.kernels):
            raise OptionError("a recipe's kernels are a dict whose keys name what each stores, as in 'add_0 mul_1'")
        if not all(own is None or callable(own) for key in self.kernels for own in self._rewrites(key)):
            raise OptionError("a kernel's schedule is a function of its automatic one, None, or a list of such")
        if not all(isinstance(n, list | tuple) and all(isinstance(x, str) for x in n) for n in self._lists):
            raise OptionError("cut, join and generated are lists of names, as in cut=['mul_1']")
        if both := [name for name in self.join if name in (*self._stored, *self.cut)]:
            raise OptionError(f"the recipe both joins {both[0]} and stores or cuts it")
        if twice := [name for name in self._stored if self._stored.count(name) > 1]:
            raise OptionError(f"the recipe names {twice[0]} twice")

    @property
    def _lists(self) -> tuple[Sequence[str], ...]:
        return self.cut, self.join, self.generated

    @property
    def _stored(self) -> list[str]:
        return [name for key in self.kernels for name in key.split()]

    @property
    def _names(self) -> set[str]:
        return {*self._stored, *self.cut, *self.join, *self.generated}

    @property
    def _fingerprint(self) -> str | None:
        """All that it does, in any process. None if one of its functions may depend on more than its own code."""
        kernels = {
            key: ["" if own is None else _closed_code(own) for own in self._rewrites(key)] for key in self.kernels
        }
        if any(None in codes for codes in kernels.values()):
            return None
        return repr((sys.version, kernels, self._lists, self.products, self.backward, self.format))

    def _rewrites(self, key: str) -> Sequence[Rewrite]:
        given = self.kernels[key]
        return given if isinstance(given, list | tuple) else [given]  # type: ignore[list-item]


def _closed_code(function: object) -> str | None:
    """The code of a function that reads nothing but its argument and literals, as those of a printed recipe do."""
    if (
        not isinstance(function, FunctionType)
        or function.__closure__
        or function.__defaults__
        or function.__kwdefaults__
    ):
        return None
    code = function.__code__
    reaches_out = any("GLOBAL" in step.opname or "IMPORT" in step.opname for step in dis.get_instructions(code))
    if reaches_out or any(isinstance(constant, CodeType) for constant in code.co_consts):
        return None
    return repr((code.co_argcount, code.co_flags, code.co_code, code.co_exceptiontable, code.co_consts, code.co_names))


class Bound:
    """The recipe that fits a graph, with the graph's nodes in the place of names."""

    def __init__(self, recipes: Sequence[Recipe], names: Mapping[Node, str]) -> None:
        nodes = {name: node for node, name in names.items()}
        nodes |= from_format_1({name for own in recipes if own.format == 1 for name in own._names}, names)
        fitting = [recipe for recipe in recipes if recipe._names <= nodes.keys()]
        if recipes and not fitting:
            lacking = min((sorted(recipe._names - nodes.keys()) for recipe in recipes), key=len)
            near = dict.fromkeys(n for name in lacking for n in difflib.get_close_matches(name, nodes, 3, cutoff=0))
            role, advice = (
                ("backward", "") if recipes[0].backward else ("forward", ". One for backward needs backward=True")
            )
            warnings.warn(
                f"no recipe fits this {role} graph, so it is planned automatically. It has no {', '.join(lacking)}; "
                f"the nearest names are {', '.join(near)}{advice}",
                stacklevel=2,
            )
        recipe = self.recipe = max(fitting, key=lambda recipe: len(recipe._names), default=Recipe())
        if ignored := sorted(name for other in fitting for name in other._names - recipe._names):
            warnings.warn(
                f"a graph takes one recipe, so that for {', '.join(ignored)} is ignored; merge them", stacklevel=2
            )
        kernels = {key: tuple(nodes[name] for name in key.split()) for key in recipe.kernels}
        self._rewrites = {frozenset(roots): recipe._rewrites(key) for key, roots in kernels.items()}
        cut, join, generated = (tuple(nodes[name] for name in own) for own in recipe._lists)
        if other := next((node for node in generated if node.op != "result"), None):
            raise ScheduleError(f"{names[other]} is no matrix product, so it cannot be listed as generated")
        self.directions = Directions(names, tuple(kernels.values()), cut, join, generated)

    def rewrites(self, roots: Iterable[Node], domains: int) -> Sequence[Rewrite]:
        """One for each domain of the kernel that stores the roots."""
        found = self._rewrites.get(frozenset(roots), [None])
        if any(found) and domains and len(found) != domains:
            raise ScheduleError(f"it has {domains} domains, and needs a list with a schedule or None for each")
        return found if any(found) else [None] * domains


def recipe_text(steps: Sequence[Step], names: Mapping[Node, str], form: Products, backward: bool) -> str:
    lines = []
    for one in (one for step in steps for one in step.scheduled):
        fragment = one.fragment
        inside = [
            names[n] for n in fragment.body if n in names and n.strides and n.op == "map" and n not in fragment.roots
        ]
        remarks = [*source_lines(Step((one,), None, (), (), "")), *[f"computes {' '.join(inside)}"] * bool(inside)]
        lines += [f"# {line}" for remark in remarks for line in textwrap.wrap(_printable(remark), WIDTH)]
        written = [_function_text(stages[0].nest.schedule, fragment, names) for stages in one.domains] or ["None"]
        several = "[\n" + textwrap.indent("".join(f"{text},\n" for text in written), "    ") + "]"
        lines.append(f'"{" ".join(names[root] for root in fragment.roots)}": {several if written[1:] else written[0]},')
    kernels = textwrap.indent("".join(f"{line}\n" for line in lines), " " * 8)
    products = [node for step in steps for node in step.nodes if node.op == "result"]
    role = f"    generated={list(dict.fromkeys(names[node] for node in products))},\n".replace("'", '"') * bool(
        products
    )
    role += f'    products="{form}",\n' * any(node.op == "result" and node.args[0].product for node in names)
    role += "    backward=True,\n" * backward
    return f"tfuse.Recipe(\n    {{\n{kernels}    }},\n{role}    format={FORMAT},\n)"


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def _function_text(schedule: Schedule, fragment: Fragment, names: Mapping[Node, str]) -> str:
    start = schedule.reset()
    buffers = {fragment.buffers[store.buffer.slot] for store in start.domain.stores}
    stored = " ".join(names[root] for root in fragment.roots if target(root) in buffers)
    axes = ", ".join(f"{name} < {hint(extent)}" for name, extent in start.axes.items()) or "no axes"
    steps = "".join(f"\n    {step}" for step in schedule.calls)
    return f"lambda schedule: (\n    schedule.reset()  # for {stored}: {axes}{steps}\n)"
