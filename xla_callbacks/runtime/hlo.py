"""Reads the text of an HLO module."""

import re

from xla_callbacks.runtime.protocol import Instruction

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+\.(\d+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)(?:, metadata=\{(.*)\}.*)?$", re.M)
_OPERAND = re.compile(r"%\S+?\.(\d+)(?=[,)])")
_LAYOUT = re.compile(r"(?<=])\{[^}]*}")
_CALLED = re.compile(r", \w+=\{?%[^,]+")  # such as `to_apply`: the name of a computation holds a number that moves
_METADATA = re.compile(r'(op_type|source_file|source_line)="?((?<=")[^"]*|\d+)')


def instructions(text: str) -> list[Instruction]:
    """Those of the entry computation, in the order in which they were made."""
    found = sorted(_INSTRUCTION.findall(text.rpartition("\nENTRY ")[2]), key=lambda match: int(match[0]))
    places = {match[0]: place for place, match in enumerate(found)}
    graph = []
    for _, shape, opcode, rest, metadata in found:
        inside, _, attributes = rest.partition("), ") if "), " in rest else (rest[:-1], "", "")
        operands = tuple(places[number] for number in _OPERAND.findall(f"{inside})") if number in places)
        constants = inside if opcode == "constant" else _CALLED.sub("", f", {attributes}")[2:]
        facts = dict(_METADATA.findall(metadata))
        op, file = facts.get("op_type", opcode).rpartition("__")[2], facts.get("source_file", "")
        line = int(facts.get("source_line", 0))
        graph.append(Instruction(opcode, _LAYOUT.sub("", shape), operands, constants, op, file, line))
    return graph
