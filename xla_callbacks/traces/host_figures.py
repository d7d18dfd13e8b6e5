"""The entries of a host, of its steps and of its idle gaps in the document."""

import numpy as np

from xla_callbacks.schema.trace import CompileTotals, CopyTotals, IdleGap, TracedHost, TracedStep
from xla_callbacks.traces.capture import Capture
from xla_callbacks.traces.devices import Device
from xla_callbacks.traces.figures import clipped, ratio, seconds
from xla_callbacks.traces.host import allocation_waits, compile_totals
from xla_callbacks.traces.intervals import Intervals
from xla_callbacks.traces.op_kinds import CLASSES
from xla_callbacks.traces.table import Floats, Ints

STEPS = 20
GAPS = 8
MARKER_GAP_FRACTION = 0.01  # of a step; less time between two markers is their own cost
GAP_FRACTION = 0.001  # of the window; shorter gaps are the ordinary pauses between ops


def host_figures(capture: Capture, name: str, rank: int | None, file: str) -> TracedHost:
    busy = capture.host_busy.length if capture.host_busy else None
    # A copy may lie before the first known work of the host, but not in time that is left out.
    edges = (capture.start if capture.missed[0] else -np.inf, capture.end if capture.missed[1] else np.inf)
    blocked = allocation_waits(capture.trace, capture.landmarks)
    host = TracedHost(
        name=name,
        rank=rank,
        file=clipped(file),
        events=len(capture.trace),
        seconds=seconds(capture.length),
        steps=len(capture.steps),
        parts={part: seconds(time.length) for part, time in capture.parts.items()},
        busy_seconds=None if busy is None else seconds(busy),
        to_device=capture.to_device.totals(*edges),
        from_device=capture.from_device.totals(*edges),
        compiles=compile_totals(capture.compiles),
        step_attribution=capture.attributions[0][1] if capture.attributions else None,
        step_seconds=_step_seconds(capture),
        steps_inferred=capture.steps.is_inferred,
        framework=capture.framework,
        unrecorded_seconds=seconds(sum(capture.missed)),
        allocation_wait_seconds=None if blocked is None else seconds(blocked.shared(capture.window)),
    )
    if (working := capture.working) is not None:
        host.idle_parts = {part: seconds(time.length - time.shared(working)) for part, time in capture.parts.items()}
        host.device_busy_seconds = seconds(working.length)
        host.device_host_ratio = ratio(working.length, busy)
        host.overlap_seconds = None if busy is None else seconds(capture.host_busy.shared(working))
    if not capture.landmarks.host_tracks[capture.trace.track].any():
        # Without the host's events, none seen is not the same as none made.
        host.to_device = host.to_device if host.to_device.count else CopyTotals()
        host.from_device = host.from_device if host.from_device.count else CopyTotals()
        host.compiles = host.compiles if host.compiles.count else CompileTotals()
    return host


def _step_seconds(capture: Capture) -> float | None:
    """The mean time from one step to the next."""
    steps, usual = capture.steps, capture.usual_steps
    if not steps or steps.inferred_period is not None:
        return None if steps.inferred_period is None else seconds(steps.inferred_period)
    marked = float((steps.end - steps.start)[usual].mean())
    # A loader is often called between two markers. The median leaves out the odd evaluation or checkpoint.
    between = float(np.median(steps.start[usual[1:]] - steps.end[usual[:-1]])) if len(usual) > 1 else 0.0
    on_the_host = marked + (between if between > MARKER_GAP_FRACTION * marked else 0)
    # A host that runs ahead closes its markers sooner than the device can follow.
    return seconds(max([on_the_host, *capture.work_per_step]))


def step_work(capture: Capture) -> list[tuple[Floats, Floats]]:
    """For each device, the working time of each listed step, and its self time by step and class."""
    count = min(len(capture.steps), STEPS)
    devices = zip(capture.devices, capture.attributions, strict=False)
    return [_work_by_step(device, step, count) for device, (step, _) in devices]


