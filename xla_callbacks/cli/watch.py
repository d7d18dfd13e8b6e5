"""`xla-callbacks watch RUN`: a live screen of a job, from its run folder alone. It writes nothing there."""

import argparse
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

from xla_callbacks.base import urls
from xla_callbacks.base.errors import InputError
from xla_callbacks.cli.full_screen import full_screen
from xla_callbacks.merge.following import FollowingReader
from xla_callbacks.merge.run import merge_folders
from xla_callbacks.report.live_screen import cut, live_screen
from xla_callbacks.report.liveness import lasted
from xla_callbacks.report.loading import run_at
from xla_callbacks.report.screen import WIDEST, Screen, Text, is_terminal, line, write
from xla_callbacks.schema.merged import MergedRun
from xla_callbacks.storage.reader import RunFolder, find_run

LOCAL_SECONDS, REMOTE_SECONDS = 1.0, 3.0  # between two readings
_REST_FACTOR = 3  # the job may run on this machine, so reading takes at most a quarter of the time
_LONGEST_REST_SECONDS = 10.0
_OVERDUE_SECONDS = 20.0
_DRAW_SECONDS = 0.5


class Watcher:
    """The latest state of one run folder. One thread may `refresh` while another draws."""

    def __init__(self, path: str, clock: Callable[[], float] = time.time) -> None:
        self._path, self._clock, self._reader = path, clock, FollowingReader(clock)
        self._folder: RunFolder | None = None
        self._run: MergedRun | None = None
        self._read_at = clock()
        self._error: str | None = None

    def refresh(self) -> None:
        """Raises InputError, and then keeps the state that it had."""
        try:
            # Until there is a run, a trainer's output folder may yet get a run folder inside it.
            folder = self._folder or find_run(run_at(self._path) or self._path)
            run = merge_folders([folder], self._reader)
        except (InputError, OverflowError) as error:
            self._error = str(error)
            raise
        except Exception as error:  # each storage client has errors of its own
            self._error = f"cannot read {urls.redacted(self._path)} ({urls.reason(error, self._path)})"
            raise InputError(self._error) from error
        self._folder, self._run, self._read_at, self._error = folder, run, self._clock(), None

    def lines(self, screen: Screen, height: int | None = None) -> list[Text]:
        run, folder, error, elapsed = self._run, self._folder, self._error, self._clock() - self._read_at
        if run is None or folder is None:
            why = f"Waiting for a run: {error}. A job writes its folder when its loop begins."
            rows = screen.prose(line(), why if error else f"Reading {urls.redacted(self._path)}")
            return [cut(row, screen.width or WIDEST) for row in rows[:height]]
        trouble = None
        if error or elapsed > _OVERDUE_SECONDS:
            trouble, elapsed = f"This screen is {lasted(elapsed)} old: {error or 'the folder does not answer'}.", 0.0
        return live_screen(run, folder.store.locate(), screen, height=height, elapsed=elapsed, trouble=trouble)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the job's run folder: a local path or an fsspec URL")
    parser.add_argument("--once", action="store_true", help="print one screen and exit, as in a pipe or a file")


def run(args: argparse.Namespace) -> int:
    watcher = Watcher(args.folder)
    if args.once or not is_terminal(sys.stdout) or os.environ.get("TERM") in ("dumb", "unknown"):
        watcher.refresh()
    else:
        _follow(watcher, REMOTE_SECONDS if urls.is_remote(args.folder) else LOCAL_SECONDS)
    write(watcher.lines(Screen.of(sys.stdout)), sys.stdout)
    return 0


def _follow(watcher: Watcher, every_seconds: float) -> None:
    """Until the user leaves, since a job that has ended may be started again. Storage can hang, so a thread reads."""
    has_left = threading.Event()
    threading.Thread(target=_keep_reading, args=(watcher, every_seconds, has_left), daemon=True).start()
    try:
        with full_screen() as terminal:
            while not terminal.user_quits(within_seconds=_DRAW_SECONDS):
                width, height = terminal.size()
                rows = watcher.lines(Screen(min(width, WIDEST)), max(height - 1, 1))
                footer = cut(line(("q or Ctrl-C leaves this screen, and does not touch the job", "dim")), width)
                terminal.draw([*rows, *[line()] * (height - 1 - len(rows)), footer][:height])
    finally:
        has_left.set()


def _keep_reading(watcher: Watcher, every_seconds: float, has_left: threading.Event) -> None:
    while not has_left.is_set():
        began, cpu_before = time.monotonic(), time.process_time()
        with contextlib.suppress(InputError, OverflowError):  # the screen shows it
            watcher.refresh()
        rest = min(_REST_FACTOR * (time.process_time() - cpu_before), _LONGEST_REST_SECONDS)
        has_left.wait(max(every_seconds - (time.monotonic() - began), rest))
