"""The one way from raw records to steps and windows."""

from typing import NamedTuple

from xla_callbacks.measure.device import DeviceClock
from xla_callbacks.measure.ledger import Ledger, Measured
from xla_callbacks.measure.spans import FirstWork, SpanCutter
from xla_callbacks.schema.names import Phase
from xla_callbacks.schema.records import RecordBlock


class Position(NamedTuple):
    """The step that the host is in, or comes to next. The device may be behind."""

    steps_since_start: int
    trainer_step: int
    has_begun: bool  # it has had a batch


class MeasureState(NamedTuple):
    """All that the blocks so far have left. It never changes, so any thread may read it."""

    first_work: FirstWork
    cutter: SpanCutter
    clock: DeviceClock
    ledger: Ledger

    @classmethod
    def at_start(cls, *, window_steps: int, warmup_steps: int | None, first_trainer_step: int) -> "MeasureState":
        ledger = Ledger(window_steps=window_steps, warmup_steps=warmup_steps, first_trainer_step=first_trainer_step)
        return cls(FirstWork(), SpanCutter(first_trainer_step), DeviceClock(), ledger)

    def position(self, phase: Phase) -> Position:
        step = self.cutter.open_step(phase)
        return Position(step.steps_since_start, step.trainer_step, bool(step.batches))


def measure(state: MeasureState, block: RecordBlock) -> tuple[MeasureState, Measured]:
    """The next state, and the steps and windows that are now finished. It reads no clock and changes no argument."""
    first_work, records = state.first_work, block.records
    cutter, clock, ledger = state.cutter.copy(), state.clock.copy(), state.ledger.copy()
    cutter.launches_uncounted, cutter.is_eager = block.events.launches_uncounted, block.events.is_eager
    if not first_work.is_decided:
        first_work = first_work.copy()
        records = first_work.release(records, cutter, is_last=block.device_idle_at is not None)
    spans = cutter.add(records)
    timed_spans = clock.advance(spans, block.events, block.device_idle_at)
    measured = ledger.add(timed_spans)
    return MeasureState(first_work, cutter, clock, ledger), measured
