"""Fits the price of `scaled_dot_product_attention` to runs that timed both of its forms."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfuse.frontend.ops.attention import Arguments, is_worth_generating, work_of
from tfuse.frontend.ops.attention_cost import RATES, Attention, Rates, generated_seconds, library_seconds
from tfuse.sched.device import H100

from .. import history, suites
from ..choice import CLOSE
from ..errors import UsageError
from .fitting import Vector, solve


class Timed(NamedTuple):
    work: Attention
    library: float  # seconds
    generated: float


def timed_calls(paths: Sequence[Path]) -> list[Timed]:
    runs = history.load(paths).runs
    library, generated = (
        {
            name: own
            for run in runs
            for name, own in run.of(f"tfuse-{form}").items()
            if own.family == "sdpa" and own.gpu_us
        }
        for form in ("library", "generated")
    )
    calls = []
    for name in sorted(library.keys() & generated.keys()):
        workload = suites.load(library[name].suite)[name]
        assert isinstance(workload.fn, partial)
        work = work_of(Arguments(*workload.arguments("meta"), **workload.fn.keywords, enable_gqa=True))  # type: ignore[misc]
        calls.append(Timed(work, library[name].median_us / 1e6, generated[name].median_us / 1e6))
    if not calls:
        raise UsageError("no call of the suite sdpa was measured with both tfuse-library and tfuse-generated")
    return calls


def _prices(calls: Sequence[Timed], rates: Mapping[str, Rates]) -> Vector:
    return np.array([[price(own.work, H100, rates) for price in (library_seconds, generated_seconds)] for own in calls])


def _errors(calls: Sequence[Timed], rates: Mapping[str, Rates]) -> Vector:
    errors: Vector = np.log(_prices(calls, rates) / [own[1:] for own in calls]).ravel()
    return errors


def judge(calls: Sequence[Timed], rates: Mapping[str, Rates]) -> str:
    pairs = zip(calls, _prices(calls, rates), strict=True)
    chosen = [(own, own.generated if is_worth_generating(own.work, *prices) else own.library) for own, prices in pairs]
    close = sum(time <= min(own[1:]) * (1 + CLOSE) for own, time in chosen)
    gains = [own.library / time for own, time in chosen]
    return (
        f"median error {np.median(abs(np.expm1(_errors(calls, rates)))):.1%}; its choice is within {CLOSE:.0%} of the "
        f"better form on {close}, {statistics.geometric_mean(gains):.2f} times as fast as the library, "
        f"and at worst {min(gains):.2f}"
    )


def print_fit(calls: Sequence[Timed], steps: int) -> None:
    print(f"{len(calls)} calls\n  present rates: {judge(calls, RATES)}")
    rates = dict(RATES)
    for kind in rates if steps else ():
        rates[kind] = solve(rates[kind], lambda _: True, lambda own: _errors(calls, rates | {kind: own}), steps)  # noqa: B023
    if steps:
        print(f"  fitted rates:  {judge(calls, rates)}")
        for kind, own in rates.items():
            print(f'    "{kind}": Rates({", ".join(f"{value:.3g}" for value in astuple(own))}),')
