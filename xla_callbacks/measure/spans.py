"""Turns raw records into spans of the host's time, and decides which of them end a step."""

import copy
import math
from collections.abc import Sequence

from msgspec import Struct

from xla_callbacks.measure.samples import SampleCounter
from xla_callbacks.schema.names import Pause, Phase
from xla_callbacks.schema.records import (
    BatchShape,
    Cut,
    Ending,
    Fetch,
    Interval,
    LoaderFacts,
    Notice,
    OpCalls,
    Record,
    Step,
)

# Device tensors for each of a batch's arrays that show no work: its own copy, or a background loader's next few.
_TENSORS_OF_A_COPY, _TENSORS_OF_A_LOADER = 2, 8
_LONGEST_WAIT_FOR_WORK_SECONDS = 0.5
# An eager device shows no work that makes no autograd node. But no skipped batch takes this long.
STEPS_TO_TELL_A_SKIP, _LONGEST_SKIP_SECONDS = 3, 300e-6
_MAY_JOIN = (Ending.BATCH_BEFORE_OTHER_LOADER, Ending.BATCH_BEFORE_NEW_LOADER)
_CERTAIN = (Ending.STEP, Ending.ABANDONED_STEP)
_ABANDONED = (Ending.ABANDONED_STEP, Ending.ABANDONED_BATCH, Ending.BATCH_BEFORE_NEW_LOADER)


class Span(Struct, gc=False):
    """A stretch of the host's time, with what the counters show of it. Spans follow each other without a gap."""

    spent_on: Phase | Pause | None  # None outside any loop
    start: float
    end: float
    cpu_seconds: float
    fetches: Sequence[Interval]
    barriers: int = 0
    launches: int = 0
    compiles: int = 0
    tensors: int = 0
    counters_were_reset: bool = False
    host_ops: OpCalls | None = None
    step: Step | None = None  # that it completes
    is_abandoned: bool = False  # its step ended at some time before `end`


class _OpenStep:
    """The step of one phase that is running, or the next."""

    def __init__(self, phase: Phase, trainer_step: int) -> None:
        self.phase = phase
        self.steps_since_start, self.trainer_step = 1, trainer_step
        self.batches: tuple[BatchShape, ...] = ()
        self.samples: tuple[int | None, ...] = ()
        self.counter = SampleCounter(LoaderFacts(phase))
        self.is_disturbed = False
        self.has_used_device = False  # any batch of this phase has
        self.launches = self.tensors = 0  # since the last batch ended
        self.joined = 0  # the latest batches, of other loaders, that stand or fall with the next

    def drop_batches(self, count: int) -> None:
        kept, self.joined = max(0, len(self.batches) - count), 0
        self.batches, self.samples = self.batches[:kept], self.samples[:kept]

    def close(self, logger_step: int | None, at: float) -> Step:
        batches, samples, number = self.batches, self.samples, self.trainer_step
        if len(batches) == 1:
            sample_count, token_count = samples[0], batches[0].tokens
        else:
            sample_count, token_count = _sum(samples), _sum([batch.tokens for batch in batches])
        logged_at = number if logger_step is None else logger_step
        index, is_disturbed = self.steps_since_start, self.is_disturbed
        step = Step(self.phase, index, number, logged_at, batches, sample_count, token_count, is_disturbed, at)
        self.steps_since_start += 1
        self.trainer_step += 1
        self.batches, self.samples, self.is_disturbed = (), (), False
        return step


