"""The reader of Chrome trace JSON, as xprof, JAX and torch.profiler write it."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from xla_callbacks.base.text import counted
from xla_callbacks.schema.names import FORMAT_VERSION
from xla_callbacks.traces.readers import kineto
from xla_callbacks.traces.readers.json_stream import JsonStream
from xla_callbacks.traces.readers.kineto import EventSide
from xla_callbacks.traces.readers.limits import Unreadable
from xla_callbacks.traces.table import LABEL_STATS, LARGEST_NUMBER, NUMBER_STATS, Column, Label, Trace, as_number

Event = dict[str, Any]  # as the file has it, before any check

EVENT_CAPS = (1_000_000, 5_000_000)  # where the profiler's JSON export stops, in older and newer releases

# torch.profiler has its own words for the same things.
_NUMBERS = {stat: stat for stat in NUMBER_STATS} | {"correlation": "correlation_id", "bytes": "size"}
_STATS = frozenset([*LABEL_STATS, *_NUMBERS])
# Looking a member up on its enum is slow enough to show, for each of a million events.
_HOST, _ANNOTATION, _SUMMARY, _UNKNOWN = EventSide.HOST, EventSide.ANNOTATION, EventSide.SUMMARY, EventSide.UNKNOWN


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
        if key in ("type", "format_version", "schemaVersion", "host_name", "deviceProperties"):
            header[key] = value
        _check_version(key, value)
    if "traceEvents" not in header:
        if "format_version" in header and header.get("type") in ("run", "trace"):
            raise Unreadable(f"is the summary of a {header['type']}, not a trace file")
        raise Unreadable('is JSON but not a trace: it has no "traceEvents" array')
    reader.is_kineto = "schemaVersion" in header
    reader.gpus = kineto.device_stats(header.get("deviceProperties"))
    if isinstance(header.get("host_name"), str):
        reader.host = header["host_name"]


def _check_version(key: str, value: Any) -> None:
    known = {"format_version": FORMAT_VERSION, "schemaVersion": kineto.SCHEMA_VERSION}.get(key)
    if known is not None and as_number(value) > known:
        raise Unreadable(f"has {key} {as_number(value):g}, and this release reads {known}; upgrade xla-callbacks")


class _ChromeReader:
    def __init__(self) -> None:
        self.host: str | None = None
        self.is_kineto = False
        self.gpus: dict[int, dict[str, str]] = {}
        self.recognised = 0
        self._malformed = 0
        self._processes = kineto.Processes()
        self._places: dict[tuple[Any, Any, EventSide], int] = {}  # by pid, tid and side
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
        category, name, args = event.get("cat", ""), event.get("name", ""), event.get("args") or {}
        side = kineto.SIDES.get(category, _UNKNOWN)
        if side is _SUMMARY:
            return
        start, duration = float(event["ts"]), float(event.get("dur", 0))
        if not (abs(start) < LARGEST_NUMBER and 0 <= duration < LARGEST_NUMBER):
            raise ValueError("not a time")
        if side is _ANNOTATION or (category and name.startswith("ProfilerStep#")):
            side, (name, args) = _ANNOTATION, kineto.annotation(name, args)
        stats = [stat for stat in args.items() if stat[0] in _STATS]
        if category and side is not _HOST:  # on a device that we do not know, it may be all that tells a copy
            stats.append(("category", category))
        key = (name, *[stat for stat in stats if stat[0] not in _NUMBERS]) if stats else (name,)
        label = self._labels.setdefault(key, len(self._labels))
        place = (event.get("pid"), event.get("tid"), side)
        self._track.append(self._places.setdefault(place, len(self._places)))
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
            self._processes.names[(event.get("pid"),)] = str(event["args"]["name"])
        elif event["name"] == "process_labels":
            self._processes.labels[event.get("pid")] = str(event["args"]["labels"])
        elif event["name"] == "thread_name":
            self._processes.names[event.get("pid"), event.get("tid")] = str(event["args"]["name"])

    def _instant(self, event: Event) -> None:
        args = event.get("args") or {}
        category = ""
        if event.get("name") == "[memory]" and args["Device Type"] != 0:  # torch.profiler's; type 0 is the host
            category = "cpu_instant_event"
            name = f"{'GPU' if args['Device Type'] == 1 else 'device'}:{args['Device Id']}"
            args = {"allocator_name": name, "bytes_allocated": args["Total Allocated"]}
        if "bytes_allocated" in args:
            self._complete({**event, "cat": category, "args": args})

    def finish(self) -> Trace:
        start, duration = np.array(self._start), np.array(self._duration)
        start = np.rint((start - (start.min() if len(start) else 0)) * 1e6)
        places = list(self._places)
        is_eager = self.is_kineto or any(side in (_HOST, _ANNOTATION) for _, _, side in places)
        # The sides of one thread are one track.
        tracks = self._processes.tracks(places, is_kineto=is_eager)
        keys = [(pid, tid, track) for (pid, tid, _), track in zip(places, tracks, strict=True)]
        distinct = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        stats: dict[str, dict[str, str]] = {name: {} for key, name in self._processes.names.items() if len(key) == 1}
        return Trace(
            tracks=[track for _, _, track in distinct],
            labels=[Label(str(name), {stat: str(value) for stat, value in stats}) for name, *stats in self._labels],
            track=np.array([distinct[key] for key in keys], np.int32)[np.array(self._track, np.int32)],
            label=np.array(self._label, np.int32),
            start=start,
            end=start + np.rint(duration * 1e6),
            numbers={stat: Column.of(np.array(r), np.array(v)) for stat, (r, v) in self._numbers.items()},
            process_stats=stats | {f"/device:GPU:{index}": own for index, own in self.gpus.items()},
            is_eager=is_eager,
            host=self.host,
            notes=list(self._notes()),
        )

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
