"""Where the devices' time went, by op, category, framework op and scope. Totals add up over files."""

import heapq
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from xla_callbacks.schema.trace import Bound, CategoryTime, OpClass, OpTime, ScopeTime, SelfTime
from xla_callbacks.traces.capture import Capture
from xla_callbacks.traces.devices import Device
from xla_callbacks.traces.eager import host_operators, launching_operators
from xla_callbacks.traces.figures import PICOSECONDS, clipped, ratio, seconds
from xla_callbacks.traces.intervals import outermost
from xla_callbacks.traces.op_details import NO_DETAILS, OpDetails, details_of, program_label
from xla_callbacks.traces.op_kinds import OpKind
from xla_callbacks.traces.roofline import BYTES, FLOPS, HBM_BYTES
from xla_callbacks.traces.table import Floats

OPS, CATEGORIES, FRAMEWORK_OPS, SCOPES = 15, 15, 10, 12
DETAILED_OPS = 100  # of each file; the top ops of all files together are among them
ASYNCHRONOUS = 2  # an op that seems this many times as fast as the chip only starts or awaits work that runs beside it
USUAL_LAUNCHER = 0.9  # the share of a kernel's time that one operator must have launched, to be named as its source

Key = TypeVar("Key", bound=Hashable)


class OpSums(NamedTuple):
    """The columns of an op's totals. One that the trace does not record is NaN."""

    calls: float
    time: float
    late_time: float
    flops: float
    bytes: float
    hbm_bytes: float
    compute_seconds: float
    memory_seconds: float

    def plus(self, other: "OpSums") -> "OpSums":
        return OpSums(*map(operator.add, self, other))


@dataclass(slots=True)
class _RankedOp:
    """One op of one program, on all devices."""

    kind: OpKind
    sums: OpSums
    details: OpDetails


@dataclass(slots=True)
class _CallTotal:
    count: int = 0
    time: float = 0.0

    def add(self, count: float, time: float) -> None:
        self.count += int(count)
        self.time += time


