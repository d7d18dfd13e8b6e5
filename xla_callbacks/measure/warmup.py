"""Decides which steps make up the steady rate."""

from xla_callbacks.schema.records import Step

_CLEAN_STEPS_TO_SETTLE = 3
_LONGEST_START_UP = 10
_LONGEST_WARM_UP = 100
# The first log, the first step after an evaluation and a short last batch each compile once, long after the start.
_LATE_COMPILES = 8


class Warmup:
    """With a number of steps, those are left out. Without, steps that compile are, until that is the run's nature."""

    def __init__(self, steps: int | None) -> None:
        self._fixed = steps
        self.steps = 0  # left out so far
        self.is_settled = steps is not None
        self.is_starting = steps != 0  # true until the step that follows start-up has been added
        self._clean = 0
        self._late_compiles = 0

    def is_steady(self, step: Step) -> bool:
        """Judge the next step."""
        if self.is_starting or step.totals.compiles or not self.is_settled:
            number = step.steps_since_start
            if self._fixed is not None:
                self.is_starting = is_warming = number <= self._fixed
            else:
                self.is_starting = not self.is_settled and number <= _LONGEST_START_UP
                is_warming = self._compiles_for_the_first_time(step) or number == 1
            if is_warming:
                self.steps += 1
                return False
        return not step.is_disturbed

    def _compiles_for_the_first_time(self, step: Step) -> bool:
        compiled = step.totals.compiles > 0
        if self.is_settled:
            self._late_compiles += compiled
            return compiled and self._late_compiles <= _LATE_COMPILES
        self._clean = 0 if compiled else self._clean + 1
        if step.steps_since_start >= _LONGEST_WARM_UP:
            self.is_settled, self._late_compiles = True, _LATE_COMPILES
        self.is_settled |= self._clean >= _CLEAN_STEPS_TO_SETTLE
        return compiled
