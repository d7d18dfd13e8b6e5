"""Saves the process's runs when SIGTERM arrives, and then lets the signal do what it would have done.

Python takes a handler only from the main thread, and runs it only between bytecodes. But `torch_xla.launch` trains in
other threads, and a job that hangs in a collective runs no bytecode. So the signal also arrives on a pipe, on which
a thread of ours waits.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from enum import Enum, auto
from types import FrameType
from typing import Any

from xla_callbacks.runtime.sigterm import Action

TURN_SECONDS = 2.0  # for a training thread to begin saving; after that it is taken to be stuck
_SAVE_SECONDS = 20.0  # for it to be done

_lock = threading.RLock()
_runs: list["Termination"] = []
_hook: "_Hook | None" = None


class SignalEffect(Enum):
    """What the signal will do once we pass it on."""

    ENDS_THE_PROCESS = auto()
    MAY_END_THE_PROCESS = auto()  # a native handler has it, and libtpu's is believed to
    RUNS_PYTHON = auto()  # so the run can still end in good order


class Termination:
    """One run's claim on the signal.

    `save(effect, proceed)` has the training thread save, now or as soon as it safely can, and then call `proceed`.
    `save_from_thread` keeps what it can without that thread, and `saving` says whether that thread has begun.
    """

    def __init__(
        self,
        save: Callable[[SignalEffect, Callable[[], None]], None],
        save_from_thread: Callable[[], None],
        saving: Callable[[], bool],
    ) -> None:
        self.save, self.save_from_thread, self.saving = save, save_from_thread, saving
        self.thread = threading.get_ident()

    def install(self) -> None:
        global _hook
        with _lock:
            self.thread = threading.get_ident()
            _runs.append(self)
            if _hook is None and Action().handler != signal.SIG_IGN:
                _hook = _PythonHook() if _in_main_thread() else _NativeHook()

    def remove(self) -> None:
        global _hook
        with _lock:
            if self in _runs:
                _runs.remove(self)
            hook, _hook = (None, _hook) if _runs else (_hook, None)
        if hook is not None:
            hook.close()


class _Hook:
    """Stands before SIGTERM's earlier action, while any run is open."""

    def __init__(self) -> None:
        self._earlier = Action()
        self._ours = self._earlier
        self._pid = os.getpid()
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        self._closed = self._passed_on = False
        self._thread = threading.Thread(target=self._listen, name="xla-callbacks-sigterm", daemon=True)
        self._thread.start()

    def _effect(self, *, is_python: bool) -> SignalEffect:
        if is_python:
            return SignalEffect.RUNS_PYTHON
        is_fatal = self._earlier.handler == signal.SIG_DFL and self._pid != 1  # a container's first process ignores it
        return SignalEffect.ENDS_THE_PROCESS if is_fatal else SignalEffect.MAY_END_THE_PROCESS

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._uninstall()
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                os.write(self._writing, b"\0")
            self._await_thread()
        else:
            os.close(self._reading)
        os.close(self._writing)

    def _listen(self) -> None:
        while data := os.read(self._reading, 1 << 16):
            self._notice(data.replace(b"\0", b""))
            if b"\0" in data:
                break
        os.close(self._reading)

    def _await_thread(self) -> None:
        self._thread.join(_SAVE_SECONDS)

    def _uninstall(self) -> None:
        raise NotImplementedError

    def _notice(self, data: bytes) -> None:
        """What has come through the pipe."""
        raise NotImplementedError


