"""Softmax, the norms and the sums across widths and row counts, to show cliffs between the workloads' shapes."""

from __future__ import annotations

from ..workload import Function, Workload
from . import functions as f
from .inputs import arguments, data, leaf

WIDTHS = (64, 127, 256, 768, 2049, 4096, 8191, 16384, 32768, 50257, 131072, 262144)
ROWS = (1, 8, 64, 512, 4096, 32768)
# The sweep of widths keeps the input at 128 MB, well above any L2 cache.
ELEMENTS = 2**26
WIDTH_OF_ROW_SWEEP = 4096

# Each curve's function, and how many vectors of a row's width follow the matrix.
_CURVES: dict[str, tuple[Function, int]] = {
    "softmax": (f.softmax, 0),
    "layer_norm": (f.layer_norm, 2),
    "layer_norm_train": (f.layer_norm, 2),
    "rms_norm": (f.rms_norm, 1),
    "sum_rows": (f.sum_rows, 0),
    "sum_columns": (f.sum_columns, 0),
}


def _point(curve: str, varied: str, rows: int, width: int) -> Workload:
    fn, vectors = _CURVES[curve]
    train, value = curve.endswith("_train"), width if varied == "width" else rows
    tensor = leaf if train else data
    inputs = arguments(tensor(rows, width), *[tensor(width)] * vectors)
    return Workload(f"{curve}.{varied}_{value}", fn, inputs, family="sweep", train=train, sweep=(curve, varied, value))


WORKLOADS = [
    *(_point(curve, "width", ELEMENTS // width, width) for curve in _CURVES for width in WIDTHS),
    *(_point(curve, "rows", rows, WIDTH_OF_ROW_SWEEP) for curve in _CURVES for rows in ROWS),
]
