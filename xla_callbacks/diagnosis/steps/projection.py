"""Carries a run's pace and its findings' costs forward to the last step that the trainer plans."""

import math

from xla_callbacks.diagnosis.steps import padding
from xla_callbacks.diagnosis.steps.accounts import seconds_of_a_step
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.recompilation import is_recurring
from xla_callbacks.schema.account import Projection
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Kind, Pause, Phase

_PAID_ONCE = (Kind.SLOW_COMPILE, Kind.STALL)


def projection(evidence: Evidence) -> Projection | None:
    """None without a plan, or before a step has shown the pace after start-up."""
    accounts = evidence.setup.accounts
    usual = evidence.undisturbed if evidence.undisturbed.steps else evidence.totals - evidence.start_up
    if accounts.planned_steps is None or not usual.steps:
        return None
    remaining = max(0, accounts.planned_steps - evidence.last_step)
    steps = remaining * seconds_of_a_step(usual)
    compiles = evidence.compiles.totals.compile * _compiles_to_come(evidence, remaining)
    pauses = sum(
        remaining * (sums.usual_seconds or sums.first_seconds) / interval
        for kind, sums in accounts.pauses.items()
        if kind is not Pause.TRACE
        if (interval := sums.interval or sums.first_step - (evidence.first_step or 1) + 1) > 0
        if sums.count and evidence.last_step - sums.last_step <= 2 * interval
    )
    return Projection(
        total_steps=accounts.planned_steps,
        remaining_steps=remaining,
        seconds_to_finish=steps + compiles + pauses,
        training_seconds_to_finish=max(0.0, steps - remaining * usual.input / usual.steps),
    )


def project_costs(findings: list[Finding], evidence: Evidence) -> None:
    """Set each finding's `projected_seconds_lost`. `evidence` is that of training."""
    if evidence.setup.accounts.planned_steps is None or not evidence.steps:
        return
    remaining = max(0, evidence.setup.accounts.planned_steps - evidence.last_step)
    for finding in findings:
        if finding.seconds_lost is not None:
            finding.projected_seconds_lost = finding.seconds_lost * (1 + _more_to_come(finding, evidence, remaining))


def _more_to_come(finding: Finding, evidence: Evidence, remaining: int) -> float:
    """As a multiple of its cost so far."""
    if finding.stopped_step is not None or finding.kind in _PAID_ONCE or finding.topic == "start_up":
        return 0.0
    if finding.kind is Kind.RECOMPILATION:
        return _compiles_to_come(evidence, remaining) if finding.phase is Phase.TRAIN else 0.0
    if finding.kind is Kind.PAUSE_BOUND:
        return remaining / finding.details["interval_steps"] / (finding.count or 1)
    # An evaluation's finding counts in batches, and evaluations come all through the run.
    first = finding.first_step if finding.phase is Phase.TRAIN else None
    return remaining / max(1, evidence.last_step - (first or evidence.first_step or 1) + 1)


def _compiles_to_come(evidence: Evidence, remaining: int) -> float:
    """As a multiple of those since start-up. New batch shapes run out, once every size has come."""
    compiles = evidence.compiles
    if not remaining or not compiles.steps or not is_recurring(evidence) or compiles.stopped_at(evidence.steps):
        return 0.0
    steps = remaining * compiles.steps / (evidence.last_step - (compiles.first_step or 0) + 1)
    if 2 * evidence.unexplained_compiles.steps <= compiles.steps and (varying := padding.variations(evidence.shapes)):
        possible = math.prod(_possible_sizes(each) for each in varying)
        steps = min(steps, max(0, possible - len(evidence.shapes)))
    return steps / compiles.steps


def _possible_sizes(variation: padding.Variation) -> int:
    least = min(variation.sizes)
    return (max(variation.sizes) - least) // math.gcd(*(size - least for size in variation.sizes)) + 1
