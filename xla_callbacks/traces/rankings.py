"""Where the devices' time went, by op, category, framework op and scope. Totals add up over files."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from xla_callbacks.schema.trace import CategoryTime, OpClass, OpTime, ScopeTime, SelfTime
from xla_callbacks.traces.capture import Capture
from xla_callbacks.traces.devices import Device
from xla_callbacks.traces.figures import PICOSECONDS, clipped, ratio, seconds
from xla_callbacks.traces.intervals import outermost
from xla_callbacks.traces.op_kinds import OpKind
from xla_callbacks.traces.table import Trace

OPS, CATEGORIES, FRAMEWORK_OPS, SCOPES = 15, 15, 10, 12

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class _OpTotal:
    count: int = 0
    time: float = 0.0
    late_time: float = 0.0
    flops: float = 0.0

    @property
    def seconds(self) -> float:
        return seconds(self.time)

    def add(self, other: "_OpTotal") -> None:
        self.count += other.count
        self.time += other.time
        self.late_time += other.late_time
        self.flops += other.flops


class Rankings:
    """Running totals of the ops and scopes of all files."""

    def __init__(self) -> None:
        self._ops: dict[tuple[str | None, OpKind], _OpTotal] = defaultdict(_OpTotal)  # by module and kind
        self._spans: dict[str, _OpTotal] = defaultdict(_OpTotal)
        self._on_cpu = False

    def add(self, capture: Capture) -> None:
        for device in capture.devices:
            self._add_ops(capture.trace, device)
        self._add_spans(capture)

    def _add_ops(self, trace: Trace, device: Device) -> None:
        ops = device.ops
        self._on_cpu |= device.is_cpu
        late = ops.total(ops.finish - ops.end) if device.is_cpu else np.zeros(len(ops.kinds))
        columns = (ops.total().tolist(), device.kind_time.tolist(), late.tolist())
        for kind, module, count, time, late_time in zip(ops.kinds, _modules(trace, device), *columns, strict=True):
            own = not kind.is_container
            flops = kind.flops * count if own and kind.flops > 0 else 0.0
            # Without its FLOPs, which may be NaN, the same op on another device is an equal key.
            self._ops[module, kind._replace(flops=0.0)].add(_OpTotal(int(count), time, late_time * own, flops))

    def _add_spans(self, capture: Capture) -> None:
        """The host's side of scopes: those that are marked as such, and spans whose name the device's ops carry."""
        trace, marked = capture.trace, capture.trace.column("scope")
        names = {scope for device in capture.devices for kind in device.ops.kinds for scope in kind.scopes}
        named = np.flatnonzero(np.array([label.name in names for label in trace.labels], bool)[trace.label])
        rows = np.concatenate([marked.rows[marked.values == 1], capture.landmarks.rows("phase", "loading"), named])
        by_name = defaultdict(list)
        for row in capture.landmarks.on_host(np.unique(rows)).tolist():
            by_name[trace.label_of(row).name].append(row)
        for name, own in by_name.items():
            outer = outermost(trace, np.array(own))  # a scope within itself must not count twice
            self._spans[clipped(name)].add(_OpTotal(len(own), float((trace.end[outer] - trace.start[outer]).sum())))

    def classes(self) -> dict[OpClass, float] | None:
        totals = self._by(lambda kind: [kind.op_class])
        return {name: seconds(totals[name].time) for name in OpClass} if self._ops else None

    def categories(self) -> list[CategoryTime]:
        whole, totals = self._whole(), self._by(lambda kind: [(kind.category, kind.op_class)])
        return [
            CategoryTime(name=name, op_class=op_class, count=t.count, seconds=t.seconds, fraction=ratio(t.time, whole))
            for (name, op_class), t in _top(totals, CATEGORIES)
        ]

    def framework_ops(self) -> list[SelfTime]:
        whole, totals = self._whole(), self._by(lambda kind: [kind.framework_op] if kind.framework_op else [])
        return [
            SelfTime(name=name, count=total.count, seconds=total.seconds, fraction=ratio(total.time, whole))
            for name, total in _top(totals, FRAMEWORK_OPS)
        ]

    def top_ops(self) -> list[OpTime]:
        whole = self._whole()
        return [
            OpTime(
                name=kind.name,
                module=module,
                category=kind.category,
                op_class=kind.op_class,
                framework_op=kind.framework_op,
                count=total.count,
                seconds=total.seconds,
                fraction=ratio(total.time, whole),
                async_seconds=seconds(total.late_time) if self._on_cpu else None,
                flops_per_second=ratio(total.flops or None, total.time / PICOSECONDS),
            )
            for (module, kind), total in _top(self._ops, OPS)
        ]

    def scopes(self) -> list[ScopeTime]:
        scopes = {name: ScopeTime(name=name, count=t.count, host_seconds=t.seconds) for name, t in self._spans.items()}
        for name, total in self._by(lambda kind: kind.scopes).items():
            scopes.setdefault(name, ScopeTime(name=name)).device_seconds = total.seconds
        return heapq.nlargest(SCOPES, scopes.values(), key=lambda s: max(s.host_seconds or 0, s.device_seconds or 0))

    def _whole(self) -> float:
        return sum(total.time for total in self._ops.values())

    def _by(self, groups: Callable[[OpKind], Iterable[Key]]) -> dict[Key, _OpTotal]:
        totals: dict[Key, _OpTotal] = defaultdict(_OpTotal)
        for (_, kind), total in self._ops.items():
            for group in groups(kind):
                totals[group].add(total)
        return totals


def _top(totals: dict[Key, _OpTotal], count: int) -> list[tuple[Key, _OpTotal]]:
    return heapq.nlargest(count, totals.items(), key=lambda item: item[1].time)


def _modules(trace: Trace, device: Device) -> list[str | None]:
    """The program of each kind of op. A TPU op does not name it, but runs inside its event."""
    examples = device.ops.examples
    names = [trace.labels[label].stats.get("hlo_module") for label in trace.label[examples].tolist()]
    programs = [None, *(trace.labels[label].name for label in trace.label[device.modules].tolist())]
    around = np.searchsorted(trace.start[device.modules], trace.start[examples], "right").tolist()
    names = [name or programs[index] for name, index in zip(names, around, strict=True)]
    short = {name: clipped(name, 60) if name else None for name in set(names)}
    return [short[name] for name in names]
