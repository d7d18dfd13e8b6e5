"""The report on a run."""

from collections.abc import Mapping

from msgspec.structs import asdict

from xla_callbacks.base.text import counted, duration, number, percent, size
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.blocks import Breakdown, Facts, Report, Section, Share, Table
from xla_callbacks.report.changes import shape_texts
from xla_callbacks.report.figures import is_lazy, is_only_a_log, main_phase, only_evaluated, run_seconds, sum_known
from xla_callbacks.report.liveness import first_evaluation
from xla_callbacks.report.views import account, evaluation, overview, ranks, trace
from xla_callbacks.report.views.findings import card, cost_methods
from xla_callbacks.report.views.rate_chart import PAUSES, evaluation_chart, rate_chart
from xla_callbacks.report.views.repairs import repairs_section
from xla_callbacks.report.views.words import joined, moment, section, setting_text, step_range, whole
from xla_callbacks.schema.merged import MergedRun
from xla_callbacks.schema.names import CompileCause, FigureName, Phase
from xla_callbacks.schema.run import Counts, Summary, TraceEntry

MOST_TRACES = 20
_CAUSES = {
    CompileCause.FIRST_STEP: "the first step",
    CompileCause.NEW_SHAPE: "a new batch shape",
    CompileCause.SHORT_BATCH: "a short batch",
    CompileCause.CHANGED_GRAPH: "a changed graph",
    CompileCause.READ: "a read of a device value",
}  # the others go by their names


def run_report(run: MergedRun, location: str) -> Report:
    if is_only_a_log(run):
        cards, buffers = [card(finding) for finding in run.findings], account.buffers_section(run)
        return Report(location, [], overview.verdict(run), run.notes, [], cards, [buffers] if buffers else [])
    if running := first_evaluation(run):
        return Report(
            location=location,
            context=overview.context(run),
            verdict=overview.verdict(run),
            notices=overview.notices(run),
            figures=[*evaluation.figures_so_far(running), *filter(None, [overview.memory(run)])],
            cards=[card(finding, about=Phase.EVAL) for finding in run.findings],
            sections=list(filter(None, [ranks.attempts_section(run), section("Set-up", *_setup(run), reference=True)])),
        )
    trains = not only_evaluated(run)
    pace = [*overview.rates(run), overview.step_time(run)] if trains else evaluation.figures(run)
    figures = [
        *(overview.device_busy, account.goodput, account.time_to_finish),
        *(overview.mfu, overview.memory, overview.overhead),
    ]
    whose = f" on rank {run.rank}" if len(run.ranks) > 1 else ""
    sections = [
        account.buffers_section(run),
        section("Rate over time", rate_chart(run) if trains else evaluation_chart(run)),
        section(
            f"Where the time went{whose}",
            overview.step_breakdown(run),
            account.wall_clock_bar(run.wall_clock) if run.wall_clock else _wall_time(run),
            account.wall_clock_facts(run),
            account.restarts(run),
        ),
        section("Tokens", account.tokens(run)),
        section(
            "What stays in memory" if run.computes_on_host else "What stays on each device",
            account.resident(run),
            account.largest_tensors(run),
        ),
        ranks.ranks_section(run) if trains else None,
        ranks.attempts_section(run),
        section("Counts", _counts(run), _compile_causes(run), evaluation.facts(run)),
        repairs_section(run),
        *_analyses(run),
        section("Traces", _trace_files(run), overview.trace_pointer(run, location)),
        section("Details", cost_methods(run.findings), _epochs(run), _memory(run), _absent(run), reference=True),
        section("Set-up", *_setup(run), reference=True),
    ]
    return Report(
        location=location,
        context=overview.context(run),
        verdict=overview.verdict(run),
        notices=overview.notices(run),
        figures=[*pace, *filter(None, (figure(run) for figure in figures))],
        cards=[card(finding, run_seconds(run), about=main_phase(run)) for finding in run.findings],
        sections=list(filter(None, sections)),
    )


def _wall_time(run: Summary) -> Breakdown | None:
    """For a run of release 0.1.0, whose clock began with the first step."""
    training, steady = run.time.seconds, run.steady_time.seconds if run.steady_time else 0.0
    if training <= 0:
        return None
    others = "warm-up and other steps" if steady else "training steps"
    spent = [("steady", "steady steps", steady), ("unsteady", others, max(training - steady, 0))]
    spent += [(f"pause-{kind}", PAUSES.get(kind, kind), time) for kind, time in run.pauses.items()]
    whole_run = sum(seconds for *_, seconds in spent if seconds > 0)
    shares = [Share(key, label, seconds / whole_run, duration(seconds)) for key, label, seconds in spent if seconds > 0]
    return Breakdown(f"The whole run, {duration(whole_run)}", shares)


