"""Asks git about the project in the working directory: its root, and the commit that is measured."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Commit:
    sha: str
    date: str = ""
    subject: str = ""


def _git(*args: str) -> str:
    """Empty where there is no git, no repository or no such commit: GPU machines often get a bare copy."""
    try:
        return subprocess.run(["git", *args], capture_output=True, text=True, check=True).stdout.strip()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return ""


def root() -> Path:
    """Of the repository, or outside one the working directory."""
    return Path(_git("rev-parse", "--show-toplevel")).resolve()


def is_own_checkout() -> bool:
    """Whether the project is the very tfuse that this package belongs to."""
    return root() == Path(__file__).resolve().parents[1]


def look_up(revision: str) -> Commit | None:
    text = _git("show", "--no-patch", "--format=%H%n%cI%n%s", "--end-of-options", f"{revision}^{{commit}}")
    return Commit(*text.split("\n", 2)) if text else None


def is_edited() -> bool:
    """Whether what is measured differs from HEAD: tfuse's compiler, or in another project any tracked Python file."""
    scope = ["--", ":/tfuse"] if is_own_checkout() else ["--untracked-files=no", "--", ":/*.py"]
    return bool(_git("status", "--porcelain", *scope))
