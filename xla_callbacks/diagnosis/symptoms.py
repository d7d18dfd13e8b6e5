"""The one pass in which a cause takes the place of its symptoms, whichever rules found them."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from xla_callbacks.base.text import counted
from xla_callbacks.schema.findings import Finding, Site
from xla_callbacks.schema.names import Kind, Part, Phase, Severity

# What each cause can look like.
SYMPTOMS = {
    Kind.NOT_ON_XLA: (Kind.MISSING_BARRIER, Kind.HOST_BOUND, Kind.TRANSFER_BOUND),
    Kind.MISSING_BARRIER: (
        Kind.RECOMPILATION,
        Kind.HOST_SYNC,
        Kind.HOST_BOUND,
        Kind.SLOWDOWN,
        Kind.MEMORY_GROWTH,
        Kind.SLOW_COMPILE,
    ),
    Kind.RECOMPILATION: (Kind.HOST_BOUND,),
    Kind.CPU_FALLBACK: (Kind.HOST_BOUND, Kind.TRANSFER_BOUND),
    Kind.HOST_SYNC: (Kind.HOST_BOUND,),
}
# What it can look like in a trace, beside those.
_IN_A_TRACE = {Kind.STRAGGLER: Kind.COLLECTIVE_BOUND, Kind.CPU_FALLBACK: Kind.RECOMPILATION}
# What waiting for a straggler looks like from a healthy rank.
_WAITING = (Kind.COLLECTIVE_BOUND, Kind.HOST_BOUND)
# The causes of a slowdown, each with the part of the step that it may lengthen at any time after it began.
_SLOWING = {
    Kind.RECOMPILATION: None,
    Kind.HOST_SYNC: None,
    Kind.CPU_FALLBACK: None,
    Kind.INPUT_BOUND: Part.INPUT,
    Kind.TRANSFER_BOUND: Part.TRANSFER,
}
_COUNTED_IN_STEPS = (Kind.SLOWDOWN, Kind.HOST_BOUND, Kind.TRANSFER_BOUND)
_STEPS_OF_DOUBT = 20  # a slowdown's first step is only known to a block or two
_STRAY_STEPS = 30  # blocks at a symptom's ends, and a hiccup elsewhere, count among its steps
_STEPS_TO_SEE_A_STOP = 50
_STRAY_COMPILES = 8
_LEAST_SHARE_OF_GROWTH = 0.25  # memory that rose in less of a stretch would not count as growing
# Of a symptom's cost. Both are estimates, so only a cause that is far too small is ruled out.
_LEAST_SHARE = 0.1
_LEAST_SHARE_UNTIMED = 0.001  # a fallback that no probe timed has the cost of its reads alone


def absorb(
    findings: list[Finding], last_steps: Mapping[Phase, int] | None = None, silenced: Sequence[str] = ()
) -> list[Finding]:
    """The findings that no other explains, without those that the user has silenced.

    `last_steps` says how far each phase of a running job has come. Without it, the findings are from summaries, whose
    steps have been through this pass, and only traces and ranks are set against each other.
    """
    kept = _without_those_of_traces(_without_waiting(findings))
    if last_steps is not None:
        by_phase: dict[Phase, list[Finding]] = defaultdict(list)
        for finding in kept:
            by_phase[finding.phase].append(finding)
        training, evaluation = (
            _causes(by_phase[phase], last_steps.get(phase, 0), silenced) for phase in (Phase.TRAIN, Phase.EVAL)
        )
        kept = _join_phases(training, evaluation) + by_phase[Phase.TRACE]
    return _without_silenced(kept, silenced) if silenced else kept


def _without_waiting(findings: list[Finding]) -> list[Finding]:
    culprits = {rank for finding in findings if finding.kind is Kind.STRAGGLER for rank in finding.details["ranks"]}
    return [each for each in findings if not (culprits and each.kind in _WAITING and each.rank not in culprits)]


def _without_those_of_traces(findings: list[Finding]) -> list[Finding]:
    """A trace covers a few steps, and slows them. So what the run's own steps say comes first."""
    of_training = [finding for finding in findings if finding.phase is Phase.TRAIN]
    causes = {finding.kind for finding in of_training if finding.is_problem}
    said = {finding.kind for finding in of_training}
    said.update(*(SYMPTOMS.get(cause, ()) for cause in causes), (_IN_A_TRACE[c] for c in causes & _IN_A_TRACE.keys()))
    return [
        finding
        for finding in findings
        if finding.phase is not Phase.TRACE
        or finding.kind is Kind.CONFIGURATION
        or not (finding.kind in said or Kind.NOT_ON_XLA in causes)
    ]


