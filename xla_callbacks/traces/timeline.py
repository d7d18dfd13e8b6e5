"""A picture of the window that is small enough to embed: a few lanes of labelled segments."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from xla_callbacks.schema.names import STEP_PARTS
from xla_callbacks.schema.trace import Lane, LaneKind, Segment, TraceTimeline
from xla_callbacks.traces.capture import Capture
from xla_callbacks.traces.figures import PICOSECONDS, seconds
from xla_callbacks.traces.intervals import Intervals

SEGMENTS = 300
STEP_SEGMENTS = 40
DEVICES = 4
SLICES = (1000, 500, 250, 125, 50)  # with the last, five lanes and the steps always fit


class _LaneTimes(NamedTuple):
    name: str
    kind: LaneKind
    times: list[tuple[str, Intervals]]  # with their labels
    filled: Intervals


def timeline(capture: Capture, host: str) -> TraceTimeline | None:
    lanes = [
        _LaneTimes(device.name, LaneKind.DEVICE, list(device.by_class.items()), device.working)
        for device in capture.devices[:DEVICES]
    ]
    if capture.thread is not None:
        parts = {part: capture.parts[part] for part in STEP_PARTS}
        lanes.insert(0, _LaneTimes("host", LaneKind.HOST, list(parts.items()), Intervals.union(parts.values())))
    if not lanes or not seconds(capture.length):
        return None
    steps = _step_segments(capture)
    for slices in SLICES:
        drawn = [_segments(capture, lane, slices) for lane in lanes]
        if len(steps) + sum(map(len, drawn)) <= SEGMENTS:
            break
    rows = [Lane(lane.name, lane.kind, own) for lane, own in zip(lanes, drawn, strict=True)]
    if steps:
        rows.insert(0, Lane("steps", LaneKind.STEPS, steps))
    return TraceTimeline(host, seconds(capture.length), rows)


def _segments(capture: Capture, lane: _LaneTimes, slices: int) -> list[Segment]:
    """Cut the window into equal slices, and join neighbours that have the same main label and about the same fill."""
    edges = np.linspace(capture.start, capture.end, slices + 1)
    main = np.argmax([time.within(edges[:-1], edges[1:]) for _, time in lane.times], axis=0)
    fill = np.clip(lane.filled.within(edges[:-1], edges[1:]) * slices / capture.length, 0, 1)
    looks = zip(main.tolist(), np.ceil(fill * 3).tolist(), strict=True)
    labels, segments, first = [str(label) for label, _ in lane.times], [], 0
    for (label, level), run in itertools.groupby(looks):
        last = first + len(list(run))
        if level:
            segments.append(_segment(capture, edges[first], edges[last], labels[label], fill[first:last].mean()))
        first = last
    return segments


def _step_segments(capture: Capture) -> list[Segment]:
    steps, segments = capture.steps, []
    together = max(math.ceil(len(steps) / STEP_SEGMENTS), 1)
    for first in range(0, len(steps), together):
        last = min(first + together, len(steps)) - 1
        label = f"{steps.names[first]} {steps.numbers[first]}" + (f"-{steps.numbers[last]}" if last > first else "")
        segments.append(_segment(capture, steps.start[first], steps.end[last], label, 1.0))
    return segments


def _segment(capture: Capture, start: float, end: float, label: str, fill: float) -> Segment:
    digits = 5 - math.ceil(math.log10(capture.length / PICOSECONDS))  # finer than any screen
    start, end = (round(float(time - capture.start) / PICOSECONDS, digits) for time in (start, end))
    return Segment(start, round(end - start, digits), label, max(round(float(fill), 2), 0.01))
