"""The cache on disk. It is disposable: an entry that is missing, damaged or cannot be written costs only time."""

import hashlib
import logging
import os
import pickle
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32


def directory() -> Path:
    return Path(os.environ.get("TFUSE_CACHE_DIR") or Path.home() / ".cache" / "tfuse")


def folder(name: str) -> Path:
    """A folder of the cache that only its user can enter, since entries hold code. Raises `OSError`."""
    path = directory() / name
    directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


@cache
def _build() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{digest} {torch.__version__} {triton.__version__}"


def key(*parts: object) -> str:
    """A name for what the parts' reprs, tfuse's own source and the versions of torch and Triton determine."""
    return hashlib.sha256(repr((_build(), parts)).encode()).hexdigest()[:40]


def read(kind: str, name: str) -> Any:
    """None unless the entry is there and whole."""
    try:
        content = (folder(kind) / name).read_bytes()
    except OSError:
        return None
    digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return pickle.loads(payload) if hashlib.sha256(payload).digest() == digest else None


def write(kind: str, name: str, value: object) -> None:
    """Other processes see the old entry or the new one, and never a part."""
    payload = pickle.dumps(value)
    try:
        with tempfile.TemporaryDirectory(dir=folder(kind)) as scratch:
            (Path(scratch) / name).write_bytes(hashlib.sha256(payload).digest() + payload)
            (Path(scratch) / name).replace(folder(kind) / name)
    except OSError as error:
        log.warning("cannot write to the cache: %s", error)
