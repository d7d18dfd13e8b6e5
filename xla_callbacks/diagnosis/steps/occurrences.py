"""Keeps track of the steps in which something happened, in bounded memory."""

import math
from collections import deque

from xla_callbacks.schema.records import NOTHING, Step

_STREAK_TO_RECUR = 5
_QUIET_STEPS_TO_STOP = 20


class Occurrences:
    """The steps in which one thing happened. It recurs after a streak of steps that lie at most `max_gap` apart."""

    def __init__(self, max_gap: float = 1, *, lead_in: float = 0) -> None:
        """Steps that lie at most `lead_in` apart, up to that streak, are part of it."""
        self.steps = 0
        self.count = 0
        self.totals = NOTHING  # of those steps
        self.first_step: int | None = None
        self.last_step: int | None = None
        self.indexes: deque[int] = deque(maxlen=10)  # `steps_since_start` of the latest
        self._counts: deque[int] = deque(maxlen=3)
        self.recurs = False
        self.streak = 0
        self._max_gap, self._lead_in = max_gap, max(max_gap, lead_in)
        self._streak_step = self._count_before_streak = 0
        self._totals_before_streak = NOTHING
        self._last_in_streak = (0, 0)

    def add(self, step: Step, count: int) -> None:
        index, trainer_step = step.steps_since_start, step.trainer_step
        gap = index - self.indexes[-1] if self.indexes else math.inf
        if gap > self._max_gap:
            self.streak = 0
        if gap > self._lead_in:
            self._streak_step = trainer_step
            self._count_before_streak, self._totals_before_streak = self.count, self.totals
        self.streak += 1
        self.steps += 1
        self.count += count
        self.totals += step.totals
        self.first_step = trainer_step if self.first_step is None else self.first_step
        self.last_step = trainer_step
        self.indexes.append(index)
        self._counts.append(count)
        if self.streak >= _STREAK_TO_RECUR:
            self._last_in_streak = index, trainer_step
            self.begin_to_recur()

    @property
    def usual_count(self) -> int:
        """In one step, lately."""
        return min(self._counts, default=0)

    def begin_to_recur(self) -> None:
        """From here on the figures start with the streak: what came before it was something else."""
        if not self.recurs:
            self.recurs, self.first_step = True, self._streak_step
            self.count -= self._count_before_streak
            self.totals -= self._totals_before_streak
            self.steps = self.totals.steps

    def within(self, steps: int, now: int) -> int:
        """How many of the latest occurrences fell in the last `steps` steps."""
        return sum(index > now - steps for index in self.indexes)

    def stopped_at(self, now: int, *, most_strays: float = math.inf) -> int | None:
        """Its last trainer step, if it has been quiet for much longer than usual, but for some strays."""
        if not self.indexes:
            return None
        index, trainer_step = self._last_in_streak
        if index and self.within(now - index, now) <= most_strays:
            return trainer_step if now - index > max(_QUIET_STEPS_TO_STOP, 6 * min(self._max_gap, 100)) else None
        usual_gap = (self.indexes[-1] - self.indexes[0]) / max(1, len(self.indexes) - 1)
        return self.last_step if now - self.indexes[-1] > max(_QUIET_STEPS_TO_STOP, 3 * usual_gap) else None

    def next_expected(self) -> int | None:
        """The index at which it should come again, if it keeps a rhythm."""
        if len(self.indexes) < 3:
            return None
        third, second, last = (self.indexes[place] for place in (-3, -2, -1))
        return 2 * last - second if last - second == second - third else None
