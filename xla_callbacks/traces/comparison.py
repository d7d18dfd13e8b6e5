"""Two traces side by side. Ops are renumbered by every compile, so they are matched by what they are."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from xla_callbacks.schema.names import Part
from xla_callbacks.schema.trace import OpClass, TraceAnalysis
from xla_callbacks.schema.trace_comparison import TimeChange, TraceComparison
from xla_callbacks.traces.capture import Capture
from xla_callbacks.traces.device_figures import busy_split
from xla_callbacks.traces.document import analyse_traces
from xla_callbacks.traces.eager import host_operators
from xla_callbacks.traces.figures import PICOSECONDS
from xla_callbacks.traces.intervals import Intervals
from xla_callbacks.traces.op_costs import shapes_in
from xla_callbacks.traces.op_details import details_of
from xla_callbacks.traces.op_kinds import unnumbered
from xla_callbacks.traces.table import Mask

Key = TypeVar("Key", bound=Hashable)

ROWS = 12
IDLE = "idle"

_KERNEL_NUMBER = re.compile(r"(_\d+)*(\.kd)?$")
_ELEMENT_TYPE = re.compile(r"\w+\[")
_COLLECTIVES = (
    "all-reduce",
    "all-gather",
    "all-to-all",
    "reduce-scatter",
    "send-recv",
    "collective-permute",
    "broadcast",
)


class OpIdentity(NamedTuple):
    """What an op is, without anything that a compile numbers."""

    stem: str
    category: str
    op_class: OpClass
    meaning: str | None
    origin: str  # its scopes and the framework's op
    result: str
    operands: str

    @property
    def shapes(self) -> str:
        return self.result + self.operands


# Ops are matched in rounds, each with those that are left. A fusion's name follows its content and may change, so
# shapes count for more. Without shapes, as for a GPU's kernels, there is only the name.
_MATCHES: tuple[Callable[[OpIdentity], Hashable], ...] = (
    lambda op: op,
    lambda op: (op.category, op.meaning, op.shapes or op.stem),
    lambda op: (op.category, op.meaning, _ELEMENT_TYPE.sub("[", op.shapes) or op.stem),  # in another precision
    lambda op: (op.category, op.meaning, op.stem, op.origin),  # at another size
    lambda op: (op.category, op.stem.partition("<")[0]),  # a kernel with other template arguments
)


@dataclass
class _Work:
    """Seconds summed over the devices and over the hosts of a capture, for one step or for the whole trace."""

    devices: int = 0
    hosts: int = 0
    ops: dict[OpIdentity, float] = field(default_factory=lambda: defaultdict(float))
    classes: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    parts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    host_ops: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, capture: Capture, identities: list[list[OpIdentity]], *, per_step: bool) -> None:
        steps, usual, trace = capture.steps, capture.usual_steps, capture.trace
        unit = PICOSECONDS * (len(usual) if per_step else 1)
        self.hosts, self.devices = self.hosts + 1, self.devices + len(capture.devices)
        for index, device in enumerate(capture.devices):
            ops = device.ops
            counted: Mask = capture.in_usual_steps[index] if per_step else np.ones(len(ops.rows), bool)
            for identity, time in zip(identities[index], ops.total(device.self_time * counted).tolist(), strict=True):
                self.ops[identity] += time / unit
            for name, time in busy_split(device, Intervals.covering(ops.start[counted], ops.finish[counted])).items():
                self.classes[name] += time / unit
        covered = capture.window
        if per_step:  # with what follows a marker until the next, such as a loader's call
            following = np.append(steps.start[1:], steps.end[-1])
            covered = Intervals.covering(steps.start[usual], following[usual])
        for part, spent in capture.parts.items():
            self.parts[part] += spent.shared(covered) / unit
        if trace.is_eager:
            inside = covered.within(trace.start, trace.end) > 0
            for operator, (_, own) in host_operators(trace, capture.landmarks, inside).items():
                self.host_ops[operator] += own / unit


def compare_traces(before: Sequence[str], after: Sequence[str]) -> TraceComparison:
    """Each side is one capture, as `analyse_traces` takes it. Input that cannot be used raises `InputError`."""
    sides = [_analysed(paths) for paths in (before, after)]
    per_step = all(analysis.step_seconds for analysis, _, _ in sides)
    old, new = (one_step if per_step else whole for _, one_step, whole in sides)
    times = [(analysis.step_seconds or 0.0) if per_step else analysis.seconds for analysis, _, _ in sides]
    both_have_devices = bool(old.devices and new.devices)
    old_ops, new_ops = (_mean(work.ops, work.devices) if both_have_devices else {} for work in (old, new))
    device_parts = [_filled(_mean(w.classes, w.devices), IDLE, t) for w, t in zip((old, new), times, strict=True)]
    host_parts = [_filled(_mean(w.parts, w.hosts), Part.OTHER, t) for w, t in zip((old, new), times, strict=True)]
    shows_hosts = any(seconds for parts in host_parts for part, seconds in parts.items() if part != Part.OTHER)
    return TraceComparison(
        before=sides[0][0],
        after=sides[1][0],
        per_step=per_step,
        total=TimeChange("step" if per_step else "trace", times[0], times[1]),
        device_parts=_changes(*device_parts) if both_have_devices else [],
        host_parts=_changes(*host_parts) if shows_hosts else [],
        categories=_largest(_changes(*(_grouped(ops, lambda op: op.category) for ops in (old_ops, new_ops)))),
        collectives=_largest(_changes(*(_grouped(ops, _collective) for ops in (old_ops, new_ops)))),
        ops=_largest(_matched(old_ops, new_ops)),
        host_ops=[] if both_have_devices else _largest(_changes(*(_mean(w.host_ops, w.hosts) for w in (old, new)))),
    )


def _analysed(paths: Sequence[str]) -> tuple[TraceAnalysis, _Work, _Work]:
    one_step, whole = _Work(), _Work()

    def add(capture: Capture) -> None:
        identities = _identities(capture)
        whole.add(capture, identities, per_step=False)
        if capture.steps:
            one_step.add(capture, identities, per_step=True)

    return analyse_traces(paths, on_capture=add), one_step, whole


def _identities(capture: Capture) -> list[list[OpIdentity]]:
    """For each device, of each kind of op."""
    known: dict[tuple[int, str | None], OpIdentity] = {}
    found = []
    for device in capture.devices:
        keys = list(zip(capture.trace.label[device.ops.examples].tolist(), device.programs, strict=True))
        for (number, program), kind in zip(keys, device.ops.kinds, strict=True):
            if (number, program) not in known:
                label = capture.trace.labels[number]
                details = details_of(label, kind, capture.programs.named(program))
                is_kernel = label.stats.get("hlo_op") != label.name and "hlo_category" not in label.stats
                known[number, program] = OpIdentity(
                    stem=_KERNEL_NUMBER.sub("", kind.name) if is_kernel else unnumbered(kind.name),
                    category=kind.category,
                    op_class=kind.op_class,
                    meaning=details.meaning,
                    origin="/".join([*kind.scopes, kind.framework_op or ""]),
                    result=details.shape or "",
                    operands="".join(shapes_in(label.hlo_text)),
                )
        found.append([known[key] for key in keys])
    return found


def _matched(before: dict[OpIdentity, float], after: dict[OpIdentity, float]) -> list[TimeChange]:
    changes, sides = [], [dict(before), dict(after)]
    for match in _MATCHES:
        groups: dict[Hashable, list[dict[OpIdentity, float]]] = defaultdict(lambda: [{}, {}])
        for index, ops in enumerate(sides):
            for op, time in ops.items():
                groups[match(op)][index][op] = time
        for old, new in groups.values():
            if (old and new) or match is _MATCHES[-1]:
                changes.append(_op_change(old, new))
                for ops, taken in zip(sides, (old, new), strict=True):
                    for op in taken:
                        del ops[op]
    return changes


def _op_change(before: dict[OpIdentity, float], after: dict[OpIdentity, float]) -> TimeChange:
    main = [max(ops, key=ops.__getitem__) for ops in (before, after) if ops]
    shapes = " -> ".join(dict.fromkeys(op.result.lstrip("(").partition(", ")[0] for op in main if op.result))
    state = "new" if not before else "gone" if not after else ""
    what = ", ".join(filter(None, (state, main[-1].meaning or main[-1].origin.strip("/"))))
    times = (round(sum(ops.values()), 9) for ops in (before, after))
    return TimeChange(f"{main[-1].stem} {shapes}".strip(), next(times), next(times), what or None)


def _collective(op: OpIdentity) -> str | None:
    if op.op_class is not OpClass.COLLECTIVE:
        return None
    letters = re.sub("[-_]", "", f"{op.category} {op.stem}".lower())
    return next((name for name in _COLLECTIVES if name.replace("-", "") in letters), op.stem)


def _grouped(ops: dict[OpIdentity, float], name_of: Callable[[OpIdentity], str | None]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for op, time in ops.items():
        if name := name_of(op):
            totals[name] += time
    return totals


def _mean(totals: Mapping[Key, float], count: int) -> dict[Key, float]:
    return {key: time / count for key, time in totals.items()}


def _filled(parts: dict[str, float], rest: str, total: float) -> dict[str, float]:
    """`parts`, made to add up to `total`: what is missing goes to `rest`."""
    known = {name: time for name, time in parts.items() if name != rest}
    scale = min(total / sum(known.values()), 1) if any(known.values()) else 1
    return {name: time * scale for name, time in known.items()} | {rest: max(total - sum(known.values()), 0)}


def _changes(before: Mapping[str, float], after: Mapping[str, float]) -> list[TimeChange]:
    return [TimeChange(n, round(before.get(n, 0.0), 9), round(after.get(n, 0.0), 9)) for n in {**before, **after}]


def _largest(changes: list[TimeChange]) -> list[TimeChange]:
    return heapq.nlargest(ROWS, changes, key=lambda change: (abs(change.change), change.after))
