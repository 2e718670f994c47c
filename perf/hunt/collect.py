"""Draws models, and a sample of their distinct pieces. It needs no GPU and no network."""

from __future__ import annotations

import multiprocessing
import os
import random
import re
import signal
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import repeat
from pathlib import Path

from rich.console import Console
from torch import Tensor, fx

from ..errors import UsageError, summary
from ..workload import tensors
from . import models, source, torch_graphs
from .pieces import Piece, pieces, value
from .ranges import NoValidInputs
from .source import Source

LEAST_BYTES = 1 << 20  # A piece that moves less takes the time of its launches.
MOST_ELEMENTS = 1 << 32  # over all of a piece's values, which the check holds in float64: 32 GiB
MOST_OPS = 300  # An unrolled loop takes minutes to compile.
MOST_SECONDS = 90  # of CPU time for one model
TRAINING_SHARE = 0.75

Found = dict[Source, str]  # each piece with its origin


def collect(out: Path, pattern: str, model_count: int, count: int, seed: int, jobs: int, console: Console) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some configurations would fetch their backbone's.
    names, found = models.drawn(pattern, model_count, seed), {}
    out.parent.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for name, own in zip(names, pool.map(of_model, names, repeat(seed)), strict=True):
            if isinstance(own, str):
                console.print(f"{name:50} left out: {own}", style="yellow")
            else:
                console.print(f"{name:50} {len(own)} pieces")
                found[name] = own
    if not (chosen := sample(found, count, seed)):
        raise UsageError("the models gave no piece")
    out.write_text(source.suite(f"Pieces of real models, drawn with seed {seed}.", chosen))
    distinct = len(set().union(*found.values()))
    console.print(f"Wrote {len(chosen)} of {distinct} distinct pieces of {len(found)} models to {out}")


def of_model(name: str, seed: int) -> Found | str:
    """The pieces, or why there are none: a model may branch on its data, or have no complete default configuration."""
    rng = random.Random(f"{seed} {name}")
    train, autocast = rng.random() < TRAINING_SHARE, rng.random() < 0.5
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS, 1)
    try:
        with warnings.catch_warnings(action="ignore"):
            call = models.call(name, rng)
            graphs = torch_graphs.graphs(call, train, autocast)
        about = f"of {name}, {call.about}" + ", autocast" * autocast
        passes = zip(["Forward", "Backward"] if train else ["Inference"], graphs, strict=False)
        return {each: f"{title} {about}" for title, graph in passes for each in sources(graph)}
    except Exception as error:
        return " ".join(summary(error).split())[:120]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _give_up(*_: object) -> None:
    raise TimeoutError(f"tracing took over {MOST_SECONDS} s")


def sources(graph: fx.Graph, least_bytes: int = LEAST_BYTES) -> Iterator[Source]:
    for piece in pieces(graph):
        if _can_be_measured(piece) and sum(x.nbytes for x in _values([*piece.inputs, *piece.outputs])) >= least_bytes:
            with suppress(NoValidInputs):
                yield source.source(piece)


def _values(nodes: Iterable[fx.Node]) -> list[Tensor]:
    return tensors([value(node) for node in nodes])


def _can_be_measured(piece: Piece) -> bool:
    values = _values([*piece.inputs, *piece.nodes])
    is_plain = all(isinstance(value(node), Tensor) for node in piece.inputs) and not any(x.is_complex() for x in values)
    sizes = [x.numel() for x in values]
    is_static = all(isinstance(size, int) and size for size in sizes)
    return is_plain and is_static and len(piece.nodes) <= MOST_OPS and sum(sizes) <= MOST_ELEMENTS


def sample(found: Mapping[str, Found], count: int, seed: int) -> list[tuple[str, str, Source]]:
    """Each piece's name, origin and source. The models take turns, or the deepest would fill the sample."""
    rng = random.Random(seed)
    turns: dict[Source, tuple[int, str, str]] = {}
    for model, own in found.items():
        new = [each for each in own if each not in turns]
        for turn, each in enumerate(rng.sample(new, len(new))):
            turns[each] = turn, re.sub(r"\W", "_", f"{model}_{turn}").lower(), own[each]
    return [(*turns[each][1:], each) for each in sorted(turns, key=lambda each: turns[each][0])[:count]]
