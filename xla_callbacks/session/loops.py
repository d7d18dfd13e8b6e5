"""Follows hand-written loops, which only ever ask for their next batch, or stop asking."""

from collections.abc import Callable
from typing import NamedTuple

from xla_callbacks.schema.names import Phase
from xla_callbacks.schema.records import Cut, Ending
from xla_callbacks.session.accumulation import Accumulation, OptimizerSteps
from xla_callbacks.session.lifecycle import LiveRun
from xla_callbacks.session.summary import UNFOLLOWED

_STRAY_OPTIMIZER_STEPS = 2  # between loops, as for the rest of an accumulation


class Loop:
    """One pass over a loader."""

    def __init__(self, loader: object, phase: Phase, accumulation: int) -> None:
        self.loader, self.phase, self.accumulation = loader, phase, accumulation
        self.is_at_first_batch = True


class _Exit(NamedTuple):
    """A loop of training was left early. A generator cannot tell `break` from an exception, so this waits."""

    reading: Cut | None
    ending: Ending | None  # of the batch that it had, if it had one
    at_first_batch: bool


class LoopFollower:
    """Tells one run what its loops do. `optimizer_stepped` is for a front end that knows which batch ends a step."""

    def __init__(self, run: LiveRun, optimizer_stepped: Callable[[], bool] | None) -> None:
        self._run, self._recorder, self._events = run, run.recorder, run.events
        self._optimizer_stepped = optimizer_stepped
        self._optimizer = OptimizerSteps()
        self._accumulation = Accumulation(self._optimizer)
        # The loop whose next request simply ends a step. All others go through `ask`.
        self.plain: Loop | None = None
        self._training: Loop | None = None  # the one whose batch is being trained on
        self._evaluation: Loop | None = None
        self._in_this_step: set[Loop] = set()  # that have given a batch before the last, as under `zip`
        self._exit: _Exit | None = None
        self._is_between_loops = False

    def begin(self, loop: Loop, seconds_ago: float) -> None:
        """Before its first batch. Its loader has taken that long to start."""
        self.settle()
        is_alone = loop.phase is Phase.EVAL or self._training is None
        if loop.phase is Phase.EVAL:
            self._end_evaluation()
            self._begin_evaluation(loop, seconds_ago)
        else:
            self._take_over(loop, Ending.BATCH_BEFORE_NEW_LOADER)
            self._accumulation.size, self._is_between_loops = loop.accumulation, False
            if loop.accumulation > 1:
                self._optimizer.watch()
                self._events.note(accumulation=loop.accumulation)
            else:
                self._optimizer.stop()
        self._events.use_loader(loop.loader, is_alone=is_alone)
        self._events.begin_loop(seconds_ago if is_alone else 0.0)
        self._recorder.fetch_begin()

    def ask(self, loop: Loop) -> None:
        """For its next batch."""
        loop.is_at_first_batch = False
        if loop.phase is Phase.EVAL:
            if self._evaluation is None:  # it is taken a batch at a time, between steps
                self.settle()
                self._begin_evaluation(loop, 0.0)
            self._recorder.fetch_begin(Ending.LAST_BATCH_OF_STEP)
            self._evaluation = self.plain = loop
        else:
            self.settle()
            self._take_over(loop, Ending.BATCH_BEFORE_OTHER_LOADER)
            self._recorder.fetch_begin()
            is_plain = loop.accumulation == 1 and self._optimizer_stepped is None
            self.plain = loop if is_plain else None

    def end(self, loop: Loop) -> None:
        """Its loader has no more."""
        self._recorder.fetch_end()
        if loop.phase is Phase.EVAL:
            self._end_evaluation()
        else:
            self._training = self.plain = None
            self._end_epoch(None)

    def leave(self, loop: Loop, *, with_a_batch: bool) -> None:
        """By `break`, or by an exception in its body or its loader."""
        if loop is self._evaluation:
            self._end_evaluation()
        elif loop is self._training:
            self._end_evaluation()
            self._training = self.plain = None
            ending = self._ending_of_batch() if with_a_batch else None
            if ending is Ending.LAST_BATCH_OF_STEP and not loop.is_at_first_batch:
                ending = Ending.ABANDONED_BATCH  # an iterator in a variable may be let go long after its last step
            self._exit = _Exit(self._events.reading(), ending, loop.is_at_first_batch)
            self._watch_between_loops()

    def settle(self) -> None:
        """The run is seen to go on, so it is now known what happened after the last loop."""
        if not self._is_between_loops:
            return
        left, self._exit, steps = self._exit, None, self._optimizer.take()
        if left is not None and left.ending is not None and left.at_first_batch and steps:  # as by `next(iter(...))`
            self._recorder.step_end(left.ending)
            self._end_epoch(None)
            return
        if left is not None:
            if left.ending is not None:
                self._recorder.step_end(left.ending)
            self._end_epoch(left.reading)
        if steps and self._accumulation.close_if(self._accumulation.batches > 0):
            self._events.end_unseen_step(Ending.ABANDONED_STEP)
        if steps > _STRAY_OPTIMIZER_STEPS:
            self._run.faults.warn(
                UNFOLLOWED,
                f"{steps:,} optimizer steps ran outside steps(), and are not counted. Put steps() around "
                "itertools.cycle or any other wrapper of the loader, and put other training in paused().",
            )

    def forget_optimizer_steps(self) -> None:
        """Those of a pause are not the loop's."""
        if self._is_between_loops:
            self._optimizer.take()

    def close(self, *, failed: bool) -> None:
        if not failed:
            self._end_evaluation()
            self.settle()
            if self._training is not None:
                self._events.end_unseen_step(Ending.ABANDONED_BATCH)
            if self._accumulation.batches:  # no optimizer step followed them, but they were trained on
                self._events.end_unseen_step(Ending.ABANDONED_STEP)
        self._training = self._evaluation = self.plain = self._exit = None
        self._optimizer.stop()

    def _take_over(self, loop: Loop, ending_of_another: Ending) -> None:
        self._end_evaluation()
        other, self._training, self.plain = self._training, loop, None
        if other is not None and other is not loop and loop not in self._in_this_step:
            self._in_this_step.add(other)
            self._recorder.step_end(ending_of_another)
        elif other is not None:
            self._in_this_step.clear()
            self._recorder.step_end(self._ending_of_batch())

    def _ending_of_batch(self) -> Ending:
        is_last = self._accumulation.add_batch() and (self._optimizer_stepped is None or self._optimizer_stepped())
        return Ending.LAST_BATCH_OF_STEP if is_last else Ending.MICRO_BATCH

    def _end_epoch(self, left_at: Cut | None) -> None:
        if self._accumulation.end_epoch() and (self._optimizer_stepped is None or self._optimizer_stepped()):
            self._recorder.step_end()
        self._events.end_epoch(left_at)
        self._in_this_step.clear()
        self._watch_between_loops()

    def _watch_between_loops(self) -> None:
        self._is_between_loops = True
        self._optimizer.watch()

    def _begin_evaluation(self, loop: Loop, seconds_ago: float) -> None:
        self._events.pause_begin(Phase.EVAL, seconds_ago)
        self._evaluation, self.plain = loop, None

    def _end_evaluation(self) -> None:
        if self._evaluation is not None:
            self._evaluation = self.plain = None
            if self._recorder.evaluation.has_batch:
                self._recorder.step_end(Ending.LAST_BATCH_OF_STEP)
            self._events.pause_end()
            self.forget_optimizer_steps()
