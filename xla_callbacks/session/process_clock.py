"""The clock of a whole process around one run: where it begins and ends, and our own time on it."""

import atexit
import multiprocessing
import os
import sys
import time
from collections.abc import Callable

from msgspec.structs import replace

from xla_callbacks.base import urls
from xla_callbacks.base.faults import ignoring_our_errors
from xla_callbacks.measure.wall_clock import OwnSeconds, extended, start_up_parts, wall_clock, wall_parts
from xla_callbacks.probes import notebook
from xla_callbacks.runtime import xla_start
from xla_callbacks.schema import codec
from xla_callbacks.schema.account import ClockEnd, ClockStart, WallClock, WallParts
from xla_callbacks.schema.run import Summary
from xla_callbacks.session.session import Session
from xla_callbacks.storage import layout
from xla_callbacks.storage.stores import open_store

_LEAST_TAIL_SECONDS, _LEAST_TAIL_SHARE = 0.1, 0.005  # less is not worth writing the files again

# By process and rank, since threads may be ranks: what is to be done at exit for the latest run.
_latest: dict[tuple[int, int], Callable[[], None] | None] = {}


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or notebook.shell() is not None


class ProcessClock:
    """`created` is when the making of the run began, on the session's clock, and it is over now."""

    def __init__(self, session: Session, created: float) -> None:
        self._session, self._key = session, (os.getpid(), session.placement.rank)
        self._origin, self._begins_with = created, ClockStart.NOTEBOOK_RUN
        if self._key in _latest:
            self._begins_with = ClockStart.LATER_RUN
        elif not is_interactive():
            self._begins_with = ClockStart.LATER_RUN  # should the process's age be unknown
            with session.faults.guard("reading the start of the process"):
                parent = multiprocessing.parent_process() if session.placement.topology.world_size > 1 else None
                self._origin = min(created, session.clock() - _age(parent.pid if parent else os.getpid()))
                self._begins_with = ClockStart.PARENT_PROCESS if parent else ClockStart.PROCESS
        _latest[self._key] = None
        imports = (getattr(finder, "xla_callbacks_import_seconds", None) for finder in sys.meta_path)
        self._imports = next((seconds() for seconds in imports if seconds), None)
        self._started_at = time.time() - (session.clock() - self._origin)
        self._ready = session.clock()
        self._setup_seconds = self._ready - created
        self._closing_since: float | None = None
        self._closing_seconds = 0.0
        self._ended: float | None = None

    def begin_closing(self) -> None:
        """Training is over, and what follows is our own work."""
        self._closing_since = self._session.clock()

    def stop(self) -> None:
        if self._closing_since is not None:
            self._ended = self._session.clock()
            self._closing_seconds += self._ended - self._closing_since
            self._closing_since = None

    def resume(self) -> None:
        self._ended = None

    def added_to(self, summary: Summary) -> Summary:
        """Any thread may ask."""
        overhead = replace(summary.overhead, setup_seconds=self._setup_seconds)
        in_steps = (overhead.hooks_seconds or 0.0) + (overhead.probe_seconds or 0.0)
        return replace(summary, wall_clock=self._read(in_steps), overhead=overhead)

    def _read(self, in_steps: float) -> WallClock:
        session, ledger, closing_since = self._session, self._session.state.ledger, self._closing_since
        steps, batches = ledger.training.totals, ledger.evaluation.totals.steps
        began = ledger.began
        origin = self._origin if began is None else min(self._origin, began)  # a loader starts before its run
        if began is None:
            began = self._ready + sum(each.before_training for each in ledger.pause_sums.values())
        closing = self._closing_seconds + (0.0 if closing_since is None else session.clock() - closing_since)
        end = self._ended or (began + ledger.seconds if closing_since is None else session.clock())
        of_training = steps.steps / (steps.steps + batches) if batches else 1.0
        own = OwnSeconds(self._setup_seconds, in_steps * of_training, in_steps * (1 - of_training), closing)
        parts = wall_parts(end - origin, began - origin, steps, ledger.pause_sums, own)
        is_split = self._imports is not None and self._begins_with in (ClockStart.PROCESS, ClockStart.PARENT_PROCESS)
        return replace(
            wall_clock(parts),
            start_up_parts=start_up_parts(parts.start_up, self._imports or 0.0, xla_start.seconds)
            if is_split
            else None,
            started_at=self._started_at - (self._origin - origin),
            begins_with=self._begins_with,
            ends_with=ClockEnd.RUN if self._ended or closing_since else ClockEnd.LAST_STEP,
        )

    def extend_at_exit(self, folder: str, started_at: float) -> None:
        """What a script does after its last run is paid for too. An exit cannot wait for a bucket, though."""
        ended, clock, rank = self._ended, self._session.clock, self._key[1]
        if ended is not None and not rank and not urls.is_remote(folder) and not is_interactive():
            _latest[self._key] = lambda: _add_tail(folder, started_at, clock() - ended)


@atexit.register
def _at_exit() -> None:
    for (pid, _), action in list(_latest.items()):
        if action is not None and pid == os.getpid():
            with ignoring_our_errors():  # the folder may be gone, and then stays so
                action()


def _add_tail(folder: str, started_at: float, seconds: float) -> None:
    store = open_store(folder)
    summary = codec.checked(codec.parsed(store.read(layout.SUMMARY)), Summary)
    clock = summary.wall_clock
    if summary.started_at != started_at or clock is None:  # a later run has taken the folder
        return
    if seconds >= max(_LEAST_TAIL_SECONDS, _LEAST_TAIL_SHARE * clock.seconds):
        summary.wall_clock = replace(extended(clock, WallParts(other=seconds)), ends_with=ClockEnd.PROCESS)
        for name in (layout.rank_summary(summary.attempt, summary.rank), layout.SUMMARY):
            store.write(name, codec.encoded(summary))
        if store.exists(layout.PAGE):
            from xla_callbacks.report.page import render_page

            store.write(layout.PAGE, render_page(summary, folder).encode(errors="backslashreplace"))


def _age(pid: int | None) -> float:
    import psutil

    created = psutil.Process(pid).create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # Linux gives the time of booting only to the second
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (created - psutil.boot_time())
    return time.time() - created
