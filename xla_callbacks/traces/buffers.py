"""What fills a device's memory at a program's peak, from the compiler's own plan of its buffers."""

import contextlib
import heapq
import math
from collections import Counter
from typing import NamedTuple

from xla_callbacks.schema.trace import BufferRole, PeakBuffer, ProgramMemory, TilePadding
from xla_callbacks.traces.figures import clipped
from xla_callbacks.traces.op_sources import users_line
from xla_callbacks.traces.op_words import meaning_of
from xla_callbacks.traces.programs import Program, shape_text, without_id
from xla_callbacks.traces.readers import hlo_schema as hlo
from xla_callbacks.traces.readers.hlo_schema import HloMessage, UnknownHlo

PROGRAMS = 12
BUFFERS = 8
PADDED_SHAPES = 3


class _LiveBuffer(NamedTuple):
    size: int
    padding: int
    role: BufferRole
    instruction: HloMessage
    shape: HloMessage


def _planned_bytes(program: Program) -> int:
    """All that a program allocates: a little more than its peak, and much quicker to find."""
    return sum(one.size for one in program.assignment().allocations if one.space == hlo.MAIN_MEMORY)


def _program_memory(program: Program, runs: int | None) -> ProgramMemory:
    """Raises `UnknownHlo`."""
    assignment = program.assignment()
    if not assignment.allocations or not program.instructions:
        raise UnknownHlo
    buffers = {buffer.id: buffer for buffer in assignment.buffers}
    by_id = {instruction.id: instruction for instruction in program.instructions.values()}

    def live(buffer: HloMessage, role: BufferRole) -> _LiveBuffer:
        at = buffer.defined_at
        instruction = program.instructions[at.instruction_name] if at.instruction_name else by_id[at.instruction_id]
        shape = instruction.shape
        for index in at.shape_index:
            shape = shape.parts[index]
        return _LiveBuffer(buffer.size, _padding(buffer.size, shape), role, instruction, shape)

    # Arguments, outputs and constants are there throughout. The rest comes and goes in a heap.
    lasting = [(one, _role(one)) for one in assignment.allocations if one.space == hlo.MAIN_MEMORY]
    lasting = [(one, role) for one, role in lasting if role is not BufferRole.TEMPORARY]
    try:
        held = [
            live(max((buffers[part.buffer_id] for part in one.assigned), key=lambda buffer: buffer.size), role)
            for one, role in lasting
            if one.assigned
        ]
        heap_bytes, at_peak = _fullest_heap(assignment, buffers)
        temporary = [live(buffers[key], BufferRole.TEMPORARY) for key in at_peak]
    except (KeyError, IndexError):
        raise UnknownHlo from None
    largest = heapq.nlargest(BUFFERS, [*temporary, *held], key=lambda buffer: buffer.size)
    return ProgramMemory(
        name=clipped(program.name, 60),
        runs=runs,
        peak_bytes=heap_bytes + sum(buffer.size for buffer in held),
        argument_bytes=sum(buffer.size for buffer in held if buffer.role is BufferRole.ARGUMENT),
        temporary_bytes=heap_bytes,
        padding_bytes=sum(buffer.padding for buffer in temporary),
        argument_padding_bytes=sum(buffer.padding for buffer in held),
        largest_buffers=[_described(program, buffer) for buffer in largest],
        padded_shapes=_padded_shapes([*temporary, *held]),
    )


def _role(allocation: HloMessage) -> BufferRole:
    if allocation.is_argument:
        return BufferRole.ARGUMENT
    if allocation.is_output:
        return BufferRole.OUTPUT
    return BufferRole.CONSTANT if allocation.is_constant or allocation.is_thread_local else BufferRole.TEMPORARY


def _fullest_heap(assignment: HloMessage, buffers: dict[int, HloMessage]) -> tuple[int, list[int]]:
    """Each memory space has its own heap."""
    heaps = [heap.events for heap in assignment.heaps if heap.events]
    peaks = (_peak(events, buffers) for events in heaps if buffers[events[0].buffer_id].space == hlo.MAIN_MEMORY)
    return max(peaks, default=(0, []))


