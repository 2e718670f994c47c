"""Reads the one kernel of a PTX module."""

import re
from typing import NamedTuple


class UnsupportedError(Exception):
    """The simulator lacks something that this kernel needs."""


class Instruction(NamedTuple):
    guard: str  # a predicate, perhaps after "!"
    name: str
    suffixes: tuple[str, ...]
    operands: tuple  # each is text, or a tuple of texts if it is in braces
    text: str

    @property
    def types(self):
        return [own for own in self.suffixes if re.fullmatch(r"pred|([bsuf]|bf|tf)\d+(x2)?|e\dm\d(x2)?", own)]

    def has(self, *suffixes):
        return next((own for own in suffixes if own in self.suffixes), None)


class Kernel(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, list[int]]  # Inline assembly repeats its labels.
    tables: dict[str, bytes]
    local_bytes: int


def _operands(text):
    found = re.findall(r"\{[^{}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+", text)
    return tuple(tuple(re.findall(r"[^,\s{}]+", own)) if own[0] == "{" else own for own in found)


def parsed(ptx):
    ptx = re.sub(r"//.*|\.(loc|file)\s.*", "", ptx.partition(".section")[0])
    if re.search(r"^\.func", ptx, re.MULTILINE):
        raise UnsupportedError("a function")
    head, body = re.search(r"\.entry[^(]*\((.*?)\)[^{]*\{(.*)\}", ptx, re.DOTALL).groups()
    tables = {
        name: bytes(map(int, numbers.split(","))).ljust(int(size), b"\0")
        for name, size, numbers in re.findall(r"\.b8 ([\w$]+)\[(\d+)\] = \{(.*?)\}", ptx)
    }
    instructions, labels = [], {}
    for statement in body.split(";")[:-1]:
        lead, guard, opcode, rest = re.match(
            r"((?:[\s{}]|[\w$]+:(?!:))*)(?:@(\S+)\s+)?([\w.:]*)(.*)", statement, re.DOTALL
        ).groups()
        for label in re.findall(r"([\w$]+):", lead):
            labels.setdefault(label, []).append(len(instructions))
        if opcode and opcode[0] != ".":
            name, *suffixes = opcode.split(".")
            instructions.append(Instruction(guard or "", name, tuple(suffixes), _operands(rest), opcode + rest))
    local = re.search(r"__local_depot\d+\[(\d+)\]", body)
    return Kernel(re.findall(r"\w+_param_\d+", head), instructions, labels, tables, int(local[1]) if local else 0)
