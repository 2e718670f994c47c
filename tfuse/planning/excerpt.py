"""Copies, from modules of the runtime, only what an exported file uses."""

from __future__ import annotations

import ast
import inspect
import itertools
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from types import ModuleType
from typing import NamedTuple


class _Statement(NamedTuple):
    name: str  # that it binds or fills
    text: str  # with the comments above it
    reads: frozenset[str]
    key: str = ""  # if it is `name["key"] = ...`
    package: str = ""  # if it is an import


class Excerpt:
    """The statements that `code` needs, directly or not. The first module that has a name gives it.

    An entry of a table, as in `TABLE["tl.dot"] = ...`, is left out unless the `kernels` have its key.
    """

    def __init__(self, modules: Sequence[ModuleType | str], code: str, kernels: str) -> None:
        known: list[_Statement] = []
        for module in modules:
            taken = {own.name for own in known}
            known += [own for own in _statements(module) if own.name not in taken and own.key in kernels]
        needed = set(_reads(ast.parse(code)))
        while more := {name for own in known if own.name in needed for name in own.reads} - needed:
            needed |= more
        chosen = [own for own in known if own.name in needed]
        imports = sorted((own for own in chosen if own.package), key=lambda own: (own.text[0] == "f", own.text))
        standard = "".join(own.text for own in imports if own.package in sys.stdlib_module_names)
        other = "".join(own.text for own in imports if own.package not in sys.stdlib_module_names)
        self.imports = f"{standard}\n{other}".lstrip()
        texts = [own.text for own in chosen if not own.package]
        is_block = [text.startswith(("def ", "class ", "@")) for text in texts]
        gaps = ["\n\n" * (a or b) for a, b in itertools.pairwise(is_block)]
        self.source = "".join(text + gap for text, gap in zip(texts, [*gaps, ""], strict=True))


@cache
def _statements(module: ModuleType | str) -> list[_Statement]:
    source = module if isinstance(module, str) else inspect.getsource(module)
    lines, end = source.splitlines(keepends=True), 0
    found: list[_Statement] = []
    for node in ast.parse(source).body:
        text, end = "".join(lines[end : node.end_lineno]).lstrip("\n"), node.end_lineno or 0
        if isinstance(node, ast.Import | ast.ImportFrom):
            found += _imports(node)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.append(_Statement(node.name, text, _reads(node)))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            key = ast.literal_eval(target.slice) if isinstance(target, ast.Subscript) else ""
            (name,) = _reads(target)
            found.append(_Statement(name, text, _reads(node), key))
    return found


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[_Statement]:
    """One for each name. Those of tfuse are left to the module that defines them."""
    for alias in node.names:
        module = getattr(node, "module", None)
        if (package := (module or alias.name).partition(".")[0]) not in ("tfuse", "__future__"):
            text = f"from {module} " * bool(module) + f"import {ast.unparse(alias)}\n"
            yield _Statement(alias.asname or alias.name, text, frozenset(), package=package)


def _reads(tree: ast.AST) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
