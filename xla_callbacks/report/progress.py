"""A progress bar on stderr, for work that turns out to take a while. Only commands use it: see `screen`."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from xla_callbacks.report.screen import is_terminal

QUIET_SECONDS = 0.5


@contextlib.contextmanager
def progress_bar(label: str, quiet_seconds: float = QUIET_SECONDS) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of how much is done, and of how much. Nothing is drawn in a pipe, or stays behind."""
    if not is_terminal(sys.stderr):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    task, show_at = bar.add_task(label, total=1), time.monotonic() + quiet_seconds

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if time.monotonic() >= show_at:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
