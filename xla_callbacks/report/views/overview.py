"""What every account of a run starts with: its state, verdict, rates, time, memory and our own cost."""

from dataclasses import replace

from xla_callbacks.base.text import ABSENT, counted, duration, number, percent, size
from xla_callbacks.diagnosis.traces.run_figures import fullest_allocator
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.blocks import Breakdown, Command, Figure, Note, Share, Verdict
from xla_callbacks.report.figures import (
    only_evaluated,
    parts_per_step,
    problems,
    run_seconds,
    sum_known,
    usual_time,
    why_absent,
    why_unjudged,
)
from xla_callbacks.report.views.findings import verdict_on
from xla_callbacks.report.views.trace import verdict_from_traces
from xla_callbacks.report.views.words import joined, sentence, viewer_command
from xla_callbacks.schema.merged import MergedRun
from xla_callbacks.schema.names import Basis, FigureName, Kind, Severity, Status, Unit
from xla_callbacks.schema.run import OutOfMemory, StepTime, Summary
from xla_callbacks.schema.trace import FlopsSource

MEMORY_COVERS = "a lower bound: allocated buffers, not what programs reserve"
_FLOPS_SOURCES: dict[FlopsSource | None, str] = {
    FlopsSource.OPTION: "from the FLOPs that you gave",
    FlopsSource.TRAINER: "from the trainer's FLOPs",
    FlopsSource.TRACE: "from the FLOPs in the run's trace",
}
_ENDINGS = {
    Status.RUNNING: "has not finished: it is still going, or was killed",
    Status.INTERRUPTED: "was interrupted by Ctrl-C",
    Status.TERMINATED: "was ended by SIGTERM",
}


def context(run: Summary) -> list[str]:
    topology = run.topology
    pieces = [
        counted(run.steps, "step"),
        run.samples and counted(run.samples, "sample"),
        run.seconds and duration(run.seconds),
        topology.devices and counted(topology.devices, joined(topology.device_kind, "device", by=" ")),
        topology.world_size > 1 and counted(topology.world_size, "rank"),
        run.attempt > 1 and f"attempt {run.attempt}",
    ]
    return [str(piece) for piece in pieces if piece]


def failure(run: Summary) -> str | None:
    """How the run failed, if it did."""
    if run.status is not Status.FAILED:
        return None
    if not (error := run.error):
        return "the run failed"
    return joined(
        "the run ran out of memory" if error.out_of_memory else "the run failed",
        error.type and f"({error.type})",
        error.step is not None and f"at step {error.step}",
        error.rank is not None and len(run.ranks) > 1 and f"on rank {error.rank}",
        by=" ",
    )


def verdict(run: MergedRun) -> Verdict:
    if failed := failure(run):
        known = run.error.out_of_memory if run.error else None
        is_explained = any(finding.kind is Kind.OUT_OF_MEMORY for finding in run.findings)
        detail = _last_known(known, with_batch=not is_explained) if known else ""
        return Verdict(Severity.CRITICAL, sentence(failed).rstrip("."), detail)
    if why_unjudged(run) and not problems(run):
        return Verdict(Severity.WARNING, "The run could not be judged", "Its figures may miss much of what it did.")
    if found := verdict_on(run.findings, run_seconds(run)) or verdict_from_traces(run):
        return found
    if only_evaluated(run):
        return Verdict("good", "No problem found", "This run only evaluated.")
    if not run.steps:
        return Verdict(Severity.INFO, "No training step finished", "There is nothing to judge yet.")
    if run.missing_ranks:
        return Verdict(Severity.INFO, "No problem found on the ranks that reported", _largest_part(run))
    if usual_time(run)[0] is not Basis.STEADY:
        return Verdict(Severity.INFO, "No problem found so far", "The run has no steady steps to judge by.")
    return Verdict("good", "No problem found", _largest_part(run))


def notices(run: MergedRun) -> list[str]:
    """What a reader must know before trusting the figures. A failure is the verdict, so it is not said again."""
    ended = [f"The run {_ENDINGS[run.status]}."] if run.status in _ENDINGS else []
    unjudged = [sentence(reason)] if (reason := why_unjudged(run)) else []
    return [*unjudged, *ended, *run.notes, *run.faults.values()]


def rates(run: Summary) -> list[Figure]:
    unit = next((unit for unit in Unit if run.throughput.rate(Basis.GLOBAL, unit) is not None), Unit.SAMPLES)
    steady, overall = _rate(run, Basis.STEADY, unit, "Steady rate"), _rate(run, Basis.GLOBAL, unit, "Overall rate")
    if unit is not Unit.SAMPLES and (reason := why_absent(run, FigureName.SAMPLES)):
        overall = replace(overall, note=f"{overall.note}; {reason}")
    return [steady, overall]


def evaluation_rate(run: Summary) -> Figure | None:
    if not run.evaluation or not run.evaluation.batches:
        return None
    note = f"{counted(run.evaluation.batches, 'batch', 'batches')}, with compiles"
    return Figure("Evaluation", number(run.evaluation.samples_per_second), "samples/s", note)


def step_time(run: Summary) -> Figure:
    basis, time = usual_time(run)
    seconds = ratio(time.seconds, time.steps)
    note = f"mean of {_steps_covered(basis, time)}" if seconds is not None else "no step finished"
    return Figure("Step time", duration(seconds), note=note)


