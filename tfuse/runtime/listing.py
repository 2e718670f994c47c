"""Runs generated source, which has no file."""

from __future__ import annotations

import hashlib
import linecache
import threading
import weakref
from collections import Counter
from typing import Any

_modules = Counter[str]()  # how many live with each text
_lock = threading.RLock()  # Any thread may collect one module while another makes its twin.


class _Listing:
    """Keeps a module's text in `linecache`, where Triton and tracebacks look for it, while the module lives."""

    def __init__(self, filename: str, source: str) -> None:
        with _lock:
            _modules[filename] += 1
            linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        weakref.finalize(self, _release, filename)


def _release(filename: str) -> None:
    with _lock:
        _modules[filename] -= 1
        if not _modules[filename]:
            del _modules[filename]
            linecache.cache.pop(filename, None)


def run(source: str, **names: Any) -> dict[str, Any]:
    filename = f"<tfuse {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    namespace = {"__name__": "tfuse_generated", "__listing__": _Listing(filename, source), **names}
    exec(compile(source, filename, "exec"), namespace)
    return namespace
