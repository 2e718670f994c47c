"""Asks git about the commit that is measured."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Commit:
    sha: str
    date: str = ""
    subject: str = ""


def _git(*args: str) -> str:
    """Empty where there is no git, no repository or no such commit: GPU machines often get a bare copy."""
    try:
        return subprocess.run(["git", *args], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return ""


def look_up(revision: str) -> Commit | None:
    text = _git("show", "--no-patch", "--format=%H%n%cI%n%s", "--end-of-options", f"{revision}^{{commit}}")
    return Commit(*text.split("\n", 2)) if text else None


def compiler_is_edited() -> bool:
    return bool(_git("status", "--porcelain", "--", "tfuse"))
