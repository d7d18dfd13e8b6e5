"""A device's entry in the document."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from xla_callbacks.schema.trace import BackgroundWork, OpClass, Overlap, TracedDevice
from xla_callbacks.traces.capture import Capture
from xla_callbacks.traces.devices import Device
from xla_callbacks.traces.figures import PICOSECONDS, ratio, rounded, seconds
from xla_callbacks.traces.intervals import NEVER, Intervals
from xla_callbacks.traces.op_costs import float32_share
from xla_callbacks.traces.op_kinds import OpKind
from xla_callbacks.traces.roofline import FLOPS, HBM_BYTES

Key = TypeVar("Key", bound=Hashable)

CATEGORIES = 24
COMPUTING = (OpClass.MATRIX, OpClass.VECTOR, OpClass.OTHER)
SERIAL_TOLERANCE = 0.001  # ops whose self times add up to the busy time this well ran one after another


def device_figures(capture: Capture, index: int, host: str) -> TracedDevice:
    device, window = capture.devices[index], capture.length
    working = device.working.length
    busy = Intervals.covering(device.ops.start, device.ops.end) if device.is_cpu else device.working
    classes = device.class_time
    categories = sorted(_self_time_by(device, lambda kind: kind.category).items(), key=lambda item: -item[1])
    precision = _self_time_by(device, lambda kind: kind.low_precision)
    entry = TracedDevice(
        name=device.name,
        host=host,
        kind=device.kind,
        model=device.model,
        compute_capability=device.compute_capability,
        busy_seconds=seconds(busy.length),
        async_seconds=seconds(working - busy.length) if device.is_cpu else None,
        idle_seconds=seconds(window - working),
        busy_fraction=ratio(working, window),
        classes={name: seconds(classes[name]) for name in OpClass},
        busy_classes={name: seconds(time) for name, time in busy_split(device, busy).items()},
        categories={name: seconds(time) for name, time in categories[:CATEGORIES]},
        collective_seconds=seconds(classes[OpClass.COLLECTIVE]),
        low_precision_fraction=ratio(precision[True], precision[True] + precision[False]),
    )
    _add_overlaps(entry, device, classes)
    _add_roofline(entry, capture, index)
    return entry


def _self_time_by(device: Device, key: Callable[[OpKind], Key]) -> dict[Key, float]:
    totals: dict[Key, float] = defaultdict(float)
    for kind, time in zip(device.ops.kinds, device.kind_time.tolist(), strict=True):
        totals[key(kind)] += time
    return totals


def busy_split(device: Device, busy: Intervals) -> dict[OpClass, float]:
    """The busy time by class. A moment with several ops goes to computation first, and to moving data last."""
    classes = device.class_time
    if (whole := sum(classes.values())) and math.isclose(whole, busy.length, rel_tol=SERIAL_TOLERANCE):
        return {name: classes[name] * busy.length / whole for name in OpClass}
    split, rest = dict.fromkeys(OpClass, 0.0), busy
    for name in (*COMPUTING, OpClass.COLLECTIVE, OpClass.DATA_MOVEMENT):
        split[name] = rest.shared(device.by_class[name])
        rest -= device.by_class[name]
    split[OpClass.OTHER] += rest.length  # loops and calls, between the ops inside them
    return split


def _add_overlaps(entry: TracedDevice, device: Device, classes: dict[OpClass, float]) -> None:
    """Overlaps come from the host's clock and self times from the device's, so each is capped by its sides."""
    ran, collectives, moving = device.by_class, classes[OpClass.COLLECTIVE], classes[OpClass.DATA_MOVEMENT]
    copies = device.ops.during([kind.is_copy for kind in device.ops.kinds])
    computing = sum(classes[name] for name in COMPUTING)
    compute = NEVER if device.is_serial else device.computing  # then there is nothing to search for
    hidden = ran[OpClass.COLLECTIVE].shared(compute)
    entry.exposed_collective_seconds = seconds(np.clip(ran[OpClass.COLLECTIVE].length - hidden, 0, collectives))
    entry.copy_wait_seconds = seconds(np.clip(copies.length - copies.shared(compute), 0, moving))
    both = 0.0 if device.is_serial else ran[OpClass.MATRIX].shared(ran[OpClass.VECTOR])
    entry.overlap = Overlap(
        matrix_vector=seconds(min(both, classes[OpClass.MATRIX], classes[OpClass.VECTOR])),
        compute_collective=seconds(min(hidden, collectives, computing)),
        compute_data_movement=seconds(min(ran[OpClass.DATA_MOVEMENT].shared(compute), moving, computing)),
    )
    if len(device.background.rows):
        sent, copied = (_under_way(device, name) for name in (OpClass.COLLECTIVE, OpClass.DATA_MOVEMENT))
        sent_hidden, copied_hidden = (min(time.shared(device.computing), computing) for time in (sent, copied))
        entry.background = BackgroundWork(*map(seconds, (sent.length, sent_hidden, copied.length, copied_hidden)))


def _under_way(device: Device, op_class: OpClass) -> Intervals:
    if not device.working:
        return NEVER
    recorded = Intervals.between(device.working.starts[0], device.working.ends[-1])
    return device.background.during([kind.op_class is op_class for kind in device.background.kinds]) & recorded


def _add_roofline(entry: TracedDevice, capture: Capture, index: int) -> None:
    device, window = capture.devices[index], capture.length / PICOSECONDS
    roofline, trace = device.roofline, capture.trace
    entry.flops_per_second = ratio(roofline.total(FLOPS), window)
    entry.peak_flops_per_second = None if math.isnan(device.peaks.flops) else device.peaks.flops
    entry.flops_fraction = ratio(entry.flops_per_second, entry.peak_flops_per_second)
    entry.hbm_bytes_per_second = ratio(roofline.total(HBM_BYTES), window)
    entry.peak_hbm_bytes_per_second = None if math.isnan(device.peaks.hbm_bytes) else rounded(device.peaks.hbm_bytes)
    entry.memory_bandwidth_fraction = ratio(entry.hbm_bytes_per_second, entry.peak_hbm_bytes_per_second)
    if capture.steps and entry.flops_per_second is not None:
        calls = device.ops.total(capture.in_usual_steps[index].astype(float))
        flops = float(np.nan_to_num(roofline.cost_of_one[:, FLOPS]) @ calls)
        entry.flops_per_step = ratio(flops, len(capture.usual_steps))
    if roofline.is_known:
        entry.memory_bound_seconds = round(float(roofline.seconds[roofline.hbm_bound].sum()), 9)
        entry.compute_bound_seconds = round(float(roofline.seconds[roofline.compute_bound].sum()), 9)
        entry.roofline_fraction = rounded(roofline.nearness())
        labels = trace.label[device.ops.examples].tolist()
        saved = roofline.saved_by_bfloat16(lambda kind: float32_share(trace.labels[labels[kind]].hlo_text))
        entry.bfloat16_saving_seconds = None if saved is None else round(saved, 9)
