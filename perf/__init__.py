"""tfuse's benchmark suite, regression gate and dashboard. `tfuse-perf --help` lists the commands.

The folder `perf` is installed as `tfuse_perf`. It runs under either name, so its imports are relative.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import UsageError

if TYPE_CHECKING:
    from .measure.side_by_side import Comparison, compare

__all__ = ["Comparison", "UsageError", "compare"]

COMMAND = "python -m perf" if __name__ == "perf" else "tfuse-perf"


def __getattr__(name: str) -> Any:
    """These need torch, which most commands do without."""
    if name not in ("Comparison", "compare"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".measure.side_by_side", __name__), name)
