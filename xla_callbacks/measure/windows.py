"""Adding up windows. A sum with an unknown term is unknown."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import TypeVar

from xla_callbacks.schema.run import PartSeconds, Window

MAX_WINDOWS = 200  # in a summary
_KEPT_WHOLE = 100

Number = TypeVar("Number", int, float)


def total(values: Iterable[Number | None]) -> Number | None:
    """The sum, or None if any term is unknown."""
    result: Number = 0
    for value in values:
        if value is None:
            return None
        result += value
    return result


def ratio(count: float | None, seconds: float | None) -> float | None:
    return count / seconds if count is not None and seconds else None


def steps_of(window: Window) -> int:
    """Its steps, by their numbers if the record has no count."""
    return window.steps or max(window.last_step - window.first_step + 1, 1)


def merged_window(a: Window, b: Window) -> Window:
    """One window that covers `a` and then `b`. Readings, such as memory, are the later one's."""
    samples, seconds = total((a.samples, b.samples)), a.seconds + b.seconds
    return Window(
        first_step=a.first_step,
        last_step=b.last_step,
        start_seconds=a.start_seconds,
        steps=a.steps + b.steps,
        seconds=seconds,
        parts=merged_parts(a.parts, b.parts),
        input_seconds=total((a.input_seconds, b.input_seconds)),
        device_busy_seconds=total((a.device_busy_seconds, b.device_busy_seconds)),
        cpu_seconds=total((a.cpu_seconds, b.cpu_seconds)),
        samples=samples,
        tokens=total((a.tokens, b.tokens)),
        rank_samples=total((a.rank_samples, b.rank_samples)),
        rank_tokens=total((a.rank_tokens, b.rank_tokens)),
        samples_per_second=ratio(samples, seconds),
        compiles=total((a.compiles, b.compiles)),
        executions=total((a.executions, b.executions)),
        device_reads=total((a.device_reads, b.device_reads)),
        steady_steps=a.steady_steps + b.steady_steps,
        steady_seconds=a.steady_seconds + b.steady_seconds,
        steady_samples=_steady_samples(a, b),
        memory=b.memory,
    )


def bounded(windows: list[Window], most: int = MAX_WINDOWS) -> list[Window]:
    """At most `most`: the latest as they are, and the older ones joined in groups of about as many steps."""
    if len(windows) <= most:
        return windows
    older, latest = windows[:-_KEPT_WHOLE], windows[-_KEPT_WHOLE:]
    groups: dict[int, list[Window]] = defaultdict(list)
    steps, before = sum(map(steps_of, older)), 0
    for window in older:
        groups[before * (most - _KEPT_WHOLE) // steps].append(window)
        before += steps_of(window)
    return [reduce(merged_window, group) for group in groups.values()] + latest


def merged_parts(a: PartSeconds | None, b: PartSeconds | None) -> PartSeconds | None:
    """Parts add up to their window's seconds, so they are unknown unless both sides have them."""
    if not a or not b:
        return None
    return {part: a.get(part, 0.0) + b.get(part, 0.0) for part in a | b}


def _steady_samples(a: Window, b: Window) -> int | None:
    # A window of warm-up adds no steady samples, whether it says 0 or None.
    if not a.steady_steps or not b.steady_steps:
        return (a if a.steady_steps else b).steady_samples
    return total((a.steady_samples, b.steady_samples))
