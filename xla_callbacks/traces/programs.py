"""The compiled programs (HLO) that a trace holds, decoded only as far as they are asked about."""

import re
from collections.abc import Iterator
from functools import cached_property

from google.protobuf.message import DecodeError

from xla_callbacks.schema.findings import Frame
from xla_callbacks.traces.readers.hlo_schema import ELEMENT_TYPES, HLO, TUPLE, HloMessage
from xla_callbacks.traces.readers.xplane_events import text

MOST_FRAMES = 200
MOST_PARTS = 8  # of a tuple, in its text

_ID = re.compile(r"\((-?\d{1,20})\)$")


def without_id(program: str) -> str:
    """'train_step' for 'train_step(1234)'."""
    return _ID.sub("", program)


class Program:
    """One compiled program. A part that cannot be decoded is empty."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self._data = data

    @cached_property
    def module(self) -> HloMessage:
        return _decoded("Module", _decoded("Program", self._data).module)

    def assignment(self) -> HloMessage:
        """Where the compiler put each buffer."""
        return _decoded("Assignment", _decoded("Program", self._data).assignment)

    @cached_property
    def instructions(self) -> dict[str, HloMessage]:
        """By name, those that run as ops of their own and not inside a fusion."""
        unfused = (computation for computation in self.module.computations if not computation.is_fusion)
        return {one.name: one for computation in unfused for one in computation.instructions}

    @cached_property
    def _computations(self) -> dict[int, HloMessage]:
        return {computation.id: computation for computation in self.module.computations}

    def called_by(self, instruction: HloMessage) -> Iterator[HloMessage]:
        """The instructions of a fusion's body, or of a reduction's function."""
        for called in instruction.called_ids:
            if called in self._computations:
                yield from self._computations[called].instructions

    def path(self, op: str) -> str:
        """The scopes and the framework's op that an op came from, such as 'encoder/aten__mm', or nothing."""
        return text(self.instructions[op].metadata.op_name) if op in self.instructions else ""

    def stack(self, instruction: HloMessage) -> list[Frame]:
        """The Python frames that made an instruction, innermost first."""
        table, metadata, frames = self.module.frames, instruction.metadata, list[Frame]()
        frame_id = metadata.frame_id
        try:
            while frame_id > 0 and len(frames) < MOST_FRAMES:
                frame = table.frames[frame_id - 1]
                at = table.locations[frame.location_id - 1]
                frames.append(
                    Frame(text(table.files[at.file_id - 1]), at.line, text(table.functions[at.function_id - 1]))
                )
                frame_id = frame.parent_id
        except IndexError:
            frames = []
        if not frames and metadata.source_file:
            return [Frame(text(metadata.source_file), metadata.source_line, "")]
        return frames


class Programs:
    """The programs of one file."""

    def __init__(self, stored: dict[str, bytes]) -> None:
        self.all = [Program(name, data) for name, data in stored.items()]
        self._by_name = {program.name: program for program in self.all}
        short = [without_id(name) for name in stored]
        if len(set(short)) == len(short):  # some ops name their program without its id
            self._by_name |= dict(zip(short, self.all, strict=True))

    def named(self, name: str | None) -> Program | None:
        return self._by_name.get(name or "")


def shape_text(shape: HloMessage) -> str:
    """Such as 'f32[8,128]'."""
    if shape.type == TUPLE:
        parts = [shape_text(part) for part in shape.parts[:MOST_PARTS]]
        return f"({', '.join(parts)}{', ...' if len(shape.parts) > MOST_PARTS else ''})"
    name = ELEMENT_TYPES[shape.type][0] if shape.type in ELEMENT_TYPES else f"type{shape.type}"
    return f"{name}[{','.join(map(str, shape.dimensions))}]"


def _decoded(message: str, data: bytes) -> HloMessage:
    try:
        return HLO[message].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return HLO[message]()
