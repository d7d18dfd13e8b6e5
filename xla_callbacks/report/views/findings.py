"""Findings as cards, and the verdict that follows from them."""

from collections.abc import Sequence

from xla_callbacks.base.text import counted, duration, named, percent
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.blocks import Card, Facts, SourcePlace, ThreadStack, Verdict
from xla_callbacks.report.views.words import joined, sentence
from xla_callbacks.schema.findings import Finding, Frame, Site, StallDetails
from xla_callbacks.schema.merged import RankDetails, details_of
from xla_callbacks.schema.names import Kind, Phase, Severity

HEADLINES = {
    Kind.RECOMPILATION: "The run keeps compiling new graphs",
    Kind.SLOW_COMPILE: "Compiling takes very long",
    Kind.SLOW_EXECUTION: "A graph takes very long to run",
    Kind.HOST_SYNC: "Reading device values holds up the step",
    Kind.CPU_FALLBACK: "Some ops fall back to the CPU",
    Kind.GRAPH_BREAK: "torch.compile cuts the step into several graphs",
    Kind.MISSING_BARRIER: "Steps end without a barrier",
    Kind.NOT_ON_XLA: "The model does not run on the accelerator",
    Kind.INPUT_BOUND: "The device waits for input",
    Kind.TRANSFER_BOUND: "The device waits for copies",
    Kind.HOST_BOUND: "The device waits for Python",
    Kind.COLLECTIVE_BOUND: "Collectives take much of the step",
    Kind.MEMORY_BANDWIDTH_BOUND: "Memory bandwidth limits the device",
    Kind.LOW_PRECISION_UNUSED: "Matrix work runs in full precision",
    Kind.MEMORY_PRESSURE: "Device memory is nearly full",
    Kind.MEMORY_GROWTH: "Memory keeps growing",
    Kind.OUT_OF_MEMORY: "The device ran out of memory",
    Kind.REPLICATED_TENSOR: "Every device holds a large tensor whole",
    Kind.PADDING_WASTE: "Much of each batch is padding",
    Kind.PAUSE_BOUND: "Pauses take much of the run",
    Kind.SLOWDOWN: "The run has slowed down",
    Kind.STRAGGLER: "One rank holds up the others",
    Kind.RANK_DIVERGENCE: "The ranks do different work",
    Kind.STALL: "The run stalled",
    Kind.CONFIGURATION: "A setting needs attention",
}
# An `info` finding of these kinds is over, or was never a fault.
_MILD_HEADLINES = {
    Kind.RECOMPILATION: "Compiling took much of the run",
    Kind.STALL: "Ranks waited for another's pause",
}
_TOPIC_HEADLINES = {"recompile_limit": "torch.compile has given up on a function"}
NOTABLE_SHARE = 0.1  # of the run: a finding that cost less never heads a report for its cost alone
_NAMING_RANKS = (Kind.STRAGGLER, Kind.RANK_DIVERGENCE, Kind.STALL)  # in their messages
_PHASES = {Phase.EVAL: "in evaluation", Phase.TRACE: "seen in a trace"}


def card(finding: Finding, run_seconds: float | None = None, *, about: Phase = Phase.TRAIN) -> Card:
    """`about` is the phase that goes without saying."""
    return Card(
        severity=finding.severity,
        kind=finding.kind,
        message=finding.message,
        scope=_scope(finding, about),
        places=[_place(site, finding.sites) for site in finding.sites],
        cost=joined(cost(finding, run_seconds), _projected_cost(finding), by="; "),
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


def cost_methods(findings: Sequence[Finding]) -> Facts | None:
    methods = {(str(each.kind), each.cost_method): None for each in findings if each.seconds_lost and each.cost_method}
    return Facts("What each finding's cost counts", list(methods)) if methods else None


def _projected_cost(finding: Finding) -> str:
    """Only if the planned steps add something to it."""
    projected, lost = finding.projected_seconds_lost, finding.seconds_lost
    return f"{duration(projected)} by the last planned step" if projected and lost and projected > 1.1 * lost else ""


def costliest(findings: Sequence[Finding], run_seconds: float | None) -> Finding | None:
    """The finding that cost most, of any severity, if that was a notable share of the run."""
    worst = max(findings, key=_cost_to_the_run, default=None)
    return worst if worst and is_costly(worst, run_seconds) else None


def is_costly(finding: Finding, run_seconds: float | None) -> bool:
    return (ratio(_cost_to_the_run(finding), run_seconds) or 0.0) >= NOTABLE_SHARE


def verdict_on(findings: Sequence[Finding], run_seconds: float | None) -> Verdict | None:
    """It always names the largest cost. None if there is neither a problem nor a notable cost.

    A problem keeps the headline if it is critical, or if its cost is unknown and so cannot be set against another.
    """
    problems, largest = [finding for finding in findings if finding.is_problem], costliest(findings, run_seconds)
    worst = problems[0] if problems else largest
    if worst is None:
        return None
    first = largest if largest and worst.severity is not Severity.CRITICAL and _cost_to_the_run(worst) else worst
    lost, others = cost(first, run_seconds), sum(problem is not first for problem in problems)
    more = "more problem" if first.is_problem else "problem"
    detail = [
        lost and f"that cost {lost}",
        largest
        and _cost_to_the_run(largest) > _cost_to_the_run(first)
        and f"the largest cost is {largest.kind}, at {cost(largest, run_seconds)}",
        others and counted(others, f"{more} follows", f"{more}s follow"),
        not problems and "there are no warnings",
    ]
    return Verdict(worst.severity, headline(first), " ".join(sentence(str(piece)) for piece in detail if piece))


def _cost_to_the_run(finding: Finding) -> float:
    """0 if it is unknown, as for a finding that covers only the steps of a trace."""
    return 0.0 if finding.phase is Phase.TRACE else finding.seconds_lost or 0.0


def headline(finding: Finding) -> str:
    mild = not finding.is_problem and _MILD_HEADLINES.get(finding.kind)
    return mild or _TOPIC_HEADLINES.get(finding.topic) or HEADLINES.get(finding.kind, finding.kind)


def _scope(finding: Finding, about: Phase) -> str:
    ranks, stopped = details_of(finding, RankDetails).ranks, finding.stopped_step
    names_its_phase = finding.phase is Phase.EVAL and "evaluation" in finding.message
    return joined(
        finding.phase != about and not names_its_phase and _PHASES.get(finding.phase),
        ranks and finding.kind not in _NAMING_RANKS and f"on {named(ranks)}",
        stopped is not None and finding.kind is not Kind.STALL and f"stopped after step {stopped}",
    )


def _place(site: Site, sites: Sequence[Site]) -> SourcePlace:
    """A site's count covers only the few steps that were looked into, so it says no more than which site leads."""
    counts = [each.count or 0 for each in sites]
    share = ratio(site.count, sum(counts)) if len(set(counts)) > 1 else None
    return SourcePlace(
        where=_frame(site),
        source=(site.source or "").strip(),
        note=joined(site.library and f"inside {site.library}", share and f"{percent(share)} of the cases"),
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
