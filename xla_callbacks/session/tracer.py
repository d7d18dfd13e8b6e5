"""Opens and closes trace windows at the edges of steps, and marks the steps inside."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import Options
from xla_callbacks.base.text import counted
from xla_callbacks.measure.pipeline import Position
from xla_callbacks.measure.schedule import Schedule
from xla_callbacks.runtime.protocol import Marker, Placement, TraceRefused
from xla_callbacks.schema.names import EVAL_MARKER, LOADING_SPAN, TRAIN_MARKER, Pause, Phase
from xla_callbacks.session.recorder import Recorder

PART = "tracing"
_MARKERS = {Phase.TRAIN: TRAIN_MARKER, Phase.EVAL: EVAL_MARKER}


@dataclass
class _TraceWindow:
    """The steps that are being traced, here or on another rank."""

    phase: Phase
    first: Position
    steps: int
    steps_done: int = 0
    steps_marked: int = 0  # whose markers have been closed


class Tracer:
    """A rank that does not trace follows the same windows, since it waits there for those that do.

    `position` says where a phase stood at the last review. `keep` gets each trace.
    """

    def __init__(
        self,
        options: Options,
        placement: Placement,
        recorder: Recorder,
        faults: Faults,
        position: Callable[[Phase], Position],
        keep: Callable[..., None],
    ) -> None:
        self._recorder, self._faults, self._position, self._keep = recorder, faults, position, keep
        self._is_chosen = _is_chosen(options, placement)
        self._follows_windows = self._is_chosen or placement.topology.world_size > 1
        self._schedules = {
            Phase.TRAIN: Schedule(
                options.profiling_warmup_steps, options.profiling_steps, options.profiling_every_steps
            ),
            Phase.EVAL: Schedule(options.profiling_warmup_steps_eval, options.profiling_steps_eval),
        }
        self._not_before = {Phase.TRAIN: 1, Phase.EVAL: 1}  # the earliest step at which a window may yet begin
        self._requested: tuple[int, int] | None = None  # the first step and the steps of a capture
        self._marker: Marker | None = None
        self._section: Marker | None = None
        self._refusal: str | None = None
        self._lock = threading.RLock()  # the user may start their own trace from any thread
        self._pid = os.getpid()
        self.window: _TraceWindow | None = None
        self.is_recording = False
        self.may_wait = True
        self.kept = 0
        self.seconds = 0.0  # that training waited for us

    def request(self, first_trainer_step: int, steps: int) -> None:
        """Trace these training steps too. Any thread may ask."""
        position = self._position(Phase.TRAIN)
        self._requested = first_trainer_step - position.trainer_step + position.steps_since_start, steps
        self._recorder.review_at = 0.0

    def steps_until_window(self, phase: Phase) -> int | None:
        """0 if one is open, or begins with the next step."""
        if self.window is not None:
            return 0
        if not self._follows_windows or PART in self._faults:
            return None
        step = self._position(phase).steps_since_start
        starts = [self._schedules[phase].next_start(max(step, self._not_before[phase]))]
        starts += [self._requested[0]] if self._requested and phase is Phase.TRAIN else []
        return min((max(0, start - step) for start in starts if start is not None), default=None)

    def on_fetch(self, phase: Phase) -> None:
        if self._recorder.spent_on is not phase:
            return
        if self.window is None and not (self._recorder.loop.has_batch or self._position(phase).has_begun):
            self._start(phase)
        elif self.window is not None and self.window.phase is not phase and self._steps_to_trace(phase):
            self._refuse(phase, "the trace of training was open")
        if self.is_recording and self.window is not None and self.window.phase is phase:
            # It gets its number later: this fetch may only find that there are no more.
            step = self.window.first.trainer_step + self.window.steps_done
            self._marker = self._marker or self._recorder.runtime.mark_step(_MARKERS[phase], step)
            self.section(LOADING_SPAN)

    def on_batch(self, phase: Phase) -> None:
        self.section(None)
        if self.window is not None and self.window.phase is phase:
            self._recorder.note_disturbed(phase)

    def after_review(self) -> None:
        """While a window is open, there is a review after every batch."""
        if (window := self.window) is None:
            return
        done = self._position(window.phase).steps_since_start - window.first.steps_since_start
        if done > window.steps_done:
            window.steps_done = done
            if done >= window.steps:
                self.stop(wait=True)
            else:
                self._close_spans(window.first.trainer_step + done - 1)
                window.steps_marked = done

    def before_pause(self) -> None:
        """A pause between steps belongs to no step, and a window that has none yet opens again after it."""
        window = self.window
        if window is None or window.phase is not self._recorder.loop.phase or self._is_inside_a_step(window):
            return
        if window.steps_done:
            self._close_spans(None)
        else:
            self.stop(wait=False)
            self._not_before[window.phase] = window.first.steps_since_start
            if window.phase is Phase.TRAIN:
                self._requested = self._requested or (window.first.steps_since_start, window.steps)

    def end_evaluation(self) -> None:
        if self.window is not None and self.window.phase is Phase.EVAL:
            self.stop(wait=True)
        if self._position(Phase.EVAL).steps_since_start > 1:  # only the first is traced
            self._schedules[Phase.EVAL] = Schedule(0, 0)

    def section(self, name: str | None) -> None:
        """Name what the step does from now on."""
        if self._section is not None:
            self._section.__exit__(None, None, None)
        self._section = self._recorder.runtime.mark(name) if name and self.is_recording else None

    def stop(self, *, wait: bool) -> None:
        """With `wait`, the trace gets all of its steps' device work."""
        if not self.is_recording:
            self._end_window()
            return
        with self._pause():
            try:
                if wait and self.may_wait:
                    self._recorder.runtime.wait_for_device()
            finally:
                self._end_window()

    def why_no_trace(self) -> str | None:
        schedule, steps = self._schedules[Phase.TRAIN], self._position(Phase.TRAIN).steps_since_start - 1
        if self.kept:
            return None
        if PART in self._faults or self._refusal:
            return self._refusal or self._faults.messages[PART]
        if not schedule.active:
            return "profiling_steps is 0"
        if not self._is_chosen:
            return "profiling_ranks leaves this rank out"
        return (
            f"the run had {counted(steps, 'step')}, and the trace was to begin at step {schedule.warmup + 1}: "
            "lower profiling_warmup_steps"
        )

    def _steps_to_trace(self, phase: Phase) -> int:
        """If a window is to begin with the next step."""
        step, schedule = self._position(phase).steps_since_start, self._schedules[phase]
        steps = schedule.active if schedule.next_start(max(step, self._not_before[phase])) == step else 0
        is_requested = phase is Phase.TRAIN and self._requested is not None and self._requested[0] <= step
        return max(steps, self._requested[1]) if is_requested and self._requested else steps

    def _start(self, phase: Phase) -> None:
        position, runtime = self._position(phase), self._recorder.runtime
        if not (steps := self._steps_to_trace(phase)) or PART in self._faults:
            return
        if phase is Phase.TRAIN and self._requested and self._requested[0] <= position.steps_since_start:
            self._requested = None
        self._not_before[phase] = position.steps_since_start + 1
        if not self._is_chosen:
            self.window = _TraceWindow(phase, position, steps)
            return
        with self._pause():
            try:
                runtime.wait_for_device()  # or earlier steps' work would run inside the window
                runtime.start_trace(self._give_way)
                self.window, self.is_recording = _TraceWindow(phase, position, steps), True
            except TraceRefused as refusal:
                self._refuse(phase, str(refusal))

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        recorder = self._recorder
        recorder.pause_begin(Pause.TRACE)
        began = recorder.last_event
        try:
            with self._faults.guard(PART):
                yield
        finally:
            recorder.pause_end()
            self.seconds += recorder.last_event - began

    def _refuse(self, phase: Phase, why: str) -> None:
        position, noun = self._position(phase), "step" if phase is Phase.TRAIN else "evaluation batch"
        self._refusal = f"recording did not begin at {noun} {position.trainer_step}, because {why}"
        self._not_before[phase] = position.steps_since_start + 1
        if self._is_chosen and self._recorder.runtime.is_started():  # or a finding has said it
            self._faults.warn("other trace", f"{self._refusal}. Training goes on.")

    def _give_way(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._faults.guard(PART):
            self._refusal = "your own trace began during ours, so ours ended there"
            self._faults.warn("other trace", f"{self._refusal}. Training goes on.")
            self._end_window()

    def _is_inside_a_step(self, window: _TraceWindow) -> bool:
        loop = self._recorder.training if window.phase is Phase.TRAIN else self._recorder.evaluation
        return loop.has_batch or self._position(window.phase).has_begun

    def _end_window(self) -> None:
        with self._lock:
            window, was_recording = self.window, self.is_recording
            if window is None:
                return
            self.window, self.is_recording = None, False
            steps = window.steps_done + self._is_inside_a_step(window)
            last_step = window.first.trainer_step + steps - 1
            if steps:  # the next begins with an empty queue, and on other ranks with the wait for this one
                self._recorder.note_disturbed(window.phase)
            if was_recording:
                self._close_spans(last_step if steps > window.steps_marked else None)
                data = self._recorder.runtime.stop_trace()
                if steps:
                    self.kept += 1
                    self._keep(data, first_step=window.first.trainer_step, last_step=last_step, phase=window.phase)

    def _close_spans(self, step: int | None) -> None:
        self.section(None)
        marker, self._marker = self._marker, None
        if marker is not None:
            if step is not None:
                marker.set_metadata(_r=1, step_num=step)
            marker.__exit__(None, None, None)


def _is_chosen(options: Options, placement: Placement) -> bool:
    if options.profiling_ranks == "hosts":  # rank 0, whose summary everybody reads, need not be its host's first
        return placement.topology.local_rank == 0 or placement.rank == 0
    if options.profiling_ranks == "all":
        return placement.is_first_thread  # a process's one trace holds all its threads
    return placement.rank in options.profiling_ranks