class SpanCutter:
    """What is carried from one block of records to the next."""

    def __init__(self, first_trainer_step: int) -> None:
        self.training, self.evaluation = _OpenStep(Phase.TRAIN, first_trainer_step), _OpenStep(Phase.EVAL, 1)
        self.disagreement: tuple[int, int | None] | None = None  # of a loader and its batch's shapes
        self.has_device_tensors = False
        self.launches_uncounted = False  # then a new tensor may be the only sign of work
        self.is_eager = False  # then launches are timing events of ours, and tensors are autograd's nodes
        self._since: float | None = None
        self._cpu_since = 0.0
        self._counters = (0, 0, 0, 0)
        self._host_ops: OpCalls = {}
        self._fetches: tuple[Interval, ...] = ()
        self._were_reset = False

    def copy(self) -> "SpanCutter":
        twin = copy.copy(self)
        twin.training, twin.evaluation = copy.copy(self.training), copy.copy(self.evaluation)
        for step in (twin.training, twin.evaluation):
            step.counter = copy.copy(step.counter)
        return twin

    def open_step(self, phase: Phase) -> _OpenStep:
        return self.training if phase is Phase.TRAIN else self.evaluation

    def add(self, records: Sequence[Record]) -> list[Span | Notice]:
        """The spans, with the notices that later stages need between them."""
        found: list[Span | Notice] = []
        training, evaluation, train = self.training, self.evaluation, Phase.TRAIN
        for record in records:
            if type(record) is Fetch:
                if record.began is not None:
                    self._fetches += ((record.began, record.ended),)
                if (batch := record.batch) is not None:
                    step = training if record.phase is train else evaluation
                    step.batches += (batch,)
                    step.samples += (step.counter.count(batch),)
            elif type(record) is Cut:
                span = self._span(record)
                if type(record.spent_on) is Phase:
                    step = training if record.spent_on is train else evaluation
                    step.launches += 0 if self.is_eager else span.launches
                    step.tensors += span.tensors
                    if record.ending is not None:
                        self._end_batch(step, record, span)
                found.append(span)
            elif type(record) is LoaderFacts:
                self._note_disagreement()
                self.open_step(record.phase).counter = SampleCounter(record)
            elif type(record) is Notice:
                self._take_notice(record)
                found.append(record)
        self._note_disagreement()
        return found

    def _note_disagreement(self) -> None:
        counters = (self.training.counter, self.evaluation.counter)
        self.disagreement = self.disagreement or counters[0].disagreement or counters[1].disagreement

    def _take_notice(self, notice: Notice) -> None:
        if notice is Notice.RECORDING_RESUMES:
            self._since = None
        elif notice is Notice.TRAINING_BEGINS:
            self.has_device_tensors = self._counters[3] > 0
        elif notice is Notice.BATCH_UNUSED:
            self.training.drop_batches(1)
        elif notice is Notice.STEP_DISTURBED:
            self.training.is_disturbed = True
        elif notice is Notice.EVALUATION_BATCH_DISTURBED:
            self.evaluation.is_disturbed = True
        elif notice is Notice.EPOCH_ENDS:
            self.training.counter.position = 0
            self.training.drop_batches(self.training.joined)
        elif notice is Notice.EVALUATION_ENDS:
            self.evaluation.drop_batches(len(self.evaluation.batches))

    def _span(self, cut: Cut) -> Span:
        is_first, end = self._since is None, cut.time  # the first only says where the counters stand
        start = end if self._since is None else self._since
        span = Span(cut.spent_on, start, end if end > start else start, 0.0, self._fetches)
        self._since, self._fetches = span.end, ()
        if cut.counters is None:
            return span
        span.cpu_seconds, self._cpu_since = cut.cpu_seconds - self._cpu_since, cut.cpu_seconds
        barriers, cached, compiles, _, tensors = cut.counters
        old_barriers, old_cached, old_compiles, old_tensors = self._counters
        self._counters = barriers, cached, compiles, tensors = barriers or 0, cached or 0, compiles or 0, tensors or 0
        if barriers < old_barriers or cached < old_cached or compiles < old_compiles or tensors < old_tensors:
            span.counters_were_reset = self._were_reset = not is_first
        elif not is_first:
            span.barriers, span.tensors = barriers - old_barriers, tensors - old_tensors
            span.compiles = compiles - old_compiles
            span.launches = cached - old_cached + (0 if self.is_eager else span.compiles)
        if cut.host_ops is not None:
            span.host_ops, self._host_ops = _new_calls(cut.host_ops, self._host_ops), cut.host_ops
        return span

    def _end_batch(self, step: _OpenStep, cut: Cut, span: Span) -> None:
        launches, tensors, ending = step.launches, step.tensors, cut.ending
        step.launches = step.tensors = 0
        if not step.batches:
            return
        if launches or tensors > self._tensors_of_copies(step):
            step.has_used_device, self._were_reset = True, False
        elif self._were_reset and not span.barriers:  # counters that are reset in every step stand still
            step.has_used_device = span.counters_were_reset = True
        elif ending in _MAY_JOIN:
            step.joined += 1
            return
        elif step.has_used_device and ending not in _CERTAIN and not self._may_work_unseen(step):
            step.drop_batches(1 + step.joined)
            return
        step.joined = 0
        if ending is not Ending.MICRO_BATCH:
            span.step = step.close(cut.logger_step, span.end)
            if ending in _ABANDONED:
                span.is_abandoned = span.step.is_disturbed = True

    def _may_work_unseen(self, step: _OpenStep) -> bool:
        """A step that is captured whole makes no autograd node, so only a run's first batches can be told skipped."""
        return self.is_eager and step.steps_since_start > 1

    def _tensors_of_copies(self, step: _OpenStep) -> int:
        each = _TENSORS_OF_A_LOADER if step.counter.loader.copies_in_background else _TENSORS_OF_A_COPY
        return 0 if self.launches_uncounted or self.is_eager else each * len(step.batches[-1].arrays)