def device_busy(run: Summary) -> Figure:
    time = usual_time(run)[1]
    busy = ratio(time.device_busy_seconds, time.seconds)
    reason = why_absent(run, FigureName.DEVICE_BUSY_SECONDS) or "not measured"
    note = reason if busy is None else "of the step"
    return Figure("Device busy", percent(busy), note=note)


def mfu(run: Summary) -> Figure | None:
    value = run.throughput.mfu
    if value is None:
        return None
    source = _FLOPS_SOURCES.get(run.throughput.mfu_source)
    return Figure("MFU", percent(value), note=joined("of the chip's peak", _estimated(run, FigureName.MFU), source))


def memory(run: Summary) -> Figure:
    peak, limit = run.memory.peak_bytes, run.memory.limit_bytes
    host = run.memory.host_bytes
    if peak is None and (resident := run.memory.resident):
        note = joined("on each device, before activations", host and f"host {size(host)}", by="; ")
        return Figure("Memory", f"≥ {size(resident.total)}", note=note)
    if peak is None:
        device = why_absent(run, FigureName.MEMORY) or "the device reported none"
    else:
        traced = fullest_allocator(run)
        covers = "from the run's trace" if traced and traced.peak_bytes == peak else MEMORY_COVERS
        device = joined(limit and f"{percent(peak / limit)} of {size(limit)}", covers, by="; ")
    return Figure("Peak memory", size(peak), note=joined(device, host and f"host {size(host)}", by="; "))


def overhead(run: Summary) -> Figure:
    ours = run.overhead
    spent = {"hooks": ours.hooks_seconds, "probe": ours.probe_seconds, "trace": ours.trace_seconds}
    seconds = sum_known(spent.values())
    share = ratio(seconds, run.seconds)
    each = joined(*(f"{name} {duration(value)}" for name, value in spent.items() if value))
    note = joined(share is not None and f"{percent(share)} of the run", each, by=": ")
    at_the_ends = run.wall_clock.parts.profiler - (seconds or 0.0) if run.wall_clock else ours.setup_seconds or 0.0
    once = at_the_ends > 0 and f"{duration(at_the_ends)} to begin and end"
    return Figure("Our overhead", duration(seconds), note=joined(note, once, by="; plus "))


def step_breakdown(run: Summary) -> Breakdown | Note:
    basis, time = usual_time(run)
    parts = parts_per_step(time)
    if not (step := sum(parts.values())):
        reason = "nothing ran on XLA" if run.steps else "no step finished"
        return Note(sentence(f"the parts of a step are unknown: {reason}"))
    shares = [Share(part, part.label, seconds / step, duration(seconds)) for part, seconds in parts.items()]
    return Breakdown(f"One step, on average over {_steps_covered(basis, time)}", shares)


def trace_pointer(run: Summary, location: str) -> Command | Note:
    if run.traces:
        return viewer_command(location)
    return Note(sentence(f"no trace: {why_absent(run, FigureName.TRACES) or 'none was recorded'}"))


def _estimated(run: Summary, name: FigureName) -> str:
    return "estimated" if name in run.estimated else ""


def _rate(run: Summary, basis: Basis, unit: Unit, label: str) -> Figure:
    name, of_samples = (FigureName(f"{basis}_{each}_per_second") for each in (unit, Unit.SAMPLES))
    value, is_steady = run.throughput.rate(basis, unit), basis is Basis.STEADY
    if value is None:
        fallback = "no steps after warm-up" if run.steps else "no step finished"
        return Figure(label, ABSENT, note=why_absent(run, name, of_samples) or fallback)
    tokens = each = None
    real = getattr(run.throughput, f"{basis}_real_tokens_per_second") if run.padding_fraction else None
    if unit is Unit.SAMPLES:
        tokens = run.throughput.rate(basis, Unit.TOKENS)
        each = run.throughput.steady_samples_per_second_per_device if is_steady and run.topology.devices > 1 else None
    note = joined(
        "after warm-up" if is_steady else "with compiles and pauses",
        joined(tokens and f"{number(tokens)} tokens/s", real and f"({number(real)} real)", by=" "),
        each and f"{number(each)} per device",
        _estimated(run, name),
    )
    return Figure(label, number(value), f"{unit}/s", note)


def _steps_covered(basis: Basis, time: StepTime) -> str:
    return counted(time.steps, "steady step") if basis is Basis.STEADY else f"all {counted(time.steps, 'step')}"


def _largest_part(run: Summary) -> str:
    breakdown = step_breakdown(run)
    if isinstance(breakdown, Note):
        return ""
    largest = max(breakdown.shares, key=lambda share: share.fraction)
    return f"The largest part of a step is {largest.label}, at {percent(largest.fraction)}."


def _last_known(known: OutOfMemory, *, with_batch: bool) -> str:
    """What was on the device when it ran out of memory."""
    used, limit = known.memory.used_bytes, known.memory.limit_bytes
    shapes = joined(*(f"{field} {shape}" for field, shape in (known.batch_shapes or {}).items()))
    return joined(
        used and f"Last known use: {joined(size(used), limit and size(limit), by=' of ')} ({MEMORY_COVERS}).",
        with_batch and shapes and f"Last batch: {shapes}.",
        by=" ",
    )
