"""The training loop's side of a run folder.

    training -> RunWriter's thread -> RankFiles -> Outbox (memory, or a spool) -> Sender's thread -> run folder

Training only hands things over. The first thread makes files of them, and goes on when the run folder hangs.
"""

import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from xla_callbacks.base.faults import Faults
from xla_callbacks.schema.live import RankProgress
from xla_callbacks.schema.names import Phase
from xla_callbacks.schema.run import Summary, TraceEntry, Window
from xla_callbacks.schema.trace import TraceAnalysis
from xla_callbacks.storage import capture, layout
from xla_callbacks.storage.capture import CaptureRequest
from xla_callbacks.storage.heartbeat import HeartbeatSchedule
from xla_callbacks.storage.outbox import Outbox
from xla_callbacks.storage.rank_files import RankFiles
from xla_callbacks.storage.sender import SLOWEST_BYTES_PER_SECOND, Sender
from xla_callbacks.storage.worker import Worker

# How long a request may go unanswered before storage counts as hung. Clients retry for long before they give a reason.
SILENT_SECONDS_IN_TRAINING = 60.0
SILENT_SECONDS_AT_THE_END = 10.0
# How long the end of a run waits for storage that does answer. Large files add the time of a slow upload.
END_SECONDS = 20.0
LONGEST_END_SECONDS = 300.0
HURRIED_SECONDS = 5.0
_SPOOL_SECONDS = 1.0  # the share of a wait that is kept for the spool, in case the folder has not answered

# What may wait in memory while even the temporary folder hangs.
MAX_WAITING_WINDOWS = 100_000
MAX_WAITING_FILES = 32


