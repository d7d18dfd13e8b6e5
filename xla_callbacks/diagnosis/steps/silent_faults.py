"""Runs that look fine and are not: the model is not on XLA, or its graph is never launched."""

import math

from xla_callbacks.diagnosis.advice import graphs as advice
from xla_callbacks.diagnosis.steps import wording
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Phase, RuntimeName, Severity, Trainer

_STEPS_TO_BE_SURE = 3
_LONG_EVALUATION = 5  # times the threshold


def not_on_xla(evidence: Evidence) -> list[Finding]:
    setup, totals = evidence.setup, evidence.totals
    if evidence.steps < _STEPS_TO_BE_SURE and not evidence.is_final:
        return []
    if totals.eager:
        return []
    if setup.runtime is RuntimeName.TORCH:  # TorchTPU is there, and torch_xla is not in use
        message = "the model is on the CPU, not on the TPU"
    elif setup.model_device not in (None, "xla") and totals.executions < evidence.steps:
        message = f"the model is on {setup.model_device}, not on an XLA device"
    elif not setup.observable:
        message = "torch_xla is not in use, so nothing runs on an XLA device"
    elif not totals.on_device and not totals.without_counters:
        message = "no step has used an XLA tensor, so the model is probably still on the CPU"
    else:
        return []
    has_a_way = setup.observable or setup.torch_xla_fits or setup.runtime is RuntimeName.TORCH
    remedies = [advice.MOVE_MODEL() if has_a_way else advice.USE_TORCH_TPU()]
    if not setup.observable:
        remedies.append(advice.OBSERVE_TORCH())
    return [
        Finding(
            Kind.NOT_ON_XLA,
            Severity.CRITICAL,
            f"{message}; only throughput is measured",
            remedies=tuple(remedies),
            count=evidence.steps,
            first_step=evidence.first_step,
        )
    ]


def missing_barrier(evidence: Evidence) -> list[Finding]:
    without, longest = evidence.without_barrier, evidence.longest_without_barrier
    whole_run = evidence.is_final and longest == evidence.steps >= _STEPS_TO_BE_SURE
    limit = evidence.thresholds.missing_barrier_steps
    if math.isinf(limit) or not (longest >= limit or whole_run):
        return []
    severity, effect, remedies = _without_barrier(evidence)
    return [
        Finding(
            Kind.MISSING_BARRIER,
            severity,
            f"{wording.some_of_the_steps(evidence, without.steps)} had no barrier: {effect}",
            remedies=remedies,
            count=without.steps,
            seconds_lost=without.totals.compile or None,
            cost_method="compile time in those steps" if without.totals.compile else None,
            first_step=without.first_step,
            stopped_step=without.stopped_at(evidence.steps),
            details={"compiles": without.totals.compiles},
        )
    ]


def _without_barrier(evidence: Evidence) -> tuple[Severity, str, tuple[Remedy, ...]]:
    """How bad it is, what follows from it, and the cure."""
    without, longest = evidence.without_barrier.totals, evidence.longest_without_barrier
    add = advice.ADD_BARRIER() if evidence.phase is Phase.TRAIN else advice.ADD_EVALUATION_BARRIER()
    if without.compiles >= _STEPS_TO_BE_SURE:
        return Severity.CRITICAL, "each read compiles and runs all that has piled up", (add,)
    if evidence.phase is not Phase.TRAIN:  # it does run in the end, and later evaluations find the graph compiled
        is_long = longest >= _LONG_EVALUATION * evidence.thresholds.missing_barrier_steps
        severity = Severity.WARNING if is_long else Severity.INFO
        return severity, f"one graph holds {longest} of them, and is slow to compile", (add,)
    if evidence.totals.barriers >= evidence.steps // (longest + 1) > 0:
        declare = [advice.DECLARE_ACCUMULATION(value=longest + 1)] * (evidence.setup.trainer is Trainer.LOOP)
        return (
            Severity.WARNING,
            f"one graph holds {longest + 1} of them",
            (advice.BARRIER_AFTER_MICRO_BATCH(), *declare),
        )
    return (
        Severity.CRITICAL,
        "the graph only grows, nothing runs, and the rates measure only the time to build it",
        (add,),
    )
