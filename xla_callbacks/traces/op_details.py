"""What takes some work to find out about an op, and so is only found for those that are shown."""

import re
from functools import lru_cache
from typing import NamedTuple

from xla_callbacks.schema.findings import Site
from xla_callbacks.traces.devices import instruction_name
from xla_callbacks.traces.figures import clipped
from xla_callbacks.traces.op_costs import shapes_in
from xla_callbacks.traces.op_kinds import OpKind
from xla_callbacks.traces.op_sources import recorded_stack, users_line
from xla_callbacks.traces.op_words import meaning_from_text, meaning_of
from xla_callbacks.traces.programs import Program, shape_text
from xla_callbacks.traces.table import Label

_OPCODE = re.compile(r" [a-z][a-z-]*\(")


class OpDetails(NamedTuple):
    meaning: str | None = None
    shape: str | None = None
    site: Site | None = None


NO_DETAILS = OpDetails()


def details_of(label: Label, kind: OpKind, program: Program | None) -> OpDetails:
    """From the op's program if the trace holds it, and else from the op's own events."""
    stack, meaning = recorded_stack(label), meaning_from_text(label.hlo_text, kind.category, kind.framework_op)
    results = shapes_in(_OPCODE.split(label.hlo_text[:20_000], maxsplit=1)[0])
    shape = f"({', '.join(results)})" if len(results) > 1 else "".join(results)
    if program and (instruction := program.instructions.get(instruction_name(label))) is not None:
        stack = stack or program.stack(instruction)
        meaning, shape = meaning_of(program, instruction) or meaning, shape_text(instruction.shape)
    return OpDetails(meaning, clipped(shape) or None, users_line(stack))


def program_label(label: Label, program: str | None) -> str | None:
    """An op's program as reports name it. On a CPU or GPU, those of one name count as one."""
    return _short(label.stats.get("hlo_module") or program)


@lru_cache(maxsize=256)
def _short(name: str | None) -> str | None:
    return clipped(name, 60) if name else None
