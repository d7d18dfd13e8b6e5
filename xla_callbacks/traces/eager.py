"""The operators of an eager trace: their time on the host, and which of them launched each kernel."""

from collections import defaultdict

import numpy as np

from xla_callbacks.traces.figures import clipped
from xla_callbacks.traces.intervals import by_track, nesting_order, parents, self_times
from xla_callbacks.traces.landmarks import Landmarks
from xla_callbacks.traces.table import Floats, Ints, Mask, Trace, look_up


def host_operators(trace: Trace, landmarks: Landmarks, counted: Mask | None = None) -> dict[str, tuple[int, float]]:
    """The calls and the self time of each `aten::` operator. `counted` chooses among the trace's events."""
    totals: dict[str, tuple[int, float]] = defaultdict(lambda: (0, 0.0))
    for rows in by_track(trace, landmarks.on_host(landmarks.rows("operator", "get_scalar"))):
        times = self_times(trace.start[rows], trace.end[rows])
        if counted is not None:
            rows, times = rows[counted[rows]], times[counted[rows]]
        calls, time = np.bincount(trace.label[rows]), np.bincount(trace.label[rows], times)
        for label in np.flatnonzero(calls).tolist():
            name = clipped(trace.labels[label].name)
            totals[name] = (totals[name][0] + int(calls[label]), totals[name][1] + float(time[label]))
    return dict(totals)


def launching_operators(trace: Trace, landmarks: Landmarks, kernels: Ints) -> Ints:
    """For each kernel, the label of the innermost operator around the call that launched it, or -1."""
    column = trace.column("correlation_id")
    calls = landmarks.on_host(column.rows)
    operators = landmarks.on_host(landmarks.rows("operator", "get_scalar"))
    is_call = np.zeros(len(trace), bool)
    is_call[calls] = True
    ids: list[Floats] = [np.empty(0)]
    labels: list[Floats] = [np.empty(0)]
    for rows in by_track(trace, np.union1d(calls, operators)):
        rows = rows[nesting_order(trace.start[rows], trace.end[rows])]
        parent = parents(trace.end[rows])
        inside = np.flatnonzero(is_call[rows] & (parent >= 0) & ~is_call[rows[parent]])
        ids.append(column.at(rows[inside]))
        labels.append(trace.label[rows[parent[inside]]].astype(float))
    found = look_up(column.at(kernels), np.concatenate(ids), np.concatenate(labels))
    return np.nan_to_num(found, nan=-1).astype(np.int64)
