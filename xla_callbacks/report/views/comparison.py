"""The report on two runs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from xla_callbacks.base.text import ABSENT, counted, duration, number, percent, size
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report import comparison
from xla_callbacks.report.blocks import Facts, Figure, Note, Report, Section, Table, Verdict
from xla_callbacks.report.changes import Change, changes, recorded_once
from xla_callbacks.report.comparison import LEAST_WINDOWS, LonePart, RateChange, Saving, Scaling
from xla_callbacks.report.figures import (
    fallback_calls,
    is_lazy,
    median_known,
    only_evaluated,
    parts_that_apply,
    problems,
    run_seconds,
    time_of,
    why_absent,
)
from xla_callbacks.report.views import overview
from xla_callbacks.report.views.findings import card, cost
from xla_callbacks.report.views.words import joined, section, sentence, whole
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.merged import MergedRun
from xla_callbacks.schema.names import STEP_PARTS, Basis, FigureName, Phase, Severity, Unit
from xla_callbacks.schema.run import Counts, Evaluations, Summary

_COLUMNS = ["", "Before", "After", "Change"]
_BEYOND_NOISE = 2  # a factor that is believed without windows, if something has changed
_MOST_NAMED = 4
_BUSY = "A busy machine slows all windows of a run alike"

Runs = tuple[MergedRun, MergedRun]
Side = TypeVar("Side")
# A row of a table: its label, how to get its figure from either side, and how to write that.
Row = tuple[str, Callable[[Side], float | None], Callable[[float | None], str]]


def comparison_report(runs: Runs, locations: tuple[str, str]) -> Report:
    before, after = runs
    change = comparison.rate_change(before, after)
    scaling = change and comparison.scaling(before, after, change)
    leading = change or comparison.evaluation_change(before, after)
    changed = changes(before, after)
    causes = [each for each in changed if each.bears_on_speed]
    lone = comparison.lone_part(before, after, leading) if leading and not causes else None
    explanation = _one_part(lone, after) if lone else _what_changed(causes)
    saving = change and (causes or lone) and comparison.saving(before, after, change)
    verdict = _verdict(leading, explanation) if leading else _no_verdict(runs)
    if change and (overall := comparison.change_by_compiles(before, after, change)):
        verdict = _with_overall(verdict, overall, runs)
    gone, new = comparison.only_in(before, after), comparison.only_in(after, before)
    unchanged = [finding for finding in gone if comparison.still_as_slow(finding, before, after)]
    sections = [
        section("What changed", *_changes(runs, changed)),
        section("The spread of each run's windows", _windows(leading) if leading else None),
        section("The run", _totals(runs, change.unit if change else Unit.SAMPLES)),
        _step(runs, leading.basis if leading else Basis.GLOBAL),
        section("Evaluation", _evaluation(runs)),
        _findings("Findings that are gone", [finding for finding in gone if finding not in unchanged], before),
        _findings("No longer reported, though that part is hardly faster", unchanged, before),
        _findings("Problems that remain", [finding for finding in problems(after) if finding not in new], after),
        Section("Findings that are new", [card(finding, run_seconds(after)) for finding in new]) if new else None,
    ]
    return Report(
        location=" -> ".join(locations),
        context=[],
        verdict=verdict,
        notices=_notices(runs, change),
        figures=[*(_gain(saving) if saving else ()), *(_scaling(scaling, after) if scaling else ())],
        cards=[],
        sections=list(filter(None, sections)),
    )


def _no_verdict(runs: Runs) -> Verdict:
    differ = {only_evaluated(run) for run in runs if run.steps or run.evaluation} == {True, False}
    why = "One of the runs only evaluated, and the other only trained." if differ else "One of the runs has none."
    return Verdict(Severity.INFO, "The rates cannot be compared", why)


def _verdict(change: RateChange, explanation: str | None) -> Verdict:
    """A run is called faster or slower only if the windows rule out chance, and there is an explanation."""
    rates = f"The {_rate_name(change)} went from {number(change.before)} to {number(change.after)} "
    rates += f"{_unit(change, change.unit)}/s"
    by_how_much, what = f"{rates} ({_signed(change.factor)})", explanation or "Nothing that is counted has changed."
    if change.is_within_spread:
        within = f"which is within the spread of the windows ({_spread(change)})"
        return Verdict(Severity.INFO, "No clear change", f"{by_how_much}, {within}. {what}")
    if change.factor == 1:
        return Verdict(Severity.INFO, "No change", f"{rates}. {what}")
    if not explanation:
        doubt = (
            f"but the settings, batches, counts, device and versions are the same. {_BUSY}, so this may be noise. "
            "If you changed something that is not recorded, such as the model's code, run both again in turn."
        )
        return Verdict(Severity.INFO, "Nothing that is counted has changed", f"{by_how_much}, {doubt}")
    if change.spread is not None:
        detail = f"{rates}, beyond the spread of the windows ({_spread(change)}). {what}"
    else:
        detail = f"{rates}. There are too few windows to tell how much of that is noise: {_for_windows(change)}. {what}"
        if 1 / _BEYOND_NOISE < change.factor < _BEYOND_NOISE:
            return Verdict(
                Severity.INFO, "Too few windows to tell", f"{by_how_much}. {sentence(_for_windows(change))} {what}"
            )
    return Verdict(Severity.WARNING if change.factor < 1 else "good", _speed(change.factor), detail)


def _with_overall(steady: Verdict, overall: RateChange, runs: Runs) -> Verdict:
    """A steady rate leaves out the very compiles that a change may have been about."""
    old, new = (whole(run.counts.compiles) for run in runs)
    rates = f"The overall rate went from {number(overall.before)} to {number(overall.after)} {overall.unit}/s"
    return Verdict(
        Severity.WARNING if overall.factor < 1 else "good",
        f"{_speed(overall.factor)} with compiles",
        f"{rates}, and the compiles from {old} to {new}. Without them: {steady.headline.lower()}. {steady.detail}",
    )


def _speed(factor: float) -> str:
    if factor < 1:
        return f"{percent(1 - factor)} slower"
    return f"{number(factor)} times as fast" if factor >= 2 else f"{percent(factor - 1)} faster"


def _spread(change: RateChange) -> str:
    """As a change in this one's direction: a spread of 50% reaches from two thirds of a rate to one and a half."""
    reach = 1 + (change.spread or 0.0)
    return percent(reach - 1 if change.factor >= 1 else 1 - 1 / reach)


