"""A background thread that a signal handler can safely wake and wait for.

A handler runs in the main thread between any two instructions, so it must never wait for a lock that this thread may
hold. That rules out Event, Condition and Queue.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable

from xla_callbacks.base.faults import Faults


class Worker:
    """Repeats `task`, which returns the seconds to sleep before its next round."""

    def __init__(self, name: str, task: Callable[[], float], faults: Faults) -> None:
        self._name, self._task, self._faults = name, task, faults
        self._asleep = threading.Lock()  # released to wake the thread, so that wake-ups do not pile up
        self._asleep.acquire()
        self._running = threading.Lock()  # held for as long as there is a thread
        self._thread: threading.Thread | None = None
        self._tickets = itertools.count(1)  # they put requests and the starts of rounds in order
        self._finished = 0  # the ticket of the latest round that has ended
        self._stopping = False
        self.is_last_round = False

    def start(self) -> None:
        """A thread that has not stopped yet, such as one that is stuck in storage, goes on instead."""
        self._stopping = False
        if self._running.acquire(blocking=False):
            try:
                self._thread = threading.Thread(target=self._run, name=f"xla-callbacks-{self._name}", daemon=True)
                self._thread.start()
            except RuntimeError as error:
                self._running.release()
                self._faults.failed("storage", error)

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._asleep.release()

    def request_round(self) -> Callable[[], bool]:
        """Returns a test of whether the wait is over: a round that began after this call has ended, or none will."""
        ticket = next(self._tickets)
        self.wake()
        return lambda: self._finished > ticket or not self._running.locked()

    def stop(self) -> None:
        """After one more round."""
        self._stopping = True
        self.wake()

    def has_stopped(self) -> bool:
        return self._thread is None or not self._thread.is_alive()

    def _run(self) -> None:
        while True:
            self.is_last_round, ticket, pause = self._stopping, next(self._tickets), 1.0
            with self._faults.guard("storage"):
                pause = self._task()
            self._finished = ticket
            if self.is_last_round:
                self._running.release()
                if self._stopping or not self._running.acquire(blocking=False):  # else `start` came meanwhile
                    return
            else:
                self._asleep.acquire(timeout=max(pause, 0.0))
