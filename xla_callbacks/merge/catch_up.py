"""Brings the summary of a killed run up to its last window record."""

from copy import copy
from functools import reduce

from msgspec.structs import asdict, replace

from xla_callbacks.measure.tokens import with_real_tokens
from xla_callbacks.measure.wall_clock import extended
from xla_callbacks.measure.windows import bounded, merged_parts, merged_window, ratio, steps_of, total
from xla_callbacks.schema.account import WallParts
from xla_callbacks.schema.names import Part, Pause
from xla_callbacks.schema.run import Memory, StepTime, Summary, Throughput, Window


def last_known_step(summary: Summary) -> int | None:
    steps = [summary.last_step, *(window.last_step for window in summary.throughput.windows[-1:])]
    return max((step for step in steps if step is not None), default=None) if summary.steps else None


def caught_up(summary: Summary, records: list[Window]) -> Summary:
    """`summary` with the later windows added. What windows do not record, such as findings, stays as it was."""
    windows, known, uncounted = summary.throughput.windows, last_known_step(summary), records
    if records and known is not None and records[0].first_step <= known:
        if windows and windows[-1].first_step == records[0].first_step:  # the summary has it half done
            windows, uncounted = windows[:-1], [merged_window(_negated(windows[-1]), records[0]), *records[1:]]
        else:
            records = uncounted = records[1:]
    if not records:
        return summary
    run, added = copy(summary), _joined(uncounted)
    _add_counts(run, added)
    _add_wall_time(run, added, records[-1])
    run.time = _time(summary.time if summary.steps else None, added)
    if steady := [record for record in uncounted if record.steady_steps == steps_of(record)]:
        run.steady_time = _time(summary.steady_time, _joined(steady))
    if added.memory != Memory():
        run.memory = replace(added.memory, resident=run.memory.resident, largest_tensors=run.memory.largest_tensors)
    run.throughput = _throughput(run, [*windows, *records])
    _carry_accounts_on(run, summary, added)
    return run if run.real_tokens is None else with_real_tokens(run)


def _negated(window: Window) -> Window:
    """Merged with a window that contains `window`, this leaves the rest of that one."""
    numbers = {name: -value for name, value in asdict(window).items() if isinstance(value, int | float)}
    return replace(window, **numbers, parts={part: -seconds for part, seconds in (window.parts or {}).items()})


def _joined(windows: list[Window]) -> Window:
    return replace(reduce(merged_window, windows), steps=sum(map(steps_of, windows)))


def _add_counts(run: Summary, added: Window) -> None:
    if not run.steps:  # it has counted nothing, whether it says 0 or None
        run.first_step = added.first_step
        run.samples = run.tokens = run.rank_samples = run.rank_tokens = 0
    run.steps, run.last_step = run.steps + added.steps, added.last_step
    run.samples, run.tokens = total((run.samples, added.samples)), total((run.tokens, added.tokens))
    run.rank_samples = total((run.rank_samples, added.rank_samples))
    run.rank_tokens = total((run.rank_tokens, added.rank_tokens))
    run.counts = counts = copy(run.counts)
    counts.compiles = total((counts.compiles, added.compiles))
    counts.executions = total((counts.executions, added.executions))
    counts.device_reads = total((counts.device_reads, added.device_reads))


def _add_wall_time(run: Summary, added: Window, last: Window) -> None:
    before = run.seconds or 0.0
    busy = before + added.seconds
    run.seconds = seconds = max(busy, (last.start_seconds or 0.0) + last.seconds)
    run.updated_at = total((run.updated_at, seconds - before))
    # Records do not say what kind a pause was.
    run.pauses = run.pauses | {Pause.OTHER: run.pauses.get(Pause.OTHER, 0.0) + seconds - busy}


def _carry_accounts_on(run: Summary, before: Summary, added: Window) -> None:
    """Records hold neither pauses by kind nor a decoder's tokens, so later steps are taken to be like earlier ones."""
    if run.wall_clock:
        compiling, waiting = (added.parts or {}).get(Part.COMPILE, 0.0), added.input_seconds or 0.0
        paused = (run.seconds or 0.0) - (before.seconds or 0.0) - added.seconds
        more = WallParts(compile=compiling, input=waiting, training=added.seconds - compiling - waiting, other=paused)
        run.wall_clock = extended(run.wall_clock, more)
    if run.decoder_tokens and before.steps:
        run.decoder_tokens = round(run.decoder_tokens * run.steps / before.steps)
    if (plan := run.projection) and plan.remaining_steps:
        remaining = max(0, plan.total_steps - added.last_step)
        left = remaining / plan.remaining_steps
        run.projection = replace(
            plan,
            remaining_steps=remaining,
            seconds_to_finish=left * plan.seconds_to_finish,
            training_seconds_to_finish=left * plan.training_seconds_to_finish,
        )


def _time(before: StepTime | None, added: StepTime) -> StepTime:
    times = [before, added] if before else [added]
    return StepTime(
        steps=sum(time.steps for time in times),
        seconds=sum(time.seconds for time in times),
        parts=reduce(merged_parts, (time.parts for time in times)),
        input_seconds=total(time.input_seconds for time in times),
        device_busy_seconds=total(time.device_busy_seconds for time in times),
        cpu_seconds=total(time.cpu_seconds for time in times),
    )


def _throughput(run: Summary, windows: list[Window]) -> Throughput:
    rates = copy(run.throughput)
    rates.windows = bounded(windows)
    rates.global_samples_per_second = ratio(run.samples, run.seconds)
    rates.global_tokens_per_second = ratio(run.tokens, run.seconds)
    rates.global_steps_per_second = ratio(run.steps, run.seconds)
    whole = reduce(merged_window, rates.windows)
    if steady := ratio(whole.steady_samples, whole.steady_seconds):
        # Records hold no steady count of tokens or FLOPs, so those rates change as the rate of samples does.
        change = ratio(steady, rates.steady_samples_per_second)
        rates.steady_tokens_per_second, rates.mfu = (
            rate * change if rate and change else None for rate in (rates.steady_tokens_per_second, rates.mfu)
        )
        rates.steady_samples_per_second = steady
        rates.steady_steps_per_second = ratio(whole.steady_steps, whole.steady_seconds)
        rates.steady_samples_per_second_per_device = ratio(steady, run.topology.devices)
    return rates
