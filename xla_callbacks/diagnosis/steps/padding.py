"""What varies between batches, and the padding that would leave few graphs."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xla_callbacks.schema.records import Array

FEW_SHAPES = 4
_MULTIPLES = tuple(2**power for power in range(3, 21))
_MAX_CANDIDATES = 48


@dataclass(frozen=True)
class Variation:
    """A dimension that changes, in one field or in several together."""

    paths: tuple[str, ...]
    dimension: int
    sizes: tuple[int, ...]  # one for each batch shape
    weights: tuple[int, ...]  # how often that shape came

    @property
    def histogram(self) -> Counter[int]:
        counts: Counter[int] = Counter()
        for size, weight in zip(self.sizes, self.weights, strict=True):
            counts[size] += weight
        return counts


@dataclass(frozen=True)
class Padding:
    """One way to pad, and its effect on the batches seen so far."""

    shapes: int
    fraction: float  # of the padded elements
    multiple: int | None = None
    buckets: tuple[int, ...] = ()


def variations(shapes: Mapping[tuple[Array, ...], int]) -> list[Variation]:
    """The dimensions that vary, most varied first. Only fields that every batch has are compared."""
    tables = [{array.path: array.shape for array in arrays} for arrays in shapes]
    weights = tuple(shapes.values())
    together: dict[tuple[int, tuple[int, ...]], list[str]] = {}
    for path, first in tables[0].items() if tables else ():
        if all(len(table.get(path, (0,) * (len(first) + 1))) == len(first) for table in tables):
            for dimension in range(len(first)):
                sizes = tuple(table[path][dimension] for table in tables)
                if len(set(sizes)) > 1:
                    together.setdefault((dimension, sizes), []).append(path)
    found = [Variation(tuple(paths), dimension, sizes, weights) for (dimension, sizes), paths in together.items()]
    return sorted(found, key=lambda variation: -len(set(variation.sizes)))


def is_short_last_batch(variation: Variation) -> bool:
    counts = variation.histogram
    return variation.dimension == 0 and len(counts) == 2 and counts[min(counts)] < counts[max(counts)]


def best_multiple(varying: list[Variation], most_shapes: int = FEW_SHAPES, limit: int | None = None) -> Padding:
    """The smallest power of two that leaves few shapes when every varying dimension is padded to a multiple of it.

    `limit` is the longest that the model takes, and is itself the multiple if no power of two stays within it.
    """
    longest = max(max(variation.sizes) for variation in varying)
    choices = [each for each in _MULTIPLES if not limit or longest > limit or _round_up(longest, each) <= limit]
    for multiple in (*choices, limit) if limit and longest <= limit else choices:
        shapes, fraction = _effect(varying, functools.partial(_round_up, multiple=multiple))
        if 1 in varying[0].weights:  # new sizes still come, so expect those in between too
            shapes = math.prod(_steps_between(variation.sizes, multiple) for variation in varying)
        if shapes <= most_shapes:
            break
    if shapes == 1:  # one length need not be a power of two, which may be twice the longest
        multiple = min(multiple, _round_up(longest, max(_MULTIPLES[0], multiple // 8)))
        fraction = _effect(varying, functools.partial(_round_up, multiple=multiple))[1]
    return Padding(shapes, fraction, multiple=multiple)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _steps_between(sizes: tuple[int, ...], multiple: int) -> int:
    return (_round_up(max(sizes), multiple) - _round_up(min(sizes), multiple)) // multiple + 1


def best_buckets(variation: Variation, most_shapes: int = FEW_SHAPES) -> Padding:
    """The few sizes that need the least padding, found by dynamic programming."""
    counts = variation.histogram
    grain = max(1, math.ceil((max(counts) - min(counts)) / _MAX_CANDIDATES))
    grain = max(grain, 8) if max(counts) > 64 else grain
    rounded: Counter[int] = Counter()
    for size, weight in counts.items():
        rounded[-(-size // grain) * grain] += weight
    sizes = sorted(rounded)
    below = [0]
    for size in sizes:
        below.append(below[-1] + rounded[size])
    # best[n]: the elements and the buckets that cover the n smallest sizes.
    best: list[tuple[float, tuple[int, ...]]] = [(0, ())] + [(math.inf, ())] * len(sizes)
    for _ in range(most_shapes):
        best = [best[0]] + [
            min((best[m][0] + (below[n] - below[m]) * size, (*best[m][1], size)) for m in range(n))
            for n, size in enumerate(sizes, start=1)
        ]
    buckets = best[-1][1]
    shapes, fraction = _effect([variation], lambda size: next(bucket for bucket in buckets if bucket >= size))
    return Padding(shapes, fraction, buckets=buckets)


def _effect(varying: list[Variation], pad: Callable[[int], int]) -> tuple[int, float]:
    """The shapes that are left, and the share of padding in the field that varies most."""
    padded = [[pad(size) for size in variation.sizes] for variation in varying]
    main = varying[0]
    same_field = [index for index, variation in enumerate(varying) if main.paths[0] in variation.paths]
    before = sum(w * math.prod(varying[i].sizes[n] for i in same_field) for n, w in enumerate(main.weights))
    after = sum(w * math.prod(padded[i][n] for i in same_field) for n, w in enumerate(main.weights))
    return len(set(zip(*padded, strict=True))), 1 - before / after if after else 0.0
