"""Reads the IR that the compiler prints once it has placed the buffers and synchronised the pipes."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

_OPERATION = re.compile(r"(?:(%[^=]+) = )?([\w.]+) ?(.*)")
_VALUE = re.compile(r"%[\w#-]+")


@dataclass(eq=False)
class Operation:
    name: str
    results: list[str]
    operands: list[str]  # every value that its text names, in order
    text: str  # what follows the name
    body: list["Operation"] = field(default_factory=list)  # of a loop

    def __str__(self):
        return f"{self.name} {self.text}"

    @property
    def result_type(self):
        return _last_type(self.text)


class Type(NamedTuple):
    shape: tuple[int | None, ...]  # None where it is only known at run time
    element: str


class Function(NamedTuple):
    parameters: dict[str, str]  # each with the text of its type and attributes
    body: list[Operation]


def parse_function(text):
    """`text` starts at the parenthesis after the function's name."""
    head, *lines = re.sub(r", #hivm\.address_space<\w+>", "", text).splitlines()
    parameters = re.findall(r"(%arg\d+): ([^%]*)", head.partition(") attributes")[0])
    return Function(dict(parameters), _parse_block(filter(None, map(str.strip, lines))))


def operations_in(block):
    for operation in block:
        yield operation
        yield from operations_in(operation.body)


@cache
def bracketed_lists(text):
    """The innermost lists in square brackets. An entry is an integer or a value's name."""
    lists = re.findall(r"\[([^][]*)\]", text.partition(" : ")[0])
    return [[entry if entry[0] == "%" else int(entry) for entry in re.findall(r"[^, ]+", each)] for each in lists]


def _parse_block(lines):
    block = []
    for line in lines:
        if line.startswith("}"):
            break
        results, name, text = _OPERATION.fullmatch(line).groups()
        body = _parse_block(lines) if line.endswith("{") else []
        block.append(Operation(name, _result_names(results or ""), _VALUE.findall(text), text, body))
    return block


def _result_names(text):
    if several := re.fullmatch(r"(%\w+):(\d+)", text):
        return [f"{several[1]}#{position}" for position in range(int(several[2]))]
    return _VALUE.findall(text)


@cache
def _last_type(text):
    last = re.split(r" : | to | into | -> |, (?=vector<)", text)[-1]
    sizes, element = re.match(r"(?:memref<|vector<)?((?:[\d?]+x)*)(\w+)", last).groups()
    return Type(tuple(None if size == "?" else int(size) for size in sizes.split("x")[:-1]), element)
