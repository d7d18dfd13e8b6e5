"""Findings as cards, and the verdict that follows from them."""

from collections.abc import Sequence

from xla_callbacks.base.text import counted, duration, named, percent
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.blocks import Card, SourcePlace, ThreadStack, Verdict
from xla_callbacks.report.views.words import joined, sentence
from xla_callbacks.schema.findings import Finding, Frame, Site, StallDetails
from xla_callbacks.schema.merged import RankDetails, details_of
from xla_callbacks.schema.names import Kind, Phase

HEADLINES = {
    Kind.RECOMPILATION: "The run keeps compiling new graphs",
    Kind.SLOW_COMPILE: "Compiling takes very long",
    Kind.SLOW_EXECUTION: "A graph takes very long to run",
    Kind.HOST_SYNC: "Reading device values holds up the step",
    Kind.CPU_FALLBACK: "Some ops fall back to the CPU",
    Kind.MISSING_BARRIER: "Steps end without a barrier",
    Kind.NOT_ON_XLA: "Training does not run on XLA",
    Kind.INPUT_BOUND: "The device waits for input",
    Kind.TRANSFER_BOUND: "The device waits for copies",
    Kind.HOST_BOUND: "The device waits for Python",
    Kind.COLLECTIVE_BOUND: "Collectives take much of the step",
    Kind.MEMORY_BANDWIDTH_BOUND: "Memory bandwidth limits the device",
    Kind.LOW_PRECISION_UNUSED: "Matrix work runs in full precision",
    Kind.MEMORY_PRESSURE: "Device memory is nearly full",
    Kind.MEMORY_GROWTH: "Memory keeps growing",
    Kind.SLOWDOWN: "The run has slowed down",
    Kind.STRAGGLER: "One rank holds up the others",
    Kind.RANK_DIVERGENCE: "The ranks do different work",
    Kind.STALL: "The run stalled",
    Kind.CONFIGURATION: "A setting needs attention",
}
_NAMING_RANKS = (Kind.STRAGGLER, Kind.RANK_DIVERGENCE, Kind.STALL)  # in their messages
_PHASES = {Phase.EVAL: "in evaluation", Phase.TRACE: "seen in a trace"}


def card(finding: Finding, run_seconds: float | None = None, *, about: Phase = Phase.TRAIN) -> Card:
    """`about` is the phase that goes without saying."""
    return Card(
        severity=finding.severity,
        kind=finding.kind,
        message=finding.message,
        scope=_scope(finding, about),
        places=[_place(site) for site in finding.sites],
        cost=cost(finding, run_seconds),
        method=f"counted as {method}" if (method := finding.cost_method) else "",
        fix=finding.fix or "",
        stacks=_stacks(finding),
    )


def cost(finding: Finding, run_seconds: float | None) -> str:
    """'about 41 s (94% of the run)'. A cost is always an estimate."""
    if not finding.seconds_lost:
        return ""
    lost = f"about {duration(finding.seconds_lost)}"
    if finding.phase is Phase.TRACE:
        return f"{lost} of the traced time"
    share = ratio(finding.seconds_lost, run_seconds)
    return f"{lost} ({percent(share)} of the run)" if share is not None and share <= 1 else lost


def verdict_on(problems: Sequence[Finding], run_seconds: float | None) -> Verdict:
    """The first problem speaks for all: findings come most important first."""
    first, others = problems[0], len(problems) - 1
    lost = cost(first, run_seconds)
    detail = joined(
        lost and sentence(f"that cost {lost}"),
        others and sentence(counted(others, "more problem follows", "more problems follow")),
        by=" ",
    )
    return Verdict(first.severity, headline(first), detail)


def headline(finding: Finding) -> str:
    return HEADLINES.get(finding.kind, finding.kind)


def _scope(finding: Finding, about: Phase) -> str:
    ranks, stopped = details_of(finding, RankDetails).ranks, finding.stopped_step
    return joined(
        finding.phase != about and _PHASES.get(finding.phase),
        ranks and finding.kind not in _NAMING_RANKS and f"on {named(ranks)}",
        stopped is not None and f"stopped after step {stopped}",
    )


def _place(site: Site) -> SourcePlace:
    return SourcePlace(
        where=_frame(site),
        source=(site.source or "").strip(),
        note=joined(site.library and f"through {site.library}", site.count and f"seen {counted(site.count, 'time')}"),
        stack=[_frame(frame) for frame in site.stack],
    )


def _stacks(finding: Finding) -> list[ThreadStack]:
    by_thread = details_of(finding, StallDetails).stacks
    return [
        ThreadStack(f"thread {name}", [_frame(frame) for frame in frames])
        for name, frames in by_thread.items()
        if frames
    ]


def _frame(frame: Frame) -> str:
    return joined(joined(frame.file, frame.line, by=":"), frame.function, by=" in ")
