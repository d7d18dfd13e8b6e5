"""What the host did: the parts of its training thread's time, its copies and its compiles."""

import re
from dataclasses import dataclass

import numpy as np

from xla_callbacks.diagnosis.traces.evidence import TracedCompile
from xla_callbacks.schema.names import STEP_PARTS, Part
from xla_callbacks.schema.trace import CompiledGraph, CompileTotals, CopyTotals
from xla_callbacks.traces.figures import clipped, seconds
from xla_callbacks.traces.intervals import NEVER, Intervals
from xla_callbacks.traces.landmarks import COMPILES, LAUNCHES, Landmarks
from xla_callbacks.traces.steps import Steps
from xla_callbacks.traces.table import Floats, Ints, Trace, as_number

BUSY_PARTS = (Part.INPUT, Part.TRANSFER, Part.TRACING, Part.COMPILE)
GRAPHS = 10
BLOCKED_ALLOCATION = 1e9  # picoseconds; an allocation that finds room takes some microseconds

_BUILDING = ("jax_call", "operator", "optimizer_step", "phase", "barrier", *LAUNCHES)
_READS = ("get", "get_scalar", "blocking_copy")
_LOOP_ROLES = ("loading", "waiting", "put", *_BUILDING, *_READS, *COMPILES)


def training_thread(trace: Trace, landmarks: Landmarks, steps: Steps) -> int | None:
    """The track with the step markers, else the one that most looks like a training loop."""
    if steps.track is not None:
        return steps.track
    rows = landmarks.on_host(landmarks.rows(*_LOOP_ROLES))
    return int(np.bincount(trace.track[rows]).argmax()) if len(rows) else None


def host_parts(
    trace: Trace, landmarks: Landmarks, steps: Steps, thread: int | None, working: Intervals | None
) -> dict[Part, Intervals]:
    """When the training thread was in each part. `working` is when a device worked, if the trace shows that."""

    def spans(*roles: str) -> Intervals:
        return Intervals.of(trace, landmarks.rows(*roles, track=-1 if thread is None else thread))

    loading, reads = spans("loading"), spans(*_READS)
    # Spans nest, as when a loader runs the barrier and the barrier compiles. The first claim on a moment wins.
    claims = [
        (Part.COMPILE, spans(*COMPILES)),
        (Part.DEVICE_WAIT, spans("waiting")),
        (Part.DEVICE_WAIT, reads if working is None else reads & working),  # a read first waits for its value
        (Part.TRANSFER, reads | spans("put")),
        (Part.TRACING, spans("barrier", *LAUNCHES)),
        # A prefetching loader copies on another thread, while this one waits for the batch.
        (Part.TRANSFER, loading & Intervals.of(trace, landmarks.rows("put"))),
        (Part.INPUT, loading),
        (Part.TRACING, spans(*_BUILDING) | steps.time),
    ]
    parts = dict.fromkeys(STEP_PARTS, NEVER)
    taken = NEVER
    for part, claim in claims:
        parts[part] |= claim - taken
        taken |= claim
    return parts


def allocation_waits(trace: Trace, landmarks: Landmarks) -> Intervals | None:
    """When a thread waited for device memory to come free. None if the trace records no allocations."""
    if not len(rows := landmarks.on_host(landmarks.rows("allocation"))):
        return None
    return Intervals.of(trace, rows[trace.end[rows] - trace.start[rows] >= BLOCKED_ALLOCATION])


@dataclass(frozen=True)
class Copies:
    """The copies in one direction. Their number, time and size each show best at another level of the stack."""

    start: Floats
    time: Intervals
    sized_start: Floats
    sizes: Floats

    @classmethod
    def find(cls, trace: Trace, landmarks: Landmarks, levels: tuple[str, ...]) -> "Copies":
        for level in levels:
            sized = landmarks.rows(level)
            sizes = _sizes(trace, sized)
            if (known := sizes > 0).any():
                break
        # An eager read spans its wait for the device too, so it only stands in for a copy that was not recorded.
        copies = landmarks.rows(*(level for level in levels if level != "get_scalar"))
        time = Intervals.of(trace, copies if len(copies) else landmarks.rows(*levels))
        return cls(trace.start[landmarks.acts(levels)], time, trace.start[sized[known]], sizes[known])

    def totals(self, start: float, end: float) -> CopyTotals:
        """From `start` until `end`."""
        sizes = self.sizes[(start <= self.sized_start) & (self.sized_start < end)]
        return CopyTotals(
            count=int(((start <= self.start) & (self.start < end)).sum()),
            seconds=seconds((self.time & Intervals.between(start, end)).length),
            bytes=int(sizes.sum()) if len(sizes) else None,
        )


def _sizes(trace: Trace, rows: Ints) -> Floats:
    sizes = trace.column("size").at(rows)
    labels, which = np.unique(trace.label[rows], return_inverse=True)
    details = (re.search(r"size:(\d+)", trace.labels[label].stats.get("memcpy_details", "")) for label in labels)
    return np.fmax(sizes, np.array([as_number(match and match[1]) for match in details])[which])


def find_compiles(trace: Trace, landmarks: Landmarks, steps: Steps) -> list[TracedCompile]:
    rows = landmarks.acts(COMPILES)
    return [
        TracedCompile(
            graph_hash=clipped(trace.label_of(row).stats.get("graph_hash", ""), 40) or None,
            step_index=index,
            step=steps.numbers[index] if index >= 0 else None,
            seconds=seconds(trace.end[row] - trace.start[row]),
        )
        for row, index in zip(rows, steps.index_at(trace.start[rows]).tolist(), strict=True)
    ]


def compile_totals(compiles: list[TracedCompile]) -> CompileTotals:
    longest = sorted(compiles, key=lambda one: -one.seconds)[:GRAPHS]
    return CompileTotals(
        count=len(compiles),
        seconds=round(sum((one.seconds for one in compiles), 0.0), 9),
        longest_seconds=longest[0].seconds if longest else None,
        graphs=[CompiledGraph(one.graph_hash, one.step, one.seconds) for one in longest],
    )
