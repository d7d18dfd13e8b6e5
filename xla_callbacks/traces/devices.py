"""Finding the devices of a trace and the ops that they ran."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from xla_callbacks.schema.trace import OpClass
from xla_callbacks.traces.figures import clipped
from xla_callbacks.traces.intervals import NEVER, Intervals, by_track, outermost, self_times
from xla_callbacks.traces.landmarks import Landmarks
from xla_callbacks.traces.op_kinds import CLASSES, OpKind, describe
from xla_callbacks.traces.table import Floats, Ints, Mask, Trace, as_number, look_up

KindOf = Callable[[int], OpKind]  # from the index of a label

CPU = "/device:CPU:0"
_DEVICE = re.compile(r"(/device:([A-Z]+):(\d{1,9}))(?: \(pid \d+\))?$")


@dataclass
class Ops:
    """Runs of ops: one entry for each event."""

    rows: Ints
    start: Floats
    end: Floats
    finish: Floats  # later than `end` if the work went on after the event
    kind: Ints  # an index into `kinds`
    kinds: list[OpKind]
    examples: Ints  # a row of each kind

    @classmethod
    def at(cls, trace: Trace, rows: Ints, kind_of: KindOf) -> "Ops":
        label = trace.label[rows]
        example = np.full(len(trace.labels), -1)
        example[label] = rows
        used = np.flatnonzero(example >= 0)
        kind = (np.cumsum(example >= 0, dtype=np.int32) - 1)[label]
        kinds = [kind_of(index) for index in used.tolist()]
        end = trace.end[rows]
        return cls(rows, trace.start[rows], end, end, kind, kinds, example[used])

    def total(self, values: Floats | None = None) -> Floats:
        """The sum of `values` for each kind; without them, the count."""
        return np.bincount(self.kind, values, len(self.kinds)).astype(float)

    def during(self, wanted: list[bool]) -> Intervals:
        """When ops of the wanted kinds ran."""
        if not any(wanted):
            return NEVER
        chosen = np.flatnonzero(np.array(wanted)[self.kind])
        return Intervals.covering(self.start[chosen], self.finish[chosen])


@dataclass
class Device:
    """One device of a trace, and the ops that it ran."""

    name: str
    kind: str
    ops: Ops
    self_time: Floats  # of each op
    background: Ops  # copies and collectives that run beside the ops
    modules: Ints  # the events that span whole programs, in order of time
    executions: Floats  # when each run of a program began
    peak_flops_per_second: float | None

    @property
    def is_cpu(self) -> bool:
        return self.name == CPU

    @cached_property
    def working(self) -> Intervals:
        return Intervals.covering(self.ops.start, self.ops.finish)

    @cached_property
    def by_class(self) -> dict[OpClass, Intervals]:
        kinds = self.ops.kinds
        return {name: self.ops.during([k.op_class == name and not k.is_container for k in kinds]) for name in CLASSES}

    @cached_property
    def kind_time(self) -> Floats:
        return self.ops.total(self.self_time)


def find_devices(trace: Trace, landmarks: Landmarks) -> list[Device]:
    lines: dict[str, dict[str, list[Ints]]] = defaultdict(lambda: defaultdict(list))
    for rows in by_track(trace, np.flatnonzero(~landmarks.host_tracks[trace.track])):
        if len(rows):
            process, name = trace.tracks[trace.track[rows[0]]]
            lines[process]["Stream" if name.startswith("Stream") else name].append(rows)
    matches = [match for match in map(_DEVICE.search, lines) if match]
    matches.sort(key=lambda match: (match[2], int(match[3])))
    on_gpu = any(match[2] == "GPU" for match in matches)
    kind_of = cache(lambda label: describe(trace.labels[label], on_gpu=on_gpu))
    devices = [_accelerator(trace, match, lines[match.string], kind_of) for match in matches]
    return [device for device in devices if len(device.ops.rows)] or _cpu(trace, landmarks, kind_of)


def _accelerator(trace: Trace, match: re.Match[str], lines: dict[str, list[Ints]], kind_of: KindOf) -> Device:
    # Where there are streams, a line of XLA ops is derived from them and would count the same work again.
    threads = lines["Stream"] or lines["XLA Ops"]
    modules = trace.in_time_order(_joined(lines["XLA Modules"]))
    stats = trace.process_stats.get(match.string, {})
    peak = as_number(stats.get("peak_teraflops_per_second"))
    return Device(
        name=match[1],
        kind=clipped(stats.get("device_type_string") or match[2], 40),
        ops=Ops.at(trace, _joined(threads), kind_of),
        self_time=_self_time(trace, threads),
        background=Ops.at(trace, _joined(lines["Async XLA Ops"]), kind_of),
        modules=modules,
        executions=trace.start[modules],
        peak_flops_per_second=peak * 1e12 if peak > 0 else None,
    )


def _cpu(trace: Trace, landmarks: Landmarks, kind_of: KindOf) -> list[Device]:
    """XLA's CPU backend runs ops on the host's threads, each in an event of the op's own name."""
    is_op: Mask = np.array([label.stats.get("hlo_op") == label.name for label in trace.labels], bool)
    rows = landmarks.on_host(np.flatnonzero(is_op[trace.label]))
    if not len(rows) or any(_DEVICE.search(process) for process in trace.process_stats):
        return []
    threads = by_track(trace, rows)
    ops = Ops.at(trace, _joined(threads), kind_of)
    ops.finish = np.fmax(ops.end, _completions(trace, landmarks, ops.rows))
    return [
        Device(
            name=CPU,
            kind="CPU",
            ops=ops,
            self_time=_self_time(trace, threads),
            background=Ops.at(trace, rows[:0], kind_of),
            modules=rows[:0],
            executions=_cpu_executions(trace, landmarks, ops),
            peak_flops_per_second=None,
        )
    ]


def _cpu_executions(trace: Trace, landmarks: Landmarks, ops: Ops) -> Floats:
    """No event spans a program. Each ends with a wait, and those that run ops in parallel also mark their start."""
    marks = landmarks.rows("cpu_execution")
    # The pool's threads use the same mark for the bodies of loops and calls.
    marks = marks[np.array(["Eigen" not in track.name for track in trace.tracks])[trace.track[marks]]]
    borders = np.append(trace.start[outermost(trace, marks)], trace.end[landmarks.rows("cpu_execution_end")])
    if not len(borders):
        return borders
    starts = np.sort(ops.start)
    first_ops = np.unique(np.append(0, np.searchsorted(starts, borders)))
    return starts[first_ops[first_ops < len(starts)]]


def _completions(trace: Trace, landmarks: Landmarks, rows: Ints) -> Floats:
    """A large CPU op hands its work to the thread pool and returns. An event elsewhere tells when it was done."""
    ends = landmarks.rows("cpu_op_end")
    return look_up(trace.column("_p").at(rows), trace.column("_c").at(ends), trace.start[ends])


def _self_time(trace: Trace, threads: list[Ints]) -> Floats:
    return np.concatenate([np.empty(0), *(self_times(*_device_clock(trace, rows)) for rows in threads)])


def _device_clock(trace: Trace, rows: Ints) -> tuple[Floats, Floats]:
    """A TPU's events are stretched to line up with the host's clock, which can shift time between neighbours."""
    offset, duration = (trace.column(stat).at(rows) for stat in ("device_offset_ps", "device_duration_ps"))
    if not (duration >= 0).all() or np.isnan(offset).any():
        return trace.start[rows], trace.end[rows]
    offset -= offset[0] if len(rows) else 0
    return offset, offset + duration


def _joined(threads: list[Ints]) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *threads])
