"""Tries other ways of batching on the lengths that were seen: a shorter maximum, grouping, and packing."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from xla_callbacks.diagnosis.steps import padding
from xla_callbacks.measure.lengths import Rows

_GROUPED_BATCHES = 50  # a sampler sorts this many at a time, to keep some randomness


class Batching(NamedTuple):
    """One way, and its effect."""

    padding_fraction: float
    shapes: int
    size: int  # the maximum, the multiple or the length of a packed row


def with_shorter_maximum(batches: Sequence[Rows], longest: int) -> Batching:
    grain = 128 if longest > 512 else 32 if longest > 64 else 8
    width = max(grain, -(-longest // grain) * grain)
    return Batching(_padding(batches, width * sum(len(each.lengths) for each in batches)), 1, width)


def padded_to_longest(batches: Sequence[Rows], most_shapes: int, limit: int | None) -> Batching:
    rows_by_longest: Counter[int] = Counter()
    for each in batches:
        rows_by_longest[max(1, *each.lengths)] += len(each.lengths)
    sizes = padding.Variation(("",), 1, tuple(rows_by_longest), tuple(rows_by_longest.values()))
    best = padding.best_multiple([sizes], most_shapes, limit)
    tokens = sum(size * rows for size, rows in rows_by_longest.items()) / (1 - best.fraction)
    return Batching(_padding(batches, tokens), best.shapes, best.multiple or 1)


def grouped_by_length(batches: Sequence[Rows], most_shapes: int, limit: int | None) -> Batching:
    size, regrouped = max(len(each.lengths) for each in batches), []
    for start in range(0, len(batches), _GROUPED_BATCHES):
        lengths = sorted(length for each in batches[start : start + _GROUPED_BATCHES] for length in each.lengths)
        regrouped += [Rows("", 0, tuple(lengths[at : at + size])) for at in range(0, len(lengths), size)]
    return padded_to_longest(regrouped, most_shapes, limit)


def packed(batches: Sequence[Rows], width: int) -> Batching:
    """Longest first, each into the row that it fills best. No sequence is cut."""
    room: list[int] = []
    for length in sorted((length for each in batches for length in each.lengths), reverse=True):
        place = bisect_left(room, length)
        insort(room, (room.pop(place) if place < len(room) else width) - length)
    return Batching(_padding(batches, width * len(room)), 1, width)


def _padding(batches: Sequence[Rows], tokens: float) -> float:
    return max(0.0, 1 - sum(sum(each.lengths) for each in batches) / tokens)
