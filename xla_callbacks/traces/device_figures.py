"""A device's entry in the document."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from xla_callbacks.schema.trace import OpClass, Overlap, TracedDevice
from xla_callbacks.traces.devices import Device
from xla_callbacks.traces.figures import PICOSECONDS, ratio, seconds
from xla_callbacks.traces.intervals import Intervals
from xla_callbacks.traces.op_kinds import OpKind

Key = TypeVar("Key", bound=Hashable)

CATEGORIES = 24


def device_figures(device: Device, host: str, window: float) -> TracedDevice:
    working = device.working.length
    busy = Intervals.covering(device.ops.start, device.ops.end).length if device.is_cpu else working
    classes = _self_time_by(device, lambda kind: kind.op_class)
    categories = sorted(_self_time_by(device, lambda kind: kind.category).items(), key=lambda item: -item[1])
    precision = _self_time_by(device, lambda kind: kind.low_precision)
    rate = ratio(_flops(device), window / PICOSECONDS)
    ran = device.by_class
    compute = Intervals.union(ran[name] for name in (OpClass.MATRIX, OpClass.VECTOR, OpClass.OTHER))
    copies = device.ops.during([kind.is_copy for kind in device.ops.kinds])
    return TracedDevice(
        name=device.name,
        host=host,
        kind=device.kind,
        busy_seconds=seconds(busy),
        async_seconds=seconds(working - busy) if device.is_cpu else None,
        idle_seconds=seconds(window - working),
        busy_fraction=ratio(working, window),
        classes={name: seconds(classes[name]) for name in OpClass},
        categories={name: seconds(time) for name, time in categories[:CATEGORIES]},
        collective_seconds=seconds(classes[OpClass.COLLECTIVE]),
        exposed_collective_seconds=_exposed(ran[OpClass.COLLECTIVE], compute),
        copy_wait_seconds=_exposed(copies, compute),
        overlap=Overlap(
            matrix_vector=seconds(ran[OpClass.MATRIX].shared(ran[OpClass.VECTOR])),
            compute_collective=_hidden(device, OpClass.COLLECTIVE, compute),
            compute_data_movement=_hidden(device, OpClass.DATA_MOVEMENT, compute),
        ),
        low_precision_fraction=ratio(precision[True], precision[True] + precision[False]),
        flops_per_second=rate,
        peak_flops_per_second=device.peak_flops_per_second,
        flops_fraction=ratio(rate, device.peak_flops_per_second),
    )


def _self_time_by(device: Device, key: Callable[[OpKind], Key]) -> dict[Key, float]:
    totals: dict[Key, float] = defaultdict(float)
    for kind, time in zip(device.ops.kinds, device.kind_time.tolist(), strict=True):
        totals[key(kind)] += time
    return totals


def _exposed(waits: Intervals, compute: Intervals) -> float:
    return seconds(waits.length - waits.shared(compute))


def _hidden(device: Device, op_class: OpClass, compute: Intervals) -> float:
    under_way = device.background.during([kind.op_class is op_class for kind in device.background.kinds])
    return seconds((device.by_class[op_class] | under_way).shared(compute))


def _flops(device: Device) -> float | None:
    each = np.array([np.nan if kind.is_container else kind.flops for kind in device.ops.kinds])
    recorded = each >= 0
    return float(each[recorded] @ device.ops.total()[recorded]) if recorded.any() else None
