"""Finding the devices of a trace and the ops that they ran."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from xla_callbacks.schema.trace import OpClass
from xla_callbacks.traces.figures import PICOSECONDS, clipped, whole_number
from xla_callbacks.traces.intervals import NEVER, Intervals, by_track, outermost, self_times
from xla_callbacks.traces.landmarks import Landmarks
from xla_callbacks.traces.op_kinds import CLASSES, OpKind, describe, origin
from xla_callbacks.traces.programs import Programs
from xla_callbacks.traces.readers.kineto import ANNOTATIONS
from xla_callbacks.traces.roofline import Peaks, Roofline
from xla_callbacks.traces.table import Floats, Ints, Label, Mask, Trace, as_number, look_up

KindOf = Callable[[int], OpKind]  # from the index of a label

CPU = "/device:CPU:0"
# Lines of a device that sum up or describe its work.
_DERIVED = re.compile(
    rf"(Async )?XLA .*|Steps|(Framework|TensorFlow) .*|Source code|Launch Stats|TC Overlay|_counters_|{ANNOTATIONS}"
)
_DEVICE = re.compile(r"(/device:((?!CUSTOM)[A-Za-z]\w{0,30}):(\d{1,9}))(?: \(pid \d+\))?$")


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
    peaks: Peaks
    model: str | None = None
    compute_capability: int | None = None
    programs: list[str | None] = field(default_factory=list)  # of each kind of op, as "name(id)" if the id is known

    @property
    def is_cpu(self) -> bool:
        return self.name == CPU

    @cached_property
    def working(self) -> Intervals:
        return Intervals.covering(self.ops.start, self.ops.finish)

    @cached_property
    def is_serial(self) -> bool:
        """Whether no op but a loop or a call ever overlaps another, as on a TPU."""
        ops = self.ops
        start, finish = ops.start, ops.finish
        if any(is_container := [kind.is_container for kind in ops.kinds]):
            own = ~np.array(is_container)[ops.kind]
            start, finish = start[own], finish[own]
        return bool((start[1:] >= finish[:-1]).all())

    @cached_property
    def by_class(self) -> dict[OpClass, Intervals]:
        kinds = self.ops.kinds
        return {name: self.ops.during([k.op_class == name and not k.is_container for k in kinds]) for name in CLASSES}

    @cached_property
    def computing(self) -> Intervals:
        """When an op ran that is no copy and no collective."""
        waits = (OpClass.DATA_MOVEMENT, OpClass.COLLECTIVE)
        return self.ops.during([kind.op_class not in waits and not kind.is_container for kind in self.ops.kinds])

    @cached_property
    def kind_time(self) -> Floats:
        return self.ops.total(self.self_time)

    @cached_property
    def class_time(self) -> dict[OpClass, float]:
        totals = dict.fromkeys(OpClass, 0.0)
        for kind, time in zip(self.ops.kinds, self.kind_time.tolist(), strict=True):
            totals[kind.op_class] += time
        return totals

    @cached_property
    def roofline(self) -> Roofline:
        return Roofline(self.ops.kinds, self.ops.total(), self.kind_time / PICOSECONDS, self.peaks)


def find_devices(trace: Trace, landmarks: Landmarks, programs: Programs) -> list[Device]:
    lines: dict[str, dict[str, list[Ints]]] = defaultdict(lambda: defaultdict(list))
    for rows in by_track(trace, np.flatnonzero(~landmarks.host_tracks[trace.track])):
        if len(rows):
            process, name = trace.tracks[trace.track[rows[0]]]
            lines[process]["Stream" if name.startswith("Stream") else name].append(rows)
    matches = [match for match in map(_DEVICE.search, lines) if match]
    matches.sort(key=lambda match: (match[2], int(match[3])))
    on_gpu = any(match[2] == "GPU" or not lines[match.string]["XLA Ops"] for match in matches)
    kind_of = cache(lambda label: describe(trace.labels[label], on_gpu=on_gpu))
    devices = [_accelerator(trace, match, lines[match.string], kind_of) for match in matches]
    devices = [device for device in devices if len(device.ops.rows)] or _cpu(trace, landmarks, kind_of)
    for device in devices:
        device.programs = _programs_of(trace, device)
        if programs.all:
            _add_origins(trace, device, programs)
    return devices


def _programs_of(trace: Trace, device: Device) -> list[str | None]:
    """The program of each kind of op. A TPU op does not name it, but runs inside its event."""
    examples = device.ops.examples
    events = [None, *(trace.labels[label].name for label in trace.label[device.modules].tolist())]
    around = np.searchsorted(trace.start[device.modules], trace.start[examples], "right").tolist()
    labels = (trace.labels[label] for label in trace.label[examples].tolist())
    return [_named_program(label) or events[index] for label, index in zip(labels, around, strict=True)]


def _named_program(label: Label) -> str | None:
    name = label.stats.get("hlo_module")
    return f"{name}({label.stats['program_id']})" if name and "program_id" in label.stats else name


def instruction_name(label: Label) -> str:
    """A GPU's event has the name of its kernel."""
    return label.stats.get("hlo_op") or label.name.lstrip("%").partition(" ")[0]


def _add_origins(trace: Trace, device: Device, programs: Programs) -> None:
    """Where an op's events do not say which part of the model it came from, its program may."""
    kinds = device.ops.kinds
    for index, (name, label) in enumerate(zip(device.programs, trace.label[device.ops.examples].tolist(), strict=True)):
        program = None if kinds[index].framework_op else programs.named(name)
        if program and (path := program.path(instruction_name(trace.labels[label]))):
            framework_op, scopes = origin(path)
            kinds[index] = kinds[index]._replace(framework_op=framework_op, scopes=scopes)


def _accelerator(trace: Trace, match: re.Match[str], lines: dict[str, list[Ints]], kind_of: KindOf) -> Device:
    # Where there are streams, a line of XLA ops is derived from them and would count the same work again.
    threads = lines["Stream"] or lines["XLA Ops"]
    if not threads:  # on a device that we do not know, every event is work
        threads = [rows for name, own in lines.items() if not _DERIVED.fullmatch(name) for rows in own]
    modules = trace.in_time_order(_joined(lines["XLA Modules"]))
    stats = trace.process_stats.get(match.string, {})
    return Device(
        name=match[1],
        kind=clipped(stats.get("device_type_string") or match[2], 40),
        ops=Ops.at(trace, _joined(threads), kind_of),
        self_time=_self_time(trace, threads),
        background=Ops.at(trace, _joined(lines["Async XLA Ops"]), kind_of),
        modules=modules,
        executions=trace.start[modules],
        peaks=Peaks.stated_in(stats),
        model=clipped(stats.get("model") or stats.get("gpu_device_name", ""), 60) or None,
        compute_capability=whole_number(as_number(stats.get("compute_cap_major"))),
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
            peaks=Peaks.stated_in({}),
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
