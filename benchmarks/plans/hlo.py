"""Reads the text of a compiled program, of any backend, and finds what it runs and how often."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEAD = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(,.*|)$")
_NAME = re.compile(r"%([\w.\-]+)")
_COLLECTIVE = re.compile(r"(all-(?:reduce|gather|to-all)|reduce-scatter|ragged-all-to-all|collective-\w+)(?:-start)?")


class Shape(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.sizes)}".replace(" ", "")


class Instruction(NamedTuple):
    """One line of a program. A tuple of results is flattened into `shapes`."""

    name: str
    code: str
    shapes: tuple[Shape, ...]
    operands: tuple["Instruction", ...]
    called: tuple["Computation", ...]
    attributes: str

    def __repr__(self) -> str:
        return f"{self.name} = {self.code}"

    @property
    def size(self) -> int:
        return self.shapes[0].size

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.shapes)

    @property
    def collective(self) -> str:
        """Its kind, if it starts an exchange between devices."""
        return match[1] if (match := _COLLECTIVE.fullmatch(self.code)) else ""

    @property
    def trips(self) -> int | None:
        """Those of a loop, unless they depend on data."""
        return int(known) if (known := self.find(r'"known_trip_count": ?\{"n": ?"(\d+)"')) else None

    def find(self, pattern: str) -> str:
        """The first group of a pattern among the attributes, or nothing."""
        return match[1] if (match := re.search(pattern, self.attributes)) else ""


class Computation(NamedTuple):
    instructions: tuple[Instruction, ...]
    root: Instruction


def _shapes(text: str) -> tuple[Shape, ...]:
    found = re.findall(r"(\w+)\[([\d,]*)\]", text)
    return tuple(Shape(dtype, tuple(map(int, re.findall(r"\d+", sizes)))) for dtype, sizes in found)


def parse(text: str) -> Computation:
    """The entry of a program. A loop calls its condition and then its body."""
    computations: dict[str, Computation] = {}
    instructions: dict[str, Instruction] = {}
    name = entry = root = ""
    for line in text.splitlines():
        if head := _HEAD.match(line):
            name, instructions = head[2], {}
            entry = name if head[1] else entry
        elif match := _INSTRUCTION.match(line):
            is_root, own, shapes, code, operands, attributes = match.groups()
            given = tuple(instructions[other] for other in _NAME.findall(operands))
            called = tuple(computations[other] for other in _NAME.findall(attributes) if other in computations)
            instructions[own] = Instruction(own, code, _shapes(shapes), given, called, attributes)
            root = own if is_root else root
        elif name and line == "}":
            computations[name] = Computation(tuple(instructions.values()), instructions[root])
    if not entry:
        raise ValueError("text must be that of a compiled program, and has no entry")
    return computations[entry]


def collectives(computation: Computation, depth: int = 0) -> Iterator[tuple[Instruction, int]]:
    """The collectives of every branch, each with the number of loops around it."""
    for instruction in computation.instructions:
        if instruction.collective:
            yield instruction, depth
        for called in instruction.called:
            yield from collectives(called, depth + (instruction.code == "while"))