class Rankings:
    """Running totals of the ops and scopes of one file or several."""

    def __init__(self) -> None:
        self._ops: dict[tuple[str | None, str, str, str | None], _RankedOp] = {}  # by program, name and origin
        self._spans: dict[str, _CallTotal] = defaultdict(_CallTotal)
        self._launchers: dict[str, _CallTotal] = defaultdict(_CallTotal)  # eager operators, by their kernels' time
        self._host_ops: dict[str, _CallTotal] = defaultdict(_CallTotal)
        self._on_cpu = False

    @classmethod
    def of(cls, capture: Capture) -> "Rankings":
        rankings, trace = cls(), capture.trace
        rankings._on_cpu = any(device.is_cpu for device in capture.devices)
        rankings._add_ops(capture)
        rankings._add_spans(capture)
        if trace.is_eager:
            for name, total in host_operators(trace, capture.landmarks).items():
                rankings._host_ops[name].add(*total)
        return rankings

    def merge(self, other: "Rankings") -> None:
        self._on_cpu |= other._on_cpu
        for key, op in other._ops.items():
            if (known := self._ops.get(key)) is None:
                self._ops[key] = op
            else:
                self._ops[key] = _RankedOp(op.kind, known.sums.plus(op.sums), max(known.details, op.details, key=any))
        for own, more in (
            (self._spans, other._spans),
            (self._launchers, other._launchers),
            (self._host_ops, other._host_ops),
        ):
            for name, total in more.items():
                own[name].add(total.count, total.time)

    def _add_ops(self, capture: Capture) -> None:
        if not capture.devices:
            return
        # Devices mostly run the same ops, so each distinct label is looked at once.
        trace, devices = capture.trace, capture.devices
        places = [(device, kind) for device in devices for kind in range(len(device.ops.kinds))]
        labels = np.concatenate([trace.label[device.ops.examples] for device in devices]).tolist()
        programs = [program for device in devices for program in device.programs]
        first: dict[tuple[int, str | None], int] = {}
        same = [first.setdefault(key, index) for index, key in enumerate(zip(labels, programs, strict=True))]
        sums = np.zeros((len(places), len(OpSums._fields)))
        np.add.at(sums, same, np.concatenate([_sums(device) for device in devices]))
        launchers = self._add_launchers(capture) if trace.is_eager else {}
        examples = {}
        distinct = map(OpSums._make, sums[list(first.values())].tolist())
        for ((label, program), index), own in zip(first.items(), distinct, strict=True):
            device, number = places[index]
            kind = device.ops.kinds[number]
            if kind.framework_op is None and kind.name in launchers:
                kind = kind._replace(framework_op=launchers[kind.name])
            key = (program_label(trace.labels[label], program), kind.name, kind.category, kind.framework_op)
            if key in self._ops:
                self._ops[key].sums = self._ops[key].sums.plus(own)
            else:
                self._ops[key], examples[key] = _RankedOp(kind, own, NO_DETAILS), (label, program)
        for key, op in self._top_ops(max(DETAILED_OPS, OPS)):
            label, program = examples[key]
            op.details = details_of(trace.labels[label], op.kind, capture.programs.named(program))

    def _add_launchers(self, capture: Capture) -> dict[str, str]:
        """Count kernels for the operators that launched them. Gives each kernel's usual operator, if it has one."""
        trace, by_kernel = capture.trace, defaultdict[str, dict[str | None, float]](lambda: defaultdict(float))
        for device in capture.devices:
            operators = launching_operators(trace, capture.landmarks, device.ops.rows) + 1
            pairs, which = np.unique(operators * len(device.ops.kinds) + device.ops.kind, return_inverse=True)
            columns = (pairs, np.bincount(which), np.bincount(which, device.self_time))
            for pair, count, time in zip(*(column.tolist() for column in columns), strict=True):
                label, kind = divmod(pair, len(device.ops.kinds))
                name = clipped(trace.labels[label - 1].name) if label else None
                by_kernel[device.ops.kinds[kind].name][name] += time
                if name:
                    self._launchers[name].add(count, time)
        return {
            kernel: name
            for kernel, times in by_kernel.items()
            for name, time in times.items()
            if name and time >= USUAL_LAUNCHER * sum(times.values())
        }

    def _add_spans(self, capture: Capture) -> None:
        """The host's side of scopes: those that are marked as such, and spans whose name the device's ops carry."""
        trace, marked = capture.trace, capture.trace.column("scope")
        names = {scope for op in self._ops.values() for scope in op.kind.scopes}
        rows = [marked.rows[marked.values == 1], capture.landmarks.rows("phase", "loading")]
        if any(is_named := [label.name in names for label in trace.labels]):
            rows.append(np.flatnonzero(np.array(is_named)[trace.label]))
        by_name = defaultdict(list)
        for row in capture.landmarks.on_host(np.unique(np.concatenate(rows))).tolist():
            by_name[trace.label_of(row).name].append(row)
        for name, own in by_name.items():
            outer = outermost(trace, np.array(own))  # a scope within itself must not count twice
            self._spans[clipped(name)].add(len(own), float((trace.end[outer] - trace.start[outer]).sum()))

    def classes(self) -> dict[OpClass, float] | None:
        totals = self._by(lambda kind: [kind.op_class])
        return {name: seconds(totals[name].time) for name in OpClass} if self._ops else None

    def categories(self) -> list[CategoryTime]:
        whole, totals = self._whole(), self._by(lambda kind: [(kind.category, kind.op_class)])
        return [
            CategoryTime(
                name=name, op_class=kind, count=t.count, seconds=seconds(t.time), fraction=ratio(t.time, whole)
            )
            for (name, kind), t in _longest(totals, CATEGORIES)
        ]

    def framework_ops(self) -> list[SelfTime]:
        totals = self._launchers or self._by(lambda kind: [kind.framework_op] if kind.framework_op else [])
        return _self_times(totals, FRAMEWORK_OPS, self._whole())

    def host_ops(self) -> list[SelfTime]:
        return _self_times(self._host_ops, OPS, sum(total.time for total in self._host_ops.values()))

    def top_ops(self) -> list[OpTime]:
        whole = self._whole()
        return [self._op_time(key[0], op, whole) for key, op in self._top_ops(OPS)]

    def scopes(self) -> list[ScopeTime]:
        scopes = {n: ScopeTime(name=n, count=t.count, host_seconds=seconds(t.time)) for n, t in self._spans.items()}
        for name, total in self._by(lambda kind: kind.scopes).items():
            scopes.setdefault(name, ScopeTime(name=name)).device_seconds = seconds(total.time)
        return heapq.nlargest(SCOPES, scopes.values(), key=lambda s: max(s.host_seconds or 0, s.device_seconds or 0))

    def _op_time(self, program: str | None, op: _RankedOp, whole: float) -> OpTime:
        kind, sums = op.kind, op.sums
        own_seconds, least = sums.time / PICOSECONDS, max(sums.compute_seconds, sums.memory_seconds)
        bound = Bound.COMPUTE if sums.compute_seconds > sums.memory_seconds else Bound.MEMORY
        return OpTime(
            name=kind.name,
            module=program,
            category=kind.category,
            op_class=kind.op_class,
            framework_op=kind.framework_op,
            count=int(sums.calls),
            seconds=seconds(sums.time),
            fraction=ratio(sums.time, whole),
            async_seconds=seconds(0 if kind.is_container else sums.late_time) if self._on_cpu else None,
            flops_per_second=ratio(sums.flops or None, own_seconds),
            flops=None if math.isnan(sums.flops) else round(sums.flops / sums.calls),
            bytes=None if math.isnan(sums.bytes) else round(sums.bytes / sums.calls),
            flops_per_byte=ratio(sums.flops, sums.bytes),
            hbm_bytes_per_second=ratio(sums.hbm_bytes or None, own_seconds),
            bound=bound if least > 0 else None,
            roofline_fraction=ratio(min(least, own_seconds), own_seconds)
            if 0 < least < ASYNCHRONOUS * own_seconds
            else None,
            meaning=op.details.meaning,
            shape=op.details.shape,
            scope=clipped("/".join(kind.scopes)) or None,
            site=op.details.site,
        )

    def _top_ops(self, count: int) -> list[tuple[tuple[str | None, str, str, str | None], _RankedOp]]:
        return heapq.nlargest(count, self._ops.items(), key=lambda item: item[1].sums.time)

    def _whole(self) -> float:
        return float(sum(op.sums.time for op in self._ops.values()))

    def _by(self, groups: Callable[[OpKind], Iterable[Key]]) -> dict[Key, _CallTotal]:
        totals: dict[Key, _CallTotal] = defaultdict(_CallTotal)
        for op in self._ops.values():
            for group in groups(op.kind):
                totals[group].add(op.sums.calls, op.sums.time)
        return totals


def _sums(device: Device) -> Floats:
    """A row of `OpSums` for each kind of op."""
    ops, roofline = device.ops, device.roofline
    late = ops.total(ops.finish - ops.end) if device.is_cpu else np.zeros(len(ops.kinds))
    costs = (roofline.costs[:, column] for column in (FLOPS, BYTES, HBM_BYTES))
    limits = (roofline.compute_seconds, roofline.memory_seconds)
    return np.column_stack([roofline.count, device.kind_time, late, *costs, *limits])


def _longest(totals: dict[Key, _CallTotal], count: int) -> list[tuple[Key, _CallTotal]]:
    return heapq.nlargest(count, totals.items(), key=lambda item: item[1].time)


def _self_times(totals: dict[str, _CallTotal], count: int, whole: float) -> list[SelfTime]:
    return [
        SelfTime(name=name, count=total.count, seconds=seconds(total.time), fraction=ratio(total.time, whole))
        for name, total in _longest(totals, count)
    ]
