"""Memory that is nearly full, or that keeps growing."""

from xla_callbacks.base.text import counted, percent, size
from xla_callbacks.diagnosis.advice import pace as advice
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Kind, Severity

_LEAKS = {"device": advice.FIND_KEPT_TENSORS, "host": advice.FIND_GROWING_LIST}
_LEAST_STEPS, _MOST_COMPILES, _STEPS_PER_COMPILE = 20, 2, 100


def pressure(evidence: Evidence) -> list[Finding]:
    memory, signs = evidence.memory, []
    peak = memory.peak_bytes or memory.used_bytes
    if peak and memory.limit_bytes and peak / memory.limit_bytes >= evidence.thresholds.memory_pressure_fraction:
        share = percent(peak / memory.limit_bytes)
        signs.append(f"device memory peaked at no less than {size(peak)} of {size(memory.limit_bytes)} ({share})")
    signs += [f"the runtime {how} {counted(count, 'time')}" for how, count in evidence.memory_rescues.items()]
    count = sum(evidence.memory_rescues.values()) or None
    remedies = (advice.USE_LESS_MEMORY(),)
    return (
        [Finding(Kind.MEMORY_PRESSURE, Severity.WARNING, "; ".join(signs), remedies=remedies, count=count)]
        if signs
        else []
    )


def growth(evidence: Evidence) -> list[Finding]:
    findings, least, limit = [], evidence.thresholds.memory_growth_bytes, evidence.memory.limit_bytes
    for where, trend in (("device", evidence.device_memory), ("host", evidence.host_memory)):
        if (ends := trend.growth(least)) is None:
            continue
        first, last = ends
        steps = last.trainer_step - first.trainer_step
        # Every compiled graph stays in memory, and allocators take some steps to fill up.
        if steps < _LEAST_STEPS or last.compiles - first.compiles > min(_MOST_COMPILES, steps // _STEPS_PER_COMPILE):
            continue
        each = (last.value - first.value) / steps
        message = f"{where} memory grew from {size(first.value)} to {size(last.value)} in {counted(steps, 'step')}"
        message += f", {size(each)} a step"
        if where == "device" and limit:
            message += f"; at this rate it is full in about {counted(int((limit - last.value) / each), 'step')}"
        findings.append(
            Finding(
                Kind.MEMORY_GROWTH,
                Severity.WARNING,
                message,
                remedies=(_LEAKS[where](),),
                first_step=first.trainer_step,
                topic=where,
            )
        )
    return findings