def _peak(events: list[HloMessage], buffers: dict[int, HloMessage]) -> tuple[int, list[int]]:
    """Replay a heap. Gives its greatest size, and the buffers that are in it then."""
    owner: dict[int, int] = {}  # several buffers may share the memory of one
    users: Counter[int] = Counter()
    changes: list[tuple[int, int | None]] = []  # whose memory, and the buffer that now fills it
    size = peak = changes_until_peak = 0
    for event in events:
        key, kind = event.buffer_id, event.kind
        if kind == hlo.FREE:
            users[owner[key]] -= 1
            if not users[owner[key]]:
                size -= buffers[owner[key]].size
                changes.append((owner[key], None))
        elif kind in (hlo.ALLOCATE, hlo.SHARE):
            owner[key] = key if kind == hlo.ALLOCATE else owner.get(event.shared_id, event.shared_id)
            users[owner[key]] += 1
            if users[owner[key]] == 1:
                size += buffers[owner[key]].size
                changes.append((owner[key], key))
                if size > peak:
                    peak, changes_until_peak = size, len(changes)
        else:
            raise UnknownHlo
    return peak, [key for key in dict(changes[:changes_until_peak]).values() if key is not None]


def _padding(size: int, shape: HloMessage) -> int:
    if shape.type not in hlo.ELEMENT_TYPES:
        return 0
    return min(max(size - hlo.ELEMENT_TYPES[shape.type][1] * math.prod(shape.dimensions), 0), size)


def _described(program: Program, buffer: _LiveBuffer) -> PeakBuffer:
    return PeakBuffer(
        name=clipped(buffer.instruction.name),
        shape=clipped(shape_text(buffer.shape)),
        bytes=buffer.size,
        padding_bytes=buffer.padding,
        role=buffer.role,
        meaning=meaning_of(program, buffer.instruction),
        site=users_line(program.stack(buffer.instruction)),
    )


def _padded_shapes(buffers: list[_LiveBuffer]) -> list[TilePadding]:
    """The shapes that lose most to padding, with the buffers of one shape counted together."""
    found: dict[tuple[str, int], TilePadding] = {}
    for buffer in buffers:
        if buffer.padding and (worst := _worst_dimension(buffer.shape)):
            shape, (dimension, size, multiple) = clipped(shape_text(buffer.shape)), worst
            entry = TilePadding(shape=shape, dimension=dimension, size=size, multiple=multiple, bytes=0)
            found.setdefault((shape, dimension), entry).bytes += buffer.padding
    return heapq.nlargest(PADDED_SHAPES, found.values(), key=lambda entry: entry.bytes)


def _worst_dimension(shape: HloMessage) -> tuple[int, int, int] | None:
    """The dimension that its tile stretches most: its index, its size, and the tile's size along it.

    A tile covers the dimensions that lie closest together in memory, which need not be the shape's last.
    """
    tile = shape.layout.tiles[0].dimensions if shape.layout.tiles else []
    sides = zip(shape.layout.minor_to_major, reversed(tile), strict=False)
    tiled = [(index, shape.dimensions[index], side) for index, side in sides if 0 <= index < len(shape.dimensions)]
    ragged = [(index, size, side) for index, size, side in tiled if size > 0 and side > 0 and size % side]
    return max(ragged, key=lambda one: -one[1] % one[2] / one[1], default=None)


def largest_programs(programs: list[Program], runs: Counter[str] | None) -> tuple[list[ProgramMemory], int]:
    """The memory of the largest programs, with those that ran preferred, and how many could not be read."""
    counts = {one.name: None if runs is None else runs[one.name] or runs[without_id(one.name)] for one in programs}
    if len(programs) > PROGRAMS:
        programs = heapq.nlargest(PROGRAMS, programs, key=lambda one: (bool(counts[one.name]), _planned_bytes(one)))
    found = []
    for program in programs:
        with contextlib.suppress(UnknownHlo):
            found.append(_program_memory(program, counts[program.name]))
    return sorted(found, key=lambda memory: -memory.peak_bytes), len(programs) - len(found)
