"""What profiling adds to a step of a plain loop, all in, beside the least that any profiler would.

Bare, floor and profiled blocks of steps alternate in one process. A block is long enough to hold its share of window
ends, rules and writes. The run is first left to settle, since a young one is reviewed more often. A step's own time
varies by more than we add, so we take the time between steps, and add the CPU time of our threads.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from benchmarks import common

from torch_xla.debug import metrics

COUNTERS = ("MarkStep", "CachedCompile", "UncachedCompile", "aten::_local_scalar_dense")


class Work(NamedTuple):
    step_seconds: float
    block: int  # steps
    settling_blocks: int
    rounds: int
    most_floors: float
    most_share: float = 1.0


WORKS = (Work(0.003, 1000, 6, 12, most_floors=3, most_share=0.01), Work(0.06, 100, 2, 8, most_floors=2))


class Timing(NamedTuple):
    """Seconds for each step."""

    whole: float
    mean_gap: float  # between two steps
    usual_gap: float  # the median, which holds no review


def timed(loader: Iterable[common.Batch], step: Callable[[common.Batch], None]) -> Timing:
    gaps, left = [], (began := time.perf_counter())
    for batch in loader:
        gaps.append(time.perf_counter() - left)
        step(batch)
        left = time.perf_counter()
    ended = time.perf_counter()
    return Timing((ended - began) / len(gaps), (sum(gaps) + ended - left) / len(gaps), statistics.median(gaps))


def floor(loader: Iterable[common.Batch]) -> Iterator[common.Batch]:
    """Appends the clock, the batch's shapes and four counters, and does nothing with them."""
    notes = []
    for batch in loader:
        counters = [metrics.counter_value(name) for name in COUNTERS]
        notes.append((time.perf_counter(), [tensor.shape for tensor in batch], counters))
        yield batch


def step_of(seconds: float, batches: list[common.Batch]) -> Callable[[common.Batch], None]:
    """A network that is deep enough for a step to take about that long."""
    depth = 1
    while True:
        step = common.training_step(32, depth)
        timed(batches[:5], step)
        taken = min(timed(batches[:20], step).whole for _ in range(3))
        if taken >= 0.9 * seconds:
            return step
        depth = max(depth + 1, int(depth * seconds / taken))


def misses(work: Work) -> bool:
    batches = [common.batch_of(32)] * work.block
    step, few = step_of(work.step_seconds, batches), batches[: max(50, work.block // 4)]
    steps, floors, costs, recording = [], [], [], []
    with common.quiet_profiler(log_fn=lambda metrics, at: None) as profiler:
        timed(profiler.steps(batches * work.settling_blocks), step)
        in_threads = common.our_threads_seconds()
        for _ in range(work.rounds):
            with profiler.paused():
                bare = timed(few, step)
                floors.append(timed(floor(few), step).mean_gap - bare.mean_gap)
            profiled = timed(profiler.steps(batches), step)
            steps.append(bare.whole)
            costs.append(profiled.mean_gap - bare.mean_gap)
            recording.append(profiled.usual_gap - bare.usual_gap)
        in_threads = (common.our_threads_seconds() - in_threads) / (work.rounds * work.block)
    usual, (least, least_margin), (cost, margin) = (
        statistics.median(steps),
        *map(common.median_and_margin, (floors, costs)),
    )
    share, ratio = (cost + in_threads) / usual, (cost + in_threads) / least
    print(f"a bare step takes {usual * 1e3:.2f} ms; {work.rounds} rounds of {work.block} steps")
    print(f"  the floor          {least * 1e6:4.0f} ± {least_margin * 1e6:.0f} µs")
    print(f"  we, between steps  {cost * 1e6:4.0f} ± {margin * 1e6:.0f} µs")
    print(f"    recording alone  {statistics.median(recording) * 1e6:4.0f} µs; the rest is reviews")
    print(f"  our threads        {in_threads * 1e6:4.0f} µs of CPU time")
    print(f"  all in             {share:.1%} of a step, {ratio:.1f} times the floor", flush=True)
    return share > work.most_share or ratio > work.most_floors


def main() -> int:
    return any([misses(work) for work in WORKS])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
