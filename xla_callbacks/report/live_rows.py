"""What `watch` says of a run, a row for each question. `live_screen` fits the rows to a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from statistics import median

from xla_callbacks.base.text import ABSENT, counted, duration, named, number, percent, size
from xla_callbacks.diagnosis.ranks.rank import known_parts
from xla_callbacks.measure.windows import merged_window, ratio, steps_of
from xla_callbacks.report.blocks import Share
from xla_callbacks.report.figures import why_unjudged
from xla_callbacks.report.liveness import ELSE_THAN_KILLED, is_late, lasted, lost_ranks, phase_seconds, silent_ranks
from xla_callbacks.report.views import overview
from xla_callbacks.report.views.words import joined, moment, sentence, step_range
from xla_callbacks.schema.findings import Finding, StallDetails
from xla_callbacks.schema.live import EvaluationProgress, Life, LivePhase, RankProgress
from xla_callbacks.schema.merged import MergedRun, details_of
from xla_callbacks.schema.names import Activity, Kind, Part, Status
from xla_callbacks.schema.run import StepTime, Window

_RECENT_SECONDS = 10.0
_CURVE_POINTS = 40
_QUIET_SECONDS, _QUIET_STEPS = 5.0, 3  # a step that takes longer than both is pointed out
_STANDS_OUT = 0.1  # of its step: by so much a rank's host must outwork the others' to be named
_ENDINGS = {
    Status.FINISHED: ("green", ""),
    Status.INTERRUPTED: ("yellow", "by Ctrl-C"),
    Status.TERMINATED: ("yellow", "by SIGTERM"),
}
_PHASE_NOTES = {
    LivePhase.STARTING: "the first steps are slow",
    LivePhase.COMPILING: "a new graph can take minutes",
    LivePhase.PROFILING: "starting or collecting a trace",
    LivePhase.PAUSED: "outside the training loop",
}
_STALLED_IN = {
    Activity.INPUT: "waiting for input",
    Activity.STEP: "in the middle of a step",
    Activity.START_UP: "in the first steps",
    Activity.EVALUATION: "in an evaluation",
    Activity.SAVING: "while saving",
    Activity.TRACE: "while collecting a trace",
    Activity.OTHER: "outside the training loop",
}


@dataclass(frozen=True)
class LiveRow:
    """One answer, with at most one picture."""

    label: str
    value: str
    note: str = ""
    colour: str = ""
    done: float | None = None  # a fraction, for a progress bar
    curve: Sequence[float] = ()
    shares: Sequence[Share] = ()


@dataclass(frozen=True)
class _Pace:
    """The latest steps of training, or batches of an evaluation."""

    noun: str
    nouns: str
    time: StepTime
    samples: float | None  # per second, as are the next two
    tokens: float | None
    curve: Sequence[float]
    covers: str


def rows(run: MergedRun, elapsed: float = 0.0) -> list[LiveRow]:
    """Most needed first. `elapsed` is the time since the run was read."""
    pace = _pace(run)
    found = [
        _status(run, elapsed),
        _phase(run, elapsed, pace),
        _step(run),
        _evaluation(run),
        _time_left(run),
        _rate(pace, run),
        _step_time(pace, run),
        _memory(run),
        _slowest_rank(run),
    ]
    return [row for row in found if row]


def context(run: MergedRun) -> list[str]:
    topology = run.topology
    pieces = [
        counted(topology.devices, joined(topology.device_kind, "device", by=" ")),
        topology.world_size > 1 and counted(topology.world_size, "rank"),
        run.attempt > 1 and f"attempt {run.attempt}",
    ]
    return [str(piece) for piece in pieces if piece]


def notices(run: MergedRun) -> list[str]:
    missing = run.missing_ranks and f"This folder has nothing from {named(run.missing_ranks)} so far."
    unjudged = sentence(why_unjudged(run) or "")
    return [notice for notice in (missing, lost_ranks(run), unjudged, *run.faults.values()) if notice]


def open_findings(run: MergedRun) -> list[Finding]:
    return [finding for finding in run.findings if finding.is_problem and finding.stopped_step is None]


def _progress(run: MergedRun) -> RankProgress | None:
    return run.liveness.progress if run.liveness else None


def _is_going(run: MergedRun) -> bool:
    return run.liveness is not None and run.liveness.state is not Life.DEAD


def _running_evaluation(run: MergedRun) -> EvaluationProgress | None:
    progress = _progress(run)
    return progress.evaluation if progress else None


def _only_evaluates(run: MergedRun) -> bool:
    """A trainer that plans steps is only checking its model before the first."""
    return not run.steps and not _position(run)[1] and bool(run.evaluation or _running_evaluation(run))


def _status(run: MergedRun, elapsed: float) -> LiveRow:
    life = run.liveness
    if life is None:
        colour, how = _ENDINGS.get(run.status or Status.FAILED, ("red", _failure(run)))
        took = run.wall_clock and f"after {lasted(run.wall_clock.seconds)}"
        return LiveRow("Status", run.status or ABSENT, joined(how, took, f"at {moment(run.updated_at)}"), colour)
    if life.age_seconds is None:
        why = "the job's clock is ahead, or a file is damaged"
        return LiveRow("Status", "running?", f"the age of its last update is unknown: {why}", "yellow")
    age = lasted(life.age_seconds + elapsed)
    if life.state is Life.DEAD:
        who = len(life.silent_ranks) < len(run.ranks) and f"from {named(life.silent_ranks)}"
        note = joined("no update", who, f"for {age}; or it is {ELSE_THAN_KILLED}", by=" ")
        return LiveRow("Status", "probably killed", note, "red")
    if life.silent_ranks:
        return LiveRow("Status", "running", silent_ranks(life).replace("But", "but", 1).rstrip("."), "red")
    if is_late(life):
        return LiveRow(
            "Status",
            "running?",
            f"no update for {age}; after {lasted(life.limit_seconds)} it counts as killed",
            "yellow",
        )
    return LiveRow("Status", "running", f"updated {age} ago", "green")


def _failure(run: MergedRun) -> str:
    """What follows the word `failed`."""
    error = run.error
    cause = error and ("out of memory" if error.out_of_memory else error.type)
    return joined(cause, overview.place_of_failure(run), by=" ")


def _phase(run: MergedRun, elapsed: float, pace: _Pace | None) -> LiveRow | None:
    life, progress = run.liveness, _progress(run)
    if life is None:
        return None
    if progress is None:
        return _phase_without_a_heartbeat(run)
    if life.state is Life.DEAD:
        return LiveRow("Last phase", progress.phase, f"for {lasted(progress.phase_seconds)}, until its last update")
    seconds = progress.phase_seconds if is_late(life) else phase_seconds(life) + elapsed
    usual = ratio(pace.time.seconds, pace.time.steps) if pace else None
    is_quiet = progress.quiet_seconds > max(_QUIET_SECONDS, _QUIET_STEPS * (usual or 0.0))
    is_stalled, is_looping = (
        progress.phase is LivePhase.STALLED,
        progress.phase in (LivePhase.TRAINING, LivePhase.EVALUATING),
    )
    note = joined(
        joined(
            f"for {lasted(seconds)}",
            progress.stalled_in and _STALLED_IN.get(progress.stalled_in),
            len(run.ranks) > 1 and life.other_phases and f"on rank {life.rank}",
        ),
        _PHASE_NOTES.get(progress.phase),
        is_looping and is_quiet and f"no progress for {lasted(progress.quiet_seconds)}",
        *(f"{named(ranks)}: {phase}" for phase, ranks in life.other_phases.items()),
        by="; ",
    )
    return LiveRow("Phase", progress.phase, note, "red" if is_stalled else "yellow" if is_looping and is_quiet else "")


def _phase_without_a_heartbeat(run: MergedRun) -> LiveRow:
    """A long silence is all that a summary tells of the present."""
    label = "Phase" if _is_going(run) else "Last phase"
    for finding in run.findings:
        if finding.kind is Kind.STALL and (stall := details_of(finding, StallDetails)).ongoing:
            note = f"for at least {lasted(stall.seconds or 0.0)}"
            if finding.is_problem:
                return LiveRow(label, LivePhase.STALLED, note, "red")
            if stall.activity is Activity.COMPILE:
                return LiveRow(label, LivePhase.COMPILING, note)
    return LiveRow(label, ABSENT, "the job has not written it down, as earlier releases do not")


def _position(run: MergedRun) -> tuple[int, int | None]:
    """The last step that has ended, and the last that is planned."""
    progress, planned = _progress(run), run.projection.total_steps if run.projection else None
    step = max(run.last_step or 0, (progress.step or 0) if progress else 0)
    return step, (progress.total_steps if progress else None) or planned


def _step(run: MergedRun) -> LiveRow | None:
    (step, total), progress = _position(run), _progress(run)
    if _only_evaluates(run):
        return None
    if total:
        return LiveRow("Step", f"{step:,} of {total:,}", done=step / total)
    if progress and (epoch := progress.epoch) and epoch.total_steps:
        note = f"{epoch.steps:,} of {epoch.total_steps:,} in epoch {epoch.number}"
        return LiveRow("Step", f"{step:,}", note, done=epoch.steps / epoch.total_steps)
    return LiveRow("Step", f"{step:,}", "the loop does not say of how many" if step and _is_going(run) else "")


def _evaluation(run: MergedRun) -> LiveRow | None:
    label = "Batch" if _only_evaluates(run) else "Evaluation"
    if (running := _running_evaluation(run)) is None:
        return LiveRow(label, f"{run.evaluation.batches:,}") if run.evaluation and _only_evaluates(run) else None
    value = joined(label != "Batch" and "batch", f"{running.batches:,}", by=" ")
    if total := running.total_batches:
        return LiveRow(label, f"{value} of {total:,}", done=running.batches / total)
    return LiveRow(label, value, "the loader does not say of how many")


def _time_left(run: MergedRun) -> LiveRow | None:
    if not _is_going(run):
        return None
    (step, total), progress, plan = _position(run), _progress(run), run.projection
    running = _running_evaluation(run)
    if _only_evaluates(run):
        left = running.total_batches - running.batches if running and running.total_batches else None
        each, what = _seconds_each(running.recent if running else None), "in this evaluation"
    elif total:
        left, what = max(total - step, 0), ""
        each = ratio(plan.seconds_to_finish, plan.remaining_steps) if plan else None
    else:
        epoch = progress.epoch if progress else None
        left, what = epoch.total_steps - epoch.steps if epoch else None, "in this epoch"
        each = _seconds_each(run.steady_time)
    if not left:
        return None
    if each is None:
        return LiveRow("Time left", ABSENT, "known after warm-up")
    is_stalled = progress is not None and progress.phase is LivePhase.STALLED
    return LiveRow("Time left", f"about {lasted(left * each)}", joined(what, is_stalled and "once it goes on"))


def _seconds_each(time: StepTime | None) -> float | None:
    """Without compiles, which are seldom paid again."""
    return ratio(time.seconds - (time.parts or {}).get(Part.COMPILE, 0.0), time.steps) if time else None


def _pace(run: MergedRun) -> _Pace | None:
    return _evaluation_pace(run) if _only_evaluates(run) else _training_pace(run)


def _training_pace(run: MergedRun) -> _Pace | None:
    rates = run.throughput
    if not (windows := rates.windows):
        return None
    counts_samples = all(window.samples is not None for window in windows)
    curve = [ratio(each.samples if counts_samples else steps_of(each), each.seconds) or 0.0 for each in windows]
    settled = [each for each in windows if each.first_step >= (run.first_step or 1) + (rates.warmup_steps or 0)]
    # The window in which warm-up ended would mislead, and what follows it may be only a step or two.
    is_young = sum(each.seconds for each in settled) < min(_RECENT_SECONDS, (run.steady_time or run.time).seconds / 2)
    if run.steady_time and run.steady_time.steps and (is_young or not run.liveness):
        samples, tokens = rates.steady_samples_per_second, rates.steady_tokens_per_second
        return _Pace("step", "steps", run.steady_time, samples, tokens, curve[-_CURVE_POINTS:], "after warm-up")
    recent = _latest(settled or windows)
    samples, tokens = ratio(recent.samples, recent.seconds), ratio(recent.tokens, recent.seconds)
    covers = joined(
        f"in {step_range(recent.first_step, recent.last_step)}", not recent.steady_steps and "still warm-up"
    )
    return _Pace("step", "steps", recent, samples, tokens, curve[-_CURVE_POINTS:], covers)


def _latest(windows: Sequence[Window]) -> Window:
    """The last few seconds of them, as one."""
    count, seconds = 0, 0.0
    while count < len(windows) and seconds < _RECENT_SECONDS:
        count += 1
        seconds += windows[-count].seconds
    return reduce(merged_window, windows[-count:])


def _evaluation_pace(run: MergedRun) -> _Pace | None:
    running, ended = _running_evaluation(run), run.evaluation
    if running and (time := running.recent):
        covers = f"in the last {counted(time.steps, 'batch', 'batches')}"
        return _Pace("batch", "batches", time, ratio(running.recent_samples, time.seconds), None, running.curve, covers)
    if ended is None:
        return None
    if ended.steady_time:
        curve = [ratio(each.batches, each.seconds) or 0.0 for each in ended.windows[-_CURVE_POINTS:]]
        samples, tokens = ended.steady_samples_per_second, ended.steady_tokens_per_second
        return _Pace("batch", "batches", ended.steady_time, samples, tokens, curve, "after warm-up")
    time = ended.time or StepTime(steps=ended.batches, seconds=ended.seconds or 0.0)
    return _Pace("batch", "batches", time, ended.samples_per_second, None, (), "with warm-up")


def _rate(pace: _Pace | None, run: MergedRun) -> LiveRow:
    if pace is None:
        return LiveRow("Rate", ABSENT, f"no {'batch' if _only_evaluates(run) else 'step'} has been measured yet")
    rate, unit = pace.samples, "samples"
    if rate is None:
        rate, unit = ratio(pace.time.steps, pace.time.seconds), pace.nouns
    note = joined(pace.tokens and f"{number(pace.tokens)} tokens/s", pace.covers, by=" ")
    return LiveRow("Rate", f"{number(rate)} {unit}/s", note, curve=pace.curve)


def _step_time(pace: _Pace | None, run: MergedRun) -> LiveRow | None:
    if pace is None or not (each := ratio(pace.time.seconds, pace.time.steps)):
        return None
    time = pace.time
    parts = {run.label_of(part): seconds for part, seconds in known_parts(time).items()}
    if parts and not time.parts:
        parts["everything else"] = time.seconds - sum(parts.values())
    shares = [
        Share(label, label, seconds / time.seconds, duration(seconds / time.steps))
        for label, seconds in sorted(parts.items(), key=lambda part: -part[1])
        if seconds >= 0.005 * time.seconds
    ]
    return LiveRow(f"One {pace.noun}", duration(each), shares=shares)


def _memory(run: MergedRun) -> LiveRow:
    progress = _progress(run)
    memory = progress.memory if progress and progress.memory.host_bytes else run.memory
    host = memory.host_bytes and f"{size(memory.host_bytes)} on the host"
    used, limit, resident = memory.used_bytes, memory.limit_bytes, run.memory.resident
    if used is not None:
        peak = memory.peak_bytes and joined(
            f"peak {size(memory.peak_bytes)}", limit and f"({percent(memory.peak_bytes / limit)})", by=" "
        )
        value = joined(size(used), limit and size(limit), by=" of ")
        return LiveRow("Memory", value, joined(joined("on the device", peak), host, by="; "))
    if memory.host_bytes is None:
        return LiveRow("Memory", ABSENT, "not read yet")
    device = f"at least {size(resident.total)} on the device" if resident else "the device reports none"
    return LiveRow(
        "Memory", size(memory.host_bytes), joined("on the host", not run.computes_on_host and device, by="; ")
    )


def _slowest_rank(run: MergedRun) -> LiveRow | None:
    """Ranks keep in step, so the slowest is the one that waits least for its device, and so for the others.

    A collective that blocks the host counts as its work. Then all ranks look alike, and none is named.
    """
    own = {
        row.rank: sum(seconds for part, seconds in parts.items() if part is not Part.DEVICE_WAIT)
        for row in run.rank_table
        if (parts := known_parts(row))
    }
    if len(own) < 2:
        return None
    blamed = next((each for each in run.findings if each.kind is Kind.STRAGGLER and each.rank in own), None)
    rank = blamed.rank if blamed and blamed.rank is not None else max(own, key=lambda rank: own[rank])
    row = next(row for row in run.rank_table if row.rank == rank)
    value = joined(str(rank), row.host and f"on {row.host}", by=" ")
    if blamed:
        lost = ratio(blamed.seconds_lost, blamed.count)
        return LiveRow(
            "Slowest rank",
            value,
            joined("holds up the others", lost and f"by {duration(lost)} a step", by=" "),
            "yellow",
        )
    others = median(seconds for other, seconds in own.items() if other != rank)
    if own[rank] - others <= _STANDS_OUT * max(row.step_seconds or 0.0, own[rank]):
        note = f"each host works up to {duration(own[rank])} a step, which may include waiting for other ranks"
        return LiveRow("Slowest rank", "none stands out", note)
    note = f"its host works {duration(own[rank])} a step, against {duration(others)} on the other ranks"
    return LiveRow("Slowest rank", value, note)