class FirstWork:
    """Holds back a run's first records while its batches do no work although there are tensors on the device.

    A resumed job may be skipping them. If work does not come soon, or the epoch ends, they were steps after all.
    """

    def __init__(self) -> None:
        self.is_decided = False
        self._held: list[Record] = []
        self._scout: SpanCutter | None = None  # goes on ahead, through the records that are held
        self._idle_seconds, self._shortest = 0.0, math.inf

    @property
    def steps_held(self) -> int:
        return self._scout.training.steps_since_start - 1 if self._scout else 0

    def copy(self) -> "FirstWork":
        twin = copy.copy(self)
        twin._scout = self._scout and self._scout.copy()
        return twin

    def release(self, records: Sequence[Record], cutter: SpanCutter, *, is_last: bool) -> Sequence[Record]:
        """The records that `cutter` may have now."""
        scout = self._scout or cutter.copy()
        found = scout.add(records)
        steps = [span for span in found if isinstance(span, Span) and span.step and span.spent_on is Phase.TRAIN]
        self._idle_seconds += sum(each.end - each.start - sum(b - a for a, b in each.fetches) for each in steps)
        self._shortest = min([self._shortest, *(each.end - each.fetches[-1][1] for each in steps if each.fetches)])
        held, self._held, self._scout = [*self._held, *records], [], None
        if scout.training.has_used_device:
            self.is_decided = cutter.training.has_used_device = True
        elif scout.training.steps_since_start > 1:
            has_waited = is_last or Notice.EPOCH_ENDS in found or self._idle_seconds > _LONGEST_WAIT_FOR_WORK_SECONDS
            if scout.is_eager and scout.training.steps_since_start > STEPS_TO_TELL_A_SKIP:
                has_waited |= self._shortest > _LONGEST_SKIP_SECONDS
            self.is_decided = has_waited or not scout.has_device_tensors
            if not self.is_decided:
                self._held, self._scout = held, scout
                return ()
        return held


def _sum(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def _new_calls(now: OpCalls, before: OpCalls) -> OpCalls:
    """A count that has fallen was reset."""
    changes = {op: calls - before.get(op, 0) for op, calls in now.items()}
    return {op: change if change > 0 else now[op] for op, change in changes.items() if change}