def _rate_name(change: RateChange) -> str:
    if change.phase is Phase.EVAL:
        return "warm rate of evaluation" if change.basis is Basis.STEADY else "overall rate of evaluation"
    return "steady rate" if change.basis is Basis.STEADY else "overall rate"


def _unit(change: RateChange, unit: Unit) -> str:
    return "batches" if change.phase is Phase.EVAL and unit is Unit.STEPS else unit


def _for_windows(change: RateChange) -> str:
    how = "evaluate more batches" if change.phase is Phase.EVAL else "run longer, or lower throughput_window_steps"
    return f"each run needs {LEAST_WINDOWS} windows after warm-up, so {how}"


def _one_part(lone: LonePart, run: Summary) -> str:
    part, rest = (f"from {duration(old)} to {duration(new)}" for old, new in (lone.seconds, lone.rest))
    return (
        f"One part explains it: {run.label_of(lone.part)} went {part} a {overview.step_noun(run)}, "
        f"and the rest {rest}. No recorded setting differs, so look at what else you changed, such as code or data."
    )


def _what_changed(causes: Sequence[Change]) -> str | None:
    names = list(dict.fromkeys(each.in_a_sentence for each in causes))
    rest = len(names) - _MOST_NAMED
    listed = joined(joined(*names[:_MOST_NAMED]), rest > 0 and f"{rest} more", by=" and ")
    return f"What changed: {listed}." if names else None


def _changes(runs: Runs, changed: Sequence[Change]) -> list[Table | Note]:
    """A table for each group, so that a terminal shows every row of them."""
    groups: dict[str, list[Sequence[str]]] = {}
    for each in changed:
        groups.setdefault(each.group, []).append([each.name, each.before, each.after])
    blocks: list[Table | Note] = [Table("", [group, *_COLUMNS[1:3]], rows, range(3)) for group, rows in groups.items()]
    blocks = blocks or [Note("None of the settings, batches, counts, devices and versions that both runs recorded.")]
    if names := recorded_once(*runs):
        blocks.append(Note(f"Only one of the runs recorded these: {', '.join(names)}."))
    return blocks


def _windows(change: RateChange) -> Table | None:
    sides = [(name, each) for name, each in zip(_COLUMNS[1:3], change.windows, strict=True) if each]
    if not sides:
        return None
    rows = [
        [name, whole(each.count), *map(number, (each.slowest, each.median, each.fastest)), percent(each.spread)]
        for name, each in sides
    ]
    note = (
        f"Rates are in {_unit(change, sides[0][1].unit)}/s. The spread is their standard deviation over their mean; "
        "the verdict combines those of both runs. "
        f"{_BUSY}, which no spread shows: repeat both runs before you rely on a difference."
    )
    return Table("", ["", "Windows", "Slowest", "Median", "Fastest", "Spread"], rows, note=note)


def _notices(runs: Runs, change: RateChange | None) -> list[str]:
    notices = []
    for name, run in zip(("first", "second"), runs, strict=True):
        told = [*overview.notices(run), sentence(overview.failure(run) or "")]
        if change and change.basis is not Basis.STEADY and not run.throughput.rate(Basis.STEADY, change.unit):
            reason = why_absent(run, FigureName.STEADY_SAMPLES_PER_SECOND)
            lack = joined("The run has no steady rate", reason and f"({reason})", by=" ")
            told.append(f"{lack}, so the overall rates are compared, with compiles and pauses.")
        notices += [_about(name, text) for text in told if text]
    steps = [run.steps for run in runs]
    if change and change.basis is not Basis.STEADY and steps[0] != steps[1]:
        lengths = f"{whole(steps[0])} and {whole(steps[1])} steps"
        notices.append(f"The runs have {lengths}, and start-up weighs more in the overall rate of the shorter one.")
    return notices


