"""What one rank keeps in the run folder: its window records, traces, summary, page and heartbeat."""

import itertools
import time

from msgspec import Raw
from msgspec.structs import replace

from xla_callbacks.base.secrets import masked_document, masked_summary
from xla_callbacks.schema.codec import encoded
from xla_callbacks.schema.live import RankHeartbeat, RankProgress
from xla_callbacks.schema.names import Phase, Status
from xla_callbacks.schema.run import DroppedTraces, Summary, TraceEntry, Window
from xla_callbacks.schema.trace import TraceAnalysis
from xla_callbacks.storage import layout
from xla_callbacks.storage.capture import CaptureRequest
from xla_callbacks.storage.outbox import Outbox

MAX_ANALYSES = 10  # in a summary: the first and the latest

_HEAD_BYTES = 64  # of a trace


class RankFiles:
    """Turns records into files, and puts those into an outbox. The `put_` methods need the outbox's lock."""

    def __init__(self, outbox: Outbox, *, rank: int, host: str, main: bool, traces_kept: int) -> None:
        self._outbox, self._rank, self._host, self._main, self._traces_kept = outbox, rank, host, main, traces_kept
        self._file_number = 1
        self._lines: list[bytes] = []  # of the current file of windows
        self._summary: Summary | None = None  # the latest, and its file's content
        self._summary_content = b""
        self._encoded_windows: dict[int, tuple[Window, Raw]] = {}  # by id, which the window itself keeps taken
        self.awaited: CaptureRequest | None = None  # the request that no trace has answered yet
        self._captured: TraceEntry | None = None  # the answer to the latest request
        # Other threads read these, so they are replaced and never changed. Their paths have attempt number 0.
        self._traces: tuple[TraceEntry, ...] = ()
        self._analyses: dict[str, TraceAnalysis] = {}
        self.dropped: DroppedTraces | None = None

    @property
    def is_running(self) -> bool:
        """By its latest summary."""
        return self._summary is not None and self._summary.status is Status.RUNNING

    def traces(self) -> list[TraceEntry]:
        analyses = self._analyses
        entries = (replace(each, path=self._path(each), analysis=analyses.get(each.path)) for each in self._traces)
        return [entry for entry in entries if entry.path in self._outbox.files]

    def stamp(self, summary: Summary) -> Summary:
        summary = masked_summary(replace(summary, traces=[]))  # an analysis is large, and is masked once
        return replace(summary, attempt=self._outbox.attempt, traces=self.traces(), dropped_traces=self.dropped)

    def set_analysis(self, relative: str, analysis: TraceAnalysis) -> None:
        analyses = list((self._analyses | {layout.renumbered(relative, 0): masked_document(analysis)}).items())
        self._analyses = dict(analyses[:1] + analyses[1:][1 - MAX_ANALYSES :])

    def put_windows(self, windows: list[Window]) -> None:
        for window in windows:
            if len(self._lines) == layout.WINDOWS_PER_FILE:
                self._put_lines()
                self._file_number, self._lines = self._file_number + 1, []
            self._lines.append(encoded(window))
        if windows:
            self._put_lines()

    def put_trace(self, data: bytes, first_step: int, last_step: int, phase: Phase) -> None:
        session, taken = layout.trace_session(0, first_step, last_step, phase), {each.path for each in self._traces}
        suffixes = itertools.chain([""], (f"_{again}" for again in itertools.count(2)))  # steps can come twice
        is_json = b'"schemaVersion"' in data[:_HEAD_BYTES]
        name = layout.trace_name(self._host, self._rank, layout.TORCH_JSON if is_json else layout.XPLANE)
        paths = (f"{session}{suffix}/{name}" for suffix in suffixes)
        path = next(path for path in paths if path not in taken)
        entry = TraceEntry(first_step=first_step, last_step=last_step, rank=self._rank, phase=phase, path=path)
        if (request := self.awaited) and phase is Phase.TRAIN and first_step >= request.first_step:
            self._captured = entry
            if last_step - first_step + 1 >= request.steps:  # else it was cut short, and a whole one may follow
                self.awaited = None
        self._outbox.put(self._path(entry), data)
        self._traces = tuple(each for each in (*self._traces, entry) if self._path(each) in self._outbox.files)
        self._drop_old_traces()

    def put_summary(self, summary: Summary) -> None:
        """One that differs from the last only in its time is left to the heartbeat."""
        summary, last = self.stamp(summary), self._summary
        if (
            last is None
            or last.steps != summary.steps
            or self._encoded(replace(summary, updated_at=last.updated_at)) != self._summary_content
        ):
            self._put_stamped(summary)
        if not self.is_running:
            self._outbox.discard(layout.heartbeat_file(self._outbox.attempt, self._rank))

    def put_page(self, html: str) -> None:
        if self._main:
            self._outbox.put(layout.PAGE, html.encode(errors="backslashreplace"))

    def put_heartbeat(self, progress: RankProgress | None, every_seconds: float) -> None:
        beat = RankHeartbeat(time.time(), every_seconds, self._outbox.clock_offset, progress)
        self._outbox.put(layout.heartbeat_file(self._outbox.attempt, self._rank), encoded(beat))

    def put_again(self) -> None:
        """For a new attempt number, or a new place that lacks them."""
        if self._lines:
            self._put_lines()
        if self._summary:
            self._put_stamped(self.stamp(self._summary))

    def _put_stamped(self, summary: Summary) -> None:
        self._summary, self._summary_content = summary, self._encoded(summary)
        self._outbox.put(layout.rank_summary(summary.attempt, self._rank), self._summary_content)
        if self._main:
            self._outbox.put(layout.SUMMARY, self._summary_content)

    def _encoded(self, summary: Summary) -> bytes:
        """Nearly all of a summary is windows that were in the one before, and training waits while we compute."""
        known = self._encoded_windows
        windows = [known.get(id(each)) or (each, Raw(encoded(each).rstrip())) for each in summary.throughput.windows]
        self._encoded_windows = {id(entry[0]): entry for entry in windows}
        return encoded(replace(summary, throughput=replace(summary.throughput, windows=[raw for _, raw in windows])))

    def _put_lines(self) -> None:
        relative = layout.windows_file(self._outbox.attempt, self._rank, self._file_number)
        self._outbox.put(relative, b"".join(self._lines))

    def _drop_old_traces(self) -> None:
        firsts = {each.phase: each for each in reversed(self._traces)}.values()
        spared = [*firsts, self._traces[-1], self._captured]
        surplus = max(len(self._traces) - self._traces_kept, 0)
        for old in [each for each in self._traces if each not in spared][:surplus]:
            self._traces = tuple(each for each in self._traces if each is not old)
            self._analyses = {path: each for path, each in self._analyses.items() if path != old.path}
            self._outbox.discard(self._path(old))
            before = self.dropped or DroppedTraces(0, old.first_step, old.last_step)
            self.dropped = DroppedTraces(
                before.count + 1, min(before.first_step, old.first_step), max(before.last_step, old.last_step)
            )

    def _path(self, trace: TraceEntry) -> str:
        return layout.renumbered(trace.path, self._outbox.attempt)
