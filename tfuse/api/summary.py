"""The screen that an explanation opens with."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import float32

from tfuse.frontend.capture.torch_breaks import Break
from tfuse.frontend.options import Options
from tfuse.graph.node import Call, Node, Product
from tfuse.planning.footprint import footprint
from tfuse.planning.plan import Plan
from tfuse.planning.segment import Segment
from tfuse.segment.pricing import in_bytes
from tfuse.triton_gen import launcher
from tfuse.triton_gen.host import main_line

WIDTHS = range(60, 121)
MAX_KERNELS, MAX_CALLS, MAX_BUFFERS, MAX_BREAKS, MAX_ADVICE = 5, 4, 2, 3, 4
NOTABLE_BYTES = 1e9
NOTABLE_SHARE = 0.1  # of the time, from which something is worth a user's attention
LAUNCH_SECONDS = 5e-6  # about what the host takes to start a kernel


class Pass(NamedTuple):
    role: str  # forward or backward
    plan: Plan
    runs: int  # in one call


@dataclass
class _Row:
    """Segments that are alike, as those of equal layers are."""

    segment: Segment  # the one that takes longest
    roles: dict[str, None]
    count: int = 0
    seconds: float = 0.0

    @property
    def line(self) -> str:
        return main_line(self.segment._step)

    @property
    def product(self) -> Product | None:
        call = self.segment._step.call
        return call.attr_as(Call).product if call else None


class Summary:
    def __init__(
        self,
        passes: Sequence[Pass],
        breaks: Sequence[Break],
        options: Options,
        measured: Mapping[Segment, float | None],
    ) -> None:
        self._passes, self._options, self._measured = passes, options, measured
        self._breaks = list(dict.fromkeys(breaks))
        self._width = min(max(shutil.get_terminal_size((100, 0)).columns, WIDTHS[0]), WIDTHS[-1])
        rows: dict[Hashable, _Row] = {}
        for role, plan, runs in passes:
            for segment in (own for own in plan.segments if own.kind != "no_op"):
                step = segment._step
                key = (segment.kind, segment.ops, segment.reason) if step.call else (role, launcher.structure(step))
                row = rows.setdefault(key, _Row(segment, {}))
                row.segment = max(row.segment, segment, key=self._seconds)
                row.roles[role] = None
                row.count += runs
                row.seconds += runs * self._seconds(segment)
        ranked = sorted(rows.values(), key=lambda row: -row.seconds)
        self._kernels = [row for row in ranked if not row.segment._step.call]
        # A fallback may take far longer than its floor, and is what a user can most often change.
        self._calls = sorted((row for row in ranked if row.segment._step.call), key=lambda row: row.segment.kind)
        self._total = sum(row.seconds for row in ranked)

    def __str__(self) -> str:
        sections = self._totals(), self._slowest(), self._left(), self._memory(), self._broken(), self._changes()
        texts = ("\n".join(map(self._fitted, section)) for section in sections)
        return "\n\n".join([*filter(None, texts), "`.listing()` has every segment, with its schedule."])

    def _seconds(self, segment: Segment) -> float:
        return self._measured.get(segment) or segment.predicted_seconds

    def _fitted(self, line: str) -> str:
        line = "".join(filter(str.isprintable, line))
        return line if len(line) <= self._width else line[: self._width - 3] + "..."

    def _wrapped(self, text: str, first: str, lines: int) -> list[str]:
        indents = {"initial_indent": first, "subsequent_indent": " " * len(first)}
        return textwrap.wrap(text, self._width, max_lines=lines, placeholder=" ...", **indents)  # type: ignore[arg-type]

    def _totals(self) -> Iterator[str]:
        if not self._passes:
            yield "Nothing was traced: the function does no work on tensors in a graph."
            return
        graphs = _counted(sum(own.role == "forward" for own in self._passes), "graph")
        device = max((own.plan.device for own in self._passes), key=lambda device: device.type == "cuda")
        how = "measured for kernels, and else predicted" if self._measured else "predicted"
        yield f"{graphs} for {device}. Times are {how}{' for an H100' * (device.type != 'cuda')}."
        if any(not row.product for row in self._calls):
            yield "They are too low: some calls to PyTorch count only their traffic."
        yield f"{'':8}{'time':>10}{'traffic':>10}{'launches':>10}{'calls':>7}{'peak':>10}"
        for role in dict.fromkeys(own.role for own in self._passes):
            passes = [own for own in self._passes if own.role == role]
            work = [(own, runs) for _, plan, runs in passes for own in plan.segments if own.kind != "no_op"]
            seconds, size = sum(self._seconds(own) * n for own, n in work), sum(own.bytes * n for own, n in work)
            launches, calls = sum(own.launches * n for own, n in work), sum(n for own, n in work if own._step.call)
            peak = in_bytes(max(own.plan.peak_bytes for own in passes))
            yield f"{role:8}{_time(seconds):>10}{in_bytes(size):>10}{launches:>10}{calls:>7}{peak:>10}"

    def _share(self, rows: Iterable[_Row]) -> float:
        return sum(row.seconds for row in rows) / (self._total or 1)

    def _start(self, row: _Row) -> str:
        return f"{self._share([row]):4.0%}{_time(row.seconds):>10}{f'{row.count}x':>6}  "

    def _rest(self, rows: Sequence[_Row]) -> Iterator[str]:
        if rows:
            yield f"{self._share(rows):4.0%}{_time(sum(row.seconds for row in rows)):>10}        in {len(rows)} more"

    def _roofline(self, row: _Row) -> float:
        return row.segment._floor / self._seconds(row.segment)

    def _slowest(self) -> Iterator[str]:
        if self._kernels:
            yield f"Kernels: {self._share(self._kernels):.0%} of the time"
        for row in self._kernels[:MAX_KERNELS]:
            what = f"{', '.join(row.roles)} {row.segment.kind}, {self._roofline(row):.0%} of the roofline"
            yield f"{self._start(row)}{what}: {', '.join(row.segment._working_ops)}"
            yield from (f"{'':6}{text}" for text in (row.segment._shapes, row.line) if text)
        yield from self._rest(self._kernels[MAX_KERNELS:])

    def _left(self) -> Iterator[str]:
        if self._calls:
            yield f"Left to PyTorch: at least {self._share(self._calls):.0%} of the time"
        for row in self._calls[:MAX_CALLS]:
            yield from self._wrapped(f"{', '.join(row.segment.ops)}: {row.segment.reason}", self._start(row), 2)
            yield from [f"{'':6}{row.line}"] * bool(row.line)
        yield from self._rest(self._calls[MAX_CALLS:])

    def _memory(self) -> Iterator[str]:
        largest = max(self._passes, key=lambda own: own.plan.peak_bytes, default=None)
        if largest and largest.plan.peak_bytes >= NOTABLE_BYTES:
            yield f"Memory, in {largest.role}"
            yield from footprint(largest.plan._program, MAX_BUFFERS)

    def _broken(self) -> Iterator[str]:
        if self._breaks:
            yield f"Graph breaks: {len(self._breaks)}"
        for own in self._breaks[:MAX_BREAKS]:
            yield from [f"  {' '.join(own.line.split())}"] * bool(own.line)
            yield from self._wrapped(own.reason, "    ", 2)
        if more := self._breaks[MAX_BREAKS:]:
            yield f"  and {len(more)} more"

    def _changes(self) -> Iterator[str]:
        if advice := list(dict.fromkeys(self._advice()))[:MAX_ADVICE]:
            yield "What you could change"
            yield from (line for text in advice for line in self._wrapped(text, "  - ", 2))

    def _large_products(self) -> Iterator[Node]:
        """Those that hold much at a peak, and that only the graph itself sees."""
        for program in (own.plan._program for own in self._passes if own.plan.peak_bytes > NOTABLE_BYTES):
            memory, graph = program.memory, program.graph
            returned = {node.storage for node in graph.outputs[: graph.first_saved] if isinstance(node, Node)}
            for node, count, *_ in memory.alive(memory.held.index(memory.peak)):
                is_whole = node.op == "result" and node.args[0].product and node.origin.chunk is None
                if is_whole and count > max(NOTABLE_BYTES, memory.peak / 4) and node not in returned:
                    yield node

    def _advice(self) -> Iterator[str]:
        options = self._options
        for own in self._breaks[:1]:
            yield f"Nothing fuses across the break{_at(own.line)}. {own.hint or 'Move it out of the function.'}"
        for row in [row for row in self._calls if row.segment.kind == "fallback"][:1]:
            yield f"Nothing fuses across {row.segment.ops[0]}{_at(row.line)}. docs/ops.md lists the ops that do fuse."
        for node in list(self._large_products())[: options.memory_limit is None]:
            yield f"The result of {node.origin.op}{_at(node.origin.line)} is stored whole. Try a memory_limit."
        products = [(row, product) for row in self._calls if (product := row.product)]
        plain = [row for row, own in products if not own.factor_bytes and row.segment._step.roots[0].dtype == float32]
        if self._share(plain) >= NOTABLE_SHARE and plain[0].seconds > 2 * LAUNCH_SECONDS * plain[0].count:
            yield "Products in float32 use no tensor cores. Try bfloat16, or set_float32_matmul_precision('high')."
        starts = sum(row.count * max(row.segment.launches, 1) for row in (*self._kernels, *self._calls))
        if starts > 2 and self._total < starts * LAUNCH_SECONDS and not options.cudagraphs:
            yield f"The host may take longer to start {starts} kernels than they run. Try cudagraphs=True."
        notable = [row for row in self._kernels if self._share([row]) >= NOTABLE_SHARE]
        for row in (row for row in notable if "tfuse.cut forces it" in row.segment.reason):
            yield f"tfuse.cut{_at(row.line)} sends a value through memory. Try without it."
        for row in (row for row in notable if self._seconds(row.segment) > 2 * LAUNCH_SECONDS):
            if self._roofline(row) < 0.5:
                remedy = "a schedule of your own" if options.autotune else "autotune=True, or a schedule of your own"
                yield f"The kernel{_at(row.line)} reaches {self._roofline(row):.0%} of the roofline. Try {remedy}."
        if products and options.form == "library" and self._share(self._kernels) >= NOTABLE_SHARE:
            yield "With products='auto', a matrix product shares a kernel with the ops around it where that pays."


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _at(line: str) -> str:
    return f" at {line.split()[0]}" if line else ""
