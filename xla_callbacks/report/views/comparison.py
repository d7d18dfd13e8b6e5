"""The report on two runs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from xla_callbacks.base.text import ABSENT, counted, duration, number, percent, size
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report import comparison
from xla_callbacks.report.blocks import Facts, Figure, Note, Report, Section, Table, Verdict
from xla_callbacks.report.comparison import RateChange, Saving, Scaling
from xla_callbacks.report.figures import fallback_calls, median_known, parts_per_step, problems, run_seconds, why_absent
from xla_callbacks.report.views import overview
from xla_callbacks.report.views.findings import card, cost
from xla_callbacks.report.views.words import joined, section, sentence, setting_text, whole
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.merged import MergedRun
from xla_callbacks.schema.names import STEP_PARTS, Basis, FigureName, Phase, Severity, Unit
from xla_callbacks.schema.run import Counts, Evaluations, Summary

_COLUMNS = ["", "Before", "After", "Change"]

Runs = tuple[MergedRun, MergedRun]
Side = TypeVar("Side")
# A row of a table: its label, how to get its figure from either side, and how to write that.
Row = tuple[str, Callable[[Side], float | None], Callable[[float | None], str]]


def comparison_report(runs: Runs, locations: tuple[str, str]) -> Report:
    before, after = runs
    change = comparison.rate_change(before, after)
    scaling = change and comparison.scaling(before, after, change)
    saving = change and comparison.saving(before, after, change)
    leading = change or comparison.evaluation_change(before, after)
    new = comparison.only_in(after, before)
    sections = [
        section("The run", _totals(runs, change.unit if change else Unit.SAMPLES)),
        _step(runs, change.basis if change else Basis.GLOBAL),
        section("Evaluation", _evaluation(runs)),
        _findings("Findings that are gone", comparison.only_in(before, after), before),
        _findings("Problems that remain", [finding for finding in problems(after) if finding not in new], after),
        Section("Findings that are new", [card(finding, run_seconds(after)) for finding in new]) if new else None,
        section("Settings that differ", _settings(runs)),
    ]
    return Report(
        location=" -> ".join(locations),
        context=[],
        verdict=_verdict(leading),
        notices=_notices(runs, change),
        figures=[*(_gain(saving) if saving else ()), *(_scaling(scaling) if scaling else ())],
        cards=[],
        sections=list(filter(None, sections)),
    )


def _verdict(change: RateChange | None) -> Verdict:
    if change is None:
        return Verdict(Severity.INFO, "The rates cannot be compared", "One of the runs has none.")
    name = "steady" if change.basis is Basis.STEADY else "overall"
    of_evaluation = change.phase is Phase.EVAL
    rate = f"{name} rate of evaluation" if of_evaluation else f"{name} rate"
    unit = "batches" if of_evaluation and change.unit is Unit.STEPS else change.unit
    rates = f"The {rate} went from {number(change.before)} to {number(change.after)} {unit}/s"
    if change.is_within_spread:
        within = f"({_signed(change.factor)}), which is within the spread of the windows ({percent(change.spread)})."
        return Verdict(Severity.INFO, "No clear change", f"{rates} {within}")
    if of_evaluation:
        included = "" if change.basis is Basis.STEADY else ", with compiles"
        detail = f"{rates}{included}. It has no windows to tell how much of that is noise."
    elif change.spread is None:
        detail = f"{rates}. There are too few windows to tell how much of that is noise."
    else:
        detail = f"{rates}; the spread of the windows is {percent(change.spread)}."
    if change.factor == 1:
        return Verdict(Severity.INFO, "No change", detail)
    if change.factor < 1:
        return Verdict(Severity.WARNING, f"{percent(1 - change.factor)} slower", detail)
    gain = f"{number(change.factor)} times as fast" if change.factor >= 2 else f"{percent(change.factor - 1)} faster"
    return Verdict("good", gain, detail)


def _notices(runs: Runs, change: RateChange | None) -> list[str]:
    notices = []
    for name, run in zip(("Before", "After"), runs, strict=True):
        told = [*overview.notices(run), sentence(overview.failure(run) or "")]
        if change and change.basis is not Basis.STEADY and not run.throughput.rate(Basis.STEADY, change.unit):
            reason = why_absent(run, FigureName.STEADY_SAMPLES_PER_SECOND)
            lack = joined("No steady rate", reason and f"({reason})", by=" ")
            told.append(f"{lack}, so the overall rates are compared, with compiles and pauses.")
        notices += [f"{name}: {text}" for text in told if text]
    steps = [run.steps for run in runs]
    if change and change.basis is not Basis.STEADY and steps[0] != steps[1]:
        lengths = f"{whole(steps[0])} and {whole(steps[1])} steps"
        notices.append(f"The runs have {lengths}, and start-up weighs more in the overall rate of the shorter one.")
    return notices


def _gain(saving: Saving) -> list[Figure]:
    measured = "on the work of the first run" if saving.measured is not None else "a run has no training time"
    return [
        Figure(
            "Predicted gain", duration(saving.predicted), note="the estimated cost of findings that are gone or halved"
        ),
        Figure("Measured gain", duration(saving.measured), note=measured),
    ]


def _scaling(scaling: Scaling) -> list[Figure]:
    note = joined(
        f"of the rate per device is kept from {counted(scaling.small_devices, 'device')} to {scaling.large_devices:,}",
        not scaling.same_batch and "the batch per device differs too",
        by="; ",
    )
    figures = [Figure("Scaling", percent(scaling.efficiency), note=note)]
    if scaling.grew:
        part, small, large = scaling.grew
        figures.append(Figure("Grew most", part.label, note=f"from {duration(small)} to {duration(large)} a step"))
    return figures


def _totals(runs: Runs, unit: Unit) -> Table | None:
    measures: list[Row[Summary]] = [
        (f"Steady {unit}/s", lambda run: run.throughput.rate(Basis.STEADY, unit), number),
        (f"Overall {unit}/s", lambda run: run.throughput.rate(Basis.GLOBAL, unit), number),
        ("Steps", lambda run: run.steps, whole),
        ("Compiles", lambda run: run.counts.compiles, whole),
        ("Executions per step", lambda run: ratio(run.counts.executions, run.steps), number),
        ("Device reads per step", lambda run: ratio(run.counts.device_reads, run.steps), number),
        ("Fallback calls", lambda run: fallback_calls(run.counts), whole),
        ("Peak memory, at least", lambda run: run.memory.peak_bytes, size),
    ]
    return _side_by_side(measures if any(run.steps for run in runs) else measures[-1:], *runs)


def _evaluation(runs: Runs) -> Table | None:
    measures: list[Row[Evaluations]] = [
        ("Steady samples/s", lambda done: done.steady_samples_per_second, number),
        ("Overall samples/s", lambda done: done.samples_per_second, number),
        ("Batches", lambda done: done.batches, whole),
        ("Time", lambda done: done.seconds, duration),
        ("Compiles", lambda done: done.compiles, whole),
        ("Compiles after warm-up", lambda done: (done.counts_after_warmup or Counts()).compiles, whole),
        ("Device reads per batch", lambda done: ratio(done.device_reads, done.batches), number),
        ("Fallback calls after warm-up", lambda done: fallback_calls(done.counts_after_warmup or Counts()), whole),
    ]
    return _side_by_side(measures, runs[0].evaluation, runs[1].evaluation)


def _side_by_side(measures: Sequence[Row[Side]], before: Side | None, after: Side | None) -> Table | None:
    """The rows that either side has a figure for."""
    values = [
        (label, measure(before) if before else None, measure(after) if after else None, write)
        for label, measure, write in measures
    ]
    rows = [
        [label, write(old), write(new), _signed(ratio(new, old))]
        for label, old, new, write in values
        if old is not None or new is not None
    ]
    return Table("", _COLUMNS, rows) if rows else None


def _step(runs: Runs, basis: Basis) -> Section | None:
    sides = []
    for run in runs:
        time = comparison.time_of(run, basis)
        parts = {part.label: seconds for part, seconds in parts_per_step(time).items()}
        step = ratio(time.seconds, time.steps)
        sides.append({**parts, "the whole step": step, "collectives, in the traced steps": _collectives(run)})
    labels = dict.fromkeys([*(part.label for part in STEP_PARTS), *sides[0]])
    values = [(label, sides[0].get(label), sides[1].get(label)) for label in labels]
    rows = [[label, duration(old), duration(new), _difference(old, new)] for label, old, new in values if old or new]
    title = "One steady step" if basis is Basis.STEADY else "One step, on average over all"
    return Section(title, [Table("", _COLUMNS, rows)]) if rows else None


def _collectives(run: MergedRun) -> float | None:
    return median_known(row.collective_seconds for row in run.rank_table)


def _findings(title: str, findings: Sequence[Finding], run: Summary) -> Section | None:
    items = [
        (
            f"{finding.severity} {finding.kind}",
            joined(finding.message, cost(finding, run_seconds(run)), by="; "),
        )
        for finding in findings
    ]
    return Section(title, [Facts("", items)]) if items else None


def _settings(runs: Runs) -> Table | Note:
    rows = [[name, setting_text(old), setting_text(new)] for name, old, new in comparison.differences(*runs)]
    return Table("", _COLUMNS[:3], rows, range(3)) if rows else Note("None of those that were recorded.")


def _signed(factor: float | None) -> str:
    if factor is None:
        return ""
    return f"{number(factor)}x" if factor >= 2 else f"{'+' * (factor > 1)}{percent(factor - 1)}"


def _difference(old: float | None, new: float | None) -> str:
    return ABSENT if old is None or new is None else f"{'+' * (new > old)}{duration(new - old)}"
