"""Follows the step's time and the memory over a run, in bounded memory."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.schema.names import Part, Unit
from xla_callbacks.schema.records import NOTHING, Totals, added

BLOCK_STEPS = 10
_BLOCKS_TO_LAST = 3


@dataclass(frozen=True)
class Block:
    """A few undisturbed steps: enough to even out a loader that stalls now and then."""

    first_step: int
    last_step: int
    totals: Totals
    steps: Sequence[Totals]


class Bottleneck:
    """Whether the device keeps waiting for one part of the step."""

    def __init__(self, part: Part, fraction: float) -> None:
        self.part = part
        self.found = False
        self.totals = NOTHING  # of the blocks that show it
        self.seconds_lost = 0.0
        self.first_step = self.last_step = 0
        self._fraction = fraction
        self._seconds = 0.0
        self._worst = self._worst_step = NOTHING
        self._blocks = self._hits = self._streak = self._misses = self._longest_miss = 0

    def lost(self, totals: Totals) -> float:
        """The part costs only as much as the device is idle."""
        return min(totals.spent(self.part), totals.seconds - totals.busy)

    def add(self, block: Block) -> None:
        totals, lost = block.totals, self.lost(block.totals)
        self._blocks += 1
        self._seconds += totals.seconds
        if lost <= 0 or lost < self._fraction * totals.seconds:
            self._streak, self._misses = 0, self._misses + 1
            return
        if self._hits:
            self._longest_miss = max(self._longest_miss, self._misses)
        else:
            self.first_step = block.first_step
            self._worst_step = max(block.steps, key=self.lost) if len(block.steps) > 1 else NOTHING
        self._hits, self._streak, self._misses = self._hits + 1, self._streak + 1, 0
        self.totals, self.last_step = self.totals + totals, block.last_step
        self.seconds_lost += lost
        self._worst = max(self._worst, totals, key=self.lost)
        self.found |= self._streak >= _BLOCKS_TO_LAST or (self._hits >= 2 and self._is_large())

    def finish(self) -> None:
        """A short run has no second block to confirm the first."""
        self.found |= 0 < self._hits == self._blocks and self._is_large()

    @property
    def stopped_at(self) -> int | None:
        return self.last_step if self._misses >= _BLOCKS_TO_LAST + 2 * self._longest_miss else None

    @property
    def usual(self) -> Totals:
        """The blocks that show it, without the worst, which may hold a hiccup; a lone one without its worst step."""
        return self.totals - (self._worst if self._hits > 1 else self._worst_step)

    def _is_large(self) -> bool:
        left_out = self.totals - self.usual
        return self.seconds_lost - self.lost(left_out) >= self._fraction * (self._seconds - left_out.seconds)


class RateTrend:
    """Whether the rate in one unit has fallen below that of the run's beginning, and stayed there."""

    _BASELINE_BLOCKS = 20

    def __init__(self, unit: Unit, thresholds: Thresholds) -> None:
        self.unit = unit
        self.found = False
        self.before = NOTHING
        self.after = NOTHING
        self.first_step = self.last_step = 0
        self._thresholds = thresholds
        self._baseline: list[Totals] = []
        self._usual = 0.0
        self._blocks = self._slow_blocks = self._good_blocks = 0

    @property
    def recovered(self) -> bool:
        return self._good_blocks >= _BLOCKS_TO_LAST

    def add(self, block: Block) -> None:
        self._blocks += 1
        if len(self._baseline) >= 2 and self._is_slow(block.totals):
            self._add_slow(block)
            return
        self._slow_blocks, self._good_blocks = 0, self._good_blocks + 1
        if len(self._baseline) < self._BASELINE_BLOCKS:
            self._baseline.append(block.totals)
            # The earliest blocks weigh most, or a slow drift would carry the baseline along.
            earliest = self._baseline[: max(3, len(self._baseline) // 4)]
            self._usual, self.before = statistics.median(map(self.seconds_per_unit, earliest)), added(earliest)

    def seconds_per_unit(self, totals: Totals) -> float:
        return totals.seconds / (totals.count(self.unit) or 1)

    def _is_slow(self, totals: Totals) -> bool:
        now = self.seconds_per_unit(totals)
        extra_per_step = (1 - self._usual / now) * totals.seconds / totals.steps if now else 0.0
        fell = self._usual < now * (1 - self._thresholds.slowdown_fraction)
        return fell and extra_per_step >= self._thresholds.tiny_step_seconds

    def _add_slow(self, block: Block) -> None:
        if not self._slow_blocks and not self.found:
            self.after, self.first_step = NOTHING, block.first_step
        self._slow_blocks += 1
        self.after, self.last_step = self.after + block.totals, block.last_step
        if self._slow_blocks >= max(_BLOCKS_TO_LAST, min(self._blocks // 10, 50)):
            self.found, self._good_blocks = True, 0


def finest_unit(totals: Totals) -> Unit:
    return Unit.TOKENS if totals.count(Unit.TOKENS) else Unit.SAMPLES if totals.count(Unit.SAMPLES) else Unit.STEPS


@dataclass(frozen=True)
class MemoryReading:
    trainer_step: int
    compiles: int  # so far; each keeps a program in memory
    value: int


class MemoryTrend:
    """Readings of one kind of memory: some from all over the run, and the latest."""

    _KEPT = 32

    def __init__(self) -> None:
        self._spread: list[MemoryReading] = []
        self._latest: deque[MemoryReading] = deque(maxlen=self._KEPT // 2)
        self._stride = 1
        self._seen = 0

    def add(self, reading: MemoryReading) -> None:
        self._latest.append(reading)
        if self._seen % self._stride == 0:
            self._spread.append(reading)
        self._seen += 1
        if len(self._spread) > self._KEPT:
            self._spread, self._stride = self._spread[::2], 2 * self._stride

    def growth(self, least_bytes: float) -> tuple[MemoryReading, MemoryReading] | None:
        """The ends of a stretch in which it kept growing. One jump, or a saw-tooth, is not growth."""
        for readings in (self._spread, self._spread[len(self._spread) // 2 :], list(self._latest)):
            if len(readings) >= 6 and readings[-1].value - readings[0].value >= least_bytes:
                edges = [len(readings) * quarter // 4 for quarter in range(5)]
                floors = [min(reading.value for reading in readings[a:b]) for a, b in pairwise(edges)]
                rises = [later - earlier for earlier, later in pairwise(floors)]
                if sum(rises) >= least_bytes / 2 and min(rises) > 0.1 * sum(rises):
                    return readings[0], readings[-1]
        return None
