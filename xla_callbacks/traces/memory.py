"""Device memory, from the state that allocators record with each allocation and release."""

import re
from collections import defaultdict

import numpy as np

from xla_callbacks.schema.trace import Allocator
from xla_callbacks.traces.figures import clipped, rounded, whole_number
from xla_callbacks.traces.table import Ints, Trace, as_number

_ON_HOST = re.compile("host|cpu", re.IGNORECASE)


def memory_figures(trace: Trace, host: str) -> list[Allocator]:
    rows = trace.column("bytes_allocated").rows
    # A GPU's allocators have names, and a TPU's have the device's index.
    indices = np.nan_to_num(trace.column("index_on_host").at(rows), nan=-1)
    allocators: dict[tuple[str, float], list[int]] = defaultdict(list)
    for row, label, index in zip(rows.tolist(), trace.label[rows].tolist(), indices.tolist(), strict=True):
        allocators[trace.labels[label].stats.get("allocator_name", ""), index].append(row)
    return [
        _allocator(trace, np.array(own), host, clipped(name, 40) or _device(index))
        for (name, index), own in allocators.items()
        if not _ON_HOST.search(name)
    ]


def _device(index: float) -> str:
    return f"device {index:.0f}" if index >= 0 else "device"


def _allocator(trace: Trace, rows: Ints, host: str, name: str) -> Allocator:
    used = trace.column("bytes_allocated").at(rows) + np.nan_to_num(trace.column("bytes_reserved").at(rows))
    fullest = int(used.argmax())
    at_peak = rows[fullest : fullest + 1]
    limit = used[fullest] + trace.column("bytes_available").at(at_peak)[0]
    if np.isnan(limit):  # torch.profiler states the size of a GPU's memory once, in its header
        limit = as_number(trace.process_stats.get(f"/device:{name}", {}).get("memory_size"))
    peak = np.maximum(np.fmax.reduce(trace.column("peak_bytes_in_use").at(rows)), used[fullest])
    fragmentation = trace.column("fragmentation").at(at_peak)[0]
    return Allocator(
        host=host,
        name=name,
        peak_bytes=whole_number(peak),
        traced_peak_bytes=int(used[fullest]),
        limit_bytes=whole_number(limit),
        headroom_bytes=whole_number(limit - np.fmax(peak, used[fullest])),
        fragmentation=None if np.isnan(fragmentation) else rounded(fragmentation),
        reserved_bytes=whole_number(trace.column("bytes_reserved").at(at_peak)[0]),
    )
