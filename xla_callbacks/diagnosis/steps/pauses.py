"""Evaluation, saving or `paused()` blocks that take a large share of the time."""

import math

from xla_callbacks.base.text import counted, duration, percent
from xla_callbacks.diagnosis.advice import pauses as advice
from xla_callbacks.diagnosis.steps.accounts import seconds_of_a_step
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.measure.pauses import PauseSums
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Pause, Phase, Severity, Trainer

AIMED_SHARE = 0.05
_NOUNS = {Pause.EVALUATION: "an evaluation", Pause.SAVING: "a save", Pause.OTHER: "a paused() block"}
# Beside the few steps of a trial, any pause is large. It is a warning only if it is long, or has added up.
_SHORTEST_SECONDS, _LONG_SECONDS, _LEAST_SECONDS, _MANY_SECONDS = 0.05, 0.25, 0.75, 5.0


def find(evidence: Evidence) -> list[Finding]:
    pauses, totals = evidence.setup.accounts.pauses, evidence.totals
    if evidence.phase is not Phase.TRAIN or not totals.steps:
        return []
    usual = evidence.undisturbed if evidence.undisturbed.steps else totals
    step_seconds = seconds_of_a_step(usual)
    recurring = {
        kind: sums
        for kind, sums in pauses.items()
        if kind in _NOUNS
        and sums.interval
        and (sums.usual_seconds or 0.0) >= _SHORTEST_SECONDS
        # One that is long overdue has stopped.
        and evidence.last_step - sums.last_step <= 2 * sums.interval
    }
    per_step = {kind: (sums.usual_seconds or 0.0) / sums.interval for kind, sums in recurring.items()}
    whole = step_seconds + sum(per_step.values())
    if step_seconds <= 0 or sum(per_step.values()) < evidence.thresholds.bound_fraction * whole:
        return []
    least = evidence.thresholds.bound_fraction / 2
    shares = {kind: each / whole for kind, each in per_step.items() if each / (each + step_seconds) >= least}
    intervals = {kind: _interval(recurring[kind], step_seconds) for kind in shares}
    return [
        _finding(evidence, kind, recurring[kind], share, intervals)
        for kind, share in shares.items()
        if intervals[kind] > recurring[kind].interval
    ]


def _interval(sums: PauseSums, step_seconds: float) -> int:
    """The steps between two pauses that leave them the aimed share, rounded up to two digits."""
    steps = max(1.0, (sums.usual_seconds or 0.0) * (1 - AIMED_SHARE) / AIMED_SHARE / step_seconds)
    grain = 10 ** max(0, int(math.log10(steps)) - 1)
    return math.ceil(steps / grain) * grain


def _finding(evidence: Evidence, kind: Pause, sums: PauseSums, share: float, intervals: dict[Pause, int]) -> Finding:
    usual, wanted = sums.usual_seconds or 0.0, intervals[kind]
    message = f"{_NOUNS[kind]} takes {duration(usual)} and comes every {counted(round(sums.interval), 'step')}"
    message += f", which is {percent(share)} of the time"
    if sums.first_compile:
        message += (
            f"; the first, which compiled, took {duration(sums.first_seconds + sums.first_compile)} and is left out"
        )
    has_added_up = sums.later_seconds >= (_LEAST_SECONDS if usual >= _LONG_SECONDS else _MANY_SECONDS)
    is_critical = share >= evidence.thresholds.critical_fraction
    return Finding(
        Kind.PAUSE_BOUND,
        Severity.INFO if not has_added_up else Severity.CRITICAL if is_critical else Severity.WARNING,
        message,
        remedies=(_remedy(evidence, kind, round(sums.interval), intervals),),
        count=sums.count,
        seconds_lost=(sums.later_seconds + min(usual, sums.first_seconds)) * (1 - sums.interval / wanted),
        cost_method="those pauses without their compiles, less the ones that the longer interval would keep",
        first_step=sums.first_step,
        topic=str(kind),
        details={"usual_seconds": usual, "interval_steps": sums.interval, "advised_interval_steps": wanted},
    )


def _remedy(evidence: Evidence, kind: Pause, current: int, intervals: dict[Pause, int]) -> Remedy:
    setup, steps = evidence.setup, intervals[kind]
    if kind is Pause.OTHER:
        return advice.PAUSE_LESS_OFTEN(value=steps, current=current)
    if setup.settings.get("load_best_model_at_end"):
        return advice.EVALUATE_AND_SAVE_LESS_OFTEN(value=max(intervals.values()), current=current)
    if kind is Pause.SAVING:
        return advice.SAVE_LESS_OFTEN(value=steps, current=current)
    batches = max(1, round(evidence.batches / evidence.steps)) if setup.trainer is Trainer.LIGHTNING else 1
    return advice.EVALUATE_LESS_OFTEN(value=steps * batches, current=current * batches)
