"""What every account of a run starts with: its state, verdict, rates, time, memory and our own cost."""

from dataclasses import replace

from xla_callbacks.base.text import ABSENT, counted, duration, number, percent, size
from xla_callbacks.diagnosis.traces.run_figures import fullest_allocator
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.blocks import Breakdown, Command, Figure, Note, Share, Verdict
from xla_callbacks.report.figures import (
    is_lazy,
    only_evaluated,
    parts_that_apply,
    problems,
    run_seconds,
    sum_known,
    usual_time,
    why_absent,
    why_unjudged,
)
from xla_callbacks.report.liveness import first_evaluation, lost_ranks, unfinished
from xla_callbacks.report.views.findings import verdict_on
from xla_callbacks.report.views.trace import verdict_from_traces
from xla_callbacks.report.views.words import all_of, joined, sentence, viewer_command
from xla_callbacks.schema.live import Life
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
    Status.INTERRUPTED: "was interrupted by Ctrl-C",
    Status.TERMINATED: "was ended by SIGTERM",
}


def context(run: MergedRun) -> list[str]:
    topology, done = run.topology, run.evaluation if only_evaluated(run) else None
    samples, seconds = (done or run).samples, (done or run).seconds
    some = done or first_evaluation(run)
    pieces = [
        counted(some.batches, "evaluation batch", "evaluation batches") if some else counted(run.steps, "step"),
        samples and counted(samples, "sample"),
        seconds and duration(seconds),
        topology.devices and counted(topology.devices, joined(topology.device_kind, "device", by=" ")),
        not is_lazy(run) and f"{run.runtime} runtime",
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
    how = "the run ran out of memory" if error.out_of_memory else "the run failed"
    return joined(how, error.type and f"({error.type})", place_of_failure(run), by=" ")


def place_of_failure(run: Summary) -> str:
    """'at step 306 on rank 0'."""
    if not (error := run.error):
        return ""
    return joined(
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
    if run.liveness and first_evaluation(run):
        if run.liveness.state is Life.DEAD:
            return Verdict(Severity.INFO, "The run was evaluating", "Its figures are those of its last update.")
        return Verdict(Severity.INFO, "The run is evaluating", "The other figures come when the evaluation ends.")
    if not (run.steps or run.evaluation):
        return Verdict(Severity.INFO, "No training step finished", "There is nothing to judge yet.")
    if run.missing_ranks:
        return Verdict(Severity.INFO, "No problem found on the ranks that reported", _largest_part(run))
    done = run.evaluation if only_evaluated(run) else None
    if not ((done.warm or done.steady_samples_per_second) if done else usual_time(run)[0] is Basis.STEADY):
        lacking = "warm batches" if done else "steady steps"
        return Verdict(Severity.INFO, "No problem found so far", f"The run has no {lacking} to judge by.")
    return Verdict("good", "No problem found", _largest_part(run))


def notices(run: MergedRun) -> list[str]:
    """What a reader must know before trusting the figures. A failure is the verdict, so it is not said again."""
    ended = [f"The run {_ENDINGS[run.status]}."] if run.status in _ENDINGS else []
    if run.status is Status.RUNNING:
        ended = [unfinished(run)]
    unjudged = [sentence(reason)] if (reason := why_unjudged(run)) else []
    return [*unjudged, *ended, *filter(None, [lost_ranks(run)]), *run.notes, *run.faults.values()]


def rates(run: Summary) -> list[Figure]:
    unit = next((unit for unit in Unit if run.throughput.rate(Basis.GLOBAL, unit) is not None), Unit.SAMPLES)
    steady, overall = _rate(run, Basis.STEADY, unit, "Steady rate"), _rate(run, Basis.GLOBAL, unit, "Overall rate")
    if unit is not Unit.SAMPLES and (reason := why_absent(run, FigureName.SAMPLES)):
        overall = replace(overall, note=f"{overall.note}; {reason}")
    return [steady, overall]


def step_time(run: Summary) -> Figure:
    basis, time = usual_time(run)
    seconds = ratio(time.seconds, time.steps)
    note = f"mean of {_steps_covered(run, basis, time)}" if seconds is not None else "no step finished"
    return Figure("Step time", duration(seconds), note=note)


def device_busy(run: Summary) -> Figure | None:
    time = usual_time(run)[1]
    busy = ratio(time.device_busy_seconds, time.seconds)
    if busy is None and (only_evaluated(run) or not is_lazy(run)):
        return None
    reason = why_absent(run, FigureName.DEVICE_BUSY_SECONDS) or "not measured"
    note = reason if busy is None else f"of a {step_noun(run)}'s time"
    return Figure("Device busy", percent(busy), note=note)


def mfu(run: Summary) -> Figure | None:
    value = run.throughput.mfu
    if value is None:
        return None
    source = _FLOPS_SOURCES.get(run.throughput.mfu_source)
    return Figure(
        "MFU", percent(value), note=joined("of the chip's peak FLOP/s", _estimated(run, FigureName.MFU), source)
    )


def memory(run: Summary) -> Figure | None:
    peak, limit = run.memory.peak_bytes, run.memory.limit_bytes
    host = run.memory.host_bytes
    on_host = host and f"{size(host)} on the host"
    if peak is None and not run.computes_on_host and (resident := run.memory.resident):
        note = joined("on each device, before activations", on_host, by="; ")
        return Figure("Memory", f"≥ {size(resident.total)}", note=note)
    if peak is None:
        why = not run.computes_on_host and (why_absent(run, FigureName.MEMORY) or "the device's is not known")
        return Figure("Host memory", size(host), note=joined("used by this process", why, by="; ")) if host else None
    traced = fullest_allocator(run)
    covers = "from the run's trace" if traced and traced.peak_bytes == peak else MEMORY_COVERS
    note = joined(limit and f"{percent(peak / limit)} of {size(limit)}", covers, on_host, by="; ")
    return Figure("Peak memory", size(peak), note=note)


def overhead(run: Summary) -> Figure | None:
    """A share of the wall clock, which unlike the time of the steps holds the profiler's set-up too."""
    ours, clock = run.overhead, run.wall_clock
    spent = {
        "measuring": ours.hooks_seconds,
        "finding source lines": ours.probe_seconds,
        "on traces": ours.trace_seconds,
    }
    if (during := sum_known(spent.values())) is None:
        return None
    once = max(0.0, clock.parts.profiler - during if clock else ours.setup_seconds or 0.0)
    share = ratio(during + once, clock.seconds if clock else (run_seconds(run) or 0.0) + once)
    each = [f"{duration(value)} {name}" for name, value in (spent | {"to start and finish": once}).items() if value]
    of_all = share is not None and share <= 1 and f"{percent(share)} of the {'wall clock' if clock else 'run'}"
    return Figure("Profiler's time", duration(during + once), note=joined(of_all, joined(*each), by=": "))


def step_noun(run: Summary) -> str:
    return "batch" if only_evaluated(run) else "step"


def step_breakdown(run: Summary) -> Breakdown | Note | None:
    basis, time = usual_time(run)
    parts = parts_that_apply(run, time)
    if not (step := sum(parts.values())):
        if only_evaluated(run) or (run.steps and not is_lazy(run)):
            return None
        reason = "nothing ran on XLA" if run.steps else "no step finished"
        return Note(sentence(f"the parts of a step are unknown: {reason}"))
    shares = [Share(part, run.label_of(part), seconds / step, duration(seconds)) for part, seconds in parts.items()]
    return Breakdown(f"One {step_noun(run)}, on average over {_steps_covered(run, basis, time)}", shares)


def trace_pointer(run: Summary, location: str) -> Command | Note:
    if run.traces:
        return viewer_command(location, run.traces[0].path)
    if only_evaluated(run):
        how = "set profiling_steps_eval to the number of batches to record"
    else:
        how = "none has been recorded; profiling_steps and profiling_warmup_steps choose the steps to record"
    return Note(sentence(f"no trace: {why_absent(run, FigureName.TRACES) or how}"))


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
        joined(tokens and f"{number(tokens)} tokens/s", real and f"({number(real)} without padding)", by=" "),
        each and f"{number(each)} per device",
        _estimated(run, name),
    )
    return Figure(label, number(value), f"{unit}/s", note)


def _steps_covered(run: Summary, basis: Basis, time: StepTime) -> str:
    steady, nouns = ("warm", ("batch", "batches")) if only_evaluated(run) else ("steady", ("step", "steps"))
    if basis is Basis.STEADY:
        return counted(time.steps, *(f"{steady} {noun}" for noun in nouns))
    return all_of(time.steps, *nouns)


def _largest_part(run: Summary) -> str:
    breakdown = step_breakdown(run)
    if not isinstance(breakdown, Breakdown):
        return ""
    largest = max(breakdown.shares, key=lambda share: share.fraction)
    return f"The largest part of a {step_noun(run)} is {largest.label}, at {percent(largest.fraction)}."


def _last_known(known: OutOfMemory, *, with_batch: bool) -> str:
    """What was on the device when it ran out of memory."""
    used, limit = known.memory.used_bytes, known.memory.limit_bytes
    shapes = joined(*(f"{field} {shape}" for field, shape in (known.batch_shapes or {}).items()))
    return joined(
        used and f"Last known use: {joined(size(used), limit and size(limit), by=' of ')} ({MEMORY_COVERS}).",
        with_batch and shapes and f"Last batch: {shapes}.",
        by=" ",
    )
