"""Arithmetic on stretches of time."""

from collections.abc import Iterable, Sequence

from xla_callbacks.schema.records import Interval


def union(intervals: Iterable[Interval], start: float, end: float) -> list[Interval]:
    """The same moments between `start` and `end`, in order and each once."""
    merged: list[Interval] = []
    for first, last in sorted(intervals):
        first, last = max(first, start), min(last, end)
        if last > first:
            merged.append((first, last))
            start = last
    return merged


def length(intervals: Iterable[Interval]) -> float:
    return sum(last - first for first, last in intervals)


def overlap(these: Sequence[Interval], those: Sequence[Interval]) -> float:
    """The time that two results of `union` share."""
    shared, index = 0.0, 0
    for first, last in these:
        while index < len(those) and those[index][1] <= first:
            index += 1
        for other_first, other_last in map(those.__getitem__, range(index, len(those))):
            if other_first >= last:
                break
            shared += min(last, other_last) - max(first, other_first)
    return shared
