"""A run's seconds, tokens and bytes: the wall clock, what is still to come, padding, and what stays on the device."""

from msgspec.structs import asdict

from xla_callbacks.base.text import ABSENT, counted, duration, number, percent, size
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.blocks import Breakdown, Facts, Figure, Section, Share, Table
from xla_callbacks.report.views.words import joined, whole
from xla_callbacks.schema.account import ClockEnd, ClockStart, WallClock
from xla_callbacks.schema.memory import Shortage, TensorRole
from xla_callbacks.schema.merged import MergedRun, details_of
from xla_callbacks.schema.names import FigureName, Kind
from xla_callbacks.schema.run import Summary

# Each part's colour, and its label.
_PARTS = {
    "start_up": ("unsteady", "start-up"),
    "compile": ("compile", "compiling"),
    "input": ("input", "waiting for input"),
    "training": ("steady", "training"),
    "evaluation": ("pause-evaluation", "evaluation"),
    "saving": ("pause-saving", "saving"),
    "profiler": ("pause-trace", "the profiler"),
    "other": ("other", "other"),
}
_STARTS = {
    ClockStart.PROCESS: "the start of the process",
    ClockStart.PARENT_PROCESS: "the start of the parent process",
    ClockStart.NOTEBOOK_RUN: "the start of this run, in an interactive session",
    ClockStart.LATER_RUN: "the start of this run, since the process had run another before",
}
_ENDS = {ClockEnd.LAST_STEP: "the last step", ClockEnd.RUN: "the run's end", ClockEnd.PROCESS: "the process's end"}
_ROLES = {
    TensorRole.PARAMETER: "parameter",
    TensorRole.GRADIENT: "gradient",
    TensorRole.OPTIMIZER: "optimizer state",
    TensorRole.BUFFER: "buffer",
}
_MOST_BUFFERS = 10
_SHORT_LABELS = {"input": "input", "profiler": "profiler"}


def wall_clock_bar(clock: WallClock) -> Breakdown | None:
    if clock.seconds <= 0:
        return None
    shares = [
        Share(*_PARTS[name], seconds / clock.seconds, duration(seconds))
        for name, seconds in asdict(clock.parts).items()
        if seconds > 0
    ]
    return Breakdown(f"The wall clock, {duration(clock.seconds)}", shares)


def wall_clock_line(clock: WallClock, width: int, work: str = "training") -> str:
    """The part that is the run's `work`, then the largest others, as many as fit."""
    is_whole = clock.begins_with in (ClockStart.PROCESS, ClockStart.PARENT_PROCESS)
    useful = ratio(getattr(clock.parts, work), clock.seconds)
    text = f"{duration(clock.seconds)}{'' if is_whole else ' in this run'}: {percent(useful)} {work}"
    for name, seconds in sorted(asdict(clock.parts).items(), key=lambda part: -part[1]):
        if name != work and (share := ratio(seconds, clock.seconds) or 0.0) >= 0.005:
            piece = f", {percent(share)} {_SHORT_LABELS.get(name, _PARTS[name][1])}"
            if len(text + piece) > width:
                break
            text += piece
    return text


def goodput(run: Summary) -> Figure | None:
    if not (clock := run.wall_clock) or not run.steps:
        return None
    return Figure(
        "Goodput",
        percent(clock.goodput_fraction),
        note=f"of the wall clock's {duration(clock.seconds)} went to training",
    )


def time_to_finish(run: Summary) -> Figure | None:
    if not (plan := run.projection) or not plan.remaining_steps:
        return None
    note = f"estimated, for the {counted(plan.remaining_steps, 'step')} left of {plan.total_steps:,}"
    return Figure("Time left", duration(plan.seconds_to_finish), note=note)


def wall_clock_facts(run: MergedRun) -> Facts | None:
    if not (clock := run.wall_clock):
        return None
    items = [("From", _STARTS.get(clock.begins_with, clock.begins_with)), ("To", _ENDS.get(clock.ends_with, ""))]
    if split := clock.start_up_parts:
        runtime = split.runtime is not None and f"the runtime {duration(split.runtime)}"
        items.append(
            ("Start-up", joined(f"imports {duration(split.imports)}", runtime, f"the rest {duration(split.rest)}"))
        )
    if (plan := run.projection) and plan.remaining_steps:
        seconds = clock.seconds + plan.seconds_to_finish
        share = ratio(clock.parts.training + plan.training_seconds_to_finish, seconds)
        items.append((f"By step {plan.total_steps:,}", f"about {duration(seconds)}, {percent(share)} of it training"))
    return Facts("What the wall clock covers", items)


def restarts(run: MergedRun) -> Facts | None:
    if not (job := run.restarts):
        return None

    def cost(seconds: float) -> str:
        return f"{duration(seconds)} ({percent(ratio(seconds, job.seconds))})"

    items = [
        ("Wall clock", duration(job.seconds)),
        ("Goodput", percent(job.goodput_fraction)),
        ("Lost to restarts", cost(job.restart_seconds)),
        ("Steps done twice", joined(whole(job.repeated_steps), job.repeated_steps and cost(job.repeated_seconds))),
    ]
    return Facts(f"The last {job.attempts} attempts as one job", items)


def tokens(run: Summary) -> Facts | None:
    if run.padding_fraction is None and run.decoder_tokens is None:
        return None
    rates, estimated = run.throughput, FigureName.PADDING_FRACTION in run.estimated
    real, padded = rates.steady_real_tokens_per_second, rates.steady_tokens_per_second
    items = {
        "Padding": run.padding_fraction is not None
        and joined(percent(run.padding_fraction), estimated and "estimated"),
        "Real tokens": run.real_tokens is not None and f"{whole(run.real_tokens)}, of {whole(run.tokens)} with padding",
        "Steady real tokens/s": real is not None and f"{number(real)}, of {number(padded)} with padding",
        "Decoder tokens": run.decoder_tokens is not None and whole(run.decoder_tokens),
        "Decoder padding": run.decoder_padding_fraction is not None and percent(run.decoder_padding_fraction),
    }
    return Facts("", [(label, text) for label, text in items.items() if text])


def resident(run: Summary) -> Breakdown | None:
    if not (held := run.memory.resident) or not held.total:
        return None
    colours = ("steady", "unsteady", "tracing", "other")
    shares = [
        Share(colour, "optimizer state" if role == "optimizer" else role, count / held.total, size(count))
        for colour, (role, count) in zip(colours, asdict(held).items(), strict=True)
    ]
    return Breakdown(f"At least {size(held.total)}, before activations", shares)


def buffers_section(run: Summary) -> Section | None:
    """Those that an out-of-memory error listed."""
    failures = (details_of(finding, Shortage) for finding in run.findings if finding.kind is Kind.OUT_OF_MEMORY)
    rows = [
        [each.shape or ABSENT, each.op or "", size(each.bytes), size(each.padding_bytes)]
        for each in next(failures, Shortage()).largest_buffers[:_MOST_BUFFERS]
    ]
    table = Table("", ["Shape", "Op", "Size", "Padding in it"], rows, (0, 1))
    return Section("The largest buffers when memory ran out", [table]) if len(rows) > 1 else None


def largest_tensors(run: Summary) -> Table | None:
    rows = [
        [
            each.name,
            each.state or _ROLES.get(each.role, each.role),
            joined(f"{each.dtype}{list(each.shape)}", each.shards > 1 and f"in {each.shards} shards", by=" "),
            size(each.bytes),
        ]
        for each in run.memory.largest_tensors or ()
    ]
    return Table("The largest tensors", ["Name", "As", "Shape", "Size"], rows, range(3)) if rows else None
