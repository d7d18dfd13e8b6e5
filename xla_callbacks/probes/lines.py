"""Follows a thread line by line through Python's own hooks, which torch cannot notice."""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from xla_callbacks.probes.stacks import is_ours

# What these call is none of the step's lines, and very many.
_NOT_FOLLOWED = ("importlib._bootstrap", "torch._dynamo.convert_frame")


class LineListener(Protocol):
    def line_ran(self, frame: FrameType | None, line: int) -> None:
        """Whatever has happened since the last call, this line did it. `frame` is None if that is not certain."""

    def line_begins(self, frame: FrameType) -> None: ...

    def function_begins(self, frame: FrameType) -> None: ...


class LineWatcher:
    """It takes the tracing hook. If a debugger or coverage has that, it takes the profiling hook, which sees less."""

    def __init__(self, listener: LineListener, on_error: Callable[[Exception], None]) -> None:
        self._listener, self._on_error = listener, on_error
        self._hook = self._on_event
        self._is_tracing = False
        self._frame: FrameType | None = None  # the one that is running, and its line
        self._line = 0
        self._waiting_for: FrameType | None = None  # to return, while nothing is followed

    @property
    def is_on(self) -> bool:
        return self._hook in (sys.gettrace(), sys.getprofile())

    def start(self) -> bool:
        """Returns False if others have both hooks."""
        self._is_tracing, self._waiting_for = sys.gettrace() is None, None
        self._run_next(sys._getframe())
        if self._is_tracing:
            for frame in _callers():
                frame.f_trace = None if is_ours(frame) else self._hook
            sys.settrace(self._hook)
        elif sys.getprofile() is None:
            sys.setprofile(self._hook)
        return self.is_on

    def stop(self) -> None:
        if sys.gettrace() is self._hook:
            sys.settrace(None)
        if sys.getprofile() is self._hook:
            sys.setprofile(None)
        for frame in _callers():
            if frame.f_trace is self._hook:
                frame.f_trace = None
        self._frame = self._waiting_for = None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._waiting_for is not None:
            if frame is not self._waiting_for:
                return None
            if event != "return":
                return self._hook
            self._waiting_for = None
        elif is_ours(frame):
            return None
        try:
            self._report(frame, event)
        except Exception as error:
            self.stop()
            self._on_error(error)
            return None
        return self._hook

    def _report(self, frame: FrameType, event: str) -> None:
        # The profiling hook hears of calls alone, so lines may have gone by since the last.
        last = self._frame
        is_certain = self._is_tracing or (last is not None and last.f_lineno == self._line)
        self._listener.line_ran(last if is_certain else None, self._line)
        if event == "return":
            self._run_next(frame.f_back)
            return
        if event == "call" and str(frame.f_globals.get("__name__")).startswith(_NOT_FOLLOWED):
            self._waiting_for = frame
            return
        self._frame, self._line = frame, frame.f_lineno
        if event == "line":
            self._listener.line_begins(frame)
        elif event == "call":
            self._listener.function_begins(frame)

    def _run_next(self, frame: FrameType | None) -> None:
        while frame is not None and is_ours(frame):
            frame = frame.f_back
        self._frame, self._line = frame, frame.f_lineno if frame else 0


def _callers() -> list[FrameType]:
    frames = [sys._getframe(1)]
    while caller := frames[-1].f_back:
        frames.append(caller)
    return frames


def _leave_child_alone() -> None:
    """A loader's worker that is forked in a watched step would inherit the hook."""
    for hook in (sys.gettrace(), sys.getprofile()):
        if isinstance(watcher := getattr(hook, "__self__", None), LineWatcher):
            watcher.stop()


os.register_at_fork(after_in_child=_leave_child_alone)
