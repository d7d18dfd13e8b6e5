"""Notices what training is doing, and when it makes no progress. It only reports, and ends nothing.

It has a thread of its own, so that storage which hangs together with the job does not keep it from speaking.
"""

import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NamedTuple

from msgspec import to_builtins
from msgspec.structs import replace

from xla_callbacks.base.text import duration
from xla_callbacks.diagnosis.advice import pace as advice
from xla_callbacks.diagnosis.advice.catalogue import worded
from xla_callbacks.diagnosis.steps.compile_causes import START_UP_STEPS
from xla_callbacks.probes import stacks
from xla_callbacks.schema.findings import Finding, StallDetails
from xla_callbacks.schema.live import RankProgress
from xla_callbacks.schema.names import Activity, Kind, Pause, Phase, Severity
from xla_callbacks.schema.records import Cut, Ending
from xla_callbacks.session.progress import ProgressTracker
from xla_callbacks.session.session import Session

TICK_SECONDS = 1.0
_PATIENCE = 10  # what may take long by its nature gets this many times the limit before it counts as a hang
_GROWTH_TO_SAY_AGAIN = 1.1
_MAX_THREADS = 16
_WORDS = {
    Activity.INPUT: "waiting for input",
    Activity.STEP: "in the step",
    Activity.COMPILE: "compiling",
    Activity.START_UP: "starting up",
    Activity.EVALUATION: "evaluating",
    Activity.SAVING: "saving",
    Activity.TRACE: "collecting a trace",
    Activity.OTHER: "paused",
}
_PAUSED = {Phase.EVAL: Activity.EVALUATION, Pause.SAVING: Activity.SAVING, Pause.TRACE: Activity.TRACE}


class Standing(NamedTuple):
    """Where training stands at one moment."""

    silent_seconds: float
    usual_step_seconds: float
    trainer_step: int
    activity: Activity


