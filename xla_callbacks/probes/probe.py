"""Watches a few steps closely, and notes which lines read the device, wait for it, leave it, or change the graph."""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from time import perf_counter
from types import FrameType

from xla_callbacks.base.faults import Faults
from xla_callbacks.probes import source, stacks
from xla_callbacks.probes.graphs import StepGraphs
from xla_callbacks.probes.lines import LineWatcher
from xla_callbacks.probes.observations import Moment, Observation, Observations, note
from xla_callbacks.runtime.protocol import Landmark, Runtime
from xla_callbacks.schema.records import Counters

PART = "the search for source lines"
_MAX_STACKS = 100_000  # of one step
_MAX_GRAPHS = 8


class Probe:
    """It reads the runtime's counters after every line, and with `compare_graphs` the graph before each launch."""

    def __init__(
        self,
        runtime: Runtime,
        faults: Faults,
        observations: Observations,
        *,
        compare_graphs: bool,
        backward_ops: Iterable[str] = (),
    ) -> None:
        self._runtime, self._faults, self._seen, self._compare_graphs = runtime, faults, observations, compare_graphs
        self._landmarks = runtime.landmarks()
        self._backward_ops = tuple(backward_ops)
        self._watcher = LineWatcher(self, functools.partial(faults.failed, PART))
        self._stacks: dict[stacks.Stack, stacks.Stack] = {}  # a model's layers repeat the same few
        self._cutting_lines: set[tuple[str, int]] = set()  # whose reads launch a graph
        self._forget_source_lines: Callable[[], None] | None = None
        self.steps = self.steps_with_a_sign = 0
        self.seconds = 0.0  # of our own work
        self._begin_step()

    def resume(self) -> bool:
        """Begin to watch, or go on. Returns False if that cannot be done."""
        runtime = self._runtime
        self._counters, self._copies, self._since = runtime.counters(), runtime.copies(), perf_counter()
        self._host_ops, self._reads = runtime.host_ops(), runtime.read_totals()
        self._forward_calls = {op: runtime.forward_calls(op) for op in self._backward_ops}
        if self._compare_graphs and self._forget_source_lines is None:
            self._forget_source_lines = runtime.note_source_lines()
        return self._watcher.is_on or (PART not in self._faults and self._watcher.start())

    def pause(self) -> None:
        self._watcher.stop()
        forget, self._forget_source_lines = self._forget_source_lines, None
        if forget is not None:
            forget()

    def stop(self) -> None:
        self.pause()
        self._seen.graphs.trim()

    def end_step(self, batch: Hashable) -> None:
        """`batch` tells which steps should have the same graph."""
        began, counters = perf_counter(), Counters.of(self._runtime.counters())
        launches = _launches(counters) - _launches(self._at_start)
        for read, then in self._step_reads:
            if read.moment is Moment.MID_STEP and self._at_start.barriers < then.barriers == counters.barriers:
                read.moment, read.cut_seconds = Moment.AFTER_BARRIER, 0.0
            elif read.moment is Moment.MID_STEP and launches == 1 and then.tensors == counters.tensors:
                read.moment, read.cut_seconds = Moment.ONLY_LAUNCH, 0.0
            note(self._seen.reads, read)
        if self._compare_graphs:
            if counters.barriers == self._at_start.barriers:
                self._keep_graph(None)
            self._step.batch = batch
            self._step.compiled = self._new_graphs() > self._graphs_at_start
            self._seen.graphs.add(self._step)
        self.steps += 1
        self._seen.steps += self._has_sign
        self.steps_with_a_sign += self._has_sign
        self._begin_step()
        self.seconds += perf_counter() - began

    def _begin_step(self) -> None:
        self._at_start, self._graphs_at_start = Counters.of(self._runtime.counters()), self._new_graphs()
        self._step = StepGraphs()
        self._step_reads: list[tuple[Observation, Counters]] = []  # with the counters just after each
        self._forward_stacks: dict[str, Counter[stacks.Stack]] = defaultdict(Counter)
        self._stacks_at_last_graph = -1
        self._has_sign = False

    def _new_graphs(self) -> int:
        runtime = self._runtime
        return Counters.of(runtime.counters()).compiles + runtime.cache_loads() + runtime.read_totals().gathers

    # What the line watcher calls

    def line_ran(self, frame: FrameType | None, line: int) -> None:
        now, counters, copies = perf_counter(), self._runtime.counters(), self._runtime.copies()
        if counters != self._counters or copies != self._copies:
            before, after = Counters.of(self._counters), Counters.of(counters)
            may_have_read = after.host_calls != before.host_calls or copies != self._copies
            self._counters, self._copies = counters, copies
            made_tensors = after.tensors != before.tensors and (self._compare_graphs or bool(self._backward_ops))
            stack = self._stack(frame, line) if may_have_read or made_tensors else ()
            if may_have_read:
                seconds = 0.0 if after.compiles != before.compiles else now - self._since
                self._look_at_reads(stack, before, after, seconds)
            if made_tensors and stack:
                self._look_at_ops(stack)
        self._since = perf_counter()
        self.seconds += self._since - now

    def line_begins(self, frame: FrameType) -> None:
        if self._cutting_lines and (where := (frame.f_code.co_filename, frame.f_lineno)) in self._cutting_lines:
            self._keep_graph(where)

    def function_begins(self, frame: FrameType) -> None:
        landmark = self._landmarks.get(frame.f_code)
        if landmark is Landmark.WAIT or (landmark is Landmark.BARRIER and frame.f_locals.get("wait")):
            self._has_sign = True
            note(self._seen.waits, Observation(self._stack(frame, frame.f_lineno)))
        if landmark is None or not self._compare_graphs:
            return
        if landmark is Landmark.MODULE_CALL:
            if id(layer := frame.f_locals["self"]) not in self._step.layers:
                self._step.layers[id(layer)] = weakref.ref(layer), self._stack(frame, frame.f_lineno)
        elif landmark in (Landmark.BARRIER, Landmark.BACKWARD):  # before backward, every node has its line
            self._keep_graph(landmark)

    def _look_at_reads(self, stack: stacks.Stack, before: Counters, after: Counters, seconds: float) -> None:
        runtime = self._runtime
        earlier, self._reads = self._reads, runtime.read_totals()
        ops = self._new_host_ops() if after.host_calls != before.host_calls else {}
        reads = self._reads.reads - earlier.reads
        if not stack or not (ops or reads > 0):
            return
        self._has_sign = True
        for op, calls in ops.items():  # their transfers are theirs, and no reads
            # The backward pass only does what a line of the forward pass has asked for.
            lines = self._forward_stacks.pop(op, None) or Counter({stack: calls})
            for line, count in lines.items():
                note(self._seen.host_ops, Observation(line, count, seconds / len(ops) / len(lines), op))
        if ops:
            return
        read = Observation(stack, reads, seconds, moment=Moment.AFTER_BARRIER, bytes=self._reads.bytes - earlier.bytes)
        read.compiles = max(0, after.compiles - before.compiles + self._reads.gathers - earlier.gathers)
        if after.host_calls != before.host_calls and not stacks.library_function(stack):
            read.reading = source.reading_at(stacks.split(stack)[1] or stack[0])
        if any(call.function in self._barrier_callbacks for call in stack):
            read.moment = Moment.CLOSURE
        elif (after.cached_launches, after.compiles) != (before.cached_launches, before.compiles):
            read.moment, read.cut_seconds = Moment.MID_STEP, runtime.last_execution_seconds()
            if read.compiles and self._compare_graphs:
                self._cutting_lines.add((stack[0].file, stack[0].line))
        self._step_reads.append((read, after))

    @functools.cached_property
    def _barrier_callbacks(self) -> set[str]:
        return {code.co_name for code, landmark in self._landmarks.items() if landmark is Landmark.BARRIER_CALLBACKS}

    def _look_at_ops(self, stack: stacks.Stack) -> None:
        if self._compare_graphs and len(self._step.stacks) < _MAX_STACKS:
            self._step.stacks.append(stack)
        for op, before in self._forward_calls.items():
            self._forward_calls[op] = calls = self._runtime.forward_calls(op)
            if calls > before:
                self._forward_stacks[op][stack] += calls - before

    def _new_host_ops(self) -> dict[str, int]:
        before, self._host_ops = self._host_ops, self._runtime.host_ops()
        return {op: calls - before.get(op, 0) for op, calls in self._host_ops.items() if calls > before.get(op, 0)}

    def _keep_graph(self, where: Hashable) -> None:
        step = self._step
        if len(step.stacks) != self._stacks_at_last_graph and len(step.graphs) < _MAX_GRAPHS:
            began, self._stacks_at_last_graph = perf_counter(), len(step.stacks)
            nth = sum(isinstance(key, tuple) and key[0] == where for key in step.graphs)
            step.graphs[where, nth] = self._runtime.pending_graph()
            self._since = perf_counter()
            self.seconds += self._since - began

    def _stack(self, frame: FrameType | None, line: int) -> stacks.Stack:
        stack = stacks.capture(frame, line)
        return self._stacks.setdefault(stack, stack)


def _launches(counters: Counters) -> int:
    return counters.cached_launches + counters.compiles
