"""Ops that XLA cannot run, which go to the host and back."""

from xla_callbacks.diagnosis.advice import reads as advice
from xla_callbacks.diagnosis.steps import wording
from xla_callbacks.diagnosis.steps.compile_causes import START_UP_STEPS
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.occurrences import Occurrences
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Severity

# By a part of the op's name. The shape of what the first group returns depends on the data.
_CHANGING_SHAPE = {
    "nonzero": advice.MASK_IN_PLACE_OF_SELECTION,
    "masked_select": advice.MASK_IN_PLACE_OF_SELECTION,
    "unique": advice.SORT_IN_PLACE_OF_UNIQUE,
    "bincount": advice.COUNT_INTO_FIXED_SIZE,
}
_CURES = _CHANGING_SHAPE | {"glu": advice.WRITE_OUT_GLU, "bicubic": advice.RESIZE_BILINEAR}
_STEPS_TO_RECUR = 3


def find(evidence: Evidence) -> list[Finding]:
    """One finding for the ops that recur, and one for those that ran during set-up or once."""
    recurring = [op for op, seen in evidence.host_ops.items() if _recurs(seen, evidence.steps)]
    rare = [op for op in evidence.host_ops if op not in recurring]
    findings = [_finding(evidence, recurring)] if recurring else []
    if rare:
        calls = sum(evidence.host_ops[op].count for op in rare)
        first = min(evidence.host_ops[op].first_step or 0 for op in rare)
        message = f"{', '.join(rare)} ran on the CPU, but not in step after step"
        findings.append(Finding(Kind.CPU_FALLBACK, Severity.INFO, message, count=calls, first_step=first, topic="once"))
    return findings


def _recurs(seen: Occurrences, steps: int) -> bool:
    after_start_up = seen.within(steps - START_UP_STEPS, steps)
    return after_start_up >= _STEPS_TO_RECUR or seen.steps == steps >= _STEPS_TO_RECUR


def _finding(evidence: Evidence, ops: list[str]) -> Finding:
    seen = [evidence.host_ops[op] for op in ops]
    most = max(seen, key=lambda occurrences: occurrences.steps)
    observations = [each for each in evidence.observations.host_ops.values() if each.op in ops]
    if timed := sum(each.seconds for each in observations):
        calls_timed = sum(each.count for each in observations if each.seconds)
        lost = timed / calls_timed * sum(occurrences.count for occurrences in seen)
        method = "the time of those calls while we watched, for all of them"
    else:
        lost, method = most.totals.read_seconds, "the time spent reading their inputs from the device"
    lost = min(lost, most.totals.seconds - most.totals.compile)
    stops = [occurrences.stopped_at(evidence.steps) for occurrences in seen]
    verb = "has no XLA lowering and runs" if len(ops) == 1 else "have no XLA lowering and run"
    message = f"{', '.join(ops)} {verb} on the CPU, which cuts the graph, {wording.in_which_steps(evidence, most)}"
    if all("_backward" in op for op in ops):
        message += "; the forward op is lowered, but its gradient is not"
    return Finding(
        Kind.CPU_FALLBACK,
        wording.by_cost(evidence, lost),
        message,
        remedies=_remedies(ops),
        count=sum(occurrences.count for occurrences in seen),
        seconds_lost=lost,
        cost_method=method,
        first_step=min(occurrences.first_step or 0 for occurrences in seen),
        stopped_step=None if None in stops else max(stop or 0 for stop in stops),
        sites=wording.sites_of(observations),
        details={
            "ops": {op: evidence.host_ops[op].count for op in ops},
            "changes_graph": any(name in op for op in ops for name in _CHANGING_SHAPE),
        },
    )


def _remedies(ops: list[str]) -> tuple[Remedy, ...]:
    cures = {op: next((cure for name, cure in _CURES.items() if name in op), None) for op in ops}
    known = tuple(cure() for cure in dict.fromkeys(cures.values()) if cure)
    return known or (advice.NO_KNOWN_REPLACEMENT(ops[0]),)
