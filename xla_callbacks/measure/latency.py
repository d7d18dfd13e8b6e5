"""The spread of batch times, as a histogram that stays small and that adds up over ranks."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from xla_callbacks.schema.run import Latency

# A percentile needs two batches beyond it, or it would only be another name for the slowest.
LEAST_FOR_MEDIAN, LEAST_FOR_P90, LEAST_FOR_P99 = 4, 20, 200
_BINS_PER_DOUBLING = 32  # so a percentile is within 1.1% of the exact one
_LAST_BIN = 20 * _BINS_PER_DOUBLING  # from a microsecond to twelve days


def with_batches(latency: Latency | None, seconds: Sequence[float]) -> Latency | None:
    """One rank's latency after more batches."""
    if not seconds:
        return latency
    histogram, ends, batches = Counter(map(_bin, seconds)), [min(seconds), max(seconds)], len(seconds)
    if latency:
        histogram.update(latency.histogram)
        ends, batches = [*ends, latency.min_seconds, latency.max_seconds], batches + latency.batches
    return _latency(histogram, batches, min(ends), max(ends))


def of_all_ranks(latencies: Iterable[Latency | None]) -> Latency | None:
    """Ranks in lockstep are slow in the same batches, so more ranks do not make up for too few batches."""
    known = [each for each in latencies if each]
    if not known:
        return None
    histogram = Counter[int]()
    for each in known:
        histogram.update(each.histogram)
    least, most = min(each.min_seconds for each in known), max(each.max_seconds for each in known)
    return _latency(histogram, max(each.batches for each in known), least, most)


def _bin(seconds: float) -> int:
    return _within_range(round(math.log2(seconds) * _BINS_PER_DOUBLING)) if seconds > 0 else -_LAST_BIN


def _within_range(key: int) -> int:
    return max(-_LAST_BIN, min(key, _LAST_BIN))


def _latency(histogram: Mapping[int, int], batches: int, least: float, most: float) -> Latency:
    ordered = dict(sorted(histogram.items()))
    reached = list(zip(ordered, accumulate(ordered.values()), strict=True))

    def percentile(percent: int, needed: int) -> float | None:
        key = next((key for key, count in reached if 100 * count >= percent * reached[-1][1]), None)
        if key is None or batches < needed:
            return None
        return max(least, min(2 ** (_within_range(key) / _BINS_PER_DOUBLING), most))

    return Latency(
        batches=batches,
        median_seconds=percentile(50, LEAST_FOR_MEDIAN),
        p90_seconds=percentile(90, LEAST_FOR_P90),
        p99_seconds=percentile(99, LEAST_FOR_P99),
        min_seconds=least,
        max_seconds=most,
        histogram=ordered,
    )