def _causes(findings: list[Finding], now: int, silenced: Sequence[str]) -> list[Finding]:
    """Of one phase of one rank.

    A silenced cause still explains its own cost under another name, such as a fallback's copies. It does not hide
    the faults that follow from it, which is all that a missing barrier has.
    """
    kept = findings
    for cause in findings:
        if cause.is_problem and not (cause.kind is Kind.MISSING_BARRIER and cause.kind in silenced):
            kept = [finding for finding in kept if not _explains(cause, finding, now)]
    heard = _without_silenced(kept, silenced)
    compiles = next((finding for finding in kept if finding.kind is Kind.RECOMPILATION and not finding.topic), None)
    culprit = compiles and next((finding for finding in heard if _changes_the_graph(finding, compiles, now)), None)
    if compiles is None or culprit is None or (culprit.kind is Kind.HOST_SYNC and compiles not in heard):
        return kept
    both = _with_compiles(culprit, compiles) if culprit.kind is Kind.CPU_FALLBACK else _with_read(compiles, culprit)
    return [both if each is compiles else each for each in kept if each.identity != culprit.identity]


def _explains(cause: Finding, symptom: Finding, now: int) -> bool:
    if symptom.kind not in SYMPTOMS.get(cause.kind, ()) and not _may_have_slowed(cause, symptom):
        return False
    if cause.kind is Kind.NOT_ON_XLA:
        return True
    if cause.kind is Kind.MISSING_BARRIER:  # its cost is only what it compiled, which says nothing of its symptoms'
        return _outlives_a_missing_barrier(cause, symptom) or _fits_in_time(cause, symptom, now)
    return _fits_in_time(cause, symptom, now) and _fits_in_size(cause, symptom)


def _outlives_a_missing_barrier(cause: Finding, symptom: Finding) -> bool:
    """Whether the symptom is that cause's doing, although it goes on after it."""
    if symptom.kind is Kind.RECOMPILATION:  # one-off compiles keep it from being seen to stop
        compiles = symptom.count or 0
        return compiles - cause.details["compiles"] < min(_STRAY_COMPILES, compiles)
    # Steps that ran nothing set a rate that real ones cannot keep.
    fell_at_its_end = abs((symptom.first_step or 0) - (cause.stopped_step or math.inf)) <= _STEPS_OF_DOUBT
    return symptom.kind is Kind.SLOWDOWN and fell_at_its_end


def _may_have_slowed(cause: Finding, symptom: Finding) -> bool:
    """What was there long before the rate fell is not why it fell, unless its own part of the step grew."""
    if symptom.kind is not Kind.SLOWDOWN or cause.kind not in _SLOWING:
        return False
    is_new = (cause.first_step or 0) >= (symptom.first_step or 0) - _STEPS_OF_DOUBT
    return is_new or _SLOWING[cause.kind] == symptom.details["part"]


def _fits_in_time(cause: Finding, symptom: Finding, now: int) -> bool:
    """Whether the cause was at work in nearly all the steps that show the symptom."""
    began, ended = cause.first_step or 0, cause.stopped_step or now
    first, last = symptom.first_step or 0, symptom.stopped_step or now
    if symptom.kind is Kind.SLOW_COMPILE:  # of which only the first step is known
        last = first
    shared = min(ended, last) - max(began, first) + 1
    if shared < -_STEPS_OF_DOUBT:
        return False
    if symptom.kind in _COUNTED_IN_STEPS and symptom.count is not None:
        return symptom.count - max(shared, 0) <= _STRAY_STEPS
    if symptom.kind is Kind.MEMORY_GROWTH:
        return shared >= _LEAST_SHARE_OF_GROWTH * (last - first)
    return first >= began - _STEPS_OF_DOUBT and last <= ended + _STEPS_TO_SEE_A_STOP