class _PythonHook(_Hook):
    """For a run in the main thread."""

    def __init__(self) -> None:
        # A trainer that puts back the handler that it found may have put back one of a run that is over.
        if isinstance(stale := getattr(signal.getsignal(signal.SIGTERM), "__self__", None), _PythonHook):
            stale.close()
            stale._step_aside()
        super().__init__()
        self._is_handling = False
        self._previous: Any = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL
        self._ours = Action()
        self._was_python = callable(self._previous) and self._earlier.handler == self._ours.handler
        if (other := signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)  # an event loop has it

    def close(self) -> None:
        if _in_main_thread():  # or it stays, and passes the signal straight on
            super().close()

    def _await_thread(self) -> None:
        if not self._is_handling:  # or the thread waits for the handler, which is our caller
            super()._await_thread()

    def _uninstall(self) -> None:
        self._step_aside()
        if (other := signal.set_wakeup_fd(-1)) != self._writing:
            signal.set_wakeup_fd(other)

    def _step_aside(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            current = Action()
            signal.signal(signal.SIGTERM, self._previous)
            (self._earlier if current.handler == self._ours.handler else current).restore()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        release = _hold_back(signal.SIGCHLD)  # workers die of the same signal, and DataLoader's handler then raises
        # A later handler may call ours, but would not have called one that is not Python's.
        first = signal.getsignal(signal.SIGTERM) == self._handle
        effect, waiting = self._effect(is_python=self._was_python or not first), list(_runs)
        self._is_handling, self._passed_on = True, False

        def proceed() -> None:
            while waiting:
                run = waiting.pop()
                if run.thread == threading.get_ident():
                    return run.save(effect, proceed)
                run.save_from_thread()
            self._is_handling, self._passed_on = False, True
            try:
                if self._was_python:
                    self._previous(number, frame)
                elif first:
                    self._step_aside()
                    signal.raise_signal(signal.SIGTERM)
            finally:
                release()

        proceed()

    def _notice(self, data: bytes) -> None:
        if signal.SIGTERM not in data:
            return
        first, runs = signal.getsignal(signal.SIGTERM) == self._handle, list(_runs)

        def is_dealt_with() -> bool:
            return self._passed_on or (self._closed and not self._is_handling)

        if not _wait(is_dealt_with, lambda: any(run.saving() for run in runs)):
            for run in runs:
                run.save_from_thread()
            if first and not self._was_python and not is_dealt_with():
                self._earlier.restore()
                os.kill(self._pid, signal.SIGTERM)


class _NativeHook(_Hook):
    """For a run in another thread. faulthandler's is the one handler that such a thread can install."""

    def __init__(self) -> None:
        super().__init__()
        self._registered = self._earlier.handler != _address_of_faulthandler()  # it has room for one use of a signal
        if self._registered:
            faulthandler.register(signal.SIGTERM, self._writing, all_threads=False)
            self._ours = Action()

    def _uninstall(self) -> None:
        registered, self._registered = self._registered, False
        if registered:
            current = Action()
            faulthandler.unregister(signal.SIGTERM)
            if current.handler != self._ours.handler:
                current.restore()

    def _notice(self, data: bytes) -> None:
        if not data or self._passed_on:
            return
        self._passed_on = True
        runs = list(_runs)
        saved: set[Termination] = set()

        def left() -> list[Termination]:
            return [run for run in runs if run in _runs and run not in saved]

        try:
            for run in runs:
                run.save(
                    self._effect(is_python=callable(signal.getsignal(signal.SIGTERM))),
                    functools.partial(saved.add, run),
                )
            _wait(lambda: not left(), lambda: any(run.saving() for run in left()))
            for run in left():
                run.save_from_thread()
        finally:
            self._uninstall()
            os.kill(self._pid, signal.SIGTERM)


def _hold_back(number: int) -> Callable[[], None]:
    """Keeps a signal from its Python handler until the result is called."""
    handler, heard = signal.getsignal(number), []

    def note(number: int, frame: FrameType | None) -> None:
        heard.append(number)

    def release() -> None:
        if signal.getsignal(number) is note:
            signal.signal(number, handler)
        if heard:
            signal.raise_signal(number)

    if callable(handler):
        signal.signal(number, note)
    return release


def _wait(is_done: Callable[[], bool], has_begun: Callable[[], bool]) -> bool:
    """Whether training threads have saved in time. It polls, since a signal handler must take no lock."""
    began = time.monotonic()
    while not is_done():
        if time.monotonic() - began > (_SAVE_SECONDS if has_begun() else TURN_SECONDS):
            return False
        time.sleep(0.01)
    return True


def _address_of_faulthandler() -> int | None:
    if Action(signal.SIGURG).handler != signal.SIG_DFL:
        return None
    with open(os.devnull, "w") as nowhere:
        faulthandler.register(signal.SIGURG, nowhere, all_threads=False)
        address = Action(signal.SIGURG).handler
        faulthandler.unregister(signal.SIGURG)
    return address


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


# A child shares the pipe, so a signal that is meant for it must wait until it has let go.
_forking = threading.local()


def _before_fork() -> None:
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _hook else {signal.SIGTERM}
    _forking.holds = signal.SIGTERM not in blocked


def _after_fork() -> None:
    if _forking.holds:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _leave_child_alone() -> None:
    global _hook, _lock
    hook, _hook, _lock = _hook, None, threading.RLock()
    _runs.clear()
    with contextlib.suppress(Exception):
        if hook is not None:
            hook.close()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_leave_child_alone)
