"""The reader of Chrome trace JSON, as xprof, JAX and torch.profiler write it."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from xla_callbacks.base.text import counted
from xla_callbacks.schema.names import FORMAT_VERSION
from xla_callbacks.traces.readers.json_stream import JsonStream
from xla_callbacks.traces.readers.limits import Unreadable
from xla_callbacks.traces.table import LABEL_STATS, LARGEST_NUMBER, NUMBER_STATS, Column, Label, Trace, Track, as_number

Event = dict[str, Any]  # as the file has it, before any check

EVENT_CAPS = (1_000_000, 5_000_000)  # where the profiler's JSON export stops, in older and newer releases
KINETO_SCHEMA = 1

# torch.profiler has its own words for the same things.
_NUMBERS = {stat: stat for stat in NUMBER_STATS} | {"correlation": "correlation_id", "bytes": "size"}
_GPU_CATEGORIES = ("kernel", "Kernel", "gpu_memcpy", "gpu_memset", "Memcpy", "Memset")
_SUMMARY_CATEGORIES = ("Trace", "gpu_user_annotation", "overhead")
_PROFILER_STEP = re.compile(r"ProfilerStep#(\d+)")
_STATS = frozenset([*LABEL_STATS, *_NUMBERS])


def read_chrome(chunks: Iterator[bytes]) -> Trace:
    stream, reader = JsonStream(chunks), _ChromeReader()
    if stream.peek() == "[":
        reader.add_all(stream.items())
        if not reader.recognised:
            raise Unreadable("is JSON but not a trace: its array holds no trace events")
    else:
        _read_object(stream, reader)
    stream.finish()
    trace = reader.finish()
    if stream.left_open:
        trace.notes.append("The file's array of events is not closed, so its writer may have been stopped early.")
    return trace


def _read_object(stream: JsonStream, reader: "_ChromeReader") -> None:
    header: dict[str, Any] = {}
    for key in stream.keys():  # noqa: SIM118 (not a dict)
        if key == "traceEvents" and stream.peek() == "[":
            reader.add_all(stream.items())
            header[key] = True
            continue
        value = stream.value()
        if key in ("type", "format_version", "schemaVersion", "host_name"):
            header[key] = value
        _check_version(key, value)
    if "traceEvents" not in header:
        if "format_version" in header and header.get("type") in ("run", "trace"):
            raise Unreadable(f"is the summary of a {header['type']}, not a trace file")
        raise Unreadable('is JSON but not a trace: it has no "traceEvents" array')
    if isinstance(header.get("host_name"), str):
        reader.host = header["host_name"]


def _check_version(key: str, value: Any) -> None:
    known = {"format_version": FORMAT_VERSION, "schemaVersion": KINETO_SCHEMA}.get(key)
    if known is not None and as_number(value) > known:
        raise Unreadable(f"has {key} {as_number(value):g}, and this release reads {known}; upgrade xla-callbacks")


class _ChromeReader:
    def __init__(self) -> None:
        self.host: str | None = None
        self.recognised = 0
        self._malformed = 0
        self._names: dict[tuple[Any, ...], str] = {}  # of processes by (pid,), and of threads by (pid, tid)
        self._tracks: dict[tuple[Any, Any, bool], int] = {}  # by pid, tid and whether it is a GPU's stream
        self._labels: dict[tuple[Any, ...], int] = {}  # by name and stats
        self._open: dict[tuple[Any, Any], list[Event]] = defaultdict(list)
        self._track, self._label, self._start, self._duration = array("i"), array("i"), array("d"), array("d")
        self._numbers: dict[str, tuple[array, array]] = defaultdict(lambda: (array("q"), array("d")))

    def add_all(self, events: Iterable[Any]) -> None:
        handlers = {"X": self._complete, "B": self._begin, "E": self._end, "M": self._metadata, "i": self._instant}
        for event in events:
            # Checking each field's type first would double the cost of the million events that are well formed.
            try:
                if event:  # xprof ends its array with {}
                    if handler := handlers.get(event["ph"]):
                        handler(event)
                    self.recognised += 1
            except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
                self._malformed += 1

    def _complete(self, event: Event) -> None:
        category, name, args = event.get("cat"), event.get("name", ""), event.get("args") or {}
        if category in _SUMMARY_CATEGORIES:
            return
        start, duration = float(event["ts"]), float(event.get("dur", 0))
        if not (abs(start) < LARGEST_NUMBER and 0 <= duration < LARGEST_NUMBER):
            raise ValueError("not a time")
        if category == "user_annotation":
            name, args = _annotation(name, args)
        stats = [stat for stat in args.items() if stat[0] in _STATS]
        key = (name, *[stat for stat in stats if stat[0] not in _NUMBERS]) if stats else (name,)
        label = self._labels.setdefault(key, len(self._labels))
        place = (event.get("pid"), event.get("tid"), category in _GPU_CATEGORIES)
        self._track.append(self._tracks.setdefault(place, len(self._tracks)))
        for stat, value in stats:
            if stat in _NUMBERS:
                rows, values = self._numbers[_NUMBERS[stat]]
                rows.append(len(self._start))
                values.append(as_number(value))
        self._label.append(label)
        self._start.append(start)
        self._duration.append(duration)

    def _begin(self, event: Event) -> None:
        self._open[event.get("pid"), event.get("tid")].append(event)

    def _end(self, event: Event) -> None:
        if stack := self._open[event.get("pid"), event.get("tid")]:
            begin = stack.pop()
            args = {**(begin.get("args") or {}), **(event.get("args") or {})}
            self._complete({**begin, "dur": float(event["ts"]) - float(begin["ts"]), "args": args})

    def _metadata(self, event: Event) -> None:
        if event["name"] == "process_name":
            self._names[(event.get("pid"),)] = str(event["args"]["name"])
        elif event["name"] == "thread_name":
            self._names[event.get("pid"), event.get("tid")] = str(event["args"]["name"])

    def _instant(self, event: Event) -> None:
        args = event.get("args") or {}
        if event.get("name") == "[memory]" and args["Device Type"] != 0:  # torch.profiler's; type 0 is the host
            args = {"allocator_name": f"GPU:{args['Device Id']}", "bytes_allocated": args["Total Allocated"]}
        if "bytes_allocated" in args:
            self._complete({**event, "args": args})

    def finish(self) -> Trace:
        start, duration = np.array(self._start), np.array(self._duration)
        start = np.rint((start - (start.min() if len(start) else 0)) * 1e6)
        return Trace(
            tracks=[self._track_of(*place) for place in self._tracks],
            labels=[Label(str(name), {stat: str(value) for stat, value in stats}) for name, *stats in self._labels],
            track=np.array(self._track, np.int32),
            label=np.array(self._label, np.int32),
            start=start,
            end=start + np.rint(duration * 1e6),
            numbers={stat: Column.of(np.array(r), np.array(v)) for stat, (r, v) in self._numbers.items()},
            process_stats={name: {} for key, name in self._names.items() if len(key) == 1},
            host=self.host,
            notes=list(self._notes()),
        )

    def _track_of(self, pid: Any, tid: Any, on_gpu: bool) -> Track:
        if on_gpu:
            return Track(f"/device:GPU:{pid}", f"Stream #{tid}")
        return Track(self._names.get((pid,), str(pid)), self._names.get((pid, tid), str(tid)))

    def _notes(self) -> Iterator[str]:
        for cap in EVENT_CAPS:
            if len(self._start) <= cap <= self.recognised <= cap * 1.01:
                yield (
                    f"The file stops at the JSON export's event cap of {cap:,}, so later events are missing; "
                    "the .xplane.pb file of the same capture has them."
                )
        if self._malformed:
            yield f"Left out {counted(self._malformed, 'malformed event')}."
        if unfinished := sum(map(len, self._open.values())):
            yield f"Left out {counted(unfinished, 'event')} that began and never ended."


def _annotation(name: str, args: Event) -> tuple[str, Event]:
    """torch.profiler's steps and `record_function` spans, as markers and scopes."""
    if step := _PROFILER_STEP.fullmatch(name):
        return "ProfilerStep", {**args, "step_num": step[1]}
    return name, {**args, "scope": 1}
