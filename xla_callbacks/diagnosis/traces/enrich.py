"""Sets a run's traces beside its own figures, and adds the findings that only a trace could show.

A trace covers a few steps, and slows them. The run's own figures cover every step, so where both can speak, they win.
"""

from collections import defaultdict

from msgspec.structs import replace

from xla_callbacks.base.thresholds import Thresholds, thresholds_of
from xla_callbacks.diagnosis.advice.catalogue import worded
from xla_callbacks.diagnosis.symptoms import absorb
from xla_callbacks.diagnosis.traces.rules import DEVICE_COPIES
from xla_callbacks.diagnosis.traces.run_figures import AnySummary, with_trace_figures
from xla_callbacks.schema.findings import Finding, in_order
from xla_callbacks.schema.names import Kind, Part, Phase, Severity
from xla_callbacks.schema.run import StepTime, Summary, TraceEntry

# The part of the step that must be large throughout the run, if a trace is right to blame it.
_BLAMED_PART = {Kind.INPUT_BOUND: Part.INPUT, Kind.TRANSFER_BOUND: Part.TRANSFER, Kind.HOST_BOUND: Part.TRACING}
_ONCE_IS_ENOUGH = (Kind.CONFIGURATION, Kind.MEMORY_PRESSURE)


def with_trace_findings(summary: AnySummary, thresholds: Thresholds | None = None) -> AnySummary:
    """`summary` with those findings of its analysed traces that hold for the whole run, and their MFU and memory."""
    summary = with_trace_figures(summary)
    thresholds = thresholds or thresholds_of(summary)
    training = sum(entry.phase is not Phase.EVAL for entry in summary.traces if entry.analysis)
    repeats = _by_identity(summary.traces)
    # What most traces do not show is chance; a failed trace or a full memory is worth a warning even once.
    rare = {key for key, seen in repeats.items() if 2 * len(seen) <= training and key[0] not in _ONCE_IS_ENOUGH}
    # A rank that finished has added the findings of its own traces, without knowing the others'.
    known = [_as_info(found) if found.identity in rare else found for found in summary.findings]
    added, present = [], {found.identity for found in known}
    for key, seen in repeats.items():
        worst = worded(in_order(seen)[0], summary.trainer, summary.runtime)
        if key in present or _silenced(worst, summary) or _contradicted(worst, summary, thresholds):
            continue
        is_doubtful = key in rare or _unconfirmed(worst, summary) or _compiles_were_judged(worst, summary)
        added.append(_as_info(worst) if is_doubtful else worst)
    # The run's own findings were weighed against each other when they were made, and stay as they are.
    kept = {found.identity for found in absorb([*known, *added])}
    return replace(summary, findings=in_order([*known, *(found for found in added if found.identity in kept)]))


def _as_info(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.INFO)


def _by_identity(entries: list[TraceEntry]) -> dict[tuple[Kind, Phase, str], list[Finding]]:
    """Evaluation is not what the run's findings are about, so its traces only count when they failed."""
    repeats = defaultdict(list)
    for entry in entries:
        for finding in entry.analysis.findings if entry.analysis else ():
            if entry.phase is not Phase.EVAL or finding.kind is Kind.CONFIGURATION:
                seen = replace(finding, phase=Phase.TRACE, rank=entry.rank)
                repeats[seen.identity].append(seen)
    return repeats


def _silenced(finding: Finding, summary: Summary) -> bool:
    """A silenced fallback is not among the run's findings, but its copies are still in the trace."""
    counts = summary.counts_after_warmup
    of_a_fallback = _blamed_part(finding) in (Part.TRANSFER, Part.TRACING) and bool(counts and counts.fallbacks)
    return finding.kind in summary.silenced or (of_a_fallback and Kind.CPU_FALLBACK in summary.silenced)


def _blamed_part(finding: Finding) -> Part | None:
    """Copies inside a graph, as in host offload, look to the host like any other wait for the device."""
    return None if finding.topic == DEVICE_COPIES else _BLAMED_PART.get(finding.kind)


def _usual_time(summary: Summary) -> StepTime:
    return summary.steady_time if summary.steady_time and summary.steady_time.steps else summary.time


def _seconds_in(part: Part, time: StepTime) -> float | None:
    if time.parts:
        return time.parts.get(part)
    return time.input_seconds if part is Part.INPUT else None


def _unconfirmed(finding: Finding, summary: Summary) -> bool:
    """Without the run's figure for that part, a few slow traced steps may be a one-off."""
    part = _blamed_part(finding)
    return part is not None and _seconds_in(part, _usual_time(summary)) is None


def _contradicted(finding: Finding, summary: Summary, thresholds: Thresholds) -> bool:
    part, time = _blamed_part(finding), _usual_time(summary)
    if part is None or (seconds := _seconds_in(part, time)) is None or not time.seconds or not time.steps:
        return False
    # A host's part costs only as much as the device is idle.
    idle = 1 - (time.device_busy_seconds or 0) / time.seconds
    least = thresholds.host_bound_fraction if part is Part.TRACING else thresholds.bound_fraction
    is_tiny = seconds / time.steps < thresholds.tiny_step_seconds
    return min(seconds / time.seconds, idle) < least or (is_tiny and finding.is_problem)


def _compiles_were_judged(finding: Finding, summary: Summary) -> bool:
    """The run counted every compile and saw no problem, so one that fell into the trace only explains the trace."""
    return finding.kind in (Kind.RECOMPILATION, Kind.SLOW_COMPILE) and summary.counts.compiles is not None