def _about(which: str, notice: str) -> str:
    """A notice of one run, reworded to say which."""
    if notice.startswith("The run "):
        return notice.replace("The run ", f"The {which} run ", 1)
    return f"{notice.removesuffix('.')} (in the {which} run)."


def _gain(saving: Saving) -> list[Figure]:
    measured = "for as much work as the first run did" if saving.measured is not None else "a run has no training time"
    return [
        Figure(
            "Predicted gain", duration(saving.predicted), note="the estimated cost of findings that are gone or halved"
        ),
        Figure("Measured gain", duration(saving.measured), note=measured),
    ]


def _scaling(scaling: Scaling, run: Summary) -> list[Figure]:
    note = joined(
        f"of the rate per device is kept from {counted(scaling.small_devices, 'device')} to {scaling.large_devices:,}",
        not scaling.same_batch and "the batch per device differs too",
        by="; ",
    )
    figures = [Figure("Scaling", percent(scaling.efficiency), note=note)]
    if scaling.grew:
        part, small, large = scaling.grew
        figures.append(
            Figure("Grew most", run.label_of(part), note=f"from {duration(small)} to {duration(large)} a step")
        )
    return figures


def _totals(runs: Runs, unit: Unit) -> Table | None:
    measures: list[Row[Summary]] = [
        (f"Steady {unit}/s", lambda run: run.throughput.rate(Basis.STEADY, unit), number),
        (f"Overall {unit}/s", lambda run: run.throughput.rate(Basis.GLOBAL, unit), number),
        ("Steps", lambda run: run.steps, whole),
        ("Compiles", lambda run: run.counts.compiles, whole),
        ("Graphs run per step", lambda run: ratio(run.counts.executions, run.steps) if is_lazy(run) else None, number),
        ("Device reads per step", lambda run: ratio(run.counts.device_reads, run.steps), number),
        ("CPU fallbacks", lambda run: fallback_calls(run.counts) if is_lazy(run) else None, whole),
        ("Peak memory, at least", lambda run: run.memory.peak_bytes, size),
    ]
    return _side_by_side(measures if any(run.steps for run in runs) else measures[-1:], *runs)


def _evaluation(runs: Runs) -> Table | None:
    measures: list[Row[Evaluations]] = [
        ("Warm samples/s", lambda done: done.warm_samples_per_second, number),
        ("First samples/s", lambda done: done.first.samples_per_second if done.first else None, number),
        ("Overall samples/s", lambda done: done.samples_per_second, number),
        ("Batch latency, median", lambda done: done.latency.median_seconds if done.latency else None, duration),
        ("Batch latency, p90", lambda done: done.latency.p90_seconds if done.latency else None, duration),
        ("Batch latency, p99", lambda done: done.latency.p99_seconds if done.latency else None, duration),
        ("Batches", lambda done: done.batches, whole),
        ("Time", lambda done: done.seconds, duration),
        ("Compiles", lambda done: done.compiles, whole),
        ("Compiles after warm-up", lambda done: (done.counts_after_warmup or Counts()).compiles, whole),
        ("Device reads per batch", lambda done: ratio(done.device_reads, done.batches), number),
    ]
    if any(map(is_lazy, runs)):
        measures.append(
            ("CPU fallbacks after warm-up", lambda done: fallback_calls(done.counts_after_warmup or Counts()), whole)
        )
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
    """A batch of evaluation is not set against a step of training."""
    if only_evaluated(runs[0]) != only_evaluated(runs[1]):
        return None
    if not all(time_of(run, basis).steps for run in runs):  # warm batches that keep compiling are not steady
        basis = Basis.GLOBAL
    noun, sides = overview.step_noun(runs[0]), []
    labels = {part: " or ".join(dict.fromkeys(run.label_of(part) for run in runs)) for part in STEP_PARTS}
    for run in runs:
        time = time_of(run, basis)
        parts = parts_that_apply(run, time)
        sides.append(
            {
                **{label: parts.get(part, 0.0 if parts else None) for part, label in labels.items()},
                f"the whole {noun}": ratio(time.seconds, time.steps),
                "CPU time of the loop's thread": ratio(time.cpu_seconds, time.steps),
                "collectives, in the traced steps": _collectives(run),
            }
        )
    values = [(label, old, sides[1][label]) for label, old in sides[0].items()]
    rows = [[label, duration(old), duration(new), _difference(old, new)] for label, old, new in values if old or new]
    steady = "One warm batch" if only_evaluated(runs[0]) else "One steady step"
    title = steady if basis is Basis.STEADY else f"One {noun}, on average over all"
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


def _signed(factor: float | None) -> str:
    if factor is None:
        return ""
    return f"{number(factor)}x" if factor >= 2 else f"{'+' * (factor > 1)}{percent(factor - 1)}"


def _difference(old: float | None, new: float | None) -> str:
    return ABSENT if old is None or new is None else f"{'+' * (new > old)}{duration(new - old)}"
