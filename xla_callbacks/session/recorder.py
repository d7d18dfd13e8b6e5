"""Appends raw records as a trainer's events arrive. This is all of ours that runs between two usual steps.

A step does not end where the trainer says so, but where its graph is launched. Behind a device loader that is the
barrier inside the next fetch, so what the trainer has ended stays `due` until then.

A step leaves the processor's caches cold, so each call here costs microseconds. That is why these methods catch their
own errors, in place of sharing a decorator.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from xla_callbacks.runtime.protocol import Runtime
from xla_callbacks.schema.names import Pause, Phase
from xla_callbacks.schema.records import BatchShape, Counters, Cut, Ending, Fetch, Notice, RawCounters, Record

# Fetches in which to listen for a barrier: a loader's first, and those after one was heard.
_FIRST_FETCHES, _LATER_FETCHES = 3, 64
_COMPILES, _HOST_CALLS = 2, 3  # places among the counters


class Clocks(NamedTuple):
    """Seconds as they pass, and those in which this thread ran."""

    wall: Callable[[], float]
    cpu: Callable[[], float]


class FetchObserver(Protocol):
    """Hears of fetches, for the few steps in which somebody must."""

    def on_fetch(self, phase: Phase) -> None:
        """Nothing of an earlier step is left to launch."""

    def on_batch(self, phase: Phase) -> None: ...


class LoopState:
    """Where the loop of one phase stands."""

    __slots__ = ("after_step", "due", "due_at", "fetches_to_listen", "has_batch", "is_late", "logger_step", "phase")

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self.has_batch = False  # that no cut has ended
        self.due: Ending | None = None
        self.due_at = 0.0
        self.logger_step: int | None = None
        self.is_late = False  # the last fetch held a barrier
        self.fetches_to_listen = _FIRST_FETCHES
        self.after_step: list[Notice] = []

    @property
    def awaits_barrier(self) -> bool:
        return self.is_late and self.has_batch


class Recorder:
    """`review` is called between two steps when one is due, and `on_error` with any exception."""

    def __init__(
        self,
        clocks: Clocks,
        runtime: Runtime,
        read_shape: Callable[[object], BatchShape],
        review: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.records: list[Record] = []
        self.training, self.evaluation = LoopState(Phase.TRAIN), LoopState(Phase.EVAL)
        self.loop = self.training
        self.spent_on: Phase | Pause | None = None  # None outside any loop
        self.fetch_began: float | None = None
        self.last_event = clocks.wall()
        self.is_idle = False  # the loop has been left, and it is not yet known how
        self.own_seconds = 0.0
        # When the next review is due. Any thread may bring it forward.
        self.steps_until_review, self.review_at = 1, math.inf
        self.steps_after_a_surprise: int | None = None  # or this many after a compile or a call to the host
        self.observer: FetchObserver | None = None
        self._clock, self._cpu_clock = clocks
        self.read_shape = read_shape  # a sampler of batches stands in for it, for a while
        self._review, self._on_error = review, on_error
        self._paused_from: list[Phase | Pause | None] = []
        self._has_trained = self._is_listening = self._heard_in_fetch = False
        self._is_launched_by_evaluation = False  # a step's graph waits for the barrier in an evaluation's loader
        self._last_counters: RawCounters = (None,) * 5
        self.attach(runtime)

    def attach(self, runtime: Runtime) -> None:
        self.runtime, self._timer = runtime, runtime.timer
        self._counters: Callable[[], RawCounters] = runtime.counters

    def stop_counting(self) -> None:
        """Events are still taken, but ask nothing of the runtime."""
        self._counters, self._last_counters, self.observer = Counters, Counters(), None
        self._is_listening, self._timer = True, None
        self.runtime.end()

    def take(self) -> list[Record]:
        """The list itself stays, since a signal's handler may have interrupted an append."""
        taken = self.records[:]
        del self.records[: len(taken)]
        return taken

    # The events of every step

    def fetch_begin(self, ending: Ending | None = None) -> None:
        """The trainer asks for a batch. `ending` stands for a call of `step_end` just before."""
        try:
            now, loop = self._clock(), self.loop
            if self.fetch_began is not None or self.spent_on is None:
                self._enter_loop(now)
            if ending is not None:
                loop.due, loop.due_at, loop.logger_step = ending, now, None
            if not (loop.is_late and loop.has_batch):
                if loop.due is not None:
                    self._complete(loop)
                elif self._timer is not None and loop.has_batch:
                    self._timer.work_ends()
                if self.observer is not None and not loop.is_late:
                    self.observer.on_fetch(loop.phase)
            if loop.fetches_to_listen:
                self._listen()
            self.fetch_began = self.last_event = began = self._clock()
            self.own_seconds += began - now
        except Exception as error:
            self._on_error(error)

    def fetch_end(self) -> None:
        """A fetch is over that has no batch for us, or not yet."""
        if self.fetch_began is not None:
            self.records.append(Fetch(self.loop.phase, self.fetch_began, self._clock(), None))
            self.fetch_began = None
            if self._timer is not None:
                self._timer.work_begins()
            self._learn_from_fetch(self.loop)

    def batch(self, batch: object) -> None:
        """The fetch is over, and this belongs to the running step."""
        try:
            now, loop, began = self._clock(), self.loop, self.fetch_began
            if loop.fetches_to_listen or loop.due is not None or self.observer is not None or self.spent_on is None:
                self._before_batch(loop)
                began = None
            self.fetch_began, loop.has_batch = None, True
            self.records.append(Fetch(loop.phase, began, now, self.read_shape(batch)))
            if self._timer is not None:
                self._timer.work_begins()
            self.last_event = done = self._clock()
            self.own_seconds += done - now
        except Exception as error:
            self._on_error(error)

    def step_end(self, ending: Ending = Ending.STEP, logger_step: int | None = None) -> None:
        """An optimizer step or an evaluation batch is over. It is logged at the trainer's step, or `logger_step`."""
        loop = self.loop
        loop.due, loop.due_at, loop.logger_step = ending, self._clock(), logger_step
        if loop.is_late:
            try:
                self._listen()
            except Exception as error:
                self._on_error(error)

    # The rarer ones, which may raise

    def begin_loop(self, seconds_ago: float) -> None:
        """A loader has started, which took that long."""
        self.fetch_end()
        began = self._clock() - seconds_ago
        if self.spent_on is None:
            self._enter_loop(began)
        self.records.append(Fetch(self.loop.phase, began, self._clock(), None))
        self.loop.fetches_to_listen = max(self.loop.fetches_to_listen, _FIRST_FETCHES)

    def end_loop(self, left_at: Cut | None = None, *, is_epoch: bool = True) -> None:
        """An epoch of training is over, and what follows is no part of a step. `left_at` is an earlier `reading`."""
        loop = self.training
        self.fetch_end()
        if self.spent_on is Phase.TRAIN:
            cut = left_at or self.reading(at=loop.due_at if loop.due is not None else None)
            self.spent_on = None
            if loop.due is not None and not loop.awaits_barrier:
                self._complete(loop, cut)
            else:
                self.records.append(cut)
        self.is_idle = False
        if is_epoch:
            (loop.after_step if loop.due is not None else self.records).append(Notice.EPOCH_ENDS)

    def note_disturbed(self, phase: Phase) -> None:
        """The running step, or the next, is slowed by a trace or a probe."""
        self.records.append(Notice.STEP_DISTURBED if phase is Phase.TRAIN else Notice.EVALUATION_BATCH_DISTURBED)

    def drop_batch(self) -> None:
        """The last batch of training was fetched, but never used."""
        self.records.append(Notice.BATCH_UNUSED)
        self.training.has_batch = False

    def resume_step(self) -> None:
        """The time since the loop ended has turned out to be a step's."""
        if self.spent_on is None:
            self.spent_on = Phase.TRAIN

    def settle(self, *, even_if_late: bool = False) -> None:
        """Complete what the running loop has ended, unless its barrier is still to come."""
        loop = self.loop
        if loop.due is not None and self.spent_on is loop.phase and (even_if_late or not loop.awaits_barrier):
            self.fetch_end()
            self._complete(loop)

    def pause_begin(self, kind: Phase | Pause, seconds_ago: float = 0.0) -> None:
        """`kind` is `Phase.EVAL` for an evaluation."""
        self.fetch_end()
        self.records.append(self.reading(at=self._clock() - seconds_ago))
        training = self.training
        if kind is Phase.EVAL and training.awaits_barrier and training.due is None:
            self._is_launched_by_evaluation = True
            self._listen()
        self._paused_from.append(self.spent_on)
        self._switch_to(kind)

    def pause_end(self) -> None:
        if not self._paused_from:
            return
        self.fetch_end()
        is_evaluation = self.spent_on is Phase.EVAL
        if is_evaluation and self.evaluation.due is not None:
            self._complete(self.evaluation)
        self.records.append(self.reading())
        if is_evaluation:
            self.records.append(Notice.EVALUATION_ENDS)
            self.evaluation.has_batch, self.evaluation.fetches_to_listen = False, _FIRST_FETCHES
        self._switch_to(self._paused_from.pop())

    def settle_for_good(self) -> None:
        """End what is open. The time after the last step or pause is left out."""
        while self._paused_from:
            self.pause_end()
        self.fetch_end()
        if (loop := self.training).due is not None:
            if loop.awaits_barrier:  # whatever came next may have launched it
                loop.due = Ending.ABANDONED_STEP if loop.due is Ending.STEP else Ending.ABANDONED_BATCH
            self.resume_step()
            self._complete(loop, self.reading(at=loop.due_at if loop.due is Ending.STEP else None))
            self.spent_on = None

    def finish(self) -> None:
        self.spent_on, self.training.has_batch = None, False
        self.runtime.forget(self._on_barrier)
        self.runtime.end()
        self._is_listening = False

    def reading(self, at: float | None = None) -> Cut:
        """The clock and the counters now, as a cut that ends the running span."""
        if self._timer is not None:
            self._timer.work_ends()
        counters, last, now = self._counters(), self._last_counters, self._clock()
        if self._timer is not None:
            self._timer.work_begins()
        host_ops = None
        if counters[_HOST_CALLS] != last[_HOST_CALLS] or counters[_COMPILES] != last[_COMPILES]:
            host_ops, self._last_counters = self.runtime.host_ops(), counters
            if self.steps_after_a_surprise is not None:
                self.steps_until_review = min(self.steps_until_review, self.steps_after_a_surprise)
        return Cut(now if at is None else at, self._cpu_clock(), counters, host_ops, self.spent_on)

    def _complete(self, loop: LoopState, cut: Cut | None = None) -> None:
        cut = cut or self.reading()
        cut.spent_on, cut.ending, cut.logger_step = loop.phase, loop.due, loop.logger_step
        loop.due, loop.has_batch = None, False
        self.records.append(cut)
        if loop.after_step:
            self.records += loop.after_step
            loop.after_step = []
        self.steps_until_review -= 1
        if self.steps_until_review <= 0 or cut.time >= self.review_at:
            self._review()

    def _enter_loop(self, now: float) -> None:
        if self.fetch_began is not None:
            self.records.append(Fetch(self.loop.phase, self.fetch_began, now, None))
            self.fetch_began = None
        if self.spent_on is None:
            self.records.append(self.reading(at=now))
            if not self._has_trained:
                self.records.append(Notice.TRAINING_BEGINS)
            self.spent_on, self._has_trained = Phase.TRAIN, True

    def _switch_to(self, kind: Phase | Pause | None) -> None:
        self.last_event = self._clock()  # first, or the watchdog would take a pause's silence for a step's
        self.spent_on = kind
        self.loop = self.evaluation if Phase.EVAL in (*self._paused_from, kind) else self.training

    def _before_batch(self, loop: LoopState) -> None:
        self.fetch_end()
        if self.spent_on is None:
            self._enter_loop(self._clock())
        if loop.due is not None:
            self._complete(loop)
        if self.observer is not None:
            self.observer.on_fetch(loop.phase)
        if self.observer is not None:
            self.observer.on_batch(loop.phase)

    def _learn_from_fetch(self, loop: LoopState) -> None:
        if loop.fetches_to_listen:
            loop.is_late, self._heard_in_fetch = self._heard_in_fetch, False
            loop.fetches_to_listen = _LATER_FETCHES if loop.is_late else loop.fetches_to_listen - 1

    def _listen(self) -> None:
        if not self._is_listening:  # one at most: without a barrier they would pile up
            self._is_listening = self.runtime.after_barrier(self._on_barrier)

    def _on_barrier(self) -> None:
        try:
            now, fetch_began = self._clock(), self.fetch_began
            self._is_listening, self.fetch_began = False, None
            is_launched, self._is_launched_by_evaluation = self._is_launched_by_evaluation, False
            if is_launched and fetch_began is not None and self.spent_on is Phase.EVAL:
                self._give_to(Phase.TRAIN, since=fetch_began)
            for loop in (self.training, self.evaluation):
                if loop.due is not None:
                    if self.spent_on is not loop.phase:  # it was launched during a pause
                        self.records.append(Cut(fetch_began or now, 0.0, None, None, self.spent_on))
                    self._complete(loop)
            if fetch_began is not None:  # only now does the loader look for a batch
                self._heard_in_fetch = True
                if self.observer is not None:
                    self.observer.on_fetch(self.loop.phase)
                self.fetch_began = self._clock()
            self.own_seconds += self._clock() - now
        except Exception as error:
            self._on_error(error)

    def _give_to(self, phase: Phase, since: float) -> None:
        cut = self.reading()
        self.records.append(Cut(since, 0.0, None, None, self.spent_on))
        cut.spent_on = phase
        self.records.append(cut)
