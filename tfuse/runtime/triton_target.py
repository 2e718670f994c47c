"""What every kernel is compiled with. Exported files get a copy, and workers import it without torch."""

from __future__ import annotations

from typing import Any

# Of Triton's compiler. By default libdevice takes subnormal numbers for 0, which eager does not.
OPTIONS = {"debug": False, "sanitize_overflow": False, "enable_fp_fusion": True, "enable_reflect_ftz": False}


def compiles_for(least: int, _semantic: Any = None) -> bool:
    """In a kernel: whether its target is sm_`least` or later. Triton's own test asks the GPU that is present."""
    return _semantic is None or int(_semantic.builder.options.arch.removeprefix("sm")) >= least


compiles_for.__triton_builtin__ = True  # type: ignore[attr-defined]
