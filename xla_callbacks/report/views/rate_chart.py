"""The rate over time, with compiles, pauses and trace windows marked."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from xla_callbacks.base.text import counted, duration, number
from xla_callbacks.report.blocks import ChartSpan, RateChart
from xla_callbacks.report.views import axes
from xla_callbacks.report.views.words import joined, step_range
from xla_callbacks.schema.names import Basis, Pause, Phase, Unit
from xla_callbacks.schema.run import PauseEvent, Summary, Window

MARKS = {"compile": "compiled", "traced": "traced", "evaluation": "evaluation", "pause": "paused"}
PAUSES = {Pause.TRACE: "collecting a trace", Pause.OTHER: "other pauses"}  # the other kinds go by their names


def rate_chart(run: Summary) -> RateChart | None:
    """Spans are first laid out in seconds and rates, and scaled to the chart once its extent is known."""
    windows = [window for window in run.throughput.windows if window.start_seconds is not None and window.seconds > 0]
    unit = Unit.SAMPLES if any(window.samples for window in windows) else Unit.STEPS
    pauses = sorted((_pause(event) for event in run.events if event.seconds > 0), key=lambda pause: pause.start)
    timed, untimed = _traces(run)
    bars, marks = [], [*pauses, *timed]
    for window in windows:
        value = ((window.samples or 0) if unit is Unit.SAMPLES else window.steps) / window.seconds
        if value <= 0:
            continue
        steps = step_range(window.first_step, window.last_step)
        for start, seconds in _around(pauses, max(window.start_seconds or 0.0, 0.0), window.seconds):
            bars.append(ChartSpan("rate", start, seconds, f"{steps}: {number(value)} {unit}/s", value))
            marks += [ChartSpan(key, start, seconds, f"{steps}: {what}") for key, what in _happenings(window, untimed)]
    if not bars:
        return None
    steady = run.throughput.rate(Basis.STEADY, unit)
    end = max(span.start + span.width for span in [*bars, *marks])
    top = axes.ceiling(max(steady or 0, *(bar.level for bar in bars)))
    covered = "each window" if len(windows) > 1 else "the only window (lower throughput_window_steps for a curve)"
    return RateChart(
        title=f"{unit.capitalize()} per second in {covered}, over {duration(end)}",
        windows=[replace(bar, start=bar.start / end, width=bar.width / end, level=bar.level / top) for bar in bars],
        marks=[replace(mark, start=mark.start / end, width=mark.width / end) for mark in marks],
        steady=steady and steady / top,
        x_ticks=axes.time_ticks(end),
        y_ticks=axes.ticks(top),
        legend=[(key, label) for key, label in MARKS.items() if any(mark.key == key for mark in marks)],
    )


def evaluation_chart(run: Summary) -> RateChart | None:
    """The windows of warm batches, end to end."""
    if not (done := run.evaluation) or len(windows := [each for each in done.windows if each.seconds > 0]) < 2:
        return None
    unit = "samples" if all(window.samples_per_second for window in windows) else "batches"
    rates = [(unit == "samples" and each.samples_per_second) or each.batches / each.seconds for each in windows]
    if min(rates) <= 0:
        return None
    starts = list(accumulate((window.seconds for window in windows), initial=0.0))
    end, top = starts.pop(), axes.ceiling(max(rates))
    return RateChart(
        title=f"{unit.capitalize()} per second after warm-up, {windows[0].batches:,} batches at a time",
        windows=[
            ChartSpan("rate", start / end, window.seconds / end, f"{number(rate)} {unit}/s", rate / top)
            for start, window, rate in zip(starts, windows, rates, strict=True)
        ],
        marks=[],
        steady=None,
        x_ticks=axes.time_ticks(end),
        y_ticks=axes.ticks(top),
        legend=[],
    )


def _pause(event: PauseEvent) -> ChartSpan:
    after = event.step is not None and f"after step {event.step}"
    tip = joined(PAUSES.get(event.kind, event.kind), duration(event.seconds), after)
    return ChartSpan(
        "evaluation" if event.kind is Pause.EVALUATION else "pause", event.start_seconds, event.seconds, tip
    )


def _around(pauses: Sequence[ChartSpan], start: float, seconds: float) -> Iterator[tuple[float, float]]:
    """A window's seconds leave out its pauses, so on the wall clock it lies in pieces between them."""
    for pause in pauses:
        if start <= pause.start < start + seconds:
            if before := pause.start - start:
                yield start, before
            start, seconds = pause.start + pause.width, seconds - before
    yield start, seconds


def _traces(run: Summary) -> tuple[list[ChartSpan], list[tuple[int, int]]]:
    """A trace lies between the pauses that start and collect it. If they are not listed, only its steps are known."""
    paused_at = {event.step: event.start_seconds for event in run.events if event.kind is Pause.TRACE}
    steps = {(t.first_step, t.last_step) for t in run.traces if t.phase is not Phase.EVAL}
    timed, untimed = [], []
    for first, last in sorted(steps):
        start, end = paused_at.get(first - 1), paused_at.get(last)
        if start is None or end is None:
            untimed.append((first, last))
        else:
            timed.append(ChartSpan("traced", start, end - start, f"a trace of {step_range(first, last)}"))
    return timed, untimed


def _happenings(window: Window, traces: Sequence[tuple[int, int]]) -> Iterator[tuple[str, str]]:
    """What is known by its steps, not by its time, marks its whole window."""
    if count := window.compiles:
        yield "compile", counted(count, "compile")
    for first, last in traces:
        if first <= window.last_step and window.first_step <= last:
            yield "traced", f"a trace of {step_range(first, last)}"
