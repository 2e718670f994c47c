"""Plans a workload on meta tensors as each card would, and compiles its kernels. The figures are the H100's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import tfuse
from tfuse.planning.segment import Compiled
from tfuse.sched.device import H100, Device

from ..errors import summary
from ..suites import Entry
from ..workload import Workload, tensors
from .baseline import Figures
from .cards import CARDS, planning_for

# A segment that moves less than this share of a workload's bytes may load as narrowly as it likes.
HEAVY_SHARE = 0.1
# Products are slow to compile, and for bfloat16 this card has the instructions and shared memory of the RTX 3090.
SKIPS_PRODUCTS = "RTX 4090"


_DROPOUT, _GROUP_NORM = F.dropout, F.group_norm


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return _DROPOUT(input, p, training, inplace)


def _group_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _GROUP_NORM(input.contiguous(), *args, **kwargs)


@contextmanager
def as_on_cuda(**more: Any) -> Iterator[None]:
    """Makes the choices that PyTorch makes only for CUDA tensors, which cannot be traced without a GPU.

    There dropout is one op with a boolean mask, and group norm works on a contiguous copy of its input.
    A function mode would do too, but under one Dynamo breaks the graph at `unflatten`.
    """
    with mock.patch.multiple(F, dropout=_dropout, group_norm=_group_norm, **more):
        yield


def plans(workload: Workload) -> list[tfuse.Plan]:
    traced = tfuse.fuse(workload.fn) if workload.dynamic else workload.fn
    arguments = workload.arguments("meta")
    with as_on_cuda():
        found = tfuse.explain(traced, *arguments).plans
    if workload.train and not any(own.requires_grad for own in tensors(arguments)):
        raise ValueError("train=True, but no input requires a gradient")
    return found if workload.train else found[:1]


def figures(entry: Entry) -> Figures | str:
    """The figures, or why there are none."""
    found = {}
    for name, card in CARDS.items():
        if entry.source == "products" and name == SKIPS_PRODUCTS:
            continue
        try:
            found[card] = _compiled(entry.load(), card)
        except Exception as error:
            return f"for the {name} (sm_{card.architecture}), {summary(error)}"
    return _figures(*found[H100])


def _compiled(workload: Workload, card: Device) -> tuple[dict[tfuse.Segment, Compiled], int]:
    """A plan could make up for a kernel that does not fit, at its first call. It is not to need that."""
    with planning_for(card):
        found = plans(workload)
        segments = [segment for plan in found for segment in plan.segments]
    compiled = {segment: segment.compile(f"sm_{card.architecture}") for segment in segments}
    for kernel in (kernel for report in compiled.values() for kernel in report.kernels):
        if kernel.shared > card.shared_bytes:
            raise tfuse.ScheduleError(f"{kernel.name} needs {kernel.shared} shared bytes of {card.shared_bytes}")
    return compiled, max((plan.peak_bytes for plan in found), default=0)


def _figures(reports: dict[tfuse.Segment, Compiled], peak_bytes: int) -> Figures:
    segments, compiled = list(reports), reports.items()
    moved = sum(segment.bytes for segment in segments)
    heavy = [report for segment, report in compiled if segment.bytes >= HEAVY_SHARE * moved]
    return Figures(
        launches=sum(segment.launches for segment in segments),
        fallbacks=sum(segment.kind == "fallback" for segment in segments),
        bytes=moved,
        predicted_us=round(sum(segment.predicted_seconds for segment in segments) * 1e6, 1),
        spills=max((report.spills for _, report in compiled), default=0),
        load_width=min((max(report.load_widths) for report in heavy if report.load_widths), default=0),
        peak_bytes=peak_bytes,
    )
