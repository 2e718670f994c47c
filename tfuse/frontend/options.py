"""The one set of options that `torch.compile(options=)`, `fuse` and `explain` take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal, get_args

import torch

from tfuse.errors import OptionError
from tfuse.planning.recipe import Recipe
from tfuse.planning.steering import ScheduleHook, Settings
from tfuse.segment.directed import Products

MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"cudagraphs": True},
    "max-autotune": {"autotune": True, "cudagraphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


@dataclass(frozen=True)
class Options:
    autotune: bool = False
    cudagraphs: bool = False
    schedule: ScheduleHook | None = None
    recipe: Recipe | Sequence[Recipe] | None = None
    eager_rounding: bool = False
    eager_random: bool = False
    batch_invariant: bool = False
    products: Products | None = None
    memory_limit: float | None = None
    cpu: Literal["interpret", "eager"] | None = None

    @staticmethod
    def parse(given: Mapping[str, Any], mode: str | None = None, advice: str = "") -> Options:
        """`advice` ends the error for an unknown option, with its name in the place of `{}`."""
        if mode is not None and mode not in MODES:
            raise OptionError(f"unknown mode {mode!r}; the modes are {', '.join(MODES)}")
        known = {field.name: field.default for field in fields(Options)}
        for name, value in given.items():
            if name not in known:
                raise OptionError(f"unknown option {name!r}; the options are {', '.join(known)}{advice.format(name)}")
            if isinstance(known[name], bool) and not isinstance(value, bool):
                raise OptionError(f"{name}={value!r} is not valid; give True or False")
        options = Options(**{**MODES[mode or "default"], **given})
        if options.cpu not in (None, "interpret", "eager"):
            raise OptionError(f"cpu={options.cpu!r} is not valid; give 'interpret' or 'eager'")
        if options.products not in (None, *get_args(Products)):
            raise OptionError(f"products={options.products!r} is not valid; give 'auto', 'generated' or 'library'")
        if (limit := options.memory_limit) is not None and not _is_a_count(limit):
            raise OptionError(f"memory_limit={limit!r} is not valid; give a number of bytes, as in 500e6")
        if options.schedule is not None and not callable(options.schedule):
            raise OptionError("schedule must be a function from a segment to a Schedule or None")
        if not all(isinstance(recipe, Recipe) for recipe in options.recipes):
            raise OptionError("recipe must be a tfuse.Recipe(...) or a list of them, and not a dict or its text")
        return options

    @property
    def recipes(self) -> Sequence[Any]:
        return self.recipe if isinstance(self.recipe, list | tuple) else [] if self.recipe is None else [self.recipe]

    @property
    def form(self) -> Products:
        """Of products. A library's bits depend on the number of rows.

        A schedule function, or a recipe in format 1, expects kernels without products unless it asks for them.
        """
        form = self.products or next((own.products for own in self.recipes if own.products), None)
        form = form or ("library" if self.schedule or self.has_a_recipe_in_format_1 else "auto")
        return "generated" if self.batch_invariant and form == "auto" else form

    @property
    def may_recompute_products(self) -> bool:
        """Other tiles may give a product another last bit."""
        return not (self.form == "library" or self.eager_rounding or self.batch_invariant)

    @property
    def has_a_recipe_in_format_1(self) -> bool:
        """It names the values of a graph in eager's layouts, in which `topk` ranks and forward saves more."""
        return any(recipe.format == 1 for recipe in self.recipes)

    def settings(self, backward: bool = False) -> Settings:
        contract = not (self.eager_rounding or self.batch_invariant)
        recipes = tuple(recipe for recipe in self.recipes if recipe.backward == backward)
        limit = math.inf if self.memory_limit is None else float(self.memory_limit)
        return Settings(
            self.schedule, self.autotune, contract, self.batch_invariant, recipes, backward, self.form, limit
        )

    def fuses_on(self, device: torch.device) -> bool:
        """Whether work on the device goes to generated kernels."""
        if device.type == "cpu":
            return self.cpu == "interpret" or (self.cpu is None and not torch.cuda.is_available())
        return device.type == "cuda"


def _is_a_count(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0
