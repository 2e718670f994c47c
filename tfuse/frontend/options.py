"""The one set of options that `torch.compile(options=)`, `fuse` and `explain` take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from tfuse.errors import OptionError
from tfuse.runtime.plan import ScheduleHook


@dataclass(frozen=True)
class Options:
    schedule: ScheduleHook | None = None
    cpu: Literal["interpret", "eager"] | None = None

    @staticmethod
    def parse(given: Mapping[str, Any]) -> Options:
        known = [field.name for field in fields(Options)]
        if unknown := [name for name in given if name not in known]:
            raise OptionError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        options = Options(**given)
        if options.cpu not in (None, "interpret", "eager"):
            raise OptionError(f"cpu={options.cpu!r} is not valid; give 'interpret' or 'eager'")
        if options.schedule is not None and not callable(options.schedule):
            raise OptionError("schedule must be a function from a segment to a Schedule or None")
        return options

    def fuses_on(self, device: torch.device) -> bool:
        """Whether work on the device goes to generated kernels."""
        if device.type == "cpu":
            return self.cpu == "interpret" or (self.cpu is None and not torch.cuda.is_available())
        return device.type == "cuda"
