"""Chooses the few lengths: from a ladder, or from what an earlier run measured. It is all arithmetic."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

from xla_callbacks.schema.repair import LengthPlan

Lengths = tuple[int, int]  # of the inputs, and of a decoder's or 0

# A TPU works on tiles of 8 by 128. Every rung divides the longer side, or is a multiple of it.
LOWEST_RUNG = 32
_GRAIN = 8
_MOST_CANDIDATES = 128
_STEPS_IN_A_COMPILE = 32  # assumed, until a run has measured it


def rung(length: int, chosen: Sequence[int] = (), limit: int | None = None) -> int:
    """The least of `chosen` that holds `length`, else a power of two. Never above `limit`, nor below `length`."""
    if not length:
        return 0
    ladder = max(LOWEST_RUNG, 1 << (length - 1).bit_length())
    step = min((each for each in chosen if each >= length), default=ladder)
    return max(length, min(step, limit or step))


class LengthChooser:
    """Picks the lengths for each step of one loop.

    On the ladder, a step takes a longer shape that is already compiled, until such steps have together wasted about
    what a compile of their own shape would cost. So a short run compiles little, and a long one pads little.
    """

    def __init__(self, plan: LengthPlan, limit: int | None) -> None:
        self._plan, self._limit = plan, limit
        self._in_use: set[Lengths] = set()
        self._wasted: dict[Lengths, float] = {}  # in steps of that shape
        self._only: Lengths | None = None

    def expect(self, coming: Sequence[Lengths]) -> None:
        """The lengths of some batches, before the first is chosen for. If they never change, they need no padding."""
        if self._in_use or not coming:
            return
        if len(coming) > 2 and len(set(coming)) == 1:
            self._only = coming[0]
        self._in_use.add(self._only or self._rungs(longest(coming)))

    def choose(self, needed: Lengths) -> Lengths:
        if needed == self._only:
            return needed
        wanted = self._rungs(needed)
        longer = [each for each in self._in_use if each[0] >= needed[0] and each[1] >= needed[1]]
        longer = [each for each in longer if bool(each[1]) == bool(needed[1])]
        if longer and wanted not in self._in_use and not self._plan.inputs:
            nearest = min(longer, key=lambda each: (sum(each), each))
            self._wasted[wanted] = self._wasted.get(wanted, 0.0) + max(0.0, sum(nearest) / sum(wanted) - 1)
            if self._wasted[wanted] < _STEPS_IN_A_COMPILE:
                return nearest
        self._in_use.add(wanted)
        return wanted

    def _rungs(self, needed: Lengths) -> Lengths:
        return rung(needed[0], self._plan.inputs, self._limit), rung(needed[1], self._plan.decoder, self._limit)


def longest(lengths: Sequence[Lengths]) -> Lengths:
    return max(each[0] for each in lengths), max(each[1] for each in lengths)


def cheapest_lengths(counts: Mapping[int, int], compile_seconds: float, position_seconds: float) -> tuple[int, ...]:
    """The lengths with the least compile time plus work, for `counts` batches of each length.

    A length costs `compile_seconds` once, and a batch costs `position_seconds` for each position of its padded length.
    """
    if len(counts) < 2:
        return tuple(counts)
    grain = _GRAIN
    while max(counts) > grain * _MOST_CANDIDATES:
        grain *= 2
    rounded: Counter[int] = Counter()
    for length, batches in counts.items():
        rounded[math.ceil(length / grain) * grain] += batches
    sizes = sorted(rounded)
    below = [0, *accumulate(rounded[size] for size in sizes)]
    best: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]  # for the n shortest sizes
    for n, size in enumerate(sizes, start=1):
        best.append(
            min(
                (cost + compile_seconds + (below[n] - below[m]) * size * position_seconds, (*chosen, size))
                for m, (cost, chosen) in enumerate(best)
            )
        )
    return best[-1][1]


def positions(counts: Mapping[int, int], chosen: Sequence[int] | None = None) -> int:
    """The lengths of all batches together, padded to `chosen` if that is given."""
    return sum(batches * (length if chosen is None else rung(length, chosen)) for length, batches in counts.items())