class RunWriter:
    """Writes one rank's part of a run folder.

    No method raises, and only `wait_for_local_copy`, `flush` and `close` wait. None takes a lock, so a signal handler
    may call any of them. The callbacks run in threads of ours. In a forked child nothing is written.
    """

    def __init__(
        self,
        url: str,
        *,
        rank: int,
        host: str,
        main: bool,
        faults: Faults,
        summarise: Callable[[], Summary],
        on_capture: Callable[[CaptureRequest], None],
        traces_kept: int,
        progress: Callable[[], RankProgress | None] = lambda: None,
    ) -> None:
        self._faults, self._summarise, self._on_capture, self._traces_kept = faults, summarise, on_capture, traces_kept
        self._outbox = Outbox(rank)
        self._files = RankFiles(self._outbox, rank=rank, host=host, main=main, traces_kept=traces_kept)
        self._sender = Sender(
            os.fspath(url),
            self._outbox,
            rank=rank,
            main=main,
            faults=faults,
            put_again=self._files.put_again,
            on_capture=self._pass_on,
        )
        self._progress, self._heartbeats = progress, HeartbeatSchedule(main=main, is_local=self._sender.is_local)
        self._worker = Worker("writer", self._round, faults)
        self._windows: deque[Window] = deque(maxlen=MAX_WAITING_WINDOWS)
        self._puts: deque[Callable[[], None]] = deque()
        self._stale = self._told_of_drops = False
        self._due = 0.0  # no files are made before this; 0 if they are urgent
        self._silent_since: float | None = None  # when the folder was first seen to be overdue
        self._pid = os.getpid()
        self._closed = True
        self.reopen()

    @property
    def location(self) -> str:
        """Where the user finds the files: the run folder, or the spool while that fails."""
        spool = self._outbox.spool
        return (spool if spool and self._sender.trouble else self._sender.folder).locate()

    @property
    def traces(self) -> list[TraceEntry]:
        """Those that are kept. One that was just added is listed after `wait_for_local_copy` at the latest."""
        return self._files.traces()

    def add_window(self, window: Window) -> None:
        """It is written with the next summary, or within two seconds."""
        self._windows.append(window)

    def changed(self, urgent: bool = False) -> None:
        """The summary is out of date. It is written within two seconds, or at once if that is `urgent`."""
        self._stale = True
        if urgent:
            self._due = 0.0
        if time.monotonic() >= self._due:
            self._worker.wake()

    def add_trace(self, data: bytes, *, first_step: int, last_step: int, phase: Phase) -> None:
        self._put_soon(partial(self._files.put_trace, data, first_step, last_step, phase))

    def add_page(self, html: str) -> None:
        self._put_soon(partial(self._files.put_page, html))

    def set_analysis(self, path: str, analysis: TraceAnalysis) -> None:
        self._files.set_analysis(path, analysis)
        self.changed()

    def stamp(self, summary: Summary) -> Summary:
        """A copy without secrets, with the traces, and with `attempt`, which is 1 until the folder has answered."""
        return self._files.stamp(summary)

    def local_path(self, relative: str) -> str:
        """Where a file can be read between `wait_for_local_copy` and `close`, unless it is only in hung storage."""
        return (self._outbox.spool or self._sender.folder).locate(layout.renumbered(relative, self._outbox.attempt))

    def wait_for_local_copy(self) -> bool:
        """Whether all that was handed over is on a local disk. This never waits for a bucket."""
        deadline = time.monotonic() + self._seconds_to_end()
        if not self._make_files(deadline):
            return False
        if self._sender.is_local and not self._outbox.spool:
            self._wait_for_folder(time.monotonic() + self._seconds_to_end())
        return self._outbox.is_on_disk()

    def flush(self, timeout: float) -> bool:
        """Whether all that was handed over has reached the run folder itself."""
        deadline = time.monotonic() + timeout
        return self._make_files(deadline) and self._wait_for_folder(deadline)

    def close(self, *, hurried: bool) -> None:
        """Waits for the run folder for a limited time. What has not arrived by then stays in the spool."""
        if not self._is_open():
            return
        began = time.monotonic()
        if not self._make_files(began + (HURRIED_SECONDS if hurried else self._seconds_to_end())):
            self._faults.warn("storage", f"the last files for {self.location} were not written in time.")
            self._sender.seconds_waited_in_vain = SILENT_SECONDS_AT_THE_END
        deadline = began + (HURRIED_SECONDS if hurried else self._seconds_to_end())
        arrived = self._wait_for_folder(deadline)
        self._closed = True
        self._worker.stop()
        _wait(self._worker.has_stopped, time.monotonic() + _SPOOL_SECONDS)
        if arrived:  # the sender has only the spool left to remove
            _wait(self._sender.worker.has_stopped, min(deadline, time.monotonic() + HURRIED_SECONDS))

    def reopen(self) -> None:
        """Go on with the same attempt after `close`."""
        if self._closed and os.getpid() == self._pid:
            self._closed = False
            self._worker.start()
            self._sender.worker.start()

    def _is_open(self) -> bool:
        """A forked child has this object but not its threads."""
        return not self._closed and os.getpid() == self._pid

    def _put_soon(self, put: Callable[[], None]) -> None:
        if len(self._puts) >= MAX_WAITING_FILES:
            self._faults.warn("trace files", f"{self.location} does not keep up, so traces are being dropped.")
        elif self._is_open():
            self._puts.append(put)
            self.changed(urgent=True)

    def _seconds_to_end(self) -> float:
        if self._sender.seconds_waited_in_vain >= SILENT_SECONDS_AT_THE_END:
            return HURRIED_SECONDS  # for the spool alone
        return min(END_SECONDS + self._outbox.unsent_bytes() / SLOWEST_BYTES_PER_SECOND, LONGEST_END_SECONDS)

    def _make_files(self, deadline: float) -> bool:
        """Wait until all that was handed over is in the outbox."""
        self._due = 0.0
        return os.getpid() == self._pid and _wait(self._worker.request_round(), deadline)

    def _wait_for_folder(self, deadline: float) -> bool:
        """Storage that has already kept the script waiting in vain is not waited for again until it has caught up."""
        sender, began = self._sender, time.monotonic()
        patience = SILENT_SECONDS_AT_THE_END - sender.seconds_waited_in_vain
        round_is_over = sender.worker.request_round()

        def is_hung() -> bool:
            # Not at once: a native call may just have held the interpreter lock, and so kept the answer from us.
            return patience <= 0 or (sender.silent_seconds() > patience and time.monotonic() - began > patience / 20)

        spool_seconds = min(_SPOOL_SECONDS, (deadline - began) / 2)
        _wait(lambda: sender.has_sent_all() or round_is_over() or is_hung(), deadline - spool_seconds)
        was_answered = round_is_over()
        if sender.has_sent_all() or (was_answered and not sender.trouble and self._is_open()):
            return True
        sender.seconds_waited_in_vain += max(time.monotonic() - began, sender.silent_seconds())
        if not was_answered:
            sender.trouble = sender.trouble or "no answer in time"
            self._make_files(deadline)
        return False

    def _round(self) -> float:
        now, outbox, sender = time.monotonic(), self._outbox, self._sender
        interval, is_last = 2 * capture.LOCAL_POLL_SECONDS, self._worker.is_last_round
        if now < self._due and not is_last:
            return self._due - now
        is_urgent, self._due = self._due == 0.0, now + interval
        progress, heartbeats = self._current_progress(), self._heartbeats
        if heartbeats.is_summary_behind(progress, now):
            self._stale = True
        # Taken before the windows, so that the records on disk never lag behind the summary.
        summary = self._fresh_summary()
        self._notice_silence(now)
        with outbox.lock:
            with self._faults.guard("the window records"):
                self._files.put_windows([self._windows.popleft() for _ in range(len(self._windows))])
            while self._puts:
                self._puts.popleft()()
            if summary is not None:
                with self._faults.guard("the summary"):
                    self._files.put_summary(summary)
                heartbeats.note_summary(progress, now)
            if self._files.is_running and not is_last and heartbeats.take_turn(progress, outbox.clock_offset, now):
                self._files.put_heartbeat(progress, heartbeats.every_seconds)
            sender.keep_local_copy()
        if is_last:
            sender.worker.stop()
        else:
            sender.worker.start()  # in case `reopen` came during the last round
        if outbox.unsent and not sender.trouble and (is_urgent or sender.is_local):
            sender.worker.wake()
        self._tell_of_drops()
        return interval

    def _current_progress(self) -> RankProgress | None:
        with self._faults.guard("the heartbeat"):
            return self._progress()
        return None

    def _fresh_summary(self) -> Summary | None:
        if self._stale:
            self._stale = False
            # Tried again at the next change: one failure, in a race with the loop, must not end all summaries.
            with self._faults.guard("the summary"):
                return self._summarise()
        return None

    def _notice_silence(self, now: float) -> None:
        """It takes two looks, since the whole process may just have been suspended."""
        sender = self._sender
        if sender.silent_seconds() <= SILENT_SECONDS_IN_TRAINING:
            self._silent_since = None
        elif self._silent_since is None:
            self._silent_since = now
        elif now - self._silent_since > capture.LOCAL_POLL_SECONDS:
            sender.trouble = sender.trouble or f"no answer for {SILENT_SECONDS_IN_TRAINING:.0f} s"
            sender.seconds_waited_in_vain = SILENT_SECONDS_AT_THE_END

    def _tell_of_drops(self) -> None:
        if self._files.dropped and not self._told_of_drops:
            self._told_of_drops = True
            with contextlib.suppress(Exception):  # not through `faults`, since nothing has failed
                logging.getLogger("xla_callbacks").warning(
                    "xla-callbacks: older traces are being deleted, to keep the first and the latest, %d in all. "
                    "Raise profiling_max_traces to keep more.",
                    self._traces_kept,
                )

    def _pass_on(self, request: CaptureRequest) -> None:
        self._files.awaited = request
        with self._faults.guard("capture on demand"):
            self._on_capture(request)


def _wait(is_done: Callable[[], bool], deadline: float) -> bool:
    """By polling, which needs no lock."""
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.002)
    return True
