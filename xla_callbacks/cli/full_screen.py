"""A terminal taken over as `top` does, and given back as it was."""

import contextlib
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence

from xla_callbacks.report.screen import Text, write

# The alternate screen, with no cursor and no folding of long lines.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_ERASE_LINE = "\x1b[K"


class FullScreen:
    """`keys` is the descriptor of the keyboard, if that is ours to read."""

    def __init__(self, keys: int | None) -> None:
        self._keys = keys

    def size(self) -> tuple[int, int]:
        """Columns and rows."""
        columns, rows = os.get_terminal_size(sys.stdout.fileno())
        return (columns, rows) if columns and rows else shutil.get_terminal_size()

    def draw(self, rows: Sequence[Text]) -> None:
        frame = _Frame()
        write(rows, frame)  # type: ignore[arg-type]
        placed = (f"\x1b[{number};1H{_ERASE_LINE}{row}" for number, row in enumerate(frame.rows, 1))
        _send("".join(placed))

    def user_quits(self, within_seconds: float) -> bool:
        if self._keys is None:
            time.sleep(within_seconds)
        elif select.select([self._keys], [], [], within_seconds)[0]:
            typed = os.read(self._keys, 64)
            return not typed or b"q" in typed.lower()
        return False


class _Frame:
    """Stands in for stdout, to collect rows with its colours and in its encoding."""

    def __init__(self) -> None:
        self.encoding, self.isatty, self.flush = sys.stdout.encoding, sys.stdout.isatty, sys.stdout.flush
        self.rows: list[str] = []

    def write(self, text: str) -> None:
        self.rows += text.split("\n")[:-1]


@contextlib.contextmanager
def full_screen() -> Iterator[FullScreen]:
    """Ctrl-C and SIGTERM end the block quietly."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), _keyboard() as keys:
            _send(_ENTER)
            yield FullScreen(keys)
    finally:
        _send(_LEAVE)
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _keyboard() -> Iterator[int | None]:
    """Keys come at once and are not shown. Ctrl-Z is off, as it would leave the shell on our screen."""
    if sys.platform == "win32" or not _is_in_the_foreground():
        yield None
        return
    import termios
    import tty

    keys = sys.stdin.fileno()
    modes, on_stop = termios.tcgetattr(keys), signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    try:
        tty.setcbreak(keys)
        yield keys
    finally:
        termios.tcsetattr(keys, termios.TCSADRAIN, modes)
        signal.signal(signal.SIGTSTP, on_stop)


def _is_in_the_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (AttributeError, OSError, ValueError):  # stdin is closed, or is no terminal
        return False


def _send(codes: str) -> None:
    sys.stdout.write(codes)
    sys.stdout.flush()
