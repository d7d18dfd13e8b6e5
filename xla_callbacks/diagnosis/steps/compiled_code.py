"""What `torch.compile` did in one phase of a run, by function and by line, in bounded memory."""

import linecache
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from xla_callbacks.diagnosis.steps.compile_causes import START_UP_STEPS
from xla_callbacks.diagnosis.steps.guards import Guard, GuardKind, read_guard
from xla_callbacks.probes.stacks import Call, Stack
from xla_callbacks.schema.findings import Frame
from xla_callbacks.schema.records import CompilerNote, GraphBreak, Recompile, Step

_MOST_ENTRIES = 256
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)_at_\d+")  # the rest of a function, after a graph break


@dataclass
class FailedGuard:
    """One thing that changes, and so has one function compiled again."""

    guard: Guard  # the latest
    stack: Stack
    steps: int = 0
    last_step: int = 0


@dataclass
class RecompiledFunction:
    """A function that was compiled again after start-up."""

    definition: Call | None
    callers: Stack
    first_step: int
    count: int = 0
    guards: dict[tuple[GuardKind, str], FailedGuard] = field(default_factory=dict)
    limit_step: int | None = None  # from which it is no longer compiled

    @property
    def main_guard(self) -> FailedGuard:
        return max(reversed(self.guards.values()), key=lambda each: each.steps)


@dataclass
class BreakingLine:
    """A line that ends a graph."""

    stack: Stack
    reason: str
    first_step: int
    skips_function: bool


class CompiledCode:
    """Notes go in through `add`, each with the step in which it came."""

    def __init__(self) -> None:
        self.functions: dict[Frame | None, RecompiledFunction] = {}
        self.breaks: dict[tuple[str, int], BreakingLine] = {}
        self.steps = 0  # with a recompile
        self.seconds = 0.0
        self.last_step = 0

    def add(self, note: CompilerNote, step: Step) -> None:
        if isinstance(note, GraphBreak):
            self._add_break(note, step)
        elif note.reached_limit or step.steps_since_start > START_UP_STEPS:
            self._add_recompile(note, step)

    def _add_break(self, note: GraphBreak, step: Step) -> None:
        """Each caller of the function reports it too. The longest stack is kept, which may reach the user's code."""
        if note.stack and len(self.breaks) < _MOST_ENTRIES:
            stack, place = _stack(note.stack), (note.stack[-1].file, note.stack[-1].line)
            known = self.breaks.setdefault(place, BreakingLine(stack, note.reason, step.trainer_step, False))
            known.stack, known.skips_function = (
                max(known.stack, stack, key=len),
                known.skips_function or note.skips_function,
            )

    def _add_recompile(self, note: Recompile, step: Step) -> None:
        number = step.trainer_step
        self.steps, self.last_step = self.steps + (number != self.last_step), number
        self.seconds += note.seconds
        if note.function not in self.functions and len(self.functions) >= _MOST_ENTRIES:
            return
        definition = _stack([note.function])[0] if note.function else None
        function = self.functions.setdefault(
            note.function, RecompiledFunction(definition, _stack(note.callers), number)
        )
        function.count += not note.reached_limit
        function.limit_step = function.limit_step or (number if note.reached_limit else None)
        guard = read_guard(note.guard)
        key = guard.kind, guard.subject
        if key not in function.guards and len(function.guards) < _MOST_ENTRIES:
            stack = _stack([whole for line in guard.lines if (whole := _with_whole_path(line, note.function))])
            function.guards[key] = FailedGuard(guard, stack)
        if failed := function.guards.get(key):
            failed.guard, failed.steps, failed.last_step = guard, failed.steps + (number != failed.last_step), number


def _stack(frames: Sequence[Frame]) -> Stack:
    return tuple(Call("", _RESUMED.sub(r"\1", each.function), each.file, each.line) for each in reversed(frames))


def _with_whole_path(line: Frame, function: Frame | None) -> Frame | None:
    """A guard may name only the end of its file's path."""
    loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys))
    for files in ([function.file] if function else [], loaded):
        if file := next((each for each in files if isinstance(each, str) and each.endswith(line.file)), None):
            return Frame(file, line.line, line.function)
    return line if linecache.getline(line.file, line.line) else None  # as of a notebook's cell