class Watchdog:
    """Keeps `session.stall` and the phase current. `on_change(is_new_hang)` is called from its thread."""

    def __init__(self, session: Session, on_change: Callable[[bool], None]) -> None:
        self._session, self._on_change = session, on_change
        self._cures = {Activity.INPUT: advice.CHECK_LOADER_STACKS}
        if session.placement.topology.world_size > 1:
            self._cures[Activity.STEP] = advice.FIND_ABSENT_RANK
        self._is_silenced = Kind.STALL in session.options.profiling_silence
        self._tracker = ProgressTracker(session)
        self._past: Finding | None = None  # the hangs that have ended
        self._current: Finding | None = None
        self._described = Standing(0.0, 0.0, 0, Activity.OTHER)  # by `_current`
        self._progress_at = session.clock()
        self._executions: int | None = None  # finished at the last look, if all was quiet then
        self._training_thread = threading.get_ident()
        self._stop: SimpleQueue[None] = SimpleQueue()  # unlike an Event, a signal's handler may use it
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._training_thread, self._stop = threading.get_ident(), SimpleQueue()
        self._tracker = ProgressTracker(self._session)
        with self._session.faults.guard("the watchdog"):
            self._thread = threading.Thread(target=self._watch, name="xla-callbacks-watchdog", daemon=True)
            self._thread.start()

    def stop(self, *, was_stopped: bool) -> None:
        """A hang is not over if the run was stopped in that very step."""
        thread, self._thread = self._thread, None
        self._stop.put(None)
        if thread is not None and thread.is_alive():
            thread.join(TICK_SECONDS)
        if self._current is not None and not (was_stopped and self._described.trainer_step == self.trainer_step()):
            self._end(self._current)

    def trainer_step(self) -> int:
        """Of the training step that is running, or the next. Any thread may ask."""
        cuts = [record for record in self._session.recorder.records[:] if type(record) is Cut]
        ended = sum(cut.spent_on is Phase.TRAIN and cut.ending not in (None, Ending.MICRO_BATCH) for cut in cuts)
        return self._session.position(Phase.TRAIN).trainer_step + ended

    def progress(self) -> RankProgress | None:
        """Any thread may ask. None while nobody is looking."""
        thread = self._thread
        return self._tracker.current(self.trainer_step()) if thread and thread.is_alive() else None

    def look(self) -> None:
        session, before = self._session, self._current
        quiet_seconds = min(TICK_SECONDS, session.options.thresholds.stall_seconds / 10)
        if before is None and (quiet := session.clock() - session.recorder.last_event) < quiet_seconds:
            self._executions = None
            self._tracker.note(self._activity(), quiet, hangs=False, unseen_seconds=TICK_SECONDS)
            return
        standing, limits = self.standing(), session.options.thresholds
        usual = standing.usual_step_seconds or 1e-9  # an infinite factor times 0 would be no limit at all
        limit = max(limits.stall_seconds, limits.stall_factor * usual)
        if before is not None and standing.silent_seconds < self._described.silent_seconds:
            self._end(before)
            self._on_change(False)
            before = None
        is_silent = standing.silent_seconds >= limit
        is_overdue = standing.activity is not Activity.COMPILE and standing.silent_seconds > _PATIENCE * limit
        hangs = is_silent and (standing.activity in (Activity.INPUT, Activity.STEP) or is_overdue)
        self._tracker.note(standing.activity, standing.silent_seconds, hangs=hangs, unseen_seconds=2 * TICK_SECONDS)
        if not is_silent or self._is_silenced:
            return
        is_new = before is None or (hangs and not before.is_problem)
        if is_new or (before and standing.silent_seconds > _GROWTH_TO_SAY_AGAIN * self._described.silent_seconds):
            session.stall = self._current = self._describe(standing, hangs=hangs)
            self._on_change(hangs and is_new and not self._past)

    def standing(self) -> Standing:
        session, recorder = self._session, self._session.recorder
        now, last_event, runtime = session.clock(), recorder.last_event, recorder.runtime
        silent, is_compiling, step = now - last_event, runtime.is_compiling(), self.trainer_step()
        # A read can wait for a queue of many steps, so a graph that ends is progress. So is the end of a compile.
        before, self._executions = self._executions, runtime.finished_executions()
        if is_compiling or before not in (None, self._executions):
            self._progress_at = now
        if not is_compiling:
            silent = min(silent, now - self._progress_at)
        activity = Activity.COMPILE if is_compiling else self._activity()
        if recorder.last_event != last_event:  # a long pause may have ended meanwhile
            silent = 0.0
        training = session.state.ledger.training
        usual = training.steady or training.totals
        return Standing(silent, (usual.seconds - usual.compile) / usual.steps if usual.steps else 0.0, step, activity)

    def _activity(self) -> Activity:
        """As far as the loop shows it. It asks nothing of the runtime, and so misses a compile."""
        recorder, position = self._session.recorder, self._session.position(Phase.TRAIN)
        if recorder.spent_on is not Phase.TRAIN or recorder.is_idle:
            return _PAUSED.get(recorder.spent_on or Pause.OTHER, Activity.OTHER)
        left = START_UP_STEPS - position.steps_since_start
        if left >= 0 and self.trainer_step() - position.trainer_step <= left:
            return Activity.START_UP
        return Activity.INPUT if recorder.fetch_began is not None and recorder.training.due is None else Activity.STEP

    def _watch(self) -> None:
        stop = self._stop
        with self._session.faults.guard("the watchdog"):
            while True:
                try:
                    return stop.get(timeout=TICK_SECONDS)
                except Empty:
                    self.look()

    def _end(self, stall: Finding) -> None:
        if stall.is_problem:
            standing = self._described
            self._past = replace(
                stall,
                severity=Severity.WARNING,
                message=_message(standing, is_over=True),
                stopped_step=standing.trainer_step,
                details=stall.details | {"ongoing": False},
            )
        self._session.stall, self._current = self._past, None

    def _describe(self, standing: Standing, *, hangs: bool) -> Finding:
        self._described = standing
        frames, past = sys._current_frames(), self._past
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        ours = {ident for ident, name in names.items() if name.startswith("xla-callbacks-")}
        others = [ident for ident in frames if ident not in {self._training_thread, *ours}][:_MAX_THREADS]
        found = {ident: stacks.capture(frames.get(ident)) for ident in (self._training_thread, *others)}
        own = found[self._training_thread]
        site = stacks.site(own, 1, stacks.library_function(own))
        by_thread = {names.get(ident, str(ident)): list(stacks.frames(stack)) for ident, stack in found.items()}
        details = StallDetails(standing.trainer_step, standing.activity, standing.silent_seconds, True, by_thread)
        finding = Finding(
            Kind.STALL,
            Severity.CRITICAL if hangs else Severity.INFO,
            _message(standing, is_over=False),
            remedies=(self._cures.get(standing.activity, advice.READ_STACKS)(),) if hangs else (),
            count=1 + (past.count or 0 if past else 0),
            seconds_lost=standing.silent_seconds + (past.seconds_lost or 0 if past else 0) if hangs else None,
            cost_method="the time without progress, to within a tenth" if hangs else None,
            first_step=past.first_step if past else standing.trainer_step,
            rank=self._session.placement.rank,
            sites=[site] if site else [],
            details=to_builtins(details),
        )
        return worded(finding, self._session.setup.trainer, self._session.setup.runtime)


def _message(standing: Standing, *, is_over: bool) -> str:
    usual = f"; a step usually takes {duration(standing.usual_step_seconds)}" if standing.usual_step_seconds else ""
    return (
        f"step {standing.trainer_step} {'made' if is_over else 'has made'} no progress for "
        f"{duration(standing.silent_seconds)}, {_WORDS[standing.activity]}{usual}"
    )
