"""Small traces with known answers, written as an XSpace or as Chrome JSON. Times are in milliseconds."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from xla_callbacks.schema.codec import as_dict
from xla_callbacks.traces.document import analyse_traces
from xla_callbacks.traces.readers.xplane_schema import message_classes

HOST, TPU = "/host:CPU", "/device:TPU:0"
# The whole format, for the protobuf library to write what our own decoder must read.
PROTO = message_classes(
    {
        "Space": ["repeated Plane planes 1", "repeated string warnings 3", "repeated string hostnames 4"],
        "Plane": [
            "int64 id 1",
            "string name 2",
            "repeated Line lines 3",
            "repeated Entry events 4",
            "repeated Entry names 5",
            "repeated Stat stats 6",
        ],
        "Line": ["int64 id 1", "string name 2", "int64 timestamp_ns 3", "repeated Event events 4"],
        "Event": ["int64 id 1", "int64 offset 2", "int64 duration 3", "repeated Stat stats 4", "int64 occurrences 5"],
        "Stat": [
            "int64 id 1",
            "double real 2",
            "uint64 unsigned 3",
            "int64 signed 4",
            "string text 5",
            "bytes data 6",
            "uint64 ref 7",
        ],
        "Entry": ["int64 key 1", "Metadata value 2"],
        "Metadata": ["int64 id 1", "string name 2", "string display_name 4", "repeated Stat stats 5"],
    }
)
ON_METADATA = ("hlo_category", "tf_op", "flops", "bytes_accessed", "memory_access_breakdown", "program_id", "symbol_id")


class Event(NamedTuple):
    name: str
    start: float
    length: float
    stats: dict[str, Any]


class Recording:
    def __init__(self, hostname: str | None = None) -> None:
        self.hostname = hostname
        self.lines: dict[str, dict[str, list[Event]]] = defaultdict(lambda: defaultdict(list))
        self.stats: dict[str, dict[str, Any]] = defaultdict(dict)
        self.programs: dict[str, bytes] = {}  # compiled HLO, by name

    def add(self, plane: str, line: str, event: str, start: float, end: float, /, **stats: Any) -> "Recording":
        self.lines[plane][line].append(Event(event, start, end - start, stats))
        return self

    def host(self, name: str, start: float, end: float, thread: str = "python", **stats: Any) -> "Recording":
        return self.add(HOST, thread, name, start, end, **stats)

    def step(self, number: int, start: float, end: float) -> "Recording":
        return self.host("train", start, end, _r=1, step_num=number)

    def op(self, name: str, category: str, start: float, end: float, device: str = TPU, **stats: Any) -> "Recording":
        return self.add(device, "XLA Ops", name, start, end, hlo_category=category, **stats)

    def run(self, program: str, start: float, *lengths: float, **stats: Any) -> "Recording":
        """One run of a program, with an op for each length."""
        self.add(TPU, "XLA Modules", program, start, start + sum(lengths))
        for index, length in enumerate(lengths):
            self.op(f"{program}_op.{index}", "convolution fusion", start, start + length, **stats)
            start += length
        return self

    def xplane(self) -> bytes:
        space = PROTO["Space"](hostnames=[self.hostname] if self.hostname else [])
        for number, name in enumerate({**self.lines, **self.stats}):
            _fill_plane(space.planes.add(id=number, name=name), self.lines.get(name, {}), self.stats.get(name, {}))
        if self.programs:
            plane = space.planes.add(name="/host:metadata", names=[{"key": 1, "value": {"id": 1, "name": "Hlo Proto"}}])
            for name, data in self.programs.items():
                program_id = int(name[:-1].rpartition("(")[2])
                plane.events.add(
                    key=program_id, value={"id": program_id, "name": name, "stats": [{"id": 1, "data": data}]}
                )
        return space.SerializeToString()

    def events(self) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        for pid, (plane, lines) in enumerate(self.lines.items()):
            events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": plane}})
            for tid, (line, own) in enumerate(lines.items()):
                place = {"pid": pid, "tid": tid}
                events.append({"ph": "M", **place, "name": "thread_name", "args": {"name": line}})
                for name, start, length, stats in own:
                    args = {stat: str(value) for stat, value in stats.items()}
                    events.append(
                        {"ph": "X", **place, "name": name, "ts": start * 1e3, "dur": length * 1e3, "args": args}
                    )
        return events

    def chrome(self) -> bytes:
        return json.dumps({"displayTimeUnit": "ns", "traceEvents": [*self.events(), {}]}).encode()


def _fill_plane(plane: Any, lines: dict[str, list[Event]], plane_stats: dict[str, Any]) -> None:
    names: dict[str, int] = {}
    described: dict[Any, int] = {}

    def name_id(name: str) -> int:
        return names.setdefault(name, len(names) + 1)

    def add_stats(owner: Any, stats: dict[str, Any], *, by_reference: bool = False) -> None:
        for stat, value in stats.items():
            field = {float: "real", bytes: "data", int: "signed", str: "ref" if by_reference else "text"}[type(value)]
            owner.stats.add(id=name_id(stat), **{field: name_id(value) if field == "ref" else value})

    add_stats(plane, plane_stats)
    for number, (line_name, events) in enumerate(lines.items(), 1):
        line = plane.lines.add(id=number, name=line_name, timestamp_ns=number)  # each line has its own origin
        for name, start, length, stats in events:
            fixed = {stat: stats[stat] for stat in ON_METADATA if stat in stats}
            key = (name, stats.get("long_name"), *fixed.items())
            if key not in described:
                described[key] = len(described) + 1
                metadata = plane.events.add(key=described[key]).value
                metadata.id, metadata.name = described[key], stats.get("long_name", name)
                metadata.display_name = name if "long_name" in stats else ""
                add_stats(metadata, fixed)
            offset = round(start * 1e9) - number * 1000
            event = line.events.add(id=described[key], offset=offset, duration=round(length * 1e9))
            add_stats(event, {s: v for s, v in stats.items() if s not in (*fixed, "long_name")}, by_reference=True)
    for name, key in names.items():
        plane.names.add(key=key, value={"id": key, "name": name})


def analysed(paths: list[str], **options: Any) -> dict[str, Any]:
    """The analysis as `report --json` prints it."""
    return as_dict(analyse_traces(paths, **options))


def write(path: Path, data: bytes) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(path)


def training(*, load: float = 5, compute: float = 90, steps: int = 3, first: int = 11, name: str = "vm") -> Recording:
    """Each step loads, traces for 5 ms, and waits while the device multiplies."""
    recording, length = Recording(name), load + 5 + compute
    for index in range(steps):
        start = index * length
        launch, end = start + load + 5, start + length
        recording.step(first + index, start, end).host("data_loading", start, start + load)
        recording.host("TensorCollectionBarrier", launch, end).op("fusion.1", "convolution fusion", launch, end)
    return recording
