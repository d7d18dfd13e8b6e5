"""The figures of evaluation and prediction. They head the report on a run that does nothing else."""

from xla_callbacks.base.text import ABSENT, counted, duration, number, percent
from xla_callbacks.measure.latency import LEAST_FOR_P90
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.blocks import Facts, Figure
from xla_callbacks.report.figures import only_evaluated
from xla_callbacks.report.views.words import all_of, joined, whole
from xla_callbacks.schema.live import EvaluationProgress
from xla_callbacks.schema.names import FigureName
from xla_callbacks.schema.run import Counts, Evaluations, Latency, Summary


def figures(run: Summary) -> list[Figure]:
    """The warm, the first and the overall rate, and then how long a batch takes."""
    if not (done := run.evaluation):
        return []
    estimated = FigureName.EVALUATION in run.estimated and "estimated"
    ran_later = done.time and not done.first and "perhaps without the work that ran later"
    overall = joined(all_of(done.batches, "batch", "batches"), done.compiles and "with compiles", ran_later, estimated)
    found = [
        _warm_rate(done, estimated),
        _first_rate(done),
        _rate("Overall rate", done.samples_per_second, ratio(done.batches, done.seconds), overall),
        *(_latency(done.latency) if done.latency else ()),
    ]
    return list(filter(None, found))


def figures_so_far(running: EvaluationProgress) -> list[Figure]:
    """What a heartbeat tells of an evaluation that has not ended."""
    total = running.total_batches
    found = [Figure("Batch", joined(whole(running.batches), total and whole(total), by=" of "))]
    if (time := running.recent) and (each := ratio(time.seconds, time.steps)):
        covers = f"in the last {_batches(time.steps)}"
        found.append(_rate("Rate", ratio(running.recent_samples, time.seconds), 1 / each, covers))
        found.append(Figure("One batch", duration(each), note=covers))
    return found


def facts(run: Summary) -> Facts | None:
    """Its counts, and for a run that also trains its figures too."""
    if not (done := run.evaluation):
        return None
    shown = [] if only_evaluated(run) else [each for each in figures(run) if each.value != ABSENT]
    items = [(each.label, joined(joined(each.value, each.unit, by=" "), each.note, by="; ")) for each in shown]
    later = done.counts_after_warmup or Counts()
    counts = [
        ("Evaluations", done.runs, None),
        ("Batches", done.batches, None),
        ("Compiles", done.compiles, later.compiles),
        ("Device reads", done.device_reads, later.device_reads),
    ]
    items.append(("Time", duration(done.seconds)))
    items += [
        (label, joined(whole(count), count and after is not None and f"{whole(after)} of them after warm-up"))
        for label, count, after in counts
        if count is not None
    ]
    fallbacks = later.fallbacks or {}
    items += [(f"CPU fallback: {op}", f"{whole(calls)} after warm-up") for op, calls in fallbacks.items()]
    return Facts("Evaluation", items)


def _batches(count: int) -> str:
    return counted(count, "batch", "batches")


def _rate(label: str, samples: float | None, batches: float | None, note: str) -> Figure:
    """In batches, if samples were not counted."""
    if samples is None and batches is not None:
        return Figure(label, number(batches), "batches/s", note)
    return Figure(label, number(samples), "samples/s", note)


def _warm_rate(done: Evaluations, estimated: object) -> Figure:
    if not (warm := done.warm):
        if done.steady_samples_per_second is None:
            return Figure("Warm rate", ABSENT, note=done.why_not_steady or "it was not measured")
        return _rate("Warm rate", done.steady_samples_per_second, None, joined("after warm-up", estimated))
    compiling = ratio(warm.compile_seconds, warm.seconds)
    note = joined(
        f"{_batches(warm.batches)} after warm-up",
        compiling and f"still compiling for {percent(compiling)} of their time",
        warm.tokens_per_second and f"{number(warm.tokens_per_second)} tokens/s",
        estimated,
    )
    return _rate("Warm rate", warm.samples_per_second, ratio(warm.batches, warm.seconds), note)


def _first_rate(done: Evaluations) -> Figure | None:
    if not (first := done.first):
        return None
    which = "the first batch" if first.batches == 1 else f"the first {_batches(first.batches)}"
    compiling = first.compile_seconds and f"{duration(first.compile_seconds)} of it compiling"
    note = joined(f"{which} took {duration(first.seconds)}", compiling)
    return _rate("First rate", first.samples_per_second, ratio(first.batches, first.seconds), note)


def _latency(latency: Latency) -> list[Figure]:
    if latency.median_seconds is None:
        return []
    covered = f"median of {counted(latency.batches, 'warm batch', 'warm batches')}, without the wait for input"
    median, slowest = Figure("Batch latency", duration(latency.median_seconds), note=covered), latency.max_seconds
    if latency.p90_seconds is None:
        return [median, Figure("Slowest batch", duration(slowest), note=f"a p90 needs {LEAST_FOR_P90} warm batches")]
    name, tail = ("p90", latency.p90_seconds) if latency.p99_seconds is None else ("p99", latency.p99_seconds)
    lower = name == "p99" and f"p90 {duration(latency.p90_seconds)}"
    return [median, Figure(f"Latency, {name}", duration(tail), note=joined(lower, f"slowest {duration(slowest)}"))]