def _fits_in_size(cause: Finding, symptom: Finding) -> bool:
    if cause.seconds_lost is None or symptom.seconds_lost is None:
        return True
    share = _LEAST_SHARE_UNTIMED if cause.kind is Kind.CPU_FALLBACK and not cause.sites else _LEAST_SHARE
    return cause.seconds_lost >= share * symptom.seconds_lost


def _changes_the_graph(cause: Finding, compiles: Finding, now: int) -> bool:
    """Whether the compiles follow from a fallback whose result changes shape, or from a read."""
    if not cause.details.get("changes_graph") or compiles.details["cause"] == "batch":
        return False
    if cause.kind is Kind.HOST_SYNC or _lines(compiles) & _lines(cause):
        return True
    # The first op that gets a result of another shape can be on any later line.
    return _fits_in_time(cause, compiles, now) and (not compiles.sites or compiles.details["of_a_shape"])


def _with_compiles(fallback: Finding, compiles: Finding) -> Finding:
    steps = counted(compiles.details["steps"], "step")
    return replace(
        fallback,
        severity=Severity.CRITICAL if compiles.severity is Severity.CRITICAL else fallback.severity,
        message=f"{fallback.message}; its result changes shape, so {steps} compiled a new graph",
        seconds_lost=_sum(fallback.seconds_lost, compiles.seconds_lost),
        cost_method=f"{fallback.cost_method}, and the compiles that they caused",
    )


def _with_read(compiles: Finding, read: Finding) -> Finding:
    lost = _sum(compiles.seconds_lost, read.seconds_lost)
    return replace(compiles, seconds_lost=lost, cost_method=f"{compiles.cost_method}, and the wait for the read")


def _join_phases(training: list[Finding], evaluation: list[Finding]) -> list[Finding]:
    """A line or a library that does the same in both is one finding, with the cost of both."""
    joined = list(training)
    for finding in evaluation:
        index = next((index for index, known in enumerate(training) if _have_one_cause(known, finding)), None)
        if index is None:
            joined.append(finding)
        elif finding.kind is not Kind.NOT_ON_XLA:
            same = joined[index]
            joined[index] = replace(
                same,
                message=f"{same.message}, and in evaluation",
                count=(same.count or 0) + (finding.count or 0),
                seconds_lost=_sum(same.seconds_lost, finding.seconds_lost),
            )
    return joined


def _have_one_cause(first: Finding, second: Finding) -> bool:
    if (first.kind, first.topic) != (second.kind, second.topic) or not first.is_problem:
        return False
    is_a_library = first.kind is Kind.HOST_SYNC and bool(first.topic)
    on_those_lines = first.kind in (Kind.HOST_SYNC, Kind.CPU_FALLBACK) and set() < _lines(second) <= _lines(first)
    return first.kind is Kind.NOT_ON_XLA or is_a_library or on_those_lines


def _without_silenced(findings: list[Finding], silenced: Sequence[str]) -> list[Finding]:
    """Leave out the kinds and sites that the user has named. A finding goes with the last of its sites."""
    kept = []
    for finding in findings:
        sites = [site for site in finding.sites if not any(_names(entry, site) for entry in silenced)]
        if finding.kind not in silenced and (sites or not finding.sites):
            kept.append(replace(finding, sites=sites))
    return kept


def _names(entry: str, site: Site) -> bool:
    file, _, line = entry.rpartition(":") if entry.rpartition(":")[2].isdecimal() else (entry, "", "")
    same_file = (os.sep + os.path.normpath(site.file)).endswith(os.sep + os.path.normpath(file).lstrip(os.sep))
    return same_file and (not line or int(line) == site.line)


def _lines(finding: Finding) -> set[tuple[str, int]]:
    return {(site.file, site.line) for site in finding.sites}


def _sum(first: float | None, second: float | None) -> float | None:
    """Of what is known, or None if nothing is."""
    return None if first is None and second is None else (first or 0.0) + (second or 0.0)
