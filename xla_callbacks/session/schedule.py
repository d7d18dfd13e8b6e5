"""Decides when records are next processed: seldom while all is as it was, and closely after a change."""

import math
from collections.abc import Sequence

from xla_callbacks.measure.pipeline import MeasureState
from xla_callbacks.measure.spans import STEPS_TO_TELL_A_SKIP
from xla_callbacks.schema.names import Phase
from xla_callbacks.schema.records import Step, Totals

LONGEST_GAP_SECONDS = 5.0
CLOSE_GAP_STEPS = 4
_USUAL_GAP_STEPS = 50
_CLOSE_WATCH_STEPS = 16
_START_UP_WATCH_STEPS = 48
# Steps that are so short that a review would weigh on them get one less often, as the run grows old.
_SHORTEST_GAP_SECONDS, _SHORTEST_GAP_SHARE = 1.5, 0.5
_SAFE_EVENTS = 500  # the runtime keeps about 1,000 of each kind
_RULES_TIME_SHARE = 0.001
_MAX_PATTERNS = 64


class ReviewSchedule:
    """Follows the steps of both phases."""

    def __init__(self, window_steps: int) -> None:
        self._window_steps = window_steps
        self._close_until = {Phase.TRAIN: _START_UP_WATCH_STEPS, Phase.EVAL: _START_UP_WATCH_STEPS}
        self._patterns: set[tuple] = set()  # of the steps that have compiled or read
        self._events_per_step = 1.0
        self._rules_due = -math.inf
        self.was_quiet = True  # the last steps neither compiled nor read

    def note(self, steps: Sequence[Step], state: MeasureState) -> None:
        if not steps:
            return
        odd = [step for step in steps if step.totals.compiles or step.totals.reads]
        self.was_quiet = not odd
        self._events_per_step = max(
            1, *(max(step.totals.executions, step.totals.reads) for step in (steps[-1], *odd[-3:]))
        )
        for step in odd:
            totals = step.totals
            pattern = step.phase, totals.barriers, totals.executions, totals.compiles > 0, totals.reads
            if pattern not in self._patterns and len(self._patterns) < _MAX_PATTERNS:
                self._patterns.add(pattern)
                until = state.position(step.phase).steps_since_start + _CLOSE_WATCH_STEPS
                self._close_until[step.phase] = max(self._close_until[step.phase], until)

    def _is_watching_closely(self, phase: Phase, state: MeasureState) -> bool:
        return state.position(phase).steps_since_start - 1 <= self._close_until[phase] + state.clock.backlog

    def are_rules_due(self, now: float, phase: Phase, state: MeasureState) -> bool:
        return now >= self._rules_due or self._is_watching_closely(phase, state)

    def note_rules_ran(self, began: float, ended: float) -> None:
        self._rules_due = began + (ended - began) / _RULES_TIME_SHARE

    def run_rules_next_time(self) -> None:
        self._rules_due = -math.inf

    def gap(self, phase: Phase, state: MeasureState, usual: Totals) -> int:
        """The steps until the next review. `usual` is the phase's undisturbed steps."""
        position, closely = state.position(phase), self._is_watching_closely(phase, state)
        if position.steps_since_start == 1:
            return 1 if state.first_work.steps_held < STEPS_TO_TELL_A_SKIP else _USUAL_GAP_STEPS
        safe = int(_SAFE_EVENTS / self._events_per_step)
        gap = min(
            CLOSE_GAP_STEPS - (position.steps_since_start - 1) % CLOSE_GAP_STEPS if closely else _USUAL_GAP_STEPS, safe
        )
        if phase is Phase.TRAIN:
            # The device finishes a window's last step later than the host, by about what it is behind now.
            to_window_end = state.ledger.next_window_end - (position.trainer_step - 1) + max(1, state.clock.backlog)
            gap = to_window_end if to_window_end <= gap * 1.2 else gap
        if not closely and usual.seconds:
            seconds = min(_SHORTEST_GAP_SECONDS, _SHORTEST_GAP_SHARE * usual.seconds)
            steps = min(safe, int(seconds * usual.steps / usual.seconds))
            gap = max(gap, steps - (position.trainer_step - 1 + steps - CLOSE_GAP_STEPS) % self._window_steps)
        return max(1, gap)
