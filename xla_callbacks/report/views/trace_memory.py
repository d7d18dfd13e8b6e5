"""What fills memory in a trace's programs."""

from xla_callbacks.base.text import size
from xla_callbacks.report.blocks import Table
from xla_callbacks.report.views.trace_tables import place, table, text
from xla_callbacks.report.views.words import whole
from xla_callbacks.schema.trace import ProgramMemory, TraceAnalysis

MOST_PROGRAMS = 6
NOTICEABLE_PADDING = 0.01  # of a program's peak


def blocks(trace: TraceAnalysis) -> list[Table | None]:
    """The buffers are those of the largest program that ran. A trace also holds those that ran before it."""
    shown = [program for program in trace.programs if program.runs != 0] or trace.programs
    return [_programs(shown[:MOST_PROGRAMS]), _buffers(shown[0]), _padding(shown[0])] if shown else []


def _programs(programs: list[ProgramMemory]) -> Table | None:
    rows = (
        {
            "Program": text(program.name),
            "Runs": whole(program.runs),
            "Peak": size(program.peak_bytes),
            "Arguments": size(program.argument_bytes),
            "Temporaries": size(program.temporary_bytes),
            "Their padding": size(program.padding_bytes),
        }
        for program in programs
    )
    return table("Each program at its peak, as the compiler planned it", rows)


def _buffers(program: ProgramMemory) -> Table | None:
    rows = (
        {
            "Shape": text(buffer.shape),
            "Size": size(buffer.bytes),
            "Padding": size(buffer.padding_bytes),
            "Role": text(buffer.role),
            "Made by": text(buffer.name),
            "In PyTorch": text(buffer.meaning),
            "Line": place(buffer.site),
        }
        for buffer in program.largest_buffers
    )
    return table(f"Largest buffers at the peak of {program.name.partition('(')[0]}", rows)


def _padding(program: ProgramMemory) -> Table | None:
    rows = (
        {
            "Shape": text(padded.shape),
            "Lost": size(padded.bytes),
            "To avoid it": text(f"make dimension {padded.dimension} ({padded.size}) a multiple of {padded.multiple}"),
        }
        for padded in program.padded_shapes
        if padded.bytes >= NOTICEABLE_PADDING * program.peak_bytes
    )
    return table("Memory lost to tile padding", rows, "Dimensions count from 0. Rounding one up takes no more memory.")