def _counts(run: Summary) -> Table | None:
    counts, later = run.counts, run.counts_after_warmup or Counts()
    found = [
        ("Compiles", counts.compiles, later.compiles),
        ("Graphs run", counts.executions, later.executions),
        ("Barriers", counts.barriers, later.barriers),
        ("Device reads", counts.device_reads, later.device_reads),
    ]
    if not is_lazy(run):
        found = [row for row in (found[0], found[-1]) if row[1] is not None]
    for op, calls in sorted((counts.fallbacks or {}).items(), key=lambda pair: -pair[1]):
        found.append((f"CPU fallback: {op}", calls, None if later.fallbacks is None else later.fallbacks.get(op, 0)))
    if not run.steps or sum_known(count for _, count, _ in found) is None:
        return None
    rows = [[label, whole(count), whole(after), number(ratio(after, later.steps))] for label, count, after in found]
    covered = (
        f"Per step is over the {counted(later.steps, 'step')} after warm-up." if later.steps else "Warm-up never ended."
    )
    return Table(
        "Training",
        ["", "In all", "After warm-up", "Per step"],
        rows,
        note=joined(covered, FigureName.COUNTS in run.estimated and "These are estimates.", by=" "),
    )


def _compile_causes(run: Summary) -> Table | None:
    """The costliest first."""
    rows = [
        [
            _CAUSES.get(each.cause, each.cause),
            whole(each.count),
            duration(each.seconds),
            percent(ratio(each.seconds, run_seconds(run))),
            whole(each.first_step),
        ]
        for each in sorted(run.compile_causes or (), key=lambda each: -each.seconds)
        if each.count
    ]
    columns = ["Cause", "Compiles", "Time", "Of the run", *(["First at step"] if run.steps else [])]
    return Table("Why graphs were compiled", columns, [row[: len(columns)] for row in rows]) if rows else None


def _analyses(run: Summary) -> list[Section]:
    """The latest training trace and the latest of evaluation, each as the lowest rank saw it."""
    sections: list[Section] = []
    analysed = [(entry, entry.analysis) for entry in run.traces if entry.analysis]
    for evaluating in (False, True):
        if found := [pair for pair in analysed if (pair[0].phase is Phase.EVAL) == evaluating]:
            latest, analysis = max(found, key=lambda pair: (pair[0].first_step, -pair[0].rank))
            sections += trace.inside_a_run(analysis, _covered(latest, len(run.ranks) > 1))
    return sections


def _covered(entry: TraceEntry, name_rank: bool) -> str:
    nouns = ("evaluation batch", "evaluation batches") if entry.phase is Phase.EVAL else ("step", "steps")
    steps = step_range(entry.first_step, entry.last_step, *nouns)
    return f"{steps} on rank {entry.rank}" if name_rank else steps


def _trace_files(run: Summary) -> Table | None:
    if not (entries := run.traces):
        return None
    rows = [[_covered(entry, False), whole(entry.rank), entry.path] for entry in entries]
    rest = len(rows) - MOST_TRACES
    note = f"And {counted(rest, 'earlier file')}, listed by --json." if rest > 0 else ""
    if dropped := run.dropped_traces:
        deleted = f"{counted(dropped.count, 'trace')} of {step_range(dropped.first_step, dropped.last_step)}"
        note = joined(note, f"Rank {run.rank} deleted {deleted} to save space.", by=" ")
    return Table("", ["Covers", "Rank", "In the run folder"], rows[-MOST_TRACES:], range(3), note)


def _epochs(run: Summary) -> Table | None:
    epochs = run.throughput.epochs
    rows = [[whole(e.epoch), whole(e.steps), duration(e.seconds), number(e.samples_per_second)] for e in epochs[-10:]]
    title = "Epochs" if len(rows) == len(epochs) else "The latest epochs"
    return Table(title, ["Epoch", "Steps", "Time", "Samples/s"], rows) if len(rows) > 1 else None


def _memory(run: Summary) -> Facts | None:
    known = {
        "Device, in use": run.memory.used_bytes,
        "Device, peak": run.memory.peak_bytes,
        "Device, limit": run.memory.limit_bytes,
        "Host process": run.memory.host_bytes,
    }
    if sum_known(known.values()) is None:
        return None
    covers = [("Device use is", overview.MEMORY_COVERS)] if run.memory.used_bytes or run.memory.peak_bytes else []
    return Facts("Memory", [*((label, size(count)) for label, count in known.items() if count is not None), *covers])


def _absent(run: Summary) -> Facts | None:
    left_out = {FigureName.TRACES, *([FigureName.THROUGHPUT] if only_evaluated(run) else [])}
    if run.computes_on_host:
        left_out |= {FigureName.DEVICE_BUSY_SECONDS, FigureName.MEMORY, FigureName.MFU}
    reasons = [(str(name), reason) for name, reason in run.absent.items() if reason and name not in left_out]
    reasons += [(name, "an estimate") for name in run.estimated]
    return Facts("Figures that are absent or estimated", reasons) if reasons else None


def _setup(run: Summary) -> list[Facts]:
    job = {"host": run.host, "started": moment(run.started_at), "status": run.status, "runtime": run.runtime}
    groups: dict[str, Mapping[str, object]] = {
        "Settings": run.settings,
        "Job": job | asdict(run.topology),
        "Batch shapes": {f"{path} ({phase})": text for (phase, path), text in shape_texts(run).items()},
        "Versions": run.versions,
    }
    return [
        Facts(title, [(name, setting_text(value)) for name, value in group.items() if value is not None])
        for title, group in groups.items()
        if group
    ]
