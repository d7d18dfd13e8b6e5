"""Folders of running jobs, and a watcher of one on a scripted clock."""

import contextlib
import json

from tests.unit import documents
from xla_callbacks.base.errors import InputError
from xla_callbacks.cli.watch import Watcher
from xla_callbacks.report.screen import Screen
from xla_callbacks.storage import layout
from xla_callbacks.storage.stores import open_store

NOW = documents.STARTED_AT + 10_000


def beat(folder, at, *, rank=0, attempt=1, offset=0.0, **progress):
    progress = {"phase": "training", "phase_seconds": 100.0, "step": 40} | progress
    every = 30.0 if rank else 2.0
    content = {"updated_at": at, "every_seconds": every, "clock_offset_seconds": offset, "progress": progress}
    open_store(str(folder)).write(layout.heartbeat_file(attempt, rank), json.dumps(content).encode())


def running(folder, ranks=1, **changes):
    """Its summaries are hours older than `NOW`."""
    return documents.write_folder(folder, documents.job(ranks, **{"status": "running"} | changes))


class Viewer:
    def __init__(self, folder, now=NOW):
        self.now = now
        self.watcher = Watcher(str(folder), lambda: self.now)

    def look(self, after=0.0):
        """The screen as one line, with single spaces."""
        self.now += after
        with contextlib.suppress(InputError):  # the screen shows it
            self.watcher.refresh()
        return " ".join(" ".join(row.plain for row in self.watcher.lines(Screen())).split())