def _work_by_step(device: Device, step: Ints, count: int) -> tuple[Floats, Floats]:
    ops = device.ops
    listed = np.flatnonzero((step >= 0) & (step < count))
    chosen = (listed[own] for own in (step[listed] == np.arange(count)[:, None]))
    working = np.array([Intervals.covering(ops.start[own], ops.finish[own]).length for own in chosen])
    op_class = np.array([CLASSES.index(kind.op_class) for kind in ops.kinds], np.int8)[ops.kind[listed]]
    cells = np.bincount(step[listed] * len(CLASSES) + op_class, device.self_time[listed], count * len(CLASSES))
    return working, cells.reshape(count, len(CLASSES)).astype(float)


def step_figures(capture: Capture, work: list[tuple[Floats, Floats]]) -> list[TracedStep]:
    return [_step(capture, index, work) for index in range(min(len(capture.steps), STEPS))]


def _step(capture: Capture, index: int, work: list[tuple[Floats, Floats]]) -> TracedStep:
    steps = capture.steps
    start, end = steps.start[index], steps.end[index]
    marker = Intervals.between(start, end)
    host_busy = capture.host_busy & marker
    device_busy = float(np.mean([working[index] for working, _ in work])) if work else None
    classes = np.mean([by_class[index] for _, by_class in work], axis=0) if work else None
    # The device may have been working for an earlier step, which is not this one's overlap.
    both = None if capture.working is None else min(host_busy.shared(capture.working), device_busy or 0)
    compiles = [one for one in capture.compiles if one.step_index == index]
    return TracedStep(
        step=steps.numbers[index],
        name=steps.names[index],
        start_seconds=seconds(start - capture.start),
        seconds=seconds(end - start),
        parts={part: seconds(time.shared(marker)) for part, time in capture.parts.items()},
        device_busy_seconds=None if device_busy is None else seconds(device_busy),
        classes=None if classes is None else dict(zip(CLASSES, map(seconds, classes), strict=True)),
        device_host_ratio=ratio(device_busy, host_busy.length),
        overlap_seconds=None if both is None else seconds(both),
        to_device=capture.to_device.totals(start, end),
        from_device=capture.from_device.totals(start, end),
        compiles=len(compiles),
        graph_hashes=[one.graph_hash for one in compiles if one.graph_hash][:3],
    )


def idle_gaps(capture: Capture, host: str) -> list[IdleGap]:
    if capture.working is None:
        return []
    idle = capture.window - capture.working
    lengths = idle.ends - idle.starts
    large = np.flatnonzero(lengths >= GAP_FRACTION * capture.length)
    longest = large[np.argsort(-lengths[large], kind="stable")[:GAPS]]
    if not len(longest):
        return []
    trace = capture.trace
    witnesses = capture.landmarks.on_host(np.flatnonzero(trace.end - trace.start >= lengths[longest[-1]] / 2))
    if capture.steps:
        witnesses = witnesses[trace.track[witnesses] == capture.thread]
    return [_gap(capture, host, idle.starts[gap], idle.ends[gap], witnesses) for gap in longest]


def _gap(capture: Capture, host: str, start: float, end: float, witnesses: Ints) -> IdleGap:
    trace, gap = capture.trace, Intervals.between(start, end)
    covered = np.minimum(trace.end[witnesses], end) - np.maximum(trace.start[witnesses], start)
    covering = witnesses[covered >= (end - start) / 2]
    innermost = covering[np.argmin(trace.end[covering] - trace.start[covering])] if len(covering) else None
    return IdleGap(
        host=host,
        start_seconds=seconds(start - capture.start),
        seconds=seconds(end - start),
        step=capture.steps.number_at((start + end) / 2),
        part=max(capture.parts, key=lambda part: capture.parts[part].shared(gap)),
        span=None if innermost is None else clipped(trace.label_of(innermost).name),
    )
